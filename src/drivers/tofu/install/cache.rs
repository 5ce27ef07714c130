//! The user's cache of providers and their schemas, which all projects share. Everything in it is
//! named by a checksum, and can be deleted at any time.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use aws_lc_rs::digest::{Context, SHA256};
use tempfile::{NamedTempFile, TempDir};
use zip::ZipArchive;

use super::{
    Program,
    lock::{Checksum, Pin},
};
use crate::{model::Hash, os::user};

const PROGRAM_PREFIX: &str = "terraform-provider-";
const MAX_UNPACKED_BYTES: u128 = 8 << 30;

fn folder(name: &str) -> io::Result<PathBuf> {
    let root =
        user::cache_folder().ok_or_else(|| io::Error::other("set HOME or XDG_CACHE_HOME"))?;
    Ok(root.join(name))
}

fn made_folder(name: &str) -> io::Result<PathBuf> {
    let path = folder(name)?;
    fs::create_dir_all(&path).map(|()| path)
}

/// Returns the file for a program's schemas. A script has none, because it may start another
/// provider next time.
pub fn schemas(program: &Program) -> io::Result<PathBuf> {
    let mut start = [0; 2];
    File::open(&program.path)?.read_exact(&mut start)?;
    if start == *b"#!" {
        return Err(io::ErrorKind::Unsupported.into());
    }
    Ok(folder("schemas")?.join(&program.checksum))
}

/// Saves what can be worked out again, and so need not be saved.
pub fn keep(path: io::Result<PathBuf>, content: &[u8]) {
    let _ = path.and_then(|path| {
        let parent = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        fs::create_dir_all(parent)?;
        let mut staged = NamedTempFile::new_in(parent)?;
        io::Write::write_all(&mut staged, content)?;
        staged.as_file().sync_all()?;
        Ok(staged.persist(path)?)
    });
}

pub(super) fn download_file() -> io::Result<NamedTempFile> {
    NamedTempFile::new_in(made_folder("providers")?)
}

pub(super) fn sha256(path: &Path) -> io::Result<String> {
    let (mut file, mut digest, mut chunk) =
        (File::open(path)?, Context::new(&SHA256), vec![0; 1 << 18]);
    while let length @ 1.. = file.read(&mut chunk)? {
        digest.update(&chunk[..length]);
    }
    Ok(Hash::of_digest(digest.finish().as_ref()).to_string())
}

/// Returns a program's SHA-256. A provider can have a gigabyte, so it is read again only once the
/// file has changed.
pub(super) fn checksum(path: &Path) -> io::Result<String> {
    let meta = fs::metadata(path)?;
    if !meta.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let version = (meta.dev(), meta.ino(), meta.len(), meta.ctime(), meta.ctime_nsec());
    let name = Hash::of_bytes(format!("{version:?}").as_bytes());
    let note = || Ok(folder("checksums")?.join(name.as_str()));
    note()
        .and_then(fs::read_to_string)
        .or_else(|_| sha256(path).inspect(|it| keep(note(), it.as_bytes())))
}

/// Returns the provider's program among the files of its package.
pub(super) fn program_in(package: &Path) -> Option<PathBuf> {
    let files = fs::read_dir(package).ok()?.flatten();
    let named = files.filter(|it| it.file_name().to_string_lossy().starts_with(PROGRAM_PREFIX));
    named.map(|it| it.path()).filter(|it| it.is_file()).min()
}

/// Returns a pinned program that is in the cache, with the checksum that it must have.
pub(super) fn program(pin: &Pin) -> Option<(PathBuf, String)> {
    pin.checksums.iter().find_map(|it| {
        let digest = match it {
            Checksum::Program(digest) => digest.clone(),
            Checksum::Archive(digest) => {
                fs::read_to_string(folder("archives").ok()?.join(digest)).ok()?
            }
        };
        Some((program_in(&folder("providers").ok()?.join(&digest))?, digest))
    })
}

/// Returns the archive's program, and the archive's own checksum.
pub(super) fn unpack(path: &Path) -> io::Result<(Program, String)> {
    let (mut archive, staged) =
        (ZipArchive::new(File::open(path)?)?, TempDir::new_in(made_folder("providers")?)?);
    if archive.decompressed_size().is_some_and(|it| it > MAX_UNPACKED_BYTES) {
        return Err(io::Error::other("it is larger than 8 GiB"));
    }
    archive.extract(staged.path())?;
    let (program, own) = (add(&staged)?, sha256(path)?);
    keep(folder("archives").map(|it| it.join(&own)), program.checksum.as_bytes());
    Ok((program, own))
}

pub(super) fn copy(program: &Program) -> io::Result<Program> {
    let staged = TempDir::new_in(made_folder("providers")?)?;
    fs::copy(&program.path, staged.path().join(program.path.file_name().unwrap_or_default()))?;
    add(&staged)
}

/// Moves a package into place, unless the cache has it.
fn add(staged: &TempDir) -> io::Result<Program> {
    let missing =
        || io::Error::other(format!("it has no file whose name begins with {PROGRAM_PREFIX}"));
    let path = program_in(staged.path()).filter(|it| !it.is_symlink()).ok_or_else(missing)?;
    fs::set_permissions(&path, Permissions::from_mode(0o755))?;
    File::open(&path)?.sync_all()?;
    let expected = sha256(&path)?;
    let place = folder("providers")?.join(&expected);
    let moved = fs::rename(staged.path(), &place);
    match program_in(&place) {
        Some(path) if checksum(&path)? == expected => Ok(Program { path, checksum: expected }),
        _ => Err(moved.err().unwrap_or_else(missing)),
    }
}
