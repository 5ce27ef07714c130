//! File locks, which the kernel releases as soon as their holder dies.

use std::{
    fs::{File, TryLockError},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use super::files;

/// An exclusive file lock, held until it is dropped.
#[derive(Debug)]
pub struct Lock(File, PathBuf);

fn taken(attempt: Result<(), TryLockError>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

impl Lock {
    /// Takes the lock, or returns `None` if another process holds it. Holders lock exclusively and
    /// checks take a shared lock, so a check is never mistaken for a holder.
    pub fn acquire(path: &Path) -> io::Result<Option<Self>> {
        loop {
            let file = files::open_private(path)?;
            if taken(file.try_lock())? {
                let lock = Self(file, path.to_owned());
                if lock.is_in_place() {
                    return Ok(Some(lock));
                }
            } else if taken(file.try_lock_shared())? {
                file.unlock()?;
                std::thread::sleep(Duration::from_micros(fastrand::u64(100..1000)));
            } else {
                return Ok(None);
            }
        }
    }

    /// Returns false once the file has been removed or moved, after which the lock no longer
    /// excludes anyone.
    pub fn is_in_place(&self) -> bool {
        let [held, named] =
            [self.0.metadata(), self.1.metadata()].map(|meta| meta.map(|meta| meta.ino()).ok());
        held.is_some() && held == named
    }

    /// Writes a note into the file that tells other processes who holds the lock.
    pub fn sign(&self, note: &[u8]) -> io::Result<()> {
        self.0.set_len(0)?;
        self.0.write_all_at(note, 0)
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough while a child between fork and exec has a copy of the descriptor.
        let _ = self.0.unlock();
    }
}

pub fn is_held(path: &Path) -> io::Result<bool> {
    look(path, || Ok(()))
}

/// Like [`is_held`], but also removes the file if the lock is not held.
pub fn is_held_else_remove(path: &Path) -> io::Result<bool> {
    look(path, || super::files::remove_if_there(path).map(drop))
}

fn look(path: &Path, when_free: impl FnOnce() -> io::Result<()>) -> io::Result<bool> {
    let file = match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(false),
        opened => opened?,
    };
    let _no_suspend = super::suspend::defer();
    if !taken(file.try_lock_shared())? {
        return Ok(true);
    }
    let _looking = Lock(file, path.to_owned());
    when_free().map(|()| false)
}
