//! Finds in the history the operations that a rollback undoes, and the records as they were before
//! them.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    kinds::var,
    model::{Address, Author, Change, Fields, Id, OperationEvent, Outcome, Record, fields, text},
    ops::{
        query::history::{ChangeWithVerdict, is_deploy},
        stack::error::{Error, Result},
    },
};

/// The name for the newest deploy.
pub const LAST: &str = "last";
/// The shortest id prefix that is accepted in place of the full id.
const ID_PREFIX: usize = 4;

/// The parts of a record that the history keeps.
#[derive(Clone, Debug, PartialEq)]
pub struct RecordContent {
    pub spec: Fields,
    pub manifest: Fields,
}

impl RecordContent {
    fn after(change: &Change) -> Option<Self> {
        let spec = change.spec.clone()?;
        Some(Self { manifest: change.manifest.clone().unwrap_or_else(|| spec.clone()), spec })
    }

    pub fn of(record: &Record) -> Self {
        Self { spec: record.spec.clone(), manifest: record.manifest.clone() }
    }

    /// Applies the change from `left` to `wanted`, except for fields that have been changed again
    /// since.
    pub fn with_change_applied(&self, left: &Self, wanted: &Self) -> Self {
        let carry = |left, wanted, live| {
            let mut merged = fields::merge(left, wanted, live);
            for clash in fields::clashes(left, wanted, live) {
                fields::set(&mut merged, &clash.path, clash.theirs);
            }
            merged
        };
        Self {
            spec: carry(&left.spec, &wanted.spec, &self.spec),
            manifest: carry(&left.manifest, &wanted.manifest, &self.manifest),
        }
    }
}

/// One record as the operations left it, and as it would be without them. `None` means no record.
#[derive(Debug, PartialEq)]
pub struct Reversal {
    pub left: Option<RecordContent>,
    pub wanted: Option<RecordContent>,
}

pub struct OperationHistory<'a> {
    /// The changes of each address, oldest first.
    changes: BTreeMap<&'a Address, Vec<&'a Change>>,
    operations: BTreeMap<Id, Vec<&'a ChangeWithVerdict>>,
    events: &'a [OperationEvent],
}

impl<'a> OperationHistory<'a> {
    pub fn new(history: &'a [ChangeWithVerdict], events: &'a [OperationEvent]) -> Self {
        let mut past = Self { changes: BTreeMap::new(), operations: BTreeMap::new(), events };
        for judged @ ChangeWithVerdict { change, .. } in
            history.iter().filter(|it| !it.change.is_autoscaled())
        {
            past.changes.entry(&change.address).or_default().push(change);
            past.operations.entry(change.author.operation).or_default().push(judged);
        }
        past
    }

    fn written(&self, operation: Id) -> impl Iterator<Item = &'a Change> + '_ {
        self.operations.get(&operation).into_iter().flatten().map(|judged| &judged.change)
    }

