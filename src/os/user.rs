//! Identifies the current user.

use std::env;

/// Returns `user@host`, which is shown as the author of changes.
pub fn actor() -> String {
    let named = ["TRUEUP_ACTOR", "SUDO_USER", "USER", "LOGNAME"]
        .into_iter()
        .find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()));
    let user = named.unwrap_or_else(|| super::account::name_of(rustix::process::getuid().as_raw()));
    format!("{user}@{}", gethostname::gethostname().to_string_lossy())
}
