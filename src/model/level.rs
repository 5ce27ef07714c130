//! How bad a problem is for users.

use serde::{Deserialize, Serialize};

/// From least to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// Something new is not up yet.
    Starting,
    /// Something has failed or keeps crashing, with no sign that users notice.
    Warning,
    /// The evidence is missing or stale.
    Unknown,
    /// Some users' requests fail or are slow.
    Degraded,
    Down,
}

impl Level {
    pub fn affects_users(self) -> bool {
        self >= Self::Degraded
    }

    /// Returns the verdict's word for it.
    pub fn word(self) -> &'static str {
        match self {
            Self::Starting | Self::Unknown => "unknown",
            Self::Warning | Self::Degraded => "degraded",
            Self::Down => "down",
        }
    }
}
