//! Rewrites the paths of a Compose file so that they start at the manifest's folder.

use std::path::{Path, PathBuf};

use super::node::Line;
use crate::os::paths::tidy;

/// Returns the path from `root`, or all of it if it is elsewhere.
pub fn shown(root: &Path, path: &Path) -> String {
    path.strip_prefix(root).unwrap_or(path).to_string_lossy().into_owned()
}

/// Returns the file that `path` means on the line `at`.
pub fn absolute(path: &str, at: &Line) -> PathBuf {
    match path.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => tidy(&at.file.dir.join(path)),
    }
}

/// Returns the path for the manifest. It starts with `.`, `/` or `~`, so that it cannot be taken for
/// the name of a volume.
pub fn for_manifest(root: &Path, path: &str, at: &Line) -> String {
    if path.starts_with('~') {
        return path.to_owned();
    }
    let whole = absolute(path, at);
    if path.starts_with('/') && (!whole.starts_with(root) || root.parent().is_none()) {
        return whole.to_string_lossy().into_owned();
    }
    let mut shared = root.ancestors().enumerate();
    let found = shared.find_map(|(up, folder)| Some((up, whole.strip_prefix(folder).ok()?)));
    let (up, rest) = found.unwrap_or((0, &whole));
    let start = if up == 0 { "./".to_owned() } else { "../".repeat(up) };
    (start + &rest.to_string_lossy()).trim_end_matches('/').to_owned()
}
