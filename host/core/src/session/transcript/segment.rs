//! One file of a transcript: a header line, then the terminal's output as it came.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::index::{self, Index, Log};

const FORMAT: &str = "handler-transcript 1";
pub(super) const HEADER_SIZE: u64 = 128;

#[derive(Clone, Copy)]
struct Header {
    /// Ties the index to this file.
    id: u64,
    /// The offset that the first byte would have if no output had been lost since. It may have wrapped.
    start: u64,
    /// The offset from which no output has been lost, so that subscribers can be served.
    whole_from: u64,
    first_line: u64,
}

impl Header {
    fn encode(&self) -> String {
        let Self { id, start, whole_from, first_line } = self;
        let line = format!("{FORMAT} id={id:016x} start={start:016x} whole={whole_from:016x} line={first_line:016x}");
        format!("{line:<0$}\n", HEADER_SIZE as usize - 1)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = str::from_utf8(bytes).ok()?.strip_prefix(FORMAT)?.strip_prefix(' ')?.split_whitespace();
        let mut field = |name| u64::from_str_radix(fields.next()?.strip_prefix(name)?, 16).ok();
        let (id, start, whole_from, first_line) = (field("id=")?, field("start=")?, field("whole=")?, field("line=")?);
        // No real count comes near this, so larger ones are damage, and sums of smaller ones cannot overflow.
        let is_sound = [whole_from, whole_from.wrapping_sub(start), first_line].iter().all(|count| *count < 1 << 63);
        is_sound.then_some(Self { id, start, whole_from, first_line })
    }
}

pub(super) struct Segment {
    path: PathBuf,
    header: Header,
    log: Log,
    index: Index,
}

impl Segment {
    pub(super) fn open(folder: &Path, name: &str) -> io::Result<Option<Self>> {
        let path = folder.join(name).with_extension("log");
        let file = match File::options().read(true).write(true).open(&path) {
            Err(why) if why.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened?,
        };
        let mut bytes = [0; HEADER_SIZE as usize];
        let header = file.read_exact_at(&mut bytes, 0).ok().and_then(|()| Header::decode(&bytes)).ok_or_else(|| {
            io::Error::other(format!("{} is damaged or in a newer format; clear it to start afresh", path.display()))
        })?;
        let index = Index::new(path.with_extension("index"));
        let mut segment = Self { path, header, log: Log { file, id: header.id, len: 0 }, index };
        segment.refresh()?;
        Ok(Some(segment))
    }

    pub(super) fn create(folder: &Path, name: &str, start: u64, first_line: u64) -> io::Result<Self> {
        let id = u64::from_ne_bytes(handler_sandbox::random_bytes());
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(Header { id, start, whole_from: start, first_line }.encode().as_bytes())?;
        file.persist(folder.join(name).with_extension("log"))?;
        Self::open(folder, name)?.ok_or_else(|| io::ErrorKind::NotFound.into())
    }

    pub(super) fn remove(folder: &Path, name: &str) -> io::Result<()> {
        ["log", "index"].into_iter().try_for_each(|kind| {
            match fs::remove_file(folder.join(name).with_extension(kind)) {
                Err(why) if why.kind() == io::ErrorKind::NotFound => Ok(()),
                removed => removed,
            }
        })
    }

    pub(super) fn rename(&mut self, name: &str) -> io::Result<()> {
        let path = self.path.with_file_name(name).with_extension("log");
        fs::rename(&self.path, &path)?;
        self.index.rename(path.with_extension("index"));
        self.path = path;
        Ok(())
    }

    /// Learns the file's size, in case somebody else has changed it.
    pub(super) fn refresh(&mut self) -> io::Result<()> {
        self.log.len = self.log.file.metadata()?.len().saturating_sub(HEADER_SIZE);
        Ok(())
    }

    pub(super) fn len(&self) -> u64 {
        self.log.len
    }

    pub(super) fn end(&self) -> u64 {
        self.header.start.wrapping_add(self.log.len)
    }

    pub(super) fn first_line(&self) -> u64 {
        self.header.first_line
    }

    pub(super) fn ends_mid_line(&self) -> io::Result<bool> {
        let mut last = [b'\n'];
        if self.log.len > 0 {
            self.log.read(&mut last, self.log.len - 1)?;
        }
        Ok(last != [b'\n'])
    }

    /// Appends all of the bytes, or none.
    pub(super) fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        let end = HEADER_SIZE + self.log.len;
        self.log.file.write_all_at(bytes, end).inspect_err(|_| drop(self.log.file.set_len(end)))?;
        self.log.len += bytes.len() as u64;
        self.index.keep_up(&self.log);
        Ok(())
    }

    /// Appends a note that has no offsets, and makes `end` the offset of what comes next.
    pub(super) fn append_and_realign(&mut self, note: &[u8], end: u64) -> io::Result<()> {
        self.append(note)?;
        let header = Header { start: end.wrapping_sub(self.log.len), whole_from: end, ..self.header };
        self.log.file.write_all_at(header.encode().as_bytes(), 0)?;
        self.header = header;
        Ok(())
    }

    /// The first bytes at or after `offset`, if this file has any.
    pub(super) fn read(&self, offset: u64, limit: usize) -> io::Result<Option<(u64, Vec<u8>)>> {
        let offset = offset.max(self.header.whole_from);
        let position = offset.wrapping_sub(self.header.start);
        if offset >= self.end() || position >= self.log.len {
            return Ok(None);
        }
        let mut bytes = vec![0; (self.log.len - position).min(limit as u64) as usize];
        self.log.read(&mut bytes, position)?;
        Ok(Some((offset, bytes)))
    }

    /// The number of the line after this file's last.
    pub(super) fn total(&mut self) -> io::Result<u64> {
        let last = self.index.find(&self.log, u64::MAX);
        let mut total = self.header.first_line + last.line;
        index::scan(&self.log, last.offset, |line, _| {
            total += u64::from(!index::is_blank(line));
            true
        })?;
        Ok(total)
    }

    /// Gives each line from number `from` on, for as long as `take` wants more.
    pub(super) fn lines_from(&mut self, from: u64, mut take: impl FnMut(String) -> bool) -> io::Result<()> {
        let mut wanted = from.saturating_sub(self.header.first_line);
        let mut searched_at = None;
        loop {
            let mut at = self.index.find(&self.log, wanted);
            // A long stretch of blank lines is crossed by the index, unless that has just led here.
            let may_search = searched_at.replace(at.offset) != Some(at.offset);
            let (mut last_found, mut search_again) = (at.offset, false);
            index::scan(&self.log, at.offset, |line, next| {
                if index::is_blank(line) {
                    search_again = may_search && next.is_some_and(|next| next - last_found > 4 * index::STRIDE);
                    return !search_again;
                }
                last_found = next.unwrap_or(last_found);
                at.line += 1;
                at.line <= wanted || {
                    wanted += 1;
                    take(crate::session::text::plain_line(line).into_owned())
                }
            })?;
            if !search_again {
                return Ok(());
            }
        }
    }
}
