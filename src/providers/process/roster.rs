//! The agent's own record, on its own disk, of each process that it has started.
//!
//! A file here is complete before its process may run. It needs no sync: what a power cut loses,
//! it has also ended.

use std::{collections::BTreeSet, fs, io, path::PathBuf};

use serde::{Deserialize, Serialize};

use super::Launch;
use crate::{
    logs::Output,
    model::{Address, EntryId, ProcessId},
    os::{Folder, files},
};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Enrolled {
    pub launch: Launch,
    pub process: ProcessId,
    /// The state folder that started it. A copy of that folder has no say over the process.
    pub home: (u64, u64),
    /// With none, it writes straight to its log.
    #[serde(default)]
    pub output: Option<Output>,
    /// Of the variables in its `env_file` when it was started.
    #[serde(default)]
    pub env_digest: Option<String>,
    /// Where the links in its folder and its command led when it was started.
    #[serde(default)]
    pub release: Vec<PathBuf>,
}

fn path(folder: &Folder, id: &EntryId) -> PathBuf {
    folder.run().join(format!("{}@{}.json", id.address.file_stem(), id.generation))
}

fn load(folder: &Folder, path: PathBuf) -> Option<Enrolled> {
    let enrolled: Enrolled = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    (folder.fingerprint().ok()? == enrolled.home).then_some(enrolled)
}

pub fn read(folder: &Folder, id: &EntryId) -> Option<Enrolled> {
    load(folder, path(folder, id))
}

fn files(folder: &Folder) -> impl Iterator<Item = PathBuf> {
    let paths = fs::read_dir(folder.run()).into_iter().flatten().flatten().map(|file| file.path());
    paths.filter(|path| path.extension().is_some_and(|e| e == "json"))
}

pub fn all(folder: &Folder) -> Vec<Enrolled> {
    files(folder).filter_map(|path| load(folder, path)).collect()
}

/// The same, each with its entry.
pub fn by_entry(folder: &Folder) -> Vec<(EntryId, Enrolled)> {
    let identify = |path: PathBuf| {
        let (stem, generation) = path.file_stem()?.to_str()?.split_once('@')?;
        let address = match stem.splitn(3, '.').collect::<Vec<_>>()[..] {
            [kind, name, part] => Address::new(kind, name).ok()?.with_part(part),
            _ => stem.parse().ok()?,
        };
        Some((EntryId { address, generation: generation.parse().ok()? }, load(folder, path)?))
    };
    files(folder).filter_map(identify).collect()
}

/// Those that belong to none of the `known` entries, each with its file.
pub fn strays<'a>(
    folder: &Folder,
    known: impl Iterator<Item = &'a EntryId>,
) -> Vec<(PathBuf, Enrolled)> {
    let known: BTreeSet<_> = known.map(|id| path(folder, id)).collect();
    let unknown = files(folder).filter(|path| !known.contains(path));
    unknown.filter_map(|path| Some((path.clone(), load(folder, path)?))).collect()
}

pub fn write(folder: &Folder, id: &EntryId, enrolled: &Enrolled) -> io::Result<()> {
    let path = path(folder, id);
    let staged = path.with_extension("new");
    fs::write(&staged, serde_json::to_vec(enrolled)?)?;
    fs::rename(staged, path)
}

pub fn remove(folder: &Folder, id: &EntryId) -> io::Result<()> {
    files::remove_if_there(&path(folder, id)).map(drop)
}
