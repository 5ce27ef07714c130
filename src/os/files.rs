//! Atomic, durable file writes and removals: a crash leaves either the old file or the new one,
//! complete.

use std::{
    fs::{self, File, OpenOptions, Permissions},
    io::{self, Write},
    os::unix::{
        ffi::OsStrExt,
        fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown},
    },
    path::{Path, PathBuf},
};

use crate::model::Hash;

/// Writes `content` to `path`, and syncs it before returning. A replaced file keeps its owner if
/// this user may set it, and its mode unless one is given.
pub fn write_durably(path: &Path, content: &[u8], mode: Option<u32>) -> io::Result<()> {
    replace(path, content, mode)?;
    path.parent().map_or(Ok(()), sync_folder)
}

/// Like [`write_durably`], but leaves syncing the folder to the caller.
pub fn replace(path: &Path, content: &[u8], mode: Option<u32>) -> io::Result<()> {
    make_folders(path.parent().ok_or(io::ErrorKind::InvalidInput)?)?;
    let old = fs::symlink_metadata(path).ok().filter(fs::Metadata::is_file);
    let mode = mode.or(old.as_ref().map(mode_of)).unwrap_or(0o644);
    let staging = staging(path);
    let create = || OpenOptions::new().write(true).create_new(true).mode(0o600).open(&staging);
    let mut file = match create() {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            remove_if_there(&staging).and_then(|_| create())?
        }
        created => created?,
    };
    let mut write = || {
        file.write_all(content)?;
        if let Some(old) = &old {
            let _ = fchown(&file, Some(old.uid()), Some(old.gid()));
        }
        file.set_permissions(Permissions::from_mode(mode))?;
        file.sync_all()?;
        fs::rename(&staging, path)
    };
    write().inspect_err(|_| _ = fs::remove_file(&staging))
}

pub fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Removes the temporary file that an interrupted write left next to `path`.
pub fn clear_staging(path: &Path) -> io::Result<()> {
    remove_if_there(&staging(path)).map(drop)
}

pub fn remove_durably(path: &Path) -> io::Result<()> {
    clear_staging(path)?;
    match (remove_if_there(path)?, path.parent()) {
        (true, Some(parent)) => sync_folder(parent),
        _ => Ok(()),
    }
}

/// Removes the file if it exists, and returns whether it did.
pub fn remove_if_there(path: &Path) -> io::Result<bool> {
    match fs::remove_file(path) {
        Ok(()) => Ok(true),
        Err(error) if is_missing(&error) => Ok(false),
        Err(error) => Err(error),
    }
}

pub fn is_missing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory)
}

pub fn mode_of(meta: &fs::Metadata) -> u32 {
    meta.mode() & 0o7777
}

/// Returns the temporary path for `path`. It is always the same, so the next write or removal
/// cleans up after a crash.
fn staging(path: &Path) -> PathBuf {
    let name = Hash::of_bytes(path.file_name().unwrap_or_default().as_bytes());
    path.with_file_name(format!(".trueup-{name:.16}"))
}

pub fn make_folders(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.exists()) else { return Ok(()) };
    make_folders(parent)?;
    fs::create_dir_all(path)?;
    sync_folder(parent)
}

/// Opens a file for writing, without truncating it. A new file is accessible only to its owner.
pub fn open_private(path: &Path) -> io::Result<File> {
    OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)
}
