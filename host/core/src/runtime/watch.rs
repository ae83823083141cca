//! Notices when anything changes in a handler's folder, at a cost for each call that does not grow with the folder.

use std::collections::HashMap;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

use crate::lock;
use crate::policy::granted::GrantedPath;

/// Past this many, all are forgotten and looked at again.
const MAX_FOLDERS: usize = 1024;
/// Watches are limited for each user, and other programs need them too.
const MAX_WATCHES: usize = 8192;
/// What tools keep in a project, and nobody edits.
const NOT_WATCHED: [&str; 5] = [".git", ".venv", "venv", "node_modules", "__pycache__"];
const CHANGES: WatchFlags = WatchFlags::MODIFY
    .union(WatchFlags::ATTRIB)
    .union(WatchFlags::CREATE)
    .union(WatchFlags::DELETE)
    .union(WatchFlags::MOVE)
    .union(WatchFlags::DELETE_SELF);

/// One state of a folder. Calls get the same value for as long as nothing in the folder changes.
pub(crate) struct Snapshot {
    /// The names at its top without their extensions, joined by `/`.
    pub(crate) names: String,
}

impl PartialEq for Snapshot {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Snapshot {}

/// A folder's path, device and inode.
type Key = (PathBuf, (u64, u64));

#[derive(Default)]
pub(crate) struct Watcher(Mutex<State>);

#[derive(Default)]
struct State {
    inotify: Option<OwnedFd>,
    /// An entry goes at the folder's first change. It holds none if the folder cannot be watched.
    folders: HashMap<Key, Arc<OnceLock<Option<Arc<Snapshot>>>>>,
    /// The folders that each watch belongs to.
    owners: HashMap<i32, Vec<Key>>,
}

impl Watcher {
    /// A folder that cannot be watched counts as changed each time. This blocks.
    pub(crate) fn snapshot(&self, folder: &GrantedPath) -> Arc<Snapshot> {
        let key = (folder.real.clone(), folder.identity);
        let entry = {
            let mut state = lock(&self.0);
            state.forget_changed();
            if state.folders.len() >= MAX_FOLDERS || state.owners.len() >= MAX_WATCHES {
                *state = State::default();
            }
            state.folders.entry(key.clone()).or_default().clone()
        };
        let watched = entry.get_or_init(|| self.watch(&key).map(|()| list(&folder.real)));
        watched.clone().unwrap_or_else(|| list(&folder.real))
    }

    /// The lock is not held while the disk is read, which may be slow.
    fn watch(&self, key: &Key) -> Option<()> {
        let (mut pending, mut count) = (vec![key.0.clone()], 0);
        while let Some(folder) = pending.pop() {
            count += 1;
            (count <= MAX_WATCHES / 4).then(|| lock(&self.0).add(&folder, key))??;
            let inner = folder.read_dir().ok()?.flatten().filter(|entry| {
                entry.file_type().is_ok_and(|kind| kind.is_dir())
                    && !NOT_WATCHED.iter().any(|it| entry.file_name() == *it)
            });
            pending.extend(inner.map(|entry| entry.path()));
        }
        Some(())
    }
}

impl State {
    fn add(&mut self, folder: &Path, owner: &Key) -> Option<()> {
        if self.inotify.is_none() {
            self.inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok();
        }
        let flags = CHANGES | WatchFlags::ONLYDIR | WatchFlags::DONT_FOLLOW;
        let owners = self.owners.entry(inotify::add_watch(self.inotify.as_ref()?, folder, flags).ok()?).or_default();
        if !owners.contains(owner) {
            owners.push(owner.clone());
        }
        Some(())
    }

    fn forget_changed(&mut self) {
        let Some(inotify) = &self.inotify else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                self.folders.clear();
            }
            // Each owner adds its watches again at its next call.
            for owner in self.owners.get_mut(&event.wd()).into_iter().flat_map(|owners| owners.drain(..)) {
                self.folders.remove(&owner);
            }
            if event.events().contains(ReadFlags::IGNORED) {
                self.owners.remove(&event.wd());
            }
        }
    }
}

fn list(folder: &Path) -> Arc<Snapshot> {
    let names =
        folder.read_dir().into_iter().flatten().flatten().filter_map(|entry| entry.file_name().into_string().ok());
    let stems = names.filter_map(|name| Some(name.split('.').next()?.to_owned()));
    Arc::new(Snapshot { names: Vec::from_iter(stems).join("/") })
}
