//! Files that are appended to for ever, and cut at the front.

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

/// How many bytes have gone from the front of a file.
pub enum Cut {
    /// What follows has moved up.
    Removed(u64),
    /// They take no room and read as zeros, and what follows has stayed in place.
    Hollowed(u64),
}

/// Frees about the first `length` bytes of a file, and loses nothing that is appended meanwhile.
/// On a file system that can do neither, it empties the file.
pub fn cut_front(file: &File, length: u64) -> io::Result<Cut> {
    use rustix::fs::{FallocateFlags as How, fallocate};
    let meta = file.metadata()?;
    let blocks = length - length % meta.blksize().clamp(1, 16 << 10);
    if fallocate(file, How::COLLAPSE_RANGE, 0, blocks).is_ok() {
        return Ok(Cut::Removed(blocks));
    }
    match fallocate(file, How::PUNCH_HOLE | How::KEEP_SIZE, 0, blocks) {
        Ok(()) => Ok(Cut::Hollowed(blocks)),
        Err(rustix::io::Errno::OPNOTSUPP | rustix::io::Errno::NOSPC) => {
            file.set_len(0).map(|()| Cut::Removed(meta.len()))
        }
        Err(error) => Err(error.into()),
    }
}
