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
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    make_folders(folder)?;
    let staged = Staged::write(path, content, mode, None)?;
    staged.file.sync_all()?;
    staged.put_in_place()?;
    sync_folder(folder)
}

/// A file's new content, in a temporary file next to it. Dropping it removes the temporary file.
pub struct Staged<'a> {
    file: File,
    path: &'a Path,
    /// The temporary path, until the file is renamed into place.
    staging: Option<PathBuf>,
}

impl<'a> Staged<'a> {
    /// Writes the temporary file. The folder must exist.
    pub fn write(
        path: &'a Path,
        content: &[u8],
        mode: Option<u32>,
        owner: Option<(u32, u32)>,
    ) -> io::Result<Self> {
        let old = fs::symlink_metadata(path).ok().filter(fs::Metadata::is_file);
        let mode = mode.or(old.as_ref().map(mode_of)).unwrap_or(0o644);
        let staging = staging(path);
        let create = || OpenOptions::new().write(true).create_new(true).mode(0o600).open(&staging);
        let file = match create() {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                remove_if_there(&staging).and_then(|_| create())?
            }
            created => created?,
        };
        let mut staged = Self { file, path, staging: Some(staging) };
        staged.file.write_all(content)?;
        if let Some((uid, gid)) = owner {
            fchown(&staged.file, Some(uid), Some(gid))?;
        } else if let Some(old) = &old {
            let _ = fchown(&staged.file, Some(old.uid()), Some(old.gid()));
        }
        staged.file.set_permissions(Permissions::from_mode(mode))?;
        Ok(staged)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Renames the file into place. The file must have been synced; the rename is durable once the
    /// folder is synced.
    pub fn put_in_place(mut self) -> io::Result<()> {
        self.staging.iter().try_for_each(|staging| fs::rename(staging, self.path))?;
        self.staging = None;
        Ok(())
    }
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        let _ = self.staging.take().map(fs::remove_file);
    }
}

pub fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Removes the temporary files that an interrupted write left next to `path`.
pub fn clear_staging(path: &Path) -> io::Result<()> {
    remove_if_there(&trial_path(path)).and(remove_if_there(&staging(path))).map(drop)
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

/// Returns the path at which new content for `path` is checked. It keeps the end of the name, from
/// which some programs tell the format.
pub fn trial_path(path: &Path) -> PathBuf {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let end = &name[name.ceil_char_boundary(name.len().saturating_sub(100))..];
    let mut trial = staging(path).into_os_string();
    trial.push(format!("-{end}"));
    trial.into()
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

/// Durably writes a file that only its owner can read. The temporary file is unique, so several
/// processes may write at once. Without `overwrite`, the first one wins.
pub fn create_private(path: &Path, text: &str, overwrite: bool) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut staged = tempfile::NamedTempFile::new_in(folder)?;
    staged.write_all(text.as_bytes())?;
    staged.as_file().sync_all()?;
    match if overwrite { staged.persist(path) } else { staged.persist_noclobber(path) } {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => sync_folder(folder),
    }
}
