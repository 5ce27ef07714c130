//! Identifies the current user.

use std::{env, path::PathBuf};

pub const CONFIG_VARIABLE: &str = "XDG_CONFIG_HOME";

/// Returns `user@host`, which is shown as the author of changes.
pub fn actor() -> String {
    let named = ["TRUEUP_ACTOR", "SUDO_USER", "USER", "LOGNAME"]
        .into_iter()
        .find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()));
    let user = named.unwrap_or_else(|| super::account::name_of(rustix::process::getuid().as_raw()));
    format!("{user}@{}", gethostname::gethostname().to_string_lossy())
}

fn folder(name: &str, in_home: &str) -> Option<PathBuf> {
    let variable = |name| env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    Some(variable(name).or_else(|| Some(variable("HOME")?.join(in_home)))?.join("trueup"))
}

/// Returns the folder of this user's trueup settings.
pub fn config_folder() -> Option<PathBuf> {
    folder(CONFIG_VARIABLE, ".config")
}

pub fn cache_folder() -> Option<PathBuf> {
    folder("XDG_CACHE_HOME", ".cache")
}
