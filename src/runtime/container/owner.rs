//! The identity under which a state folder uses its container engine. Everything that trueup makes
//! there is labelled with it, and nothing else is changed.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    model::{EntryId, text::root_cause},
    os::{Folder, clock, files},
};

pub const OWNER: &str = "trueup.owner";
pub const STACK: &str = "trueup.stack";
/// The state folder's path when the thing was made.
pub const STATE: &str = "trueup.state";
pub const ADDRESS: &str = "trueup.address";
/// The container's own name. An image committed from a container keeps its labels, and this tells
/// that image's containers from ours.
pub const NAME: &str = "trueup.name";
/// On an instance: the generation of its entry.
pub const GENERATION: &str = "trueup.generation";
/// On a container that runs once: the process that waits for it.
pub const RUNNER: &str = "trueup.runner";
/// A hash of everything that the container was created with.
pub const CONFIG: &str = "trueup.config";

const FILE: &str = "containers.json";

pub type Labels = HashMap<String, String>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    /// Random, because two folders can have one stack name, and a folder can move.
    pub id: String,
    /// The start of every name. It stays when the stack is renamed, so its volumes are still found.
    pub prefix: String,
    /// The engine's address, so that the agent and every command use the same one.
    pub engine: String,
}

/// Returns the folder for what the runtime keeps about running containers.
pub fn run_folder(folder: &Folder) -> PathBuf {
    folder.run().join("containers")
}

impl Owner {
    pub fn new(folder: &Folder, stack: &str, engine: String) -> Self {
        let plain = |c: char| if c.is_ascii_alphanumeric() || c == '_' { c } else { '-' };
        let stack: String = stack.chars().map(plain).take(60).collect();
        let stack = Some(stack.trim_start_matches(['-', '_'])).filter(|it| !it.is_empty());
        // A stack's name has no dot here, so no other stack has this prefix.
        let prefix = folder.with_suffix(stack.unwrap_or("stack"));
        Self { id: clock::fresh_id().to_string(), prefix, engine }
    }

    /// A copy of a folder has no owner until it gets its own, or it would take the original's
    /// containers and volumes for its own.
    pub fn read(folder: &Folder) -> Result<Option<Self>, String> {
        let own = Self::read_in(&folder.state())?;
        let original = folder.original().map(|root| root.join(folder.state_name()));
        let theirs = original.map(|state| Self::read_in(&state)).transpose()?.flatten();
        Ok(own.filter(|own| theirs.is_none_or(|theirs| theirs.id != own.id)))
    }

    pub fn read_in(state: &Path) -> Result<Option<Self>, String> {
        let path = state.join(FILE);
        let read = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
        match read {
            Err(error) if files::is_missing(&error) => Ok(None),
            read => {
                read.map_err(|it| format!("cannot read {}: {}", path.display(), root_cause(&it)))
            }
        }
    }

    /// Stores this owner unless the folder has one, and returns the one that it has.
    pub fn register(self, folder: &Folder) -> Result<Self, String> {
        if let Some(earlier) = Self::read(folder)? {
            return Ok(earlier);
        }
        if folder.original().is_some() && Self::read_in(&folder.state())?.is_some() {
            return self.replace(folder).map(|()| self);
        }
        let write = || {
            let staged = folder.state().join(format!("{FILE}.{}", self.id));
            files::write_durably(&staged, &serde_json::to_vec(&self)?, Some(0o600))?;
            // A link fails if another process was first.
            let linked = fs::hard_link(&staged, folder.state().join(FILE));
            files::remove_durably(&staged)?;
            linked.or_else(
                |it| if it.kind() == io::ErrorKind::AlreadyExists { Ok(()) } else { Err(it) },
            )
        };
        write().map_err(|it| unwritten(&it))?;
        Ok(Self::read(folder)?.unwrap_or(self))
    }

    pub fn replace(&self, folder: &Folder) -> Result<(), String> {
        let bytes = serde_json::to_vec(self).map_err(|it| it.to_string())?;
        files::write_durably(&folder.state().join(FILE), &bytes, Some(0o600))
            .map_err(|it| unwritten(&it))
    }

    pub fn labels(&self, folder: &Folder) -> Labels {
        let state = folder.state().to_string_lossy().into_owned();
        [(OWNER, self.id.clone()), (STACK, self.prefix.clone()), (STATE, state)]
            .map(|(label, value)| (label.to_owned(), value))
            .into()
    }

    /// Returns the filter that lists what this owner has made.
    pub fn filter(&self) -> HashMap<String, Vec<String>> {
        [("label".to_owned(), vec![format!("{OWNER}={}", self.id)])].into()
    }

    pub fn owns(&self, labels: Option<&Labels>) -> bool {
        labels.and_then(|it| it.get(OWNER)) == Some(&self.id)
    }

    /// Returns a name that no other folder uses. It is short enough for DNS, or else it is not
    /// needed there.
    pub fn name(&self, own: &str) -> String {
        format!("{}-{own}-{:.6}", self.prefix, self.id)
    }

    /// The name follows from the entry, which is committed before the container is made.
    pub fn container_name(&self, entry: &EntryId) -> String {
        let (address, generation) = (&entry.address, entry.generation);
        self.name(&format!(
            "{}-{}-{generation}",
            address.name(),
            address.part().unwrap_or_default()
        ))
    }
}

fn unwritten(error: &io::Error) -> String {
    format!("cannot write {FILE} in the state folder: {}", root_cause(error))
}
