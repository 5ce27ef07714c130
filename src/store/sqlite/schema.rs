//! The file's tables, its format version, and how a connection is set up.

use std::{fs, io, path::Path, time::Duration};

use rusqlite::{Connection, OpenFlags, config::DbConfig};

use super::{FILE, reader, revision_file};
use crate::{
    model::Revision,
    os::files,
    store::{Result, StoreError, keys::FORMAT},
};

/// A row with no value is a tombstone. `floor` is the newest revision whose tombstones may have
/// been deleted.
const TABLES: &str = "
    CREATE TABLE clock (revision INTEGER NOT NULL, floor INTEGER NOT NULL);
    CREATE TABLE items (key TEXT PRIMARY KEY NOT NULL, revision INTEGER NOT NULL, lease TEXT, value BLOB);
    CREATE INDEX by_revision ON items (revision);
    CREATE INDEX by_lease ON items (lease) WHERE lease IS NOT NULL;
";

/// Retries are a millisecond apart on average, so this is about half a minute in all.
const BUSY_TRIES: i32 = 30_000;

/// Connects to the file, after creating it or checking its format. The store is known to have
/// `reached` a revision, so a file that is behind that, or missing, has lost data.
pub fn open(path: &Path, reached: Revision) -> Result<Connection> {
    let damaged = |cause: &str| Err(StoreError::Damaged(format!("{FILE} {cause}")));
    // Check for the write-ahead log first, because it is created after the file.
    let has_log = path.with_extension("db-wal").exists();
    match fs::metadata(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error.into()),
        Err(_) if has_log || reached > Revision(0) => return damaged("is missing"),
        Err(_) => create(path, Revision(0))?,
        // SQLite would treat an empty file as a new store, and discard its log.
        Ok(meta) if meta.len() == 0 => return damaged("is empty"),
        Ok(_) => {}
    }
    let db = connect(path)?;
    // Closing a store that is refused must not checkpoint its log into it.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    match db.pragma_query_value(None, "user_version", |row| row.get(0))? {
        1..=FORMAT => {}
        found if found > FORMAT => return Err(StoreError::Newer { found, known: FORMAT }),
        _ => return damaged("is not a trueup store"),
    }
    let revision = reader::clock(&db)?.revision;
    if revision < reached {
        return damaged(&format!(
            "ends at revision {revision}, but had reached {reached}; if you restored an older copy on purpose, remove {} next to it",
            revision_file::FILE
        ));
    }
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false)?;
    Ok(db)
}

pub fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut db = Connection::open_with_flags(path, flags)?;
    wait_when_busy(&mut db)?;
    db.execute_batch("PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8388608; PRAGMA secure_delete = FAST;")?;
    Ok(db)
}

pub fn raise_format(db: &Connection) -> rusqlite::Result<()> {
    let found: i64 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if found < FORMAT { db.pragma_update(None, "user_version", FORMAT) } else { Ok(()) }
}

/// Installs a busy handler with short random sleeps. SQLite's own sleeps ever longer, which starves
/// the oldest of many writers.
pub fn wait_when_busy(db: &mut Connection) -> rusqlite::Result<()> {
    db.busy_handler(Some(|tries| {
        std::thread::sleep(Duration::from_micros(fastrand::u64(200..1800)));
        tries < BUSY_TRIES
    }))
}

/// Builds the store in a temporary file and links it into place, so that no process ever opens an
/// incomplete one.
pub fn create(path: &Path, revision: Revision) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let staged = tempfile::NamedTempFile::new_in(folder)?;
    let db = connect(staged.path())?;
    let start = reader::number(revision);
    db.execute_batch(&format!(
        "BEGIN; {TABLES} INSERT INTO clock VALUES ({start}, {start});
         PRAGMA user_version = {FORMAT}; COMMIT; PRAGMA journal_mode = WAL;"
    ))?;
    db.close().map_err(|(_, error)| error)?;
    match staged.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error.into()),
        _ => Ok(files::sync_folder(folder)?),
    }
}
