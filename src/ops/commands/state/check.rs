//! The `state verify` operation, for the store or an export.

use std::collections::BTreeSet;

use serde::Serialize;

use super::document::{self, Export, Resource};
use crate::{
    engine::{
        ReadCapability,
        verify::{self, Flaw, FlawKind},
    },
    kinds::{Kinds, balancer, var},
    model::{Address, Entry, Hash, Record, fields, text::counted},
    ops::stack::{Stack, error::Result},
    store::{State, keys},
};

/// An upper bound far above any real counter, and far below where incrementing would overflow.
pub const HIGHEST_COUNT: u64 = 1 << 53;

#[derive(Debug, Serialize)]
pub struct Report {
    pub ok: bool,
    pub records: usize,
    pub resources: usize,
    pub faults: Vec<Flaw>,
}

impl Report {
    fn new(records: usize, resources: usize, faults: Vec<Flaw>) -> Self {
        Self { ok: faults.is_empty(), records, resources, faults }
    }

    /// Summarises the report, such as `3 records, 4 resources, no faults`.
    pub fn tally(&self) -> String {
        let faults =
            if self.ok { "no faults".to_owned() } else { counted(self.faults.len(), "fault") };
        [counted(self.records, "record"), counted(self.resources, "resource"), faults].join(", ")
    }
}

pub fn flaws(kinds: &Kinds, records: &[&Record], entries: &[&Entry]) -> Vec<Flaw> {
    let mut found = Vec::new();
    let mut records: Vec<Record> = records.iter().map(|&record| record.clone()).collect();
    for record in &mut records {
        let Some(kind) = kinds.get(record.address.kind()) else { continue };
        let checked = kind.check_record(record);
        let problems = checked
            .problems
            .iter()
            .map(|problem| format!("{}: {}", problem.subject(&record.address), problem.message));
        let unsealed = checked.secrets.keys().filter(|&name| !record.secrets.contains_key(name));
        let is_part = record.address.part().is_some();
        let wrong = problems
            .chain(unsealed.map(|name| format!("the secret {name} has no fingerprint")))
            .chain(is_part.then(|| "only a top-level address can have a record".to_owned()));
        found.extend(
            wrong.map(|why| {
                Flaw::at(&record.address, FlawKind::BadSpec, format!("bad spec: {why}"))
            }),
        );
        record.dependencies.extend(checked.dependencies());
    }
    found.extend(unpinned_vars(&records));
    for entry in entries.iter().filter(|entry| entry.generation > HIGHEST_COUNT) {
        found.push(Flaw::at(&entry.address, FlawKind::BadStep, "its generation is out of range"));
    }
    for entry in entries.iter().filter(|entry| entry.step.is_none()) {
        let flaw =
            |why| Flaw::at(&entry.address, FlawKind::BadSpec, format!("bad resource: {why}"));
        found.extend(unusable(kinds, entry).into_iter().map(flaw));
    }
    let missing = |need: &Address| match need.kind() {
        balancer::KIND => (FlawKind::MissingBalancer, "balancer"),
        _ => (FlawKind::MissingDependency, "dependency"),
    };
    found.extend(verify::flaws(&records.iter().collect::<Vec<_>>(), entries, missing));
    found.sort_by(|a, b| a.address.cmp(&b.address));
    found
}

/// Checks that each record has a value for each of its variables. After an interrupted multi-commit
/// change, that may be the old value until the next apply.
fn unpinned_vars(records: &[Record]) -> Vec<Flaw> {
    let mut found = Vec::new();
    for record in records {
        for var in record.dependencies.iter().filter(|need| need.kind() == var::KIND) {
            if !record.vars.contains_key(var.name()) {
                let why = format!("bad spec: its `vars` lack a value for {var}");
                found.push(Flaw::at(&record.address, FlawKind::BadSpec, why));
            }
        }
    }
    found
}

/// Returns the reasons why no step could run on an entry.
fn unusable(kinds: &Kinds, entry: &Entry) -> Vec<String> {
    let Some((kind, editor)) =
        kinds.get(entry.address.kind()).and_then(|kind| Some((kind, kind.editor()?)))
    else {
        return Vec::new();
    };
    let mut spec = entry.inputs.clone();
    spec.insert("external".to_owned(), entry.external.into());
    let lacking = kind
        .validate(&spec)
        .into_iter()
        .filter(|problem| fields::get(&spec, &problem.path).is_none());
    let mut found: Vec<_> =
        lacking.map(|problem| format!("its inputs lack `{}`", problem.path.join("."))).collect();
    if let ReadCapability::None { needs: Some(name), .. } = editor.read_capability(entry) {
        found.push(format!("its outputs lack `{name}`"));
    }
    found
}

pub fn of_export(kinds: &Kinds, export: &Export) -> Report {
    let records: Vec<_> = export.records.iter().map(|exported| &exported.record).collect();
    let entries: Vec<_> = export.resources.iter().map(Resource::entry).collect();
    let mut found = flaws(kinds, &records, &entries.iter().collect::<Vec<_>>());
    let present: BTreeSet<_> = entries.iter().map(|entry| &entry.address).collect();
    for Resource { address, parent, .. } in &export.resources {
        let real = address.part().map(|_| address.root());
        if let Some(parent) = parent.as_ref().filter(|_| *parent != real) {
            let why =
                if present.contains(parent) { "is not its parent" } else { "is not a resource" };
            found.push(Flaw::at(
                address,
                FlawKind::MissingParent,
                format!("missing parent: {parent} {why}"),
            ));
        }
    }
    let is_key = |key: &String| key.len() == Hash::of_bytes(&[]).as_str().len();
    if let Some(sealed) = records.iter().find(|record| !record.secrets.is_empty())
        && export.secrets.key_id.is_none()
        && !export.secrets.key.as_ref().is_some_and(is_key)
    {
        let message = "bad hash: `secrets` names no key, so every secret would count as rotated";
        found.push(Flaw::at(&sealed.address, FlawKind::BadHash, message));
    }
    Report::new(records.len(), entries.len(), found)
}

pub fn verify_text(kinds: &Kinds, text: &str) -> Result<Report> {
    Ok(of_export(kinds, &Export::parse(text)?))
}

pub async fn verify(stack: &Stack) -> Result<Report> {
    let damaged = |message| Flaw { kind: FlawKind::Damaged, address: None, message };
    let mut found: Vec<_> = stack.store.damage().await?.into_iter().map(damaged).collect();
    let mut items = stack.store.list(&document::ranges()).await?.items;
    items.retain(|item| {
        let alone = std::slice::from_ref(item);
        let decoded = State::of(alone).and_then(|_| crate::ops::query::history::decode(alone));
        decoded.map_err(|error| found.push(damaged(error.to_string()))).is_ok()
    });
    let state = State::of(&items)?;
    let records: Vec<_> = state.records.values().map(|record| &record.value).collect();
    let entries: Vec<_> = state.entries.values().map(|entry| &entry.value).collect();
    found.extend(flaws(&stack.kinds, &records, &entries));
    items.retain(|item| keys::is_index(&item.key));
    found.extend(verify::index_flaws(&records, &entries, &items));
    Ok(Report::new(records.len(), entries.len(), found))
}
