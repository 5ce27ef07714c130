//! A file of a balancer's configuration, some of whose lines are trueup's.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use super::{Trouble, target::Result};
use crate::{
    model::text,
    os,
    os::{Folder, files},
};

/// Runs work on such files, whose disk may hang.
pub async fn apart<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    os::apart(work).await.map_err(|error| text::root_cause(&error))?
}

/// The file that `pattern` names for a pool. A link to it is followed, and so stays a link.
pub fn locate(folder: &Folder, pattern: &str, pool: &str) -> PathBuf {
    let path = folder.root().join(pattern.replace("{pool}", pool));
    path.canonicalize().unwrap_or(path)
}

/// `None` where there is no such file.
pub fn load(path: &Path) -> Result<Option<String>> {
    let text = match fs::metadata(path) {
        Err(error) if files::is_missing(&error) => return Ok(None),
        Ok(meta) if !meta.is_file() => Err(io::Error::other("it is not a regular file")),
        _ => fs::read_to_string(path),
    };
    text.map(Some).map_err(|error| failed("read", path, &error))
}

pub fn store(path: &Path, text: Option<&str>) -> Result<()> {
    match text {
        Some(text) => files::write_durably(path, text.as_bytes(), None),
        None => files::remove_durably(path),
    }
    .map_err(|error| failed("write", path, &error))
}

fn failed(verb: &str, path: &Path, error: &io::Error) -> Trouble {
    format!("cannot {verb} {}: {}", path.display(), text::root_cause(error)).into()
}
