//! Path normalisation.

use std::path::{Component, Path, PathBuf};

/// Resolves `.` and `..` lexically, without accessing the file system.
pub fn tidy(path: &Path) -> PathBuf {
    let mut tidied = PathBuf::new();
    for component in path.components() {
        match component {
            Component::CurDir => {}
            Component::ParentDir => drop(tidied.pop()),
            other => tidied.push(other),
        }
    }
    tidied
}

/// Resolves the symbolic links in the part of a folder's path that exists.
pub fn resolve_links(path: &Path) -> PathBuf {
    let real =
        |folder: &Path| Some(folder.canonicalize().ok()?.join(path.strip_prefix(folder).ok()?));
    tidy(&path.ancestors().find_map(real).unwrap_or_else(|| path.to_owned()))
}
