//! A handler that is a folder.

use std::io::{self, Read};
use std::path::Path;

use cap_std::fs::{Dir, OpenOptions, OpenOptionsExt};
use rustix::fs::OFlags;

use super::{MAX_FILE, Request};
use crate::error::size;
use crate::{Error, ErrorKind, Language, Remedy};

const STEM: &str = "handler";
const MAX_MANIFEST: u64 = 16 << 20;

impl Request {
    /// Reads a handler that is a folder: its `handler.*` file, and its manifest and lock file. The call may read the
    /// folder, and imports its modules as they are when it runs.
    ///
    /// A language chooses among several such files. None of them may be a link that leads out of the folder.
    pub fn from_folder(folder: impl AsRef<Path>, language: Option<Language>) -> Result<Self, Error> {
        let given = folder.as_ref();
        let unreadable = |kind, path: &Path, why: io::Error| {
            Error::new(kind, format!("cannot read {}: {why}", path.display())).caused_by(&why)
        };
        // Without links, so that the call keeps to one version when a deployment moves a link.
        let opened = given.canonicalize().and_then(|real| Ok((open(&real)?, real)));
        let (root, folder) = opened.map_err(|why| unreadable(ErrorKind::InvalidRequest, given, why))?;
        let (name, language) = find_handler(&root, given, language)?;
        let source = read(&root, &name, MAX_FILE);
        let source = source.map_err(|why| unreadable(ErrorKind::InvalidRequest, &given.join(&name), why))?;

        let mut request = Self::new(language, source).path(folder.join(name));
        if let Some(rules) = language.interpreter().map(|interpreter| &interpreter.packages.manifest) {
            let is_there = |name: &&&str| root.symlink_metadata(name).is_ok();
            for name in rules.files.iter().filter(is_there) {
                let contents = read(&root, name, MAX_MANIFEST);
                let contents = contents.map_err(|why| unreadable(ErrorKind::Dependency, name.as_ref(), why))?;
                request.manifest_files.0.push((name, contents.into()));
            }
            let foreign = rules.foreign_locks.iter().filter(is_there);
            request.manifest_files.0.extend(foreign.map(|name| (*name, bytes::Bytes::new())));
        }
        request.folder = Some(folder);
        Ok(request)
    }
}

fn open(folder: &Path) -> io::Result<Dir> {
    Dir::open_ambient_dir(folder, cap_std::ambient_authority())
}

fn find_handler(root: &Dir, folder: &Path, wanted: Option<Language>) -> Result<(String, Language), Error> {
    let languages = Language::ALL.into_iter().filter(|language| wanted.is_none_or(|wanted| wanted == *language));
    let candidates = Vec::from_iter(languages.flat_map(|language| {
        language.description().extensions.iter().map(move |extension| (format!("{STEM}.{extension}"), language))
    }));
    let mut found = candidates.iter().filter(|(name, _)| root.symlink_metadata(name).is_ok());
    let folder = folder.display();
    match (found.next(), found.next()) {
        (Some(only), None) => Ok(only.clone()),
        (Some((one, language)), Some((other, other_language))) => {
            let choice = (language != other_language).then_some(Remedy::NameLanguage);
            Err(Error::invalid_request(format!("the handler in {folder} could be {one} or {other}"))
                .with_remedies([Remedy::advice("rename one of them")].into_iter().chain(choice)))
        }
        (None, _) => {
            let names = Vec::from_iter(candidates.iter().map(|(name, _)| name.as_str())).join(", ");
            Err(Error::invalid_request(format!("the folder {folder} has no {STEM}.* file"))
                .with_hint(format!("it needs one of these: {names}")))
        }
    }
}

fn read(root: &Dir, name: &str, limit: u64) -> io::Result<Vec<u8>> {
    // Non-blocking, in case it is a FIFO.
    let file = root.open_with(name, OpenOptions::new().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32))?;
    let metadata = file.metadata()?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    if metadata.len() > limit {
        return Err(io::Error::other(format!("it is larger than {}", size(limit))));
    }
    let mut contents = Vec::with_capacity(metadata.len() as usize);
    file.take(limit).read_to_end(&mut contents)?;
    Ok(contents)
}
