//! Reads and writes managed files on disk. All functions block.

use std::{
    fs,
    io::{self, Read},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use rustix::io::Errno;
use serde::Deserialize;
use serde_json::json;

use crate::{
    model::{Difference, Fields, Hash, Observation, fields, text::root_cause},
    os::{
        account::{self, Account},
        files::{self, Staged},
        flush,
    },
    runtime::command::CommandLine,
};

/// How many bytes beyond the expected length are read from a file that has grown.
const EXCESS_READ: usize = 64 << 10;
const LARGEST_EXTERNAL: u64 = 64 << 20;

pub fn parse_mode(text: &str) -> Option<u32> {
    let digits = (3..=4).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_digit());
    u32::from_str_radix(text, 8).ok().filter(|_| digits)
}

#[derive(Clone, Deserialize)]
pub struct Inputs {
    pub path: PathBuf,
    #[serde(default)]
    pub content: String,
    pub mode: Option<String>,
    pub owner: Option<String>,
    pub check: Option<CommandLine>,
}

impl Inputs {
    pub fn folder(&self) -> PathBuf {
        self.path.parent().unwrap_or(&self.path).to_owned()
    }
}

#[derive(Clone)]
pub struct FileWrite {
    pub file: Inputs,
    /// The path as it is shown to the operator.
    pub name: String,
    pub default_mode: Option<u32>,
    pub overwrite: bool,
}

impl FileWrite {
    /// Writes the content to a temporary file. Also returns whether the file already had this
    /// content.
    fn stage(&self) -> Result<(Staged<'_>, bool), String> {
        let Self { file, name, .. } = self;
        let failed = |error| self.failed(&error);
        let found = if self.overwrite { None } else { differences(file).map_err(failed)? };
        if let Some(other) =
            found.iter().flatten().find(|found| !["mode", "owner"].contains(&&*found.field))
        {
            let what = match other.to.as_ref().filter(|_| other.field == "type") {
                Some(kind) => format!("is a {}", fields::show(kind)),
                None => "already exists with different content".to_owned(),
            };
            let advice = "move it, or set `adopt = true` to overwrite it";
            return Err(format!("{name} {what}; {advice}"));
        }
        Ok((self.stage_for(&file.path, self.mode())?, found.is_some()))
    }

    fn mode(&self) -> Option<u32> {
        self.file.mode.as_deref().and_then(parse_mode).or(self.default_mode)
    }

    fn stage_for<'a>(&self, path: &'a Path, mode: Option<u32>) -> Result<Staged<'a>, String> {
        let owner = self.file.owner.as_deref().map(Account::ids).transpose()?;
        Staged::write(path, self.file.content.as_bytes(), mode, owner).map_err(|error| match &self
            .file
            .owner
        {
            Some(owner) if Errno::from_io_error(&error) == Some(Errno::PERM) => {
                format!("cannot give {} to {owner}, which only root may do", self.name)
            }
            _ => self.failed(&error),
        })
    }

    /// Writes the content next to the file, for its `check`. Returns the path.
    pub fn write_trial(&self) -> Result<PathBuf, String> {
        let (trial, failed) = (files::trial_path(&self.file.path), |error| self.failed(&error));
        files::make_folders(&self.file.folder()).map_err(failed)?;
        let mode =
            self.mode().or_else(|| Some(files::mode_of(&fs::metadata(&self.file.path).ok()?)));
        self.stage_for(&trial, mode)?.put_in_place().map_err(failed)?;
        Ok(trial)
    }

    fn failed(&self, error: &io::Error) -> String {
        cannot("write", &self.file.path, error)
    }
}

/// Durably writes files in one folder. One failure does not affect the other files. Each result
/// says whether the file already existed with this content.
pub fn write_all(folder: &Path, all: &[FileWrite]) -> Vec<Result<bool, String>> {
    if let Err(error) = files::make_folders(folder) {
        return all.iter().map(|writing| Err(writing.failed(&error))).collect();
    }
    let (mut results, mut staged) = (Vec::new(), Vec::new());
    for (at, writing) in all.iter().enumerate() {
        results.push(writing.stage().map(|(file, found)| {
            staged.push((at, file));
            found
        }));
    }
    let synced = flush::all(&staged.iter().map(|(_, it)| it.file()).collect::<Vec<_>>());
    for ((at, staged), synced) in staged.into_iter().zip(synced) {
        if let Err(error) = synced.and_then(|()| staged.put_in_place()) {
            results[at] = Err(all[at].failed(&error));
        }
    }
    let Err(error) = files::sync_folder(folder) else { return results };
    results.into_iter().zip(all).map(|(result, it)| result.and(Err(it.failed(&error)))).collect()
}

