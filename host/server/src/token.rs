//! The secret that every route but liveness asks for.

use std::fmt;
use std::sync::Arc;

use handler_host::{Error, ErrorKind};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::{Digest as _, Sha256};
use subtle::ConstantTimeEq;

pub(crate) type Digest = [u8; 32];

pub(crate) fn digest(token: &[u8]) -> Digest {
    Sha256::digest(token).into()
}

/// The operator's token, or a tenant's. `Debug` does not show it.
#[derive(Clone)]
pub struct Token(Arc<str>);

impl Token {
    /// Checks that a token can travel in a header. Space around it, such as a file's last newline, is dropped.
    pub fn new(text: &str) -> Result<Self, Error> {
        let text = text.trim();
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::new(ErrorKind::InvalidRequest, "the token must be visible ASCII characters")
                .with_hint("set HANDLER_TOKEN to the output of `openssl rand -hex 32`"));
        }
        Ok(Self(text.into()))
    }

    /// The token in `HANDLER_TOKEN`, unless that is unset or empty.
    pub fn from_env() -> Result<Option<Self>, Error> {
        let set = std::env::var_os("HANDLER_TOKEN").filter(|text| !text.is_empty());
        set.map(|text| Self::new(&text.to_string_lossy())).transpose()
    }

    /// A new random token.
    pub fn generate() -> Result<Self, Error> {
        let mut bytes = [0u8; 32];
        // The kernel never cuts a request this small short.
        rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
            .map_err(|why| Error::new(ErrorKind::Unavailable, format!("cannot generate a token: {why}")))?;
        Self::new(&bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>())
    }

    /// The token itself.
    pub fn expose(&self) -> &str {
        &self.0
    }

    pub(crate) fn digest(&self) -> Digest {
        digest(self.0.as_bytes())
    }

    /// Compares in a time that does not depend on where the two differ.
    pub(crate) fn matches(&self, offered: &[u8]) -> bool {
        self.0.as_bytes().ct_eq(offered).into()
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Token(***)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_visible_ascii_without_the_space_around_it() {
        assert_eq!(Token::new(" a+/=~!\r\n").unwrap().expose(), "a+/=~!");
        for text in ["", " \n", "two words", "two\nlines", "café", "a\x7F"] {
            assert_eq!(Token::new(text).unwrap_err().kind, ErrorKind::InvalidRequest, "{text:?}");
        }
    }

    #[test]
    fn only_the_whole_token_matches() {
        let token = Token::new("secret").unwrap();
        assert!(token.matches(b"secret"));
        for offered in ["", "secre", "secrets", "Secret", "secreT", "secret\0"] {
            assert!(!token.matches(offered.as_bytes()), "{offered:?}");
        }
    }

    #[test]
    fn a_generated_token_is_256_new_bits_that_debug_hides() {
        let token = Token::generate().unwrap();
        assert_eq!(token.expose().len(), 64);
        assert!(token.expose().bytes().all(|byte| byte.is_ascii_hexdigit()));
        assert_ne!(token.expose(), Token::generate().unwrap().expose());
        assert_eq!(format!("{token:?}"), "Token(***)");
    }
}
