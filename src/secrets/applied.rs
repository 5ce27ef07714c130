//! Copies of the `.env` and `env_file` values as they were applied, stored in the state folder.
//!
//! After a crash or reboot an instance restarts with these values, even if the files have changed,
//! and they stay masked in its log. They are encrypted with a key stored next to them, which only
//! hides them from a search of the disk. The real protection is that the folder is private.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::SystemTime,
};

use super::{dotenv::Variables, keys};
use crate::os::{Folder, files};

/// How many of the most recently used versions of each secret and file are kept.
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

    /// `id` identifies the file's path.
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

    /// Reads a version, and marks it as the most recently used.
    pub fn recall(&self, id: &str) -> Option<Variables> {
        let variables = self.read(id)?;
        let _ = File::open(self.folder.join(id)).and_then(|it| it.set_modified(SystemTime::now()));
        Some(variables)
    }

    /// Durably saves a version, and deletes the least recently used ones beyond the limit.
    pub fn remember(&self, id: &str, variables: &Variables) -> io::Result<()> {
        if self.recall(id).is_some() {
            return Ok(());
        }
        let text = keys::encrypt(&key(&self.root)?, &serde_json::to_string(variables)?);
        let text = text.ok_or_else(|| io::Error::other("cannot encrypt the values"))?;
        files::make_folders(&self.folder)?;
        files::create_private(&self.folder.join(id), &text, true)?;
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

/// Returns every saved version as `(is_secret, id, variables)`.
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

/// Returns the encryption key, creating it if necessary. Does not create a missing state folder.
fn key(root: &Path) -> io::Result<Vec<u8>> {
    let path = root.join(KEY);
    if !path.exists() {
        root.parent().map(fs::metadata).transpose()?;
        files::make_folders(root)?;
        files::create_private(&path, &keys::fresh()?, false)?;
    }
    fs::read(path)
}
