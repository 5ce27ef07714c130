//! Append-only log files that are trimmed at the front.

use std::{
    fs::{File, OpenOptions},
    io,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::Path,
};

/// Opens a log for appending, private to its user.
pub fn open(path: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(path)
}

/// How many bytes were trimmed from the front of a file, and how.
pub enum Cut {
    /// The bytes were removed, and the rest has moved to the front.
    Removed(u64),
    /// The bytes became a hole that takes no space and reads as zeros. The rest keeps its offsets.
    HolePunched(u64),
}

/// Frees about the first `length` bytes of a file, without losing concurrent appends. On a file
/// system that can neither collapse a range nor punch a hole, it empties the file.
pub fn cut_front(file: &File, length: u64) -> io::Result<Cut> {
    use rustix::fs::{FallocateFlags as How, fallocate};
    let meta = file.metadata()?;
    let blocks = length - length % meta.blksize().clamp(1, 16 << 10);
    if fallocate(file, How::COLLAPSE_RANGE, 0, blocks).is_ok() {
        return Ok(Cut::Removed(blocks));
    }
    match fallocate(file, How::PUNCH_HOLE | How::KEEP_SIZE, 0, blocks) {
        Ok(()) => Ok(Cut::HolePunched(blocks)),
        Err(rustix::io::Errno::OPNOTSUPP | rustix::io::Errno::NOSPC) => {
            file.set_len(0).map(|()| Cut::Removed(meta.len()))
        }
        Err(error) => Err(error.into()),
    }
}
