//! Replaces a file, with rollback.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{
    drivers::balancer::{
        config_file::{load, store},
        driver::Result,
    },
    model::Hash,
    os::Folder,
};

/// A file replacement that has not been checked yet. Unless it is confirmed, the old file is
/// restored: on drop, or by the next replacement if the agent dies.
pub struct PendingWrite {
    path: PathBuf,
    /// The file that stores an [`Undo`] until the replacement is confirmed or undone.
    note: PathBuf,
    is_over: bool,
}

#[derive(Serialize, Deserialize)]
struct Undo {
    old: Option<String>,
    new: String,
}

impl PendingWrite {
    pub fn prepare(folder: &Folder, path: PathBuf) -> Result<Self> {
        let name = Hash::of_bytes(path.as_os_str().as_encoded_bytes());
        let trial =
            Self { note: folder.run().join(format!("{name:.16}.unchecked")), path, is_over: false };
        trial.undo().map(|()| trial)
    }

    /// Replaces the file with the result of `edit`, and returns the new text.
    pub fn begin(&self, edit: impl FnOnce(&str) -> String) -> Result<String> {
        let old = load(&self.path)?;
        let undo = Undo { new: edit(old.as_deref().unwrap_or_default()), old };
        if undo.old.as_ref() != Some(&undo.new) {
            store(&self.note, serde_json::to_string(&undo).ok().as_deref())?;
            store(&self.path, Some(&undo.new))?;
        }
        Ok(undo.new)
    }

    pub fn end(mut self, has_passed: bool) -> Result<()> {
        self.is_over = true;
        if has_passed { self.confirm() } else { self.undo() }
    }

    fn confirm(&self) -> Result<()> {
        store(&self.note, None)
    }

    /// Restores the old file, unless someone has edited the new one in the meantime.
    fn undo(&self) -> Result<()> {
        let Some(note) = load(&self.note)? else { return Ok(()) };
        if let Ok(Undo { old, new }) = serde_json::from_str(&note)
            && load(&self.path)? == Some(new)
        {
            store(&self.path, old.as_deref())?;
        }
        self.confirm()
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        if !self.is_over {
            // Undo on another thread, because the check may have been abandoned due to a hung disk.
            let trial = Self { path: self.path.clone(), note: self.note.clone(), is_over: true };
            let _ = std::thread::Builder::new().spawn(move || trial.undo());
        }
    }
}
