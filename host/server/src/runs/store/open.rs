//! Opens the database for this process alone, and checks its format.

use std::fs::{DirBuilder, OpenOptions, Permissions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::Duration;

use handler_host::Error;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags};

use super::tables::{SCHEMA, VERSION};
use super::{OWN_FOLDER, unopened};

const FILE: &str = "runs.db";
/// Locks the file until the process ends, and keeps the log's index in memory, which needs no room on a full disk. See
/// <https://sqlite.org/vfs.html>. The lock is lost if this process opens and closes the file in any other way.
const ONE_PROCESS: &str = "unix-excl";

/// The connection that writes, and the one that reads.
pub(super) fn connections(folder: &Path) -> Result<(Connection, Connection), Error> {
    let path = folder.join(FILE);
    create(folder, &path)
        .map_err(|why| unopened(format!("cannot open {}: {why}", path.display())).with_hint(OWN_FOLDER))?;
    let failed = |why: rusqlite::Error| match why.sqlite_error_code() {
        Some(ErrorCode::DatabaseBusy) => {
            unopened(format!("another server or program is using {}", path.display())).with_hint(OWN_FOLDER)
        }
        _ => unopened(format!("cannot open {}: {why}", path.display())),
    };
    let writing = connect(&path).map_err(failed)?;
    let version: i64 = writing.pragma_query_value(None, "user_version", |row| row.get(0)).map_err(failed)?;
    if version != 0 && version != VERSION {
        let message = format!("{} has version {version}, and this release reads version {VERSION}", path.display());
        return Err(unopened(message).with_hint("the operator can use the release that wrote it, or move it away"));
    }
    if version == 0 {
        writing.execute_batch("PRAGMA auto_vacuum = INCREMENTAL").map_err(failed)?;
    }
    let settings = "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8388608";
    writing.execute_batch(settings).map_err(failed)?;
    if version == 0 {
        writing.execute_batch(&format!("BEGIN; {SCHEMA} PRAGMA user_version = {VERSION}; COMMIT")).map_err(failed)?;
    }
    Ok((writing, connect(&path).map_err(failed)?))
}

/// SQLite gives its log the mode of this file.
fn create(folder: &Path, path: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let file = OpenOptions::new().create(true).append(true).mode(0o600).open(path)?;
    if file.metadata()?.permissions().mode() & 0o077 != 0 {
        file.set_permissions(Permissions::from_mode(0o600))?;
    }
    Ok(())
}

fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let db = Connection::open_with_flags_and_vfs(path, flags, ONE_PROCESS)?;
    // Long enough for a server that was just killed to let go.
    db.busy_timeout(Duration::from_millis(500))?;
    db.set_prepared_statement_cache_capacity(32);
    // Otherwise SQLite plans a statement again for each new value of its parameters.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    db.execute_batch("PRAGMA temp_store = MEMORY")?;
    Ok(db)
}
