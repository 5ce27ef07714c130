//! The provider's state of a resource, as an entry holds it. It is encrypted whole, and the outputs
//! are only a view of it.

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::{
    drivers::tofu::{plugin::State, schema::Schema, value::Value},
    model::Fields,
    secrets::{Keys, keys::KEY_MISSING},
};

const ENCRYPTED: &str = "encrypted";
/// Set if the resource's create failed partway, so that it has to be replaced.
const TAINTED: &str = "tainted";

pub const TAINTED_PROBLEM: &str = "its create failed partway, so the next apply replaces it";

#[derive(Serialize, Deserialize)]
pub struct Stored {
    /// The checksum of the provider's program. Any other has to upgrade the attributes first.
    pub written_by: String,
    pub schema_version: i64,
    pub attributes: Json,
    /// In Base64.
    pub private: String,
}

impl Stored {
    pub fn new(state: &State, schema: &Schema, written_by: &str) -> Self {
        Self {
            written_by: written_by.to_owned(),
            schema_version: schema.version,
            attributes: state.value.to_json(),
            private: STANDARD.encode(&state.private),
        }
    }

    /// Returns an entry's private state.
    pub fn encrypted(&self, keys: &Keys, is_tainted: bool) -> Result<Fields, String> {
        let encrypted = serde_json::to_string(self).ok().and_then(|it| keys.encrypt(&it));
        let encrypted =
            encrypted.ok_or_else(|| format!("cannot encrypt its state: {KEY_MISSING}"))?;
        let tainted = is_tainted.then(|| (TAINTED.to_owned(), true.into()));
        Ok([(ENCRYPTED.to_owned(), encrypted.into())].into_iter().chain(tainted).collect())
    }

    pub(super) fn decrypted(private: &Fields, keys: &Keys) -> Result<Self, String> {
        let text = private[ENCRYPTED].as_str().and_then(|it| keys.decrypt(it));
        let text = text.ok_or_else(|| format!("cannot decrypt its state: {KEY_MISSING}"))?;
        serde_json::from_str(&text).map_err(|_| "its stored state is damaged".to_owned())
    }

    /// Returns the attributes, unless the provider has to upgrade them.
    pub(super) fn current_value(&self, schema: &Schema, program: &str) -> Option<Value> {
        let is_current = self.written_by == program && self.schema_version == schema.version;
        Value::from_json(Some(&self.attributes).filter(|_| is_current)?, &schema.of)
    }

    pub fn private_bytes(&self) -> Vec<u8> {
        STANDARD.decode(&self.private).unwrap_or_default()
    }
}

pub(super) fn is_tainted(private: &Fields) -> bool {
    private.contains_key(TAINTED)
}
