//! A file of variables, which are stored nowhere.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    model::{Hash, fields},
    os::Folder,
    secrets::dotenv::{self, Variables},
};

/// All that this process has read, by digest. So a version starts with the variables that it was
/// applied with, and the last good one outlives a bad edit of the file.
static SEEN: Mutex<BTreeMap<String, Variables>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EnvFile {
    pub path: PathBuf,
    /// Of its variables as they were applied.
    pub digest: Option<String>,
}

impl EnvFile {
    /// The digest of the variables that are in the file now, and those.
    pub fn read(folder: &Folder, path: &Path) -> Result<(String, Variables), String> {
        let variables = dotenv::read_required(folder, path)?;
        let salted = fields::of(&json!({ "path": path.to_string_lossy(), "variables": variables }));
        Ok((format!("{:.16}", Hash::of_fields(&salted)), variables))
    }

    /// Those that were applied where they have been seen, and else those in the file.
    pub fn variables(&self, folder: &Folder) -> Result<Variables, String> {
        if let Some(seen) = self.digest.as_ref().and_then(|it| SEEN.lock().get(it).cloned()) {
            return Ok(seen);
        }
        let (digest, variables) = Self::read(folder, &self.path)?;
        if self.digest.as_ref() == Some(&digest) {
            SEEN.lock().insert(digest, variables.clone());
        }
        Ok(variables)
    }
}
