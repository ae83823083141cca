//! Compiled code on disk.
//!
//! An entry is native code that runs unchecked, so two things must hold before it is loaded. Nobody else can have
//! written it: the folder and the file belong to this user or to root, and nobody else may write to them. And it is
//! whole: its trailer has a checksum of the rest.
//!
//! Summing tens of megabytes would double the time of a short run, so a `.checked` file records the inode and the
//! change time at which the sum was last right. Any write moves the change time, and no program can set it back.

use std::fs::{self, DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};

/// The format's version is the last byte.
const MAGIC: &[u8; 8] = b"handler\x01";
const TRAILER_LEN: usize = MAGIC.len() + 32 + 4;
/// Past this size, the entries that were used longest ago are removed.
const CAPACITY: u64 = 1 << 30;
const LAST_USE_PRECISION: Duration = Duration::from_secs(3600);

/// Compiled code that is safe to load.
pub(crate) enum Artifact {
    File(File, PathBuf),
    Memory(Vec<u8>),
}

/// The place of one piece of compiled code, whether or not it is there yet.
pub(crate) struct Entry {
    folder: PathBuf,
    stem: String,
    key: [u8; 32],
}

impl Entry {
    /// `inputs` is everything that the code depends on.
    pub(crate) fn new<'a>(folder: &Path, kind: &str, inputs: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut hasher = Sha256::new();
        for input in inputs {
            hasher.update(input.len().to_le_bytes());
            hasher.update(input);
        }
        let key: [u8; 32] = hasher.finalize().into();
        let name: String = key[..16].iter().map(|byte| format!("{byte:02x}")).collect();
        Self { folder: folder.into(), stem: format!("{kind}-{name}"), key }
    }

    pub(crate) fn path(&self, extension: &str) -> PathBuf {
        self.folder.join(format!("{}.{extension}", self.stem))
    }

    /// The code, if it is there, private and whole.
    pub(crate) fn read(&self) -> Option<Artifact> {
        check_private(&fs::metadata(&self.folder).ok()?).ok()?;
        let path = self.path("cwasm");
        let file = File::open(&path).ok()?;
        let metadata = file.metadata().ok()?;
        check_private(&metadata).ok()?;
        let code_len = metadata.len().checked_sub(TRAILER_LEN as u64)?;
        let stamp = stamp(&metadata);
        let checked = self.path("checked");
        if fs::read(&checked).is_ok_and(|recorded| recorded == stamp.as_bytes()) {
            if last_use(&self.path("cwasm")).elapsed().is_ok_and(|age| age > LAST_USE_PRECISION) {
                let _ = File::open(checked).and_then(|file| file.set_modified(SystemTime::now()));
            }
        } else {
            let mut trailer = [0; TRAILER_LEN];
            file.read_exact_at(&mut trailer, code_len).ok()?;
            if trailer[..] != self.trailer(checksum((&file).take(code_len)).ok()?) {
                return None;
            }
            // In a read-only cache this fails, and the next start sums the file again.
            let _ = create(&checked).and_then(|mut file| file.write_all(stamp.as_bytes()));
        }
        Some(Artifact::File(file, path))
    }

    /// Makes the folder if it is missing.
    pub(crate) fn check_writable(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        check_private(&fs::metadata(&self.folder)?)?;
        Ok(rustix::fs::access(&self.folder, rustix::fs::Access::WRITE_OK)?)
    }

    /// Takes the sole right to write this entry. If another process has it, calls `waiting` and waits.
    pub(crate) fn lock(&self, waiting: impl FnOnce()) -> io::Result<Writer<'_>> {
        self.check_writable()?;
        let mut waiting = Some(waiting);
        loop {
            let lock = create(&self.path("lock"))?;
            if lock.try_lock().is_err() {
                waiting.take().into_iter().for_each(|waiting| waiting());
                lock.lock()?;
            }
            // The last holder removes the file, and a lock on a removed file excludes nobody.
            if lock.metadata()?.nlink() > 0 {
                return Ok(Writer { entry: self, lock });
            }
        }
    }

    fn trailer(&self, checksum: u32) -> Vec<u8> {
        [&MAGIC[..], &self.key, &checksum.to_le_bytes()].concat()
    }
}