pub fn cannot(verb: &str, path: &Path, error: &io::Error) -> String {
    format!("cannot {verb} {}: {}", path.display(), root_cause(error))
}

pub fn checksum(content: &[u8]) -> Fields {
    fields::of(&json!({ "sha256": Hash::of_bytes(content) }))
}

fn unless_missing(found: io::Result<fs::Metadata>) -> io::Result<Option<fs::Metadata>> {
    match found {
        Err(error) if files::is_missing(&error) => Ok(None),
        found => found.map(Some),
    }
}

/// Returns how the file on disk differs from the desired one, or `None` if it does not exist.
fn differences(file: &Inputs) -> io::Result<Option<Vec<Difference>>> {
    let Some(meta) = unless_missing(fs::symlink_metadata(&file.path))? else { return Ok(None) };
    let differs = |field: &str, from: &str, to: &str| Difference {
        field: field.to_owned(),
        from: Some(from.into()),
        to: Some(to.into()),
    };
    if !meta.is_file() {
        let found = if meta.is_dir() {
            "folder"
        } else if meta.is_symlink() {
            "link"
        } else {
            "special file"
        };
        return Ok(Some(vec![differs("type", "file", found)]));
    }
    let (mut found, mut content) = (Vec::new(), Vec::new());
    let enough = file.content.len() + EXCESS_READ;
    fs::File::open(&file.path)?.take(enough as u64).read_to_end(&mut content)?;
    if content != file.content.as_bytes() {
        found.push(differs("content", &file.content, &String::from_utf8_lossy(&content)));
    }
    let mode = format!("{:04o}", files::mode_of(&meta));
    found.extend(
        file.mode
            .iter()
            .filter(|&wanted| *wanted != mode)
            .map(|wanted| differs("mode", wanted, &mode)),
    );
    if let Some(wanted) = &file.owner
        && Account::ids(wanted).map_err(io::Error::other)? != (meta.uid(), meta.gid())
    {
        found.push(differs("owner", wanted, &account::owner_name(meta.uid(), meta.gid())));
    }
    Ok(Some(found))
}

/// Returns the content that overwriting or deleting `path` would lose. Returns `None` for a symlink
/// or folder, because a link's target and a folder's contents are left untouched.
pub fn content(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match unless_missing(fs::symlink_metadata(path))?.filter(fs::Metadata::is_file) {
        Some(meta) if meta.len() > LARGEST_EXTERNAL => {
            Err(io::Error::other("larger than 64 MiB; move it elsewhere"))
        }
        found => found.map(|_| fs::read(path)).transpose(),
    }
}

pub fn observe(file: &Inputs, is_external: bool) -> Observation {
    let present = |drift| Observation::present(drift, Fields::new());
    let seen = if is_external {
        read_external(&file.path)
    } else {
        differences(file).map(|found| found.map_or(Observation::Absent, present))
    };
    seen.unwrap_or_else(|error| Observation::unknown(cannot("read", &file.path, &error)))
}

fn read_external(path: &Path) -> io::Result<Observation> {
    Ok(match unless_missing(fs::metadata(path))? {
        None => Observation::Absent,
        Some(meta) if !meta.is_file() || meta.len() > LARGEST_EXTERNAL => Observation::unknown(
            format!("{} is not a regular file of at most 64 MiB", path.display()),
        ),
        Some(_) => Observation::present(Vec::new(), checksum(&fs::read(path)?)),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_file_affects_no_other_and_leaves_no_temporary_file() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        fs::write(folder.join("taken"), "theirs").unwrap();
        fs::create_dir(folder.join("folder")).unwrap();
        let all = ["a", "taken", "folder", "b"].map(|name| FileWrite {
            file: Inputs {
                path: folder.join(name),
                content: name.to_owned(),
                mode: None,
                owner: None,
                check: None,
            },
            name: name.to_owned(),
            default_mode: None,
            overwrite: name == "folder",
        });
        let done: Vec<_> = write_all(folder, &all).iter().map(Result::is_ok).collect();
        assert_eq!(done, [true, false, false, true]);
        let read = |name| fs::read_to_string(folder.join(name)).unwrap();
        assert_eq!(["a", "taken", "b"].map(read), ["a", "theirs", "b"]);
        assert_eq!(fs::read_dir(folder).unwrap().count(), 4);
    }
}
