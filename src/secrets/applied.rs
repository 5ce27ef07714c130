//! The values of `.env` and of `env_file`s as they were applied, kept in the state folder.
//!
//! An instance comes back with these after a crash or a reboot, whatever the files say by then, and
//! they stay masked in its log. They are encrypted with a key beside them, so that no search of the
//! disk shows one; what protects them is that the folder is private.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::{dotenv::Variables, keys};
use crate::os::{Folder, files};

/// Of each secret and each file, this many versions stay: those that were last used.
const KEPT: usize = 50;
const KEY: &str = "key";

/// The versions of one secret or one file.
pub struct Versions {
    root: PathBuf,
    folder: PathBuf,
}

impl Versions {
    pub fn of_secret(folder: &Folder, name: &str) -> Self {
        Self::named(folder, &format!("{SECRET}{name:.200}"))
    }

    /// `id` stands for the file's path.
    pub fn of_file(folder: &Folder, id: &str) -> Self {
        Self::named(folder, &format!("file-{id}"))
    }

    fn named(folder: &Folder, name: &str) -> Self {
        Self { root: folder.applied_values(), folder: folder.applied_values().join(name) }
    }

    pub fn ids(&self) -> Vec<String> {
        let names = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        names
            .filter_map(|it| it.file_name().into_string().ok())
            .filter(|it| !it.starts_with('.'))
            .collect()
    }

    fn read(&self, id: &str) -> Option<Variables> {
        let (key, text) =
            (fs::read(self.root.join(KEY)).ok()?, fs::read_to_string(self.folder.join(id)).ok()?);
        serde_json::from_str(&keys::decrypt(&key, &text)?).ok()
    }

    /// It then counts as the last used.
    pub fn recall(&self, id: &str) -> Option<Variables> {
        let variables = self.read(id)?;
        let _ = File::open(self.folder.join(id)).and_then(|it| it.set_modified(SystemTime::now()));
        Some(variables)
    }

    /// It is on disk when this returns.
    pub fn remember(&self, id: &str, variables: &Variables) -> io::Result<()> {
        if self.recall(id).is_some() {
            return Ok(());
        }
        let text = keys::encrypt(&key(&self.root)?, &serde_json::to_string(variables)?);
        let text = text.ok_or_else(|| io::Error::other("it cannot be encrypted"))?;
        files::make_folders(&self.folder)?;
        write_new(&self.folder.join(id), &text, true)?;
        let mut all = self.ids();
        all.sort_by_cached_key(|id| {
            self.folder.join(id).metadata().and_then(|it| it.modified()).ok()
        });
        all.iter()
            .rev()
            .skip(KEPT)
            .try_for_each(|id| files::remove_if_there(&self.folder.join(id)).map(drop))
    }
}

const SECRET: &str = "secret-";

/// Each version with its id, and whether it is of a secret.
pub fn all(folder: &Folder) -> Vec<(bool, String, Variables)> {
    let names = fs::read_dir(folder.applied_values()).into_iter().flatten().flatten();
    let mut found = Vec::new();
    for name in names.filter_map(|it| it.file_name().into_string().ok()) {
        let versions = Versions::named(folder, &name);
        let read = |id: String| Some((name.starts_with(SECRET), id.clone(), versions.read(&id)?));
        found.extend(versions.ids().into_iter().filter_map(read));
    }
    found
}

/// It makes no state folder where there is none.
fn key(root: &Path) -> io::Result<Vec<u8>> {
    let path = root.join(KEY);
    if !path.exists() {
        root.parent().map(fs::metadata).transpose()?;
        files::make_folders(root)?;
        write_new(&path, &keys::fresh()?, false)?;
    }
    fs::read(path)
}

/// A command and the agent may write one file at once, so each stages it under a name of its own.
fn write_new(path: &Path, text: &str, overwrite: bool) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    let mut staged = tempfile::NamedTempFile::new_in(folder)?;
    staged.write_all(text.as_bytes())?;
    staged.as_file().sync_all()?;
    match if overwrite { staged.persist(path) } else { staged.persist_noclobber(path) } {
        Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => Err(lost.error),
        _ => files::sync_folder(folder),
    }
}
