//! A table of named JSON values: a spec, inputs or outputs.

use std::{
    collections::{BTreeMap, btree_map},
    ops::{Deref, DerefMut, Index},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Keys are sorted, because the JSON form is hashed. Clones share one map until either changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Fields(Arc<BTreeMap<String, Value>>);

impl Fields {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the field, first setting it to `value` if it is missing.
    pub fn or_insert(&mut self, key: &str, value: Value) -> &mut Value {
        self.entry(key.to_owned()).or_insert(value)
    }

    /// Saves memory by sharing the other's map, if the two are equal.
    pub fn share_with(&mut self, other: &Self) {
        if self == other {
            self.clone_from(other);
        }
    }
}

impl Deref for Fields {
    type Target = BTreeMap<String, Value>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl DerefMut for Fields {
    fn deref_mut(&mut self) -> &mut Self::Target {
        Arc::make_mut(&mut self.0)
    }
}

/// A missing field reads as null.
impl Index<&str> for Fields {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        self.get(key).unwrap_or(&Value::Null)
    }
}

impl FromIterator<(String, Value)> for Fields {
    fn from_iter<I: IntoIterator<Item = (String, Value)>>(pairs: I) -> Self {
        Self(Arc::new(pairs.into_iter().collect()))
    }
}

impl IntoIterator for Fields {
    type Item = (String, Value);
    type IntoIter = btree_map::IntoIter<String, Value>;

    fn into_iter(self) -> Self::IntoIter {
        Arc::unwrap_or_clone(self.0).into_iter()
    }
}

impl<'a> IntoIterator for &'a Fields {
    type Item = (&'a String, &'a Value);
    type IntoIter = btree_map::Iter<'a, String, Value>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl From<Map<String, Value>> for Fields {
    fn from(table: Map<String, Value>) -> Self {
        table.into_iter().collect()
    }
}

impl From<&Map<String, Value>> for Fields {
    fn from(table: &Map<String, Value>) -> Self {
        table.clone().into()
    }
}

impl From<Fields> for Value {
    fn from(fields: Fields) -> Self {
        Self::Object(fields.into_iter().collect())
    }
}

/// How the engine treats an input.
#[derive(Clone, Copy, Debug, Default)]
pub struct FieldFlags {
    /// It says how to reach the resource, not what it is. Changing it needs no step.
    pub access: bool,
    /// A secret in it only grants access. Rotating that secret needs no step.
    pub credential: bool,
    /// A delete does not use it, and so does not need its secrets.
    pub payload: bool,
}
