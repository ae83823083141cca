//! The cache of transpiled code, by the contents of its source: in memory, and on disk for the next process.

use std::collections::HashMap;
use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::helpers::TRANSPILER_VERSION;
use crate::lock;
use crate::packages::check_private;

/// The folder's name has the version of its layout.
const FOLDER: &str = "typescript-1";
/// The limit in memory, and the one on disk.
const MAX_BYTES: u64 = 64 << 20;
/// What an entry counts as at least, so that the limit also bounds their number.
const ENTRY_BYTES: u64 = 4096;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key([u8; 32]);

impl Key {
    pub(super) fn of(text: &[u8], commonjs: bool) -> Self {
        Self(
            Sha256::new()
                .chain_update(TRANSPILER_VERSION)
                .chain_update([commonjs.into()])
                .chain_update(text)
                .finalize()
                .into(),
        )
    }
}

pub(super) struct Transpiled {
    folder: Option<PathBuf>,
    /// The entries, and their size.
    memory: Mutex<(HashMap<Key, Bytes>, u64)>,
    /// How much more may be written before the folder's size is looked at.
    until_trim: AtomicU64,
}

impl Transpiled {
    pub(super) fn new(cache: Option<&Path>) -> Self {
        Self { folder: cache.map(|cache| cache.join(FOLDER)), memory: Mutex::default(), until_trim: AtomicU64::new(0) }
    }

    pub(super) fn in_memory(&self, key: &Key) -> Option<Bytes> {
        lock(&self.memory).0.get(key).cloned()
    }

    /// It blocks.
    pub(super) fn on_disk(&self, key: &Key) -> Option<Bytes> {
        let folder = self.folder.as_ref().filter(|folder| check_private(folder).is_ok())?;
        let mut stored = Bytes::from(fs::read(folder.join(crate::hex(&key.0))).ok()?);
        // A file that a power cut tore could still be valid code.
        let code = stored.split_off(stored.len().min(Sha256::output_size()));
        (Sha256::digest(&code)[..] == stored[..]).then(|| self.remember(key, &code))?;
        Some(code)
    }

    /// The disk only saves time, so a read-only one is no failure. It blocks.
    pub(super) fn keep(&self, key: &Key, code: &Bytes) {
        self.remember(key, code);
        let _ = self.folder.as_ref().map(|folder| self.store(folder, key, code));
    }

    fn remember(&self, key: &Key, code: &Bytes) {
        let mut memory = lock(&self.memory);
        if memory.1 > MAX_BYTES {
            *memory = Default::default();
        }
        memory.1 += cost(code.len() as u64);
        memory.0.insert(*key, code.clone());
    }

    fn store(&self, folder: &Path, key: &Key, code: &[u8]) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        check_private(folder)?;
        let spend = |left: u64| left.checked_sub(cost(code.len() as u64));
        if self.until_trim.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend).is_err() {
            self.until_trim.store(MAX_BYTES / 8, Ordering::Relaxed);
            trim(folder)?;
        }
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&[&Sha256::digest(code)[..], code].concat())?;
        file.persist(folder.join(crate::hex(&key.0))).map(drop).map_err(|failure| failure.error)
    }
}

fn cost(bytes: u64) -> u64 {
    bytes.max(ENTRY_BYTES)
}

/// Removes the oldest files until the rest fit.
fn trim(folder: &Path) -> io::Result<()> {
    let described = fs::read_dir(folder)?.flatten().filter_map(|entry| {
        let metadata = entry.metadata().ok()?;
        Some((metadata.modified().ok()?, metadata.len(), entry.path()))
    });
    let (mut files, mut total) = (Vec::from_iter(described), 0);
    files.sort();
    for (_, size, path) in files.into_iter().rev() {
        total += cost(size);
        if total > MAX_BYTES {
            let _ = fs::remove_file(path);
        }
    }
    Ok(())
}
