//! Where a stack's secrets come from, besides `.env`.

use serde::{Deserialize, Serialize};

/// An apply stores this, so that every machine can get the secrets without the manifest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SecretSource {
    File {
        name: String,
        /// The file as age has encrypted it. `None` until the first secret is set.
        encrypted: Option<String>,
    },
    Command {
        argv: Vec<String>,
    },
}
