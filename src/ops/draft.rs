//! An edit that is held against what its author saw: their changes merge with those of others,
//! unless both have changed the same field.

use serde_json::Value;

use crate::{
    model::{
        Fields, Record,
        fields::{self, Clash},
    },
    providers::service::COUNT,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Draft {
    /// As they saw it. Fields that they have left alone need not be here.
    pub base: Fields,
    pub mine: Fields,
}

/// A draft that was not written, and the record that it met.
#[derive(Clone, Debug, thiserror::Error)]
#[error("conflict: {} has changed {} meanwhile; nothing was changed", theirs.changed_by, theirs.address)]
pub struct Collision {
    pub draft: Draft,
    pub theirs: Record,
    /// Never empty.
    pub clashes: Vec<Clash>,
}

impl Draft {
    pub fn count(seen: u32, wanted: u32) -> Self {
        let [base, mine] =
            [seen, wanted].map(|count| Fields::from_iter([(COUNT.to_owned(), count.into())]));
        Self { base, mine }
    }

    /// The count before and after, where that is all that it changes.
    pub fn as_count(&self) -> Option<(u32, u32)> {
        let count = |value: &Option<Value>| value.as_ref()?.as_u64()?.try_into().ok();
        match &fields::diff(&self.base, &self.mine)[..] {
            [only] if only.field == COUNT => count(&only.from).zip(count(&only.to)),
            _ => None,
        }
    }

    pub(super) fn onto(&self, theirs: &Record) -> Result<Fields, Box<Collision>> {
        let mut clashes = fields::clashes(&self.base, &self.mine, &theirs.spec);
        // Two who each add one arrive at the same count, and may well want two more.
        let [base, mine, live] =
            [&self.base, &self.mine, &theirs.spec].map(|it| it.get(COUNT).cloned());
        if self.as_count().is_some() && mine == live {
            clashes.push(Clash { path: vec![COUNT.to_owned()], base, mine, theirs: live });
        }
        match clashes {
            none if none.is_empty() => Ok(fields::merge(&self.base, &self.mine, &theirs.spec)),
            clashes => {
                Err(Box::new(Collision { draft: self.clone(), theirs: theirs.clone(), clashes }))
            }
        }
    }
}

impl Collision {
    /// The count that has both sides' changes in it, where only the count is at issue.
    pub fn both(&self) -> Option<u32> {
        let (seen, wanted) = self.draft.as_count()?;
        let theirs = u32::try_from(self.theirs.spec.get(COUNT)?.as_u64()?).ok()?;
        (theirs + wanted).checked_sub(seen)
    }

    /// The draft anew, from their record, with one chosen value for each clash.
    pub fn settled(&self, chosen: impl IntoIterator<Item = Option<Value>>) -> Draft {
        let base = self.theirs.spec.clone();
        let mut mine = fields::merge(&self.draft.base, &self.draft.mine, &base);
        for (clash, value) in self.clashes.iter().zip(chosen) {
            fields::set(&mut mine, &clash.path, value);
        }
        Draft { base, mine }
    }
}
