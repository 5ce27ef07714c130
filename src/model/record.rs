//! Records: the desired state at an address.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    Address, Difference, Entry, Fields, Hash, Id, Place, Span, Timestamp, fields, secret_ref,
    template::{self, VAR},
};

/// Fields that operators change routinely, so the hash that guards a write ignores them.
const UNHASHED: [&str; 3] = ["instances", "state", "annotation"];

/// The field in which trueup records the image that a container's `image` or `build` gave. It is in
/// the spec, so that the history has it and a rollback restores it.
pub const RESOLVED_IMAGE: &str = "resolved_image";
/// The same for a provider's program. A command then needs no lock file.
pub const PINNED: &str = "pinned";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub address: Address,
    /// The validated, canonical spec, with references unresolved.
    pub spec: Fields,
    pub hash: Hash,
    /// The form last applied from the manifest. The next manifest edit is computed against it.
    pub manifest: Fields,
    /// What the manifest has, by dotted name, in the fields whose variables are already filled in
    /// above. Those are the fields that trueup reads from the spec itself, such as a count.
    #[serde(default, skip_serializing_if = "Fields::is_empty")]
    pub templates: Fields,
    pub dependencies: BTreeSet<Address>,
    /// The fingerprint of each secret that the spec names, as of the last apply.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, String>,
    /// The value of each variable that the record depends on. The commit that changes a variable
    /// updates these too, so a record does not count as applied after its variables have changed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub vars: BTreeMap<String, String>,
    /// Inputs that come from neither the spec nor a reference, such as a service's restart count.
    #[serde(default, skip_serializing_if = "Fields::is_empty")]
    pub extra: Fields,
    /// The serial of the record's latest change in the history.
    #[serde(default)]
    pub serial: u64,
    pub changed_by: String,
    pub changed_at: Timestamp,
    /// Who last changed each field in which the spec differs from the manifest form.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub signatures: BTreeMap<String, Signature>,
    /// For a run-once kind: set if the record was last written by a rollback.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rolled_back: Option<RolledBack>,
    /// The machine that first applied the record. Only set on a shared store, for a record without
    /// `on`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub home: Option<Place>,
    /// For a service with a canary: whether a rollback wrote this spec, which then needs none.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub skips_canary: bool,
    #[serde(default, skip_serializing_if = "Autoscaling::is_unused")]
    pub autoscaling: Autoscaling,
}

/// What a service's record keeps about its autoscaler. It is no part of the spec, so neither an
/// apply nor a rollback changes it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Autoscaling {
    /// The serial of the autoscaler's latest change in the history.
    pub serial: u64,
    /// Who paused the autoscaler by setting the count by hand.
    pub paused: Option<Signature>,
}

