//! Leases as locked files: a lease ends as soon as its holder exits, with no time-to-live to wait
//! for.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use parking_lot::Mutex;
use rusqlite::{Connection, OptionalExtension};

use crate::{
    model::Id,
    os::{
        clock,
        lock::{self, Lock},
    },
    store::Result,
};

pub struct Leases {
    folder: PathBuf,
    held: Mutex<HashMap<Id, Lock>>,
}

impl Leases {
    /// Opens the lease folder, and removes the files of holders that died.
    pub fn open(folder: PathBuf) -> io::Result<Self> {
        fs::create_dir_all(&folder)?;
        for file in fs::read_dir(&folder)? {
            let file = file?;
            // A recent file may be one that its creator is just about to lock.
            let age = file
                .metadata()
                .and_then(|meta| meta.modified())
                .ok()
                .and_then(|made| made.elapsed().ok());
            if age.is_some_and(|age| age > Duration::from_mins(1)) {
                lock::is_held_else_remove(&file.path())?;
            }
        }
        Ok(Self { folder, held: Mutex::default() })
    }

    pub fn any_held(folder: &Path) -> io::Result<bool> {
        let mut files = fs::read_dir(folder).into_iter().flatten();
        files.try_fold(false, |any, file| Ok(any || lock::is_held(&file?.path())?))
    }

    fn path(&self, lease: Id) -> PathBuf {
        self.folder.join(lease.to_string())
    }

    pub fn grant(&self) -> io::Result<Id> {
        let lease = clock::fresh_id();
        let lock = Lock::acquire(&self.path(lease))?.ok_or(io::ErrorKind::AlreadyExists)?;
        self.held.lock().insert(lease, lock);
        Ok(lease)
    }

    pub fn release(&self, lease: Id) {
        let _ = fs::remove_file(self.path(lease));
        self.held.lock().remove(&lease);
    }

    pub fn release_all(&self) {
        self.held.lock().clear();
    }

    /// Whether the lease is alive. If its lock cannot be checked it counts as alive, so that no
    /// claim is lost by mistake.
    pub fn is_alive(&self, lease: Id) -> bool {
        if let Some(lock) = self.held.lock().get(&lease) {
            return lock.is_in_place();
        }
        lock::is_held_else_remove(&self.path(lease)).unwrap_or(true)
    }

    /// Returns the leases that have ended and still have keys.
    pub fn dead(&self, db: &Connection) -> Result<Vec<Id>> {
        let mut next =
            db.prepare_cached("SELECT lease FROM items WHERE lease > ?1 ORDER BY lease LIMIT 1")?;
        let (mut dead, mut last) = (Vec::new(), String::new());
        while let Some(name) = next.query_row([&last], |row| row.get::<_, String>(0)).optional()? {
            dead.extend(name.parse().ok().filter(|&lease| !self.is_alive(lease)));
            last = name;
        }
        Ok(dead)
    }
}
