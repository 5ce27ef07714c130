//! Reads and writes a balancer config file in which trueup manages some lines.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use super::{BalancerError, driver::Result};
use crate::{
    model::text,
    os::{self, Folder, files},
};

/// Runs file I/O on a separate thread, because the disk may hang.
pub async fn on_own_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    os::on_own_thread(work).await.map_err(|error| text::root_cause(&error))?
}

/// Returns the file that `pattern` names for a pool. Symlinks are resolved so that a write does not
/// replace them.
pub fn locate(folder: &Folder, pattern: &str, pool: &str) -> PathBuf {
    let path = folder.root().join(pattern.replace("{pool}", pool));
    path.canonicalize().unwrap_or(path)
}

/// Reads the file, or returns `None` if it does not exist.
pub fn load(path: &Path) -> Result<Option<String>> {
    let text = match fs::metadata(path) {
        Err(error) if files::is_missing(&error) => return Ok(None),
        Ok(meta) if !meta.is_file() => Err(io::Error::other("not a regular file")),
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

fn failed(verb: &str, path: &Path, error: &io::Error) -> BalancerError {
    format!("cannot {verb} {}: {}", path.display(), text::root_cause(error)).into()
}
