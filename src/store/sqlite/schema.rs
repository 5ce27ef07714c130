//! The file's tables, its format version, and how a connection is set up.

use std::{
    fs::{self, File},
    io,
    path::Path,
    time::Duration,
};

use rusqlite::{Connection, OpenFlags};

use super::FILE;
use crate::store::{Result, StoreError};

const FORMAT: i64 = 1;

/// A row with no value is a tombstone. `floor` is the newest revision whose tombstones may be gone.
const TABLES: &str = "
    CREATE TABLE clock (revision INTEGER NOT NULL, floor INTEGER NOT NULL);
    INSERT INTO clock VALUES (0, 0);
    CREATE TABLE items (key TEXT PRIMARY KEY NOT NULL, revision INTEGER NOT NULL, lease TEXT, value BLOB);
    CREATE INDEX by_revision ON items (revision);
    CREATE INDEX by_lease ON items (lease) WHERE lease IS NOT NULL;
";

/// Pauses of a millisecond on average, so about half a minute in all.
const BUSY_TRIES: i32 = 30_000;

/// Connects to the file, after making it or checking its format.
pub fn open(path: &Path) -> Result<Connection> {
    match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => create(path)?,
        // SQLite would take an empty file for a new store, and discard its log.
        Ok(meta) if meta.len() == 0 => return Err(damaged("it is empty")),
        Err(error) => return Err(error.into()),
        Ok(_) => {}
    }
    let db = connect(path)?;
    match db.pragma_query_value(None, "user_version", |row| row.get(0))? {
        FORMAT => Ok(db),
        found if found > FORMAT => Err(StoreError::Newer { found, known: FORMAT }),
        _ => Err(damaged("it is no trueup store")),
    }
}

fn damaged(cause: &str) -> StoreError {
    StoreError::Failed(format!(
        "{FILE} is damaged ({cause}) and was left as it is; restore it from a copy"
    ))
}

pub fn connect(path: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let mut db = Connection::open_with_flags(path, flags)?;
    // SQLite's own handler sleeps ever longer, which starves the oldest of many writers.
    db.busy_handler(Some(|tries| {
        std::thread::sleep(Duration::from_micros(fastrand::u64(200..1800)));
        tries < BUSY_TRIES
    }))?;
    db.execute_batch("PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8388608;")?;
    Ok(db)
}

/// Builds the file aside and links it into place, so nobody ever opens half a store.
fn create(path: &Path) -> Result<()> {
    let folder = path.parent().unwrap_or(path);
    let staged = tempfile::NamedTempFile::new_in(folder)?;
    let db = connect(staged.path())?;
    db.execute_batch(&format!(
        "BEGIN; {TABLES} PRAGMA user_version = {FORMAT}; COMMIT; PRAGMA journal_mode = WAL;"
    ))?;
    db.close().map_err(|(_, error)| error)?;
    match staged.persist_noclobber(path) {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error.into()),
        _ => Ok(File::open(folder)?.sync_all()?),
    }
}
