//! Named values, in as little memory as will do. A stack holds several of these for each record.

use std::{fmt, ops::Index, slice, sync::Arc, vec};

use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Map, Value};

type Pair = (String, Value);

/// Keys are sorted, which makes the JSON form canonical. Clones share one list until either is
/// changed, and there is no list while there is no field.
#[derive(Clone, Default)]
pub struct Fields(Option<Arc<Vec<Pair>>>);

impl Fields {
    pub const fn new() -> Self {
        Self(None)
    }

    fn pairs(&self) -> &[Pair] {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }

    fn pairs_mut(&mut self) -> &mut Vec<Pair> {
        Arc::make_mut(self.0.get_or_insert_default())
    }

    fn find(&self, key: &str) -> Result<usize, usize> {
        self.pairs().binary_search_by(|(own, _)| own.as_str().cmp(key))
    }

    pub fn len(&self) -> usize {
        self.pairs().len()
    }

    pub fn is_empty(&self) -> bool {
        self.pairs().is_empty()
    }

    pub fn contains_key(&self, key: &str) -> bool {
        self.find(key).is_ok()
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.find(key).ok().map(|at| &self.pairs()[at].1)
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Value> {
        self.find(key).ok().map(|at| &mut self.pairs_mut()[at].1)
    }

    pub fn insert(&mut self, key: String, value: Value) -> Option<Value> {
        match self.find(&key) {
            Ok(at) => return Some(std::mem::replace(&mut self.pairs_mut()[at].1, value)),
            Err(at) => self.pairs_mut().insert(at, (key, value)),
        }
        None
    }

    /// The field, which is given `value` where it has none.
    pub fn or_insert(&mut self, key: &str, value: Value) -> &mut Value {
        let at = self.find(key).unwrap_or_else(|at| {
            self.pairs_mut().insert(at, (key.to_owned(), value));
            at
        });
        &mut self.pairs_mut()[at].1
    }

    pub fn remove(&mut self, key: &str) -> Option<Value> {
        self.find(key).ok().map(|at| self.pairs_mut().remove(at).1)
    }

    pub fn retain(&mut self, keeps: impl Fn(&String, &Value) -> bool) {
        if !self.iter().all(|(key, value)| keeps(key, value)) {
            self.pairs_mut().retain(|(key, value)| keeps(key, value));
        }
    }

    pub fn iter(&self) -> Iter<'_> {
        self.pairs().iter().map(|(key, value)| (key, value))
    }

    pub fn keys(&self) -> impl Iterator<Item = &String> + Clone {
        self.iter().map(|(key, _)| key)
    }

    pub fn values(&self) -> impl Iterator<Item = &Value> {
        self.iter().map(|(_, value)| value)
    }

    /// Gives up its own list for the other's, where the two are equal.
    pub fn share_with(&mut self, other: &Self) {
        if self == other {
            self.clone_from(other);
        }
    }
}

type Iter<'a> = std::iter::Map<slice::Iter<'a, Pair>, fn(&Pair) -> (&String, &Value)>;

impl PartialEq for Fields {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.pairs(), other.pairs()) || self.pairs() == other.pairs()
    }
}

impl Eq for Fields {}

impl fmt::Debug for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self).finish()
    }
}

/// Null where there is no such field.
impl Index<&str> for Fields {
    type Output = Value;

    fn index(&self, key: &str) -> &Value {
        self.get(key).unwrap_or(&Value::Null)
    }
}

/// Of two with one key, the later counts.
impl FromIterator<Pair> for Fields {
    fn from_iter<I: IntoIterator<Item = Pair>>(pairs: I) -> Self {
        let mut pairs = Vec::from_iter(pairs);
        if !pairs.is_sorted_by(|a, b| a.0 < b.0) {
            pairs.reverse();
            pairs.sort_by(|a, b| a.0.cmp(&b.0));
            pairs.dedup_by(|a, b| a.0 == b.0);
        }
        pairs.shrink_to_fit();
        Self((!pairs.is_empty()).then(|| Arc::new(pairs)))
    }
}

impl Extend<Pair> for Fields {
    fn extend<I: IntoIterator<Item = Pair>>(&mut self, pairs: I) {
        let mut pairs = pairs.into_iter().peekable();
        if pairs.peek().is_some() {
            *self = std::mem::take(self).into_iter().chain(pairs).collect();
        }
    }
}

impl IntoIterator for Fields {
    type Item = Pair;
    type IntoIter = vec::IntoIter<Pair>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.map(Arc::unwrap_or_clone).unwrap_or_default().into_iter()
    }
}

impl<'a> IntoIterator for &'a Fields {
    type Item = (&'a String, &'a Value);
    type IntoIter = Iter<'a>;

    fn into_iter(self) -> Iter<'a> {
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
        table.iter().map(|(key, value)| (key.clone(), value.clone())).collect()
    }
}

impl From<Fields> for Value {
    fn from(fields: Fields) -> Self {
        Self::Object(fields.into_iter().collect())
    }
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self)
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Pairs;

        impl<'de> Visitor<'de> for Pairs {
            type Value = Fields;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a map")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Fields, A::Error> {
                let mut pairs = Vec::with_capacity(2);
                while let Some(pair) = map.next_entry()? {
                    pairs.push(pair);
                }
                Ok(Fields::from_iter(pairs))
            }
        }

        deserializer.deserialize_map(Pairs)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_does_as_a_plain_map_does_and_a_clone_stays_as_it_was(
            moves in prop::collection::vec((0..4_u8, "[a-e]", "[a-e]", 0..9), 0..30),
        ) {
            let (mut fields, mut map) = (Fields::new(), Map::new());
            for (which, key, other, value) in moves {
                let value = Value::from(value);
                let (before, was) = (fields.clone(), map.clone());
                let pairs = [(key.clone(), value.clone()), (other, Value::Null)];
                match which {
                    0 => prop_assert_eq!(
                        fields.insert(key.clone(), value.clone()),
                        map.insert(key, value)
                    ),
                    1 => prop_assert_eq!(fields.remove(&key), map.remove(&key)),
                    2 => {
                        fields.extend(pairs.clone());
                        map.extend(pairs);
                    }
                    _ => {
                        fields.retain(|own, _| *own != key);
                        map.retain(|own, _| *own != key);
                    }
                }
                let text = serde_json::to_string(&fields).unwrap();
                prop_assert_eq!(&text, &serde_json::to_string(&map).unwrap());
                prop_assert_eq!(&serde_json::from_str::<Fields>(&text).unwrap(), &fields);
                prop_assert_eq!(before, was.into());
            }
        }
    }
}
