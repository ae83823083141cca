//! OpenSSH's `known_hosts`: plain and hashed names, patterns, and revoked keys.
//!
//! russh's own reader knows neither patterns nor `@revoked`, and reads hashed names only with SHA-1 ciphers enabled.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use ring::hmac;
use russh::keys::{Algorithm, HashAlg, PublicKey};

use super::SshTarget;
use crate::Error;

pub(super) struct KnownKeys {
    name: String,
    files: String,
    trusted: Vec<PublicKey>,
    revoked: Vec<PublicKey>,
}

impl KnownKeys {
    pub(super) async fn read(target: &SshTarget) -> Result<Self, Error> {
        let host = target.host.to_ascii_lowercase();
        let name = if target.port == 22 { host } else { format!("[{host}]:{}", target.port) };
        let files = target.known_hosts.iter().map(|file| file.display().to_string()).collect::<Vec<_>>().join(" or ");
        let mut known = Self { name, files, trusted: Vec::new(), revoked: Vec::new() };
        for file in &target.known_hosts {
            match tokio::fs::read(file).await {
                Ok(bytes) => String::from_utf8_lossy(&bytes).lines().for_each(|line| known.add(line)),
                Err(why) if why.kind() == std::io::ErrorKind::NotFound => {}
                Err(why) => return Err(Error::unavailable(format!("cannot read {}: {why}", file.display()))),
            }
        }
        Ok(known)
    }

    fn add(&mut self, line: &str) {
        let (keys, names, key) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["@revoked", names, _, key, ..] => (&mut self.revoked, names, key),
            [names, _, key, ..] if !names.starts_with(['#', '@']) => (&mut self.trusted, names, key),
            _ => return,
        };
        if lists(names, &self.name) {
            keys.extend(russh::keys::parse_public_key_base64(key));
        }
    }

    pub(super) fn has(&self, algorithm: &Algorithm) -> bool {
        self.trusted.iter().any(|key| key.algorithm() == *algorithm)
    }

    pub(super) fn check(&self, key: &PublicKey) -> Result<(), Error> {
        let Self { name, files, .. } = self;
        let among = |keys: &[PublicKey]| keys.iter().any(|known| known.key_data() == key.key_data());
        let shown = format!("{} {}", key.algorithm(), key.fingerprint(HashAlg::Sha256));
        if among(&self.revoked) {
            Err(Error::denied(format!("the host key of {name}, {shown}, is revoked in {files}")))
        } else if among(&self.trusted) {
            Ok(())
        } else if self.has(&key.algorithm()) {
            Err(Error::denied(format!("the host key of {name} has changed: it is {shown}, not the one in {files}"))
                .with_hint("somebody may be posing as that host; replace the entry only if you know why it changed"))
        } else {
            Err(Error::denied(format!("the host key of {name}, {shown}, is not in {files}"))
                .with_hint("check the fingerprint, then add the key: connect once with ssh, or use ssh-keyscan"))
        }
    }
}

fn lists(names: &str, name: &str) -> bool {
    if let Some((salt, hash)) = names.strip_prefix("|1|").and_then(|hashed| hashed.split_once('|')) {
        let (Ok(salt), Ok(hash)) = (STANDARD.decode(salt), STANDARD.decode(hash)) else { return false };
        return hmac::verify(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, &salt), name.as_bytes(), &hash)
            .is_ok();
    }
    let fits = |pattern: &str| fits(pattern.to_ascii_lowercase().as_bytes(), name.as_bytes());
    names.split(',').any(fits) && !names.split(',').filter_map(|pattern| pattern.strip_prefix('!')).any(fits)
}

fn fits(pattern: &[u8], name: &[u8]) -> bool {
    match (pattern, name) {
        ([b'*', rest @ ..], _) => (0..=name.len()).any(|skipped| fits(rest, &name[skipped..])),
        ([wanted, pattern @ ..], [next, name @ ..]) => (wanted == next || *wanted == b'?') && fits(pattern, name),
        _ => pattern.is_empty() && name.is_empty(),
    }
}
