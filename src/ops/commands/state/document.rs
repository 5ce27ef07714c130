//! The export format: the whole state as one JSON document. Users keep files in this format, so its
//! fields must stay stable.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{
    engine::resolve,
    kinds::resource,
    model::{
        Address, Author, Entry, Fields, Generation, Hash, Id, InFlight, OperationEvent, Owner,
        Place, Record, Revision, Runs, SecretSource, Span, StepStatus, StoredObservation,
        Timestamp, secret_ref, task_runs::TaskRuns, text::root_cause,
    },
    ops::{
        query::history::{self, ChangeWithVerdict},
        stack::{
            Stack,
            error::{Error, Result},
        },
        write::{migration, secrets::SecretRecorder},
    },
    runtime::spec,
    secrets::keys::id_of,
    store::{
        Item, Range, State,
        keys::{self, FORMAT},
    },
};

/// The size limit of an export, which is read into memory whole.
pub const LARGEST_EXPORT: u64 = 4 << 30;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Export {
    format: i64,
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub environment: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mark: Option<Id>,
    pub records: Vec<Exported>,
    pub resources: Vec<Resource>,
    #[serde(default)]
    pub observations: BTreeMap<Address, StoredObservation>,
    #[serde(default)]
    pub secrets: Secrets,
    /// Without the runs in progress, which an import must not start again.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub task_runs: BTreeMap<Address, TaskRuns>,
    #[serde(default)]
    pub history: Vec<ChangeWithVerdict>,
    #[serde(default)]
    pub operations: Vec<OperationEvent>,
    #[serde(default)]
    pub last_apply: Option<Author>,
    #[serde(default)]
    pub last_rollback: Option<Author>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Exported {
    #[serde(flatten)]
    pub record: Record,
    /// The record's revision in the exported store. An import assigns a new one.
    #[serde(default)]
    revision: Revision,
}

/// The names and fingerprints of secrets, never their values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Secrets {
    /// The id of the stack's key. The key itself is not exported.
    #[serde(default)]
    pub key_id: Option<String>,
    /// The key itself. Present only in format 1.
    #[serde(default, skip_serializing)]
    pub key: Option<String>,
    /// Each secret's name, with the fingerprints of its last few values.
    pub names: BTreeMap<String, Vec<String>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<SecretSource>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resource {
    pub address: Address,
    #[serde(default)]
    generation: Generation,
    /// `status`, `owner` and `since` describe the step in flight, if any.
    status: Option<StepStatus>,
    owner: Option<Owner>,
    since: Option<Timestamp>,
    pub parent: Option<Address>,
    #[serde(default)]
    dependencies: BTreeSet<Address>,
    #[serde(default)]
    inputs: Fields,
    /// The outputs, including what the last read added or changed.
    #[serde(default)]
    outputs: Fields,
    /// The outputs as applied, if they differ from `outputs`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    applied_outputs: Option<Fields>,
    #[serde(default)]
    private: Fields,
    #[serde(default)]
    problems: Vec<String>,
    owns: Option<String>,
    applied: Option<Hash>,
    timeout: Option<Span>,
    #[serde(default)]
    doubtful: bool,
    #[serde(default)]
    external: bool,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    found: BTreeSet<Place>,
    #[serde(default)]
    group: bool,
    #[serde(default, skip_serializing_if = "Runs::is_empty")]
    runs: Runs,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    home: Option<Place>,
}

impl Resource {
    fn of(state: &State, entry: &Entry) -> Self {
        let outputs = resolve::as_last_read(state, entry);
        let entry = entry.clone();
        Self {
            parent: entry.address.part().map(|_| entry.address.root()),
            status: entry.status(),
            since: entry.step.as_ref().map(|step| step.since),
            owner: entry.step.map(|step| step.owner),
            applied_outputs: Some(entry.outputs).filter(|applied| *applied != outputs),
            outputs,
            address: entry.address,
            generation: entry.generation,
            dependencies: entry.dependencies,
            inputs: entry.inputs,
            private: entry.private,
            problems: entry.problems,
            owns: entry.owns,
            applied: entry.applied,
            timeout: entry.timeout,
            doubtful: entry.doubtful,
            external: entry.external,
            found: entry.found,
            group: entry.group,
            runs: entry.runs,
            home: entry.home,
        }
    }

    pub fn entry(&self) -> Entry {
        let own = self.clone();
        let owner = own.owner.unwrap_or(Owner { actor: "unknown".to_owned(), operation: Id(0) });
        let since = own.since.unwrap_or_default();
        Entry {
            address: own.address,
            generation: own.generation,
            step: own.status.map(|status| InFlight { status, owner, since }),
            inputs: own.inputs,
            outputs: own.applied_outputs.unwrap_or(own.outputs),
            private: own.private,
            dependencies: own.dependencies,
            owns: own.owns,
            applied: own.applied,
            timeout: own.timeout,
            problems: own.problems,
            doubtful: own.doubtful,
            external: own.external,
            found: own.found,
            group: own.group,
            runs: own.runs,
            home: own.home,
        }
    }
}

/// Returns the key ranges that an export, a verify or an import must read.
pub fn ranges() -> Vec<Range> {
    let history = [keys::CHANGES, keys::VERDICTS, keys::OPERATION_EVENTS];
    [keys::everything(), keys::under(&history), keys::under(&keys::INDEXES)].concat()
}

fn finished(all: &TaskRuns) -> TaskRuns {
    TaskRuns {
        runs: all.runs.iter().filter(|run| run.end.is_some()).cloned().collect(),
        ..all.clone()
    }
}

impl Export {
    pub fn of(state: &State, items: &[Item]) -> Result<Self> {
        let (history, events) = history::decode(items)?;
        let records = state.records.values().cloned();
        let observations = state.observations.iter();
        Ok(Self {
            format: FORMAT,
            name: state.name.clone(),
            environment: state.environment.clone(),
            mark: state.mark,
            records: records.map(|r| Exported { record: r.value, revision: r.revision }).collect(),
            resources: state.entries.values().map(|entry| Resource::of(state, entry)).collect(),
            observations: observations.map(|(at, seen)| (at.clone(), seen.value.clone())).collect(),
            secrets: Secrets {
                key_id: state.key_id.clone(),
                key: None,
                names: state.used_secrets(),
                source: state.secret_source.clone(),
            },
            task_runs: state.task_runs.iter().map(|(at, it)| (at.clone(), finished(it))).collect(),
            history,
            operations: events,
            last_apply: state.last_apply.clone(),
            last_rollback: state.last_rollback.clone(),
        })
    }

    pub fn parse(text: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Head {
            format: i64,
        }
        let wrong = |error| Error::Invalid(format!("this is not a state export: {error}"));
        match serde_json::from_str::<Head>(text).map_err(wrong)?.format {
            1..=FORMAT => serde_json::from_str(text).map_err(wrong),
            other => Err(Error::Invalid(format!(
                "this export has format {other}, and this trueup reads formats 1 to {FORMAT}{}",
                if other > FORMAT { "; upgrade trueup" } else { "" }
            ))),
        }
    }

    /// Returns whether a folder needs the stack's key to make full use of this export.
    pub fn needs_key(&self) -> bool {
        let has_digest = |it: &Exported| it.record.extra.contains_key(spec::ENV_FILE_DIGEST);
        !self.secrets.names.is_empty()
            || self.records.iter().any(has_digest)
            || self.resources.iter().any(|it| it.address.kind() == resource::KIND)
            || self.resources.iter().any(|it| !secret_ref::all_in(&it.outputs).is_empty())
    }

    /// Returns the highest revision of the store that the export came from.
    pub fn highest_revision(&self) -> Revision {
        let past = self.history.iter().filter_map(|item| item.change.revision);
        self.records.iter().map(|record| record.revision).chain(past).max().unwrap_or_default()
    }

    pub fn text(&self) -> String {
        serde_json::to_string_pretty(self).unwrap_or_default() + "\n"
    }
}

/// Exports the state as of one revision.
pub async fn export(stack: &Stack) -> Result<Export> {
    let items = stack.store.list(&ranges()).await?.items;
    let mut state = State::of(&items)?;
    // A format 1 store is left unchanged, but is exported as if it had been migrated.
    if state.key_id.is_none() && state.name.is_some() {
        let vault = SecretRecorder::open(stack, []).await?.vault;
        vault.keys.save(&stack.folder).map_err(|it| {
            Error::Failed(format!(
                "cannot save the stack's key in {}: {}; run `trueup reconcile` to upgrade the store",
                stack.folder.key().display(),
                root_cause(&it)
            ))
        })?;
        state = migration::from_format_1(&stack.kinds, &vault, &state);
        state.key_id = vault.keys.current().map(id_of);
    }
    Export::of(&state, &items)
}