impl Autoscaling {
    fn is_unused(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    pub by: String,
    pub at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RolledBack {
    pub operation: Id,
    /// The record had succeeded and was then deleted, along with its run history.
    pub revived: bool,
}

impl Record {
    /// Creates a record that matches its manifest form and has no author yet.
    pub fn new(address: Address, spec: Fields, dependencies: BTreeSet<Address>) -> Self {
        Self {
            address,
            hash: Self::hash_of(&spec),
            manifest: spec.clone(),
            templates: Fields::new(),
            spec,
            dependencies,
            secrets: BTreeMap::new(),
            vars: BTreeMap::new(),
            extra: Fields::new(),
            serial: 0,
            changed_by: String::new(),
            changed_at: Timestamp::default(),
            signatures: BTreeMap::new(),
            rolled_back: None,
            home: None,
            skips_canary: false,
            autoscaling: Autoscaling::default(),
        }
    }

    /// Returns the value stored in an entry once this record is fully applied: the hash, combined
    /// with everything outside the spec that affects the inputs.
    pub fn stamp(&self) -> Hash {
        let Self { hash, secrets, extra, vars, rolled_back, .. } = self;
        let parts = match (secrets.is_empty(), extra.is_empty()) {
            _ if !vars.is_empty() || rolled_back.is_some() => {
                serde_json::to_vec(&(hash, secrets, extra, vars, rolled_back))
            }
            (true, true) => return hash.clone(),
            (_, true) => serde_json::to_vec(&(hash, secrets)),
            (_, false) => serde_json::to_vec(&(hash, secrets, extra)),
        };
        Hash::of_bytes(&parts.unwrap_or_default())
    }

    /// Returns the manifest form as it was written, whatever values its variables have.
    pub fn written(&self) -> Fields {
        let mut written = fields::with_dotted(&self.manifest, &self.templates);
        for own in [RESOLVED_IMAGE, PINNED] {
            if written.contains_key(own) {
                written.remove(own);
            }
        }
        written
    }

    /// Whether the manifest form was written as `declared`. A value that the record has encrypted
    /// cannot be compared, and counts as equal.
    pub fn is_written_as(&self, declared: &Fields) -> bool {
        fn fits(stored: &Value, declared: &Value) -> bool {
            match (stored, declared) {
                (Value::Object(a), Value::Object(b)) => {
                    a.len() == b.len()
                        && a.iter().all(|(key, it)| b.get(key).is_some_and(|other| fits(it, other)))
                }
                (Value::Array(a), Value::Array(b)) => {
                    a.len() == b.len() && a.iter().zip(b).all(|(a, b)| fits(a, b))
                }
                _ if stored == declared => true,
                _ => {
                    stored.is_string()
                        && !secret_ref::within(stored).is_empty()
                        && !declared.as_str().is_some_and(|it| {
                            template::references(it).is_ok_and(|all| !all.is_empty())
                        })
                }
            }
        }
        let written = self.written();
        written == *declared || fits(&written.into(), &declared.clone().into())
    }

    /// Records `by` as the author of the change from `before` to this record.
    pub fn sign(&mut self, before: Option<&Self>, by: &str, at: Timestamp) {
        let mut signatures = before.map(|before| before.signatures.clone()).unwrap_or_default();
        let live = fields::diff(&self.manifest, &self.spec);
        if let Some(before) = before.filter(|_| !live.is_empty()) {
            let edited = fields::diff(&before.spec, &self.spec).into_iter();
            signatures.extend(edited.map(|edit| (edit.field, Signature { by: by.to_owned(), at })));
        }
        signatures.retain(|field, _| live.iter().any(|it| fields::overlap(&it.field, field)));
        (self.signatures, self.changed_by, self.changed_at) = (signatures, by.to_owned(), at);
    }

    /// Returns the author and time of the last change to a field that is overridden live.
    pub fn signature(&self, field: &str) -> Signature {
        let own = self.signatures.iter().filter(|(signed, _)| fields::overlap(signed, field));
        own.map(|(_, signature)| signature.clone())
            .max_by_key(|signature| signature.at)
            .unwrap_or_else(|| Signature { by: self.changed_by.clone(), at: self.changed_at })
    }

    /// Returns the variables whose values differ from `before`, as `var.NAME`.
    pub fn vars_since(&self, before: &Self) -> Vec<Difference> {
        let differs = |(name, new): (&String, &String)| {
            let old = before.vars.get(name).filter(|&old| old != new)?;
            let [from, to] = [old, new].map(|value| Some(value.as_str().into()));
            Some(Difference { field: format!("{VAR}.{name}"), from, to })
        };
        self.vars.iter().filter_map(differs).collect()
    }

    /// Whether an apply that gives `other` has nothing to write.
    pub fn has_content_of(&self, other: &Self) -> bool {
        (&self.spec, &self.manifest, &self.secrets, &self.extra, &self.templates)
            == (&other.spec, &other.manifest, &other.secrets, &other.extra, &other.templates)
    }

    pub fn is_applied_in(&self, entry: &Entry) -> bool {
        entry.applied == Some(self.stamp())
    }

    /// Returns the secrets whose values differ from `before`.
    pub fn rotated_since(&self, before: &Self) -> Vec<String> {
        let differs = |(name, new): &(&String, &String)| {
            before.secrets.get(*name).is_some_and(|old| old != *new)
        };
        self.secrets.iter().filter(differs).map(|(name, _)| name.clone()).collect()
    }

    pub fn is_routine(field: &str) -> bool {
        UNHASHED.contains(&field)
    }

    pub fn hash_of(spec: &Fields) -> Hash {
        let mut hashed = spec.clone();
        hashed.retain(|key, _| !Self::is_routine(key));
        Hash::of_fields(&hashed)
    }

    /// Returns the record's places. There is always at least one.
    pub fn places(&self) -> Vec<Place> {
        let named = Place::named_in(&self.spec);
        if named.is_empty() { vec![self.home.clone().unwrap_or_else(Place::local)] } else { named }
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

    /// Returns the live overrides: fields that differ from the manifest, with `implied` as the
    /// manifest's defaults.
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