/// The right to write an entry. The kernel releases it if this process dies.
pub(crate) struct Writer<'a> {
    entry: &'a Entry,
    lock: File,
}

impl Writer<'_> {
    /// A path for a folder of temporary files. What an interrupted writer left there is gone.
    pub(crate) fn work_dir(&self) -> PathBuf {
        let path = self.entry.path("work");
        let _ = fs::remove_dir_all(&path);
        path
    }

    /// Puts `code` in place, all at once.
    pub(crate) fn write(&self, code: &[u8]) -> io::Result<Artifact> {
        let (partial, path) = (self.entry.path("partial"), self.entry.path("cwasm"));
        let mut file = create(&partial)?;
        file.write_all(code)?;
        file.write_all(&self.entry.trailer(crc32fast::hash(code)))?;
        file.sync_all()?;
        fs::rename(partial, &path)?;
        let artifact = self.entry.read().ok_or_else(|| io::Error::other("what was written cannot be read back"))?;
        evict(&self.entry.folder, CAPACITY, &path);
        Ok(artifact)
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(self.entry.path("work"));
        let _ = fs::remove_file(self.entry.path("partial"));
        let _ = fs::remove_file(self.entry.path("lock"));
        // Closing is not enough: a process forked in the meantime may share the descriptor.
        let _ = self.lock.unlock();
    }
}

fn create(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn check_private(metadata: &Metadata) -> io::Result<()> {
    if ![0, rustix::process::geteuid().as_raw()].contains(&metadata.uid()) {
        return Err(io::Error::other("it belongs to another user"));
    }
    if metadata.mode() & 0o022 != 0 {
        return Err(io::Error::other("other users can write to it"));
    }
    Ok(())
}

fn stamp(file: &Metadata) -> String {
    format!("1 {} {} {} {}.{}\n", file.dev(), file.ino(), file.len(), file.ctime(), file.ctime_nsec())
}

fn checksum(mut code: impl Read) -> io::Result<u32> {
    let (mut hasher, mut buffer) = (crc32fast::Hasher::new(), vec![0; 256 << 10]);
    loop {
        match code.read(&mut buffer)? {
            0 => return Ok(hasher.finalize()),
            len => hasher.update(&buffer[..len]),
        }
    }
}

fn last_use(code: &Path) -> SystemTime {
    fs::metadata(code.with_extension("checked")).and_then(|file| file.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}

/// Removes the entries that were used longest ago. Processes that have one mapped keep it.
fn evict(folder: &Path, capacity: u64, newest: &Path) {
    let Ok(listing) = fs::read_dir(folder) else { return };
    let mut entries: Vec<_> = listing
        .flatten()
        .filter(|file| file.path().extension().is_some_and(|extension| extension == "cwasm"))
        .filter_map(|file| Some((last_use(&file.path()), file.metadata().ok()?.len(), file.path())))
        .collect();
    entries.sort();
    let mut total: u64 = entries.iter().map(|(_, len, _)| len).sum();
    for (_, len, path) in entries {
        if total > capacity && path != newest && fs::remove_file(&path).is_ok() {
            let _ = fs::remove_file(path.with_extension("checked"));
            total -= len;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn eviction_removes_the_least_recently_used() {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("cache");
        let entries = ["old", "used", "new"].map(|kind| Entry::new(&folder, kind, []));
        for (entry, hours_ago) in entries.iter().zip([5, 9, 0]) {
            entry.lock(|| ()).unwrap().write(&[7; 1000]).unwrap();
            let when = SystemTime::now() - LAST_USE_PRECISION * hours_ago;
            File::open(entry.path("checked")).unwrap().set_modified(when).unwrap();
        }
        entries[1].read().unwrap();
        evict(&folder, 2500, &entries[2].path("cwasm"));
        assert_eq!(entries.map(|entry| entry.read().is_some()), [false, true, true]);
    }
}
