//! The service `filesystem.Filesystem`, apart from its watches.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use axum::body::Bytes;
use axum::routing::post;
use axum::{Extension, Router};
use handler_host::Error;
use handler_host::session::{FileEntry, FileKind};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::failure::Failure;
use super::registry::Live;
use super::{Answer, ok, parse};
use crate::sidecar::sized;

/// The end of the year 9999, past which RFC 3339 has no dates.
const LAST_SECOND: Duration = Duration::from_secs(253_402_300_799);

pub(super) fn routes() -> Router {
    Router::new()
        .route("/filesystem.Filesystem/Stat", post(stat))
        .route("/filesystem.Filesystem/ListDir", post(list))
        .route("/filesystem.Filesystem/MakeDir", post(make_folder))
        .route("/filesystem.Filesystem/Move", post(rename))
        .route("/filesystem.Filesystem/Remove", post(remove))
}

/// A request about one path. Connect leaves out a member that is empty, false or 0.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct About {
    pub(super) path: String,
    depth: u32,
    pub(super) recursive: bool,
}

#[derive(Deserialize)]
struct Move {
    source: String,
    destination: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    name: String,
    r#type: &'static str,
    path: String,
    size: String,
    mode: u32,
    permissions: String,
    owner: String,
    group: String,
    modified_time: String,
    is_symlink: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    symlink_target: Option<String>,
}

#[derive(Serialize)]
struct Listing {
    entries: Vec<Entry>,
}

pub(super) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into()
}

impl From<FileEntry> for Entry {
    fn from(FileEntry { path, kind, link, size, mode, user, group, modified, .. }: FileEntry) -> Self {
        let (r#type, letter) = match (kind, &link) {
            (FileKind::Folder, None) => ("FILE_TYPE_DIRECTORY", 'd'),
            (FileKind::Folder, Some(_)) => ("FILE_TYPE_DIRECTORY", 'L'),
            (FileKind::File, Some(_)) => ("FILE_TYPE_FILE", 'L'),
            (_, Some(_)) => ("FILE_TYPE_SYMLINK", 'L'),
            (_, None) => ("FILE_TYPE_FILE", '-'),
        };
        let rights = "rwxrwxrwx".char_indices().map(|(at, right)| if mode & (0o400 >> at) == 0 { '-' } else { right });
        let named = |id: u32, own: u32| if id == own { "user".to_owned() } else { id.to_string() };
        let modified = modified.clamp(UNIX_EPOCH, UNIX_EPOCH + LAST_SECOND);
        Self {
            name: name_of(&path),
            r#type,
            path: path.to_string_lossy().into(),
            size: size.to_string(),
            mode,
            permissions: [letter].into_iter().chain(rights).collect(),
            owner: named(user, rustix::process::geteuid().as_raw()),
            group: named(group, rustix::process::getegid().as_raw()),
            modified_time: humantime::format_rfc3339_micros(modified).to_string(),
            is_symlink: link.is_some(),
            symlink_target: link.map(|target| target.to_string_lossy().into()),
        }
    }
}

fn has_type(error: &Error, name: &str) -> bool {
    error.type_name.as_deref() == Some(name)
}

async fn describe(live: &Live, path: &str) -> Answer {
    match live.sandbox.stat(path).await {
        Ok(entry) => ok(&json!({"entry": Entry::from(entry)})),
        // Nothing exists beneath a file.
        Err(error) if has_type(&error, "NotADirectory") => Err(Failure::not_found(error.message)),
        Err(error) => Err(error.into()),
    }
}

async fn stat(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    describe(&live, &parse::<About>(body).await?.path).await
}

async fn list(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    let About { path, depth, .. } = parse(body).await?;
    let found = live.sandbox.list(&path, depth.max(1)).await?;
    sized(found.len() * 256, || ok(&Listing { entries: found.into_iter().map(Entry::from).collect() })).await
}

async fn make_folder(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    let About { path, .. } = parse(body).await?;
    match live.sandbox.make_folder(&path).await {
        Ok(()) => describe(&live, &path).await,
        // The SDKs take `already_exists` to mean that the folder is there.
        Err(error) if has_type(&error, "AlreadyExists") => match live.sandbox.stat(&path).await?.kind {
            FileKind::Folder => Err(error.into()),
            _ => Err(Failure::invalid(format!("{}, and it is not a folder", error.message))),
        },
        Err(error) => Err(error.into()),
    }
}

async fn rename(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    let Move { source, destination } = parse(body).await?;
    live.sandbox.rename(&source, &destination).await?;
    describe(&live, &destination).await
}

async fn remove(live: Extension<Arc<Live>>, body: Bytes) -> Answer {
    let About { path, .. } = parse(body).await?;
    if path.is_empty() {
        return Err(Failure::invalid("the path to remove is empty"));
    }
    match live.sandbox.remove(&path).await {
        Err(error) if !has_type(&error, "NotFound") => Err(error.into()),
        _ => ok(&json!({})),
    }
}
