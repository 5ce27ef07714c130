//! A small reserve of disk space. SQLite needs some even to read, and a full disk is when an
//! operator most needs to inspect and export the state.

use std::{fs, path::Path};

const FILE: &str = "reserve";
const SIZE: usize = 128 << 10;

/// Creates the reserve, but only if the same amount of space remains free.
pub fn keep(folder: &Path) {
    let path = folder.join(FILE);
    let take = || {
        fs::write(&path, vec![0; 2 * SIZE])?;
        fs::OpenOptions::new().write(true).open(&path)?.set_len(SIZE as u64)
    };
    if !path.exists() && take().is_err() {
        release(folder);
    }
}

/// Frees the reserve, and returns whether there was one.
pub fn release(folder: &Path) -> bool {
    fs::remove_file(folder.join(FILE)).is_ok()
}
