//! What is desired at an address.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Address, Difference, Entry, Fields, Hash, Span, Timestamp, fields};

/// Operators change these all day, so a guard by hash looks past them.
const UNHASHED: [&str; 3] = ["instances", "state", "annotation"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub address: Address,
    /// Checked and canonical, with references unresolved.
    pub spec: Fields,
    pub hash: Hash,
    /// The form last applied from the manifest: the base against which the next edit is told.
    pub manifest: Fields,
    pub dependencies: BTreeSet<Address>,
    /// The fingerprint of each secret that the spec names, as of the last apply.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, String>,
    /// Inputs that come from neither the spec nor a reference, as a service's count of restarts.
    #[serde(default, skip_serializing_if = "Fields::is_empty")]
    pub extra: Fields,
    /// Of its latest change in the history.
    #[serde(default)]
    pub serial: u64,
    pub changed_by: String,
    pub changed_at: Timestamp,
}

impl Record {
    /// As the manifest would have it, and changed by nobody yet.
    pub fn new(address: Address, spec: Fields, dependencies: BTreeSet<Address>) -> Self {
        Self {
            address,
            hash: Self::hash_of(&spec),
            manifest: spec.clone(),
            spec,
            dependencies,
            secrets: BTreeMap::new(),
            extra: Fields::new(),
            serial: 0,
            changed_by: String::new(),
            changed_at: Timestamp::default(),
        }
    }

    /// What an entry bears once this is applied in full: the hash, with the secrets' values and
    /// the extra inputs in it.
    pub fn stamp(&self) -> Hash {
        let parts = match (self.secrets.is_empty(), self.extra.is_empty()) {
            (true, true) => return self.hash.clone(),
            (_, true) => serde_json::to_vec(&(&self.hash, &self.secrets)),
            (_, false) => serde_json::to_vec(&(&self.hash, &self.secrets, &self.extra)),
        };
        Hash::of_bytes(&parts.unwrap_or_default())
    }

    pub fn is_applied_in(&self, entry: &Entry) -> bool {
        entry.applied == Some(self.stamp())
    }

    /// The secrets that have another value than in `before`.
    pub fn rotated_since(&self, before: &Self) -> Vec<String> {
        let differs = |(name, new): &(&String, &String)| {
            before.secrets.get(*name).is_some_and(|old| old != *new)
        };
        self.secrets.iter().filter(differs).map(|(name, _)| name.clone()).collect()
    }

    pub fn hash_of(spec: &Fields) -> Hash {
        let mut hashed = spec.clone();
        hashed.retain(|key, _| !UNHASHED.contains(&key.as_str()));
        Hash::of_fields(&hashed)
    }

    pub fn is_protected(&self) -> bool {
        self.flag("protect")
    }

    pub fn adopts(&self) -> bool {
        self.flag("adopt")
    }

    pub fn is_external(&self) -> bool {
        self.flag("external")
    }

    fn flag(&self, name: &str) -> bool {
        self.spec.get(name) == Some(&Value::Bool(true))
    }

    pub fn timeout(&self) -> Option<Duration> {
        self.spec.get("timeout")?.as_str()?.parse::<Span>().ok().map(|span| span.0)
    }

    /// Fields set live that differ from the manifest, given the values that it leaves implied.
    pub fn overrides(&self, mut implied: Fields) -> Vec<Difference> {
        implied.extend(self.manifest.clone());
        fields::diff(&implied, &self.spec)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_hash_ignores_count_state_annotation_and_key_order() {
        let hash = |spec: Value| Record::hash_of(&fields::of(&spec));
        let plain = hash(json!({"command": "a", "dir": "d"}));
        let busy = json!({"dir": "d", "instances": 7, "state": "stopped", "annotation": "x", "command": "a"});
        assert_eq!(hash(busy), plain);
        assert_ne!(hash(json!({"command": "b", "dir": "d"})), plain);
        assert_eq!(plain, Hash::of_bytes(br#"{"command":"a","dir":"d"}"#));
    }
}
