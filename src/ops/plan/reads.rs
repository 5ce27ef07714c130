//! The few resource reads that a plan makes. All other drift comes from the last refresh.

use std::{collections::BTreeSet, path::PathBuf};

use futures_util::{StreamExt, stream};
use serde_json::Value;

use crate::{
    engine::{self, Plan, Providers, RunPolicy, Step, resolve},
    kinds::{file, http, placement, service, task},
    model::{Action, Address, Entry, Observation, StoredObservation, place::ON},
    ops::{
        remote::Relay,
        stack::{Stack, error::Result},
    },
    os,
    secrets::{Reader, Vault},
    store::{Range, State, Stored, keys},
};

const MAX_CONCURRENT_READS: usize = 32;

pub type Seen = Vec<(Address, StoredObservation)>;

/// Records in `state` the managed files that are missing and the watched files that have changed.
///
/// An external file listed in `restart_on`, or needed by a task, is operator input just like the
/// manifest, so it is read with it.
pub async fn check_files(
    stack: &Stack,
    vault: &Vault,
    state: &mut State,
    scope: &BTreeSet<Address>,
) -> Result<Seen> {
    let in_scope = |kind| state.records_of(kind).filter(|it| scope.contains(&it.address));
    let mut watched: BTreeSet<_> =
        in_scope(service::KIND).flat_map(|it| service::watched(&it.spec)).collect();
    watched.extend(in_scope(task::KIND).flat_map(|it| it.dependencies.iter().cloned()));
    let files = in_scope(file::KIND).filter(|it| state.in_flight(&it.address).is_none());
    let files = files.filter_map(|it| resolve::settled(state, &it.address));
    let files: Vec<_> = files.filter(|it| !it.external || watched.contains(&it.address)).collect();

    // Nearly all files exist, and for local ones a single `stat` confirms that.
    let path_here = |entry: &&Entry| {
        let is_here = entry.places().iter().all(|place| stack.here.is(place));
        let path = entry.inputs.get("path").and_then(Value::as_str);
        Some(stack.folder.root().join(path.filter(|_| is_here && !entry.external)?))
    };
    let paths: Vec<_> = files.iter().map(path_here).collect();
    let exists = |path: Option<PathBuf>| path.is_some_and(|it| it.is_file());
    let exist = os::blocking(move || paths.into_iter().map(exists).collect::<Vec<_>>());
    let doubtful = files.into_iter().zip(exist.await).filter(|(_, exists)| !exists);

    let is_relevant = |entry: &Entry, seen: &Observation| match seen {
        Observation::Absent => !entry.external,
        _ => {
            seen.drift().iter().any(|drift| entry.external || [ON, "type"].contains(&&*drift.field))
        }
    };
    let seen = read(stack, vault, state, doubtful.map(|(entry, _)| entry), is_relevant).await?;
    note(state, &seen);
    Ok(seen)
}

/// Builds a plan that shows the changes made outside trueup that it would overwrite, and adds them
/// to `seen`.
pub async fn plan_over_edits(
    stack: &Stack,
    state: &mut State,
    (scope, policy): (&BTreeSet<Address>, RunPolicy),
    seen: &mut Seen,
) -> Result<Plan> {
    plan_over(&[file::KIND, http::KIND], stack, state, (scope, policy), seen).await
}

/// Like [`plan_over_edits`], but checks only files, which needs no HTTP requests.
pub async fn plan_over_file_edits(
    stack: &Stack,
    state: &mut State,
    wanted: (&BTreeSet<Address>, RunPolicy),
) -> Result<Plan> {
    plan_over(&[file::KIND], stack, state, wanted, &mut Seen::new()).await
}

async fn plan_over(
    kinds: &[&str],
    stack: &Stack,
    state: &mut State,
    (scope, policy): (&BTreeSet<Address>, RunPolicy),
    seen: &mut Seen,
) -> Result<Plan> {
    let plan = engine::plan(state, &*stack.kinds, scope, policy)?;
    let writes = |step: &&Step| {
        matches!(step.action, Action::Update | Action::Replace)
            && kinds.contains(&step.address.kind())
    };
    let written = plan.steps.iter().filter(writes);
    let written: Vec<_> = written.filter_map(|it| resolve::settled(state, &it.address)).collect();
    if written.is_empty() {
        return Ok(plan);
    }
    let vault = stack.vault(Reader::Command).await?;
    let is_edited = |_: &Entry, seen: &Observation| !seen.drift().is_empty();
    let edited = read(stack, &vault, state, written.into_iter(), is_edited).await?;
    if edited.is_empty() {
        return Ok(plan);
    }
    note(state, &edited);
    seen.extend(edited);
    Ok(engine::plan(state, &*stack.kinds, scope, policy)?)
}

async fn read<'a>(
    stack: &Stack,
    vault: &Vault,
    state: &State,
    entries: impl Iterator<Item = &'a Entry>,
    is_relevant: impl Fn(&Entry, &Observation) -> bool,
) -> Result<Seen> {
    let is_reachable = |entry: &&Entry| {
        entry
            .places()
            .iter()
            .all(|place| stack.here.is(place) || !placement::is_unreachable(state, place))
    };
    let (entries, relay) = (entries.filter(is_reachable).collect::<Vec<_>>(), Relay::new(stack));
    let read_once = |at: usize| {
        engine::read_once(
            stack.kinds.provider(entries[at].address.kind()),
            &relay,
            vault,
            entries[at],
        )
    };
    let observations: Vec<_> = stream::iter(0..entries.len())
        .map(read_once)
        .buffered(MAX_CONCURRENT_READS)
        .collect()
        .await;
    relay.close().await;
    let all = entries.into_iter().zip(observations);
    let relevant: Vec<_> = all
        .filter(|(entry, stored_observation)| is_relevant(entry, &stored_observation.observation))
        .collect();
    if relevant.is_empty() {
        return Ok(Seen::new());
    }
    // A concurrent write by another operator's step is not drift.
    let ranges: Vec<_> = match relevant.as_slice() {
        few if few.len() <= MAX_CONCURRENT_READS => {
            few.iter().map(|(entry, _)| Range::prefix(keys::copies(&entry.address))).collect()
        }
        _ => keys::under(&[keys::ENTRIES]),
    };
    let now = State::load(&*stack.store, &ranges).await?;
    let revisions =
        |state: &State, address| state.copies(address).map(|it| it.revision).collect::<Vec<_>>();
    let relevant = relevant
        .into_iter()
        .map(|(entry, stored_observation)| (&entry.address, stored_observation));
    let relevant =
        relevant.filter(|(address, _)| revisions(state, address) == revisions(&now, address));
    Ok(relevant
        .map(|(address, stored_observation)| (address.clone(), stored_observation))
        .collect())
}

fn note(state: &mut State, seen: &Seen) {
    for (address, value) in seen.iter().cloned() {
        state.observations.insert(address, Stored { revision: state.revision, value });
    }
}
