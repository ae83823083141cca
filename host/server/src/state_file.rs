//! The file in the data folder that tells our own clients where the server is, and its generated token.

use std::fs::{DirBuilder, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use handler_host::{Error, ErrorKind};
use rustix::fs::FlockOperation;
use rustix::io::Errno;
use rustix::process::{Flock, FlockType};
use serde::{Deserialize, Serialize};

use crate::{Address, Token};

const VERSION: u32 = 1;
const STATE: &str = "server.json";
/// Locked while the server lives, so that no client sends the token to whatever has its port afterwards.
const LOCK: &str = "server.lock";

#[derive(Serialize, Deserialize)]
struct Stored {
    version: u32,
    address: Address,
    /// Only a generated token is stored.
    token: Option<String>,
}

/// A running server's claim on its data folder. It ends when this is dropped.
#[derive(Debug)]
pub struct StateFile {
    path: PathBuf,
    _lock: File,
}

/// How to reach a running server.
#[derive(Debug, Clone)]
pub struct Contact {
    /// Where it listens.
    pub address: Address,
    /// Its token, if it generated one.
    pub token: Option<Token>,
}

impl StateFile {
    /// Records the address, and gives the token to use: `given`, else the one generated earlier, else a new one.
    pub fn claim(folder: &Path, address: &Address, given: Option<&Token>) -> Result<(Self, Token), Error> {
        let path = folder.join(STATE);
        let failed = |why: io::Error| unavailable(format!("cannot write {}: {why}", path.display()));
        DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(failed)?;
        let lock = OpenOptions::new().create(true).append(true).mode(0o600).open(folder.join(LOCK)).map_err(failed)?;
        // Unlike `flock`, this lock is not inherited by children, and can be tested without being taken.
        match rustix::fs::fcntl_lock(&lock, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => {
                return Err(unavailable(format!("another server is using {}", folder.display())));
            }
            other => other.map_err(|why| failed(why.into()))?,
        }
        let token = match given {
            Some(token) => token.clone(),
            None => earlier_token(&path)?.map_or_else(Token::generate, Ok)?,
        };
        let generated = given.is_none().then(|| token.expose().to_owned());
        write(folder, &Stored { version: VERSION, address: address.reachable(), token: generated }).map_err(failed)?;
        Ok((Self { path, _lock: lock }, token))
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The server that is using this data folder now, if there is one. Its own process must not ask.
    pub fn find(folder: &Path) -> Result<Option<Contact>, Error> {
        let failed = |why: io::Error| unavailable(format!("cannot read {}: {why}", folder.join(LOCK).display()));
        let lock = match File::open(folder.join(LOCK)) {
            Err(why) if why.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.map_err(failed)?,
        };
        let holder = rustix::process::fcntl_getlk(&lock, &Flock::from(FlockType::ReadLock));
        if holder.map_err(|why| failed(why.into()))?.is_none() {
            return Ok(None);
        }
        let Some((stored, _)) = read(&folder.join(STATE))? else { return Ok(None) };
        Ok(Some(Contact { address: stored.address, token: stored.token.as_deref().map(Token::new).transpose()? }))
    }
}

fn earlier_token(path: &Path) -> Result<Option<Token>, Error> {
    let Some((Stored { token: Some(token), .. }, metadata)) = read(path)? else { return Ok(None) };
    if metadata.mode() & 0o077 != 0 || metadata.uid() != rustix::process::geteuid().as_raw() {
        tracing::warn!(file = %path.display(), "other users could read or write the token, so it is replaced");
        return Ok(None);
    }
    Token::new(&token).map(Some)
}

fn read(path: &Path) -> Result<Option<(Stored, std::fs::Metadata)>, Error> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let failed = |why: io::Error| unavailable(format!("cannot read {}: {why}", path.display()));
    let mut file = match File::open(path) {
        Err(why) if why.kind() == io::ErrorKind::NotFound => return Ok(None),
        other => other.map_err(failed)?,
    };
    let mut text = Vec::new();
    file.read_to_end(&mut text).map_err(failed)?;
    // Serde's own message could quote the token.
    let damaged = |why: serde_json::Error| {
        unavailable(format!("{} is damaged at line {} column {}", path.display(), why.line(), why.column()))
            .with_hint("delete it and restart the server, which then generates a new token")
    };
    let Versioned { version } = serde_json::from_slice(&text).map_err(damaged)?;
    if version != VERSION {
        let message = format!("{} has version {version}, and this release reads version {VERSION}", path.display());
        return Err(unavailable(message).with_hint("use the release that wrote it, or delete it"));
    }
    Ok(Some((serde_json::from_slice(&text).map_err(damaged)?, file.metadata().map_err(failed)?)))
}

fn write(folder: &Path, stored: &Stored) -> io::Result<()> {
    // A temporary file has mode 0600 from the start.
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all((serde_json::to_string_pretty(stored)? + "\n").as_bytes())?;
    file.as_file().sync_data()?;
    file.persist(folder.join(STATE))?;
    Ok(())
}

fn unavailable(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}
