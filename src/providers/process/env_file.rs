//! A file of variables. The store has only their fingerprint, and the state folder their values.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    model::{Hash, fields},
    os::Folder,
    secrets::{
        Keys,
        applied::Versions,
        dotenv::{self, Variables},
    },
};

/// Begins a digest that is keyed. Format 1 stored plain ones, against which a guess could be tested.
const KEYED: char = 'k';

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EnvFile {
    pub path: PathBuf,
    /// Of its variables as they were applied. A file on a host, or at a path with a reference, has none.
    pub digest: Option<String>,
}

/// The variables that a file has had at one time.
pub struct Content {
    /// The plain one, which is never stored.
    pub digest: String,
    pub variables: Variables,
}

/// The forms of a plain digest that can be stored, the one for a new record first.
fn keyed<'a>(keys: &'a Keys, plain: &'a str) -> impl Iterator<Item = String> {
    keys.fingerprints("env_file", plain).map(|it| format!("{KEYED}{it}"))
}

fn stands_for(keys: &Keys, stored: &str, plain: &str) -> bool {
    stored == plain || keyed(keys, plain).any(|it| it == stored)
}

impl EnvFile {
    pub fn at(path: impl AsRef<Path>) -> Self {
        Self { path: path.as_ref().to_owned(), digest: None }
    }

    /// `None` where it is keyed already.
    pub fn keyed(keys: &Keys, stored: &str) -> Option<String> {
        keyed(keys, stored).next().filter(|_| !stored.starts_with(KEYED))
    }

    fn versions(&self, folder: &Folder) -> Versions {
        let path = Hash::of_bytes(self.path.as_os_str().as_encoded_bytes());
        Versions::of_file(folder, &format!("{path:.16}"))
    }

    fn read(&self, folder: &Folder) -> Result<Content, String> {
        let variables = dotenv::read_required(folder, &self.path)?;
        let salted =
            fields::of(&json!({ "path": self.path.to_string_lossy(), "variables": variables }));
        Ok(Content { digest: format!("{:.16}", Hash::of_fields(&salted)), variables })
    }

    /// What is to be stored for the file as it is now. That is its digest still, if nothing has changed.
    pub fn digest_now(&self, folder: &Folder, keys: &Keys) -> Result<String, String> {
        let plain = self.read(folder)?.digest;
        let same = self.digest.clone().filter(|stored| stands_for(keys, stored, &plain));
        same.or_else(|| keyed(keys, &plain).next()).ok_or_else(|| "the stack has no key".to_owned())
    }

    /// As it was applied, where this folder has kept that. Else as it is now, which is then kept.
    pub fn content(&self, folder: &Folder) -> Result<Content, String> {
        let versions = self.versions(folder);
        let applied = self.digest.as_ref().and_then(|stored| {
            let keys = Keys::read(folder);
            let digest = versions.ids().into_iter().find(|it| stands_for(&keys, stored, it))?;
            Some(Content { variables: versions.recall(&digest)?, digest })
        });
        if let Some(applied) = applied {
            return Ok(applied);
        }
        let content = self.read(folder)?;
        // A full disk must not keep an instance from starting.
        let _ = versions.remember(&content.digest, &content.variables);
        Ok(content)
    }
}
