//! A little room held back on the disk. SQLite needs some even to read, and a full disk is when an
//! operator most wants to look and to export.

use std::{fs, path::Path};

const FILE: &str = "reserve";
const SIZE: usize = 128 << 10;

/// Takes the room only where as much again is left over.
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

/// Whether there was any to give.
pub fn release(folder: &Path) -> bool {
    fs::remove_file(folder.join(FILE)).is_ok()
}