    fn last_deploy(&self) -> Option<&'a Author> {
        self.deploys().first().copied()
    }

    /// Describes an operation, such as `release 2 → 3, by ana@ops-1 at 2026-03-02 03:14:07 UTC`.
    pub fn about(&self, author: &Author) -> String {
        let of_var = |change: &Change| {
            let edit = change.edits.iter().find(|edit| edit.field == var::VALUE)?;
            let [from, to] = [&edit.from, &edit.to]
                .map(|it| text::shorten(&it.as_ref().map(fields::show).unwrap_or_default(), 24));
            Some(format!("{} {from} → {to}", change.address.name()))
        };
        let written = || self.written(author.operation);
        let vars =
            text::listed(written().filter(|it| it.address.kind() == var::KIND).filter_map(of_var));
        let what =
            if vars.is_empty() { text::listed(written().map(|it| &it.address)) } else { vars };
        format!("{what}, by {} at {} UTC", author.actor, author.at)
    }

    /// Returns the deploys, newest first. Those that changed only counts are skipped.
    pub fn deploys(&self) -> Vec<&'a Author> {
        let counts = |change: &&&Change| {
            is_deploy(change.author.verb, &change.address, &change.edits)
                && (change.is_substantial()
                    || change.edits.is_empty()
                    || !change.rotated.is_empty())
        };
        let mut all: Vec<_> = self.changes.values().flatten().filter(counts).collect();
        all.sort_by_key(|change| std::cmp::Reverse((change.author.at, change.revision)));
        all.dedup_by_key(|change| change.author.operation);
        all.into_iter().map(|change| &change.author).collect()
    }

    fn changed_nothing_error(&self, operation: &str) -> Error {
        let last = self.last_deploy().map(|it| it.operation.short());
        let last = last
            .map(|id| format!("; the last deploy that changed one is {id}"))
            .unwrap_or_default();
        Error::Invalid(format!("operation {operation} changed no record{last}"))
    }

    /// Returns the operation that `name` refers to.
    pub fn find(&self, name: &str, last_apply: Option<&Author>) -> Result<&'a Author> {
        let missing = |what: String| Error::Missing(format!("{what}; see `trueup history`"));
        if name == LAST {
            let last =
                self.last_deploy().ok_or_else(|| missing("there has been no deploy".into()))?;
            // If the last apply changed no record, as when only a file was edited, do not roll back
            // the release before it, unless that apply was retrying a failed deploy.
            return match last_apply.filter(|it| !self.operations.contains_key(&it.operation)) {
                Some(later) if self.has_succeeded(last.operation) => {
                    Err(self.changed_nothing_error(&later.operation.short()))
                }
                _ => Ok(last),
            };
        }
        if name.len() < ID_PREFIX || !name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(Error::Invalid(format!(
                "`{name}` is not an operation id; give `{LAST}`, or an id from `trueup history`"
            )));
        }
        let fits = |id: &Id| id.to_string().starts_with(&name.to_lowercase());
        let found = self.operations.keys().filter(|id| fits(id));
        let found: Vec<_> = found.filter_map(|&id| self.written(id).next()).collect();
        match found[..] {
            [only] => Ok(&only.author),
            [] if self.events.iter().any(|event| fits(&event.author.operation)) => {
                Err(self.changed_nothing_error(name))
            }
            [] => Err(missing(format!("there is no operation {name}"))),
            _ => Err(Error::Invalid(format!(
                "`{name}` could be {}",
                text::listed(found.iter().map(|change| change.author.operation))
            ))),
        }
    }

    pub fn has_succeeded(&self, operation: Id) -> bool {
        let verdicts = self.operations.get(&operation).into_iter().flatten();
        let events = self.events.iter().filter(|event| event.author.operation == operation);
        (verdicts.map(|judged| judged.verdict.as_ref()))
            .chain(events.map(|event| Some(&event.verdict)))
            .all(|verdict| verdict.is_some_and(|verdict| verdict.outcome == Outcome::Done))
    }

    /// Returns the earlier changes to the same record, newest first.
    fn earlier(&self, change: &'a Change) -> impl Iterator<Item = &'a Change> + '_ {
        let all = self.changes.get(&change.address).into_iter().flatten().rev().copied();
        all.filter(move |other| other.serial < change.serial)
    }

    /// Returns `target` and the failed operations that it was applied on top of, newest first.
    /// Stopping at one of those would restore something that never worked.
    pub fn operations_to_undo(&self, target: &'a Author) -> Vec<&'a Author> {
        let (mut found, mut judged) = (vec![target], BTreeSet::from([target.operation]));
        let mut at = 0;
        while let Some(operation) = found.get(at).map(|author| author.operation) {
            let over =
                self.written(operation).filter(|it| it.over_unfinished && it.is_substantial());
            for replaced in over.filter_map(|it| self.earlier(it).find(|it| it.is_substantial())) {
                let id = replaced.author.operation;
                if !replaced.created && judged.insert(id) && !self.has_succeeded(id) {
                    found.push(&replaced.author);
                }
            }
            at += 1;
        }
        found.sort_by_key(|author| std::cmp::Reverse(author.at));
        found
    }

    pub fn reversals(&self, operations: &[&Author]) -> Result<BTreeMap<&'a Address, Reversal>> {
        let too_old = |operation: Id| {
            Error::Invalid(format!(
                "the history no longer has all of operation {}; use `trueup rollback ADDRESS --to REVISION` to roll back one record",
                operation.short()
            ))
        };
        let mut changes = Vec::new();
        for &&Author { operation, .. } in operations {
            let own: Vec<_> = self.written(operation).collect();
            if own.iter().any(|change| change.others >= own.len()) {
                return Err(too_old(operation));
            }
            changes.extend(own);
        }
        changes.sort_by_key(|change| std::cmp::Reverse(change.serial));
        let mut reversals = BTreeMap::new();
        for change in changes {
            let before = match self.earlier(change).next() {
                _ if change.created => None,
                Some(before) if before.serial + 1 == change.serial => RecordContent::after(before),
                _ => return Err(too_old(change.author.operation)),
            };
            let after = RecordContent::after(change);
            let Reversal { wanted, .. } = (reversals.entry(&change.address))
                .or_insert_with(|| Reversal { left: after.clone(), wanted: after.clone() });
            *wanted = match (after, before) {
                (Some(after), Some(before)) => {
                    wanted.take().map(|it| it.with_change_applied(&after, &before))
                }
                (_, before) => before,
            };
        }
        Ok(reversals)
    }

    /// Returns who last changed `field`, or failing that who last made a substantial change to the
    /// record.
    pub fn last_to_change(&self, address: &Address, field: &str) -> Option<&'a Author> {
        let all = || self.changes.get(address).into_iter().flatten().rev();
        let own = all().find(|it| it.edits.iter().any(|edit| fields::overlap(&edit.field, field)));
        own.or_else(|| all().find(|change| change.is_substantial())).map(|change| &change.author)
    }

    /// Returns the secrets that these operations rotated.
    pub fn rotated(&self, operations: &[&Author]) -> BTreeSet<&'a String> {
        let changes = operations.iter().flat_map(|author| self.written(author.operation));
        changes.flat_map(|change| &change.rotated).collect()
    }
}
