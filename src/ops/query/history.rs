//! Reads the history, and finds the spec that `rollback` restores.

use std::{cmp::Reverse, collections::BTreeMap};

use serde::{Deserialize, Serialize};

use crate::{
    kinds::{
        service::{self, autoscale},
        task, var,
    },
    model::{
        Address, Author, Change, Difference, Entry, Fields, OperationEvent, Outcome, Record,
        Revision, Verb, Verdict, fields, text,
    },
    ops::stack::{
        Stack,
        error::{Error, Result},
        lookup,
    },
    render::Severity,
    store::{self, Item, Range, State, Stored, keys},
};

/// A change together with its outcome, in export form. Its revision is always set.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChangeWithVerdict {
    #[serde(flatten)]
    pub change: Change,
    pub verdict: Option<Verdict>,
}

/// Decodes the changes and operation events among `items`. Each record's changes are in order, with
/// the autoscaler's before the operators'.
pub fn decode(items: &[Item]) -> store::Result<(Vec<ChangeWithVerdict>, Vec<OperationEvent>)> {
    let under =
        |prefix| items.iter().filter_map(move |item| Some((item.key.strip_prefix(prefix)?, item)));
    let verdicts: BTreeMap<_, _> = under(keys::VERDICTS).collect();
    let mut changes = Vec::new();
    for (name, item) in under(keys::CHANGES) {
        let mut change: Change = item.decode()?.value;
        change.revision.get_or_insert(item.revision);
        let verdict = verdicts.get(name).map(|item| item.decode()).transpose()?;
        changes.push(ChangeWithVerdict { change, verdict: verdict.map(|verdict| verdict.value) });
    }
    changes.sort_by_cached_key(|ChangeWithVerdict { change, .. }| {
        (change.address.clone(), !change.is_autoscaled(), change.serial)
    });
    let events = under(keys::OPERATION_EVENTS).map(|(_, item)| Ok(item.decode()?.value));
    Ok((changes, events.collect::<store::Result<_>>()?))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Created,
    Changed,
    Deleted,
    /// Steps ran, but the record did not change.
    Steps,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum EventStatus {
    Running,
    /// The operation's process died before recording an outcome.
    Interrupted,
    #[serde(untagged)]
    Ended(Outcome),
}

#[derive(Clone, Debug, Serialize)]
pub struct Event {
    /// The record's revision after the event, or `None` if the record did not change.
    pub revision: Option<Revision>,
    #[serde(flatten)]
    pub author: Author,
    pub address: Address,
    pub what: EventKind,
    pub edits: Vec<Difference>,
    pub rotated: Vec<String>,
    pub spec: Option<Fields>,
    pub outcome: EventStatus,
    pub message: Option<String>,
    /// See [`Change::reason`].
    pub reason: Option<String>,
}

impl EventStatus {
    pub fn look(self) -> (Severity, &'static str) {
        match self {
            Self::Running => (Severity::Busy, "running"),
            Self::Interrupted => (Severity::Warning, "interrupted"),
            Self::Ended(Outcome::Done | Outcome::Differs) => (Severity::Plain, "done"),
            Self::Ended(Outcome::Cancelled) => (Severity::Warning, "cancelled"),
            Self::Ended(Outcome::Failed) => (Severity::Bad, "failed"),
            Self::Ended(Outcome::Undecided) => (Severity::Bad, "undecided"),
        }
    }
}

impl Event {
    /// Describes what happened to the record, beyond what the field edits show.
    pub fn remarks(&self) -> Vec<String> {
        let what = match self.what {
            EventKind::Created => Some("created"),
            EventKind::Deleted => Some("deleted"),
            EventKind::Changed if self.author.verb == Verb::Restart => Some("restarted"),
            EventKind::Changed if self.author.verb == Verb::Reload => Some("reloaded"),
            EventKind::Changed
                if (self.author.verb, self.address.kind()) == (Verb::Rollback, task::KIND) =>
            {
                Some("not run again")
            }
            EventKind::Changed
                if self.edits.is_empty() && self.rotated.is_empty() && self.reason.is_none() =>
            {
                Some("spec unchanged")
            }
            EventKind::Changed | EventKind::Steps => None,
        };
        let rotated = self.rotated.iter().map(|name| format!("secret {name} rotated"));
        let first_value = (self.spec.as_ref())
            .filter(|_| self.what == EventKind::Created && self.address.kind() == var::KIND)
            .map(|spec| {
                format!("value: {}", text::printable(&text::shorten(var::value(spec), 60)))
            });
        what.map(str::to_owned)
            .into_iter()
            .chain(first_value)
            .chain(rotated)
            .chain(self.reason.clone())
            .collect()
    }
}

/// Returns the events of one address, or of all, newest first.
pub async fn history(stack: &Stack, name: Option<&str>) -> Result<Vec<Event>> {
    let only = match name {
        Some(name) => Some(lookup::find_any(stack, name, None).await?),
        None => None,
    };
    read(stack, only.as_ref(), ranges_of(only.as_ref()).into()).await
}

/// Like [`history`], but reads only the changes in `ranges`.
pub async fn read(
    stack: &Stack,
    only: Option<&Address>,
    mut ranges: Vec<Range>,
) -> Result<Vec<Event>> {
    ranges.extend(keys::under(&[keys::OPERATION_EVENTS, keys::OPERATIONS]));
    let items = stack.store.list(&ranges).await?.items;
    let operations = State::of(&items)?.operations;
    let (changes, operation_events) = decode(&items)?;
    let mut events = Vec::new();
    // Reversed so that, among events with the same time, a record's later change sorts first.
    for ChangeWithVerdict { change, verdict } in changes.into_iter().rev() {
        let live = operations.get(&change.author.operation).filter(|live| live.ending.is_none());
        let unended = if live.is_some() { EventStatus::Running } else { EventStatus::Interrupted };
        events.push(Event {
            what: match (&change.spec, change.created) {
                (None, _) => EventKind::Deleted,
                (_, true) => EventKind::Created,
                _ => EventKind::Changed,
            },
            revision: change.revision,
            author: change.author,
            address: change.address,
            edits: change.edits,
            rotated: change.rotated,
            spec: change.spec,
            reason: change.reason,
            outcome: verdict
                .as_ref()
                .map_or(unended, |verdict| EventStatus::Ended(verdict.outcome)),
            message: verdict.and_then(|verdict| verdict.message),
        });
    }
    for OperationEvent { author, addresses, verdict } in operation_events {
        let wanted = addresses.into_iter().filter(|at| only.is_none_or(|only| only == at));
        events.extend(wanted.map(|address| Event {
            revision: None,
            author: author.clone(),
            address,
            what: EventKind::Steps,
            edits: Vec::new(),
            rotated: Vec::new(),
            spec: None,
            reason: None,
            outcome: EventStatus::Ended(verdict.outcome),
            message: verdict.message.clone(),
        }));
    }
    events.sort_by(|a, b| {
        (Reverse(a.author.at), &a.address).cmp(&(Reverse(b.author.at), &b.address))
    });
    Ok(events)
}

pub fn ranges_of(address: Option<&Address>) -> [Range; 2] {
    [keys::CHANGES, keys::VERDICTS].map(|section| {
        Range::Prefix(address.map_or_else(|| section.to_owned(), |at| keys::history(section, at)))
    })
}

/// Returns the revision and spec to roll back to, and the record as it is now. Without `to`,
/// the spec is the last good one for a service in an unfinished rollout, and otherwise the previous
/// one.
pub async fn earlier_spec(
    stack: &Stack,
    address: &Address,
    to: Option<Revision>,
) -> Result<(Revision, Fields, Option<Stored<Record>>)> {
    let ranges = [&ranges_of(Some(address))[..], &keys::about(address)].concat();
    let items = stack.store.list(&ranges).await?.items;
    let mut state = State::of(&items)?;
    let now = state.records.remove(address);
    let mut changes = decode(&items)?.0;
    changes.retain(|it| to.is_some() || !it.change.is_autoscaled());
    if to.is_none() {
        refuse_if_changed_by_variable(&changes)?;
    }
    let was_scaled = changes.last().is_some_and(|it| !it.change.is_substantial());
    let specs: Vec<_> = (changes.into_iter().rev())
        .filter_map(|ChangeWithVerdict { change, .. }| change.revision.zip(change.spec))
        .collect();
    if let (None, Some(now), Some(group)) = (to, &now, state.entry(address))
        && let Some((revision, spec)) = last_good(now, group, &specs)?
    {
        return Ok((revision, spec, Some(now.clone())));
    }
    let is_it = |(revision, spec): &&(Revision, Fields)| match to {
        Some(to) => *revision == to,
        None => now.as_ref().is_none_or(|now| {
            let mut restored = spec.clone();
            autoscale::keep_count(&mut restored, &now.spec);
            now.spec != restored
        }),
    };
    let is_paused = now.as_ref().is_some_and(|it| it.autoscaling.paused.is_some());
    match (specs.iter().find(is_it).cloned(), to) {
        // Its count is no part of a rollback, which would therefore undo the change before.
        (Some((revision, _)), None) if is_paused && was_scaled => Err(Error::Invalid(format!(
            "{address} was last scaled by hand; `trueup scale {} auto` undoes that, and --to {revision} undoes the change before it",
            address.name()
        ))),
        (Some((revision, spec)), _) => Ok((revision, spec, now)),
        (None, Some(to)) => Err(Error::Invalid(format!(
            "the history of {address} has no spec at revision {to}; it has {}",
            text::listed(specs.iter().map(|(revision, _)| revision))
        ))),
        (None, None) => Err(Error::Invalid(format!("the history of {address} has no other spec"))),
    }
}

/// Returns the specs that a record has had, oldest first.
pub async fn specs(stack: &Stack, address: &Address) -> Result<Vec<Fields>> {
    let changes = decode(&stack.store.list(&ranges_of(Some(address))).await?.items)?.0;
    Ok(changes.into_iter().filter_map(|it| it.change.spec).collect())
}

/// Refuses if the last change came from a variable. An operator who wants the previous release must
/// not get an older spec that still uses the new release.
fn refuse_if_changed_by_variable(changes: &[ChangeWithVerdict]) -> Result<()> {
    let last = changes.iter().map(|item| &item.change).rfind(|change| change.is_substantial());
    let is_var = |edit: &&Difference| fields::is_under(&edit.field, var::KIND);
    match last.and_then(|last| Some((last, last.edits.iter().find(is_var)?))) {
        Some((Change { address, author, .. }, edit)) => Err(Error::Invalid(format!(
            "the last change to {address} came from {}, which is not part of its spec; run `trueup rollback --operation {}`, or pass --to with a revision from `trueup history`",
            edit.field,
            author.operation.short()
        ))),
        None => Ok(()),
    }
}

/// Returns the last good spec of a service in an unfinished rollout, skipping any scaling or
/// further bad versions since. The current count is kept, within that spec's bounds.
fn last_good(
    now: &Record,
    group: &Entry,
    specs: &[(Revision, Fields)],
) -> Result<Option<(Revision, Fields)>> {
    let rollout_state = service::RolloutState::of(group);
    let is_unfinished = rollout_state.halted.is_some() || !now.is_applied_in(group);
    let Some(good) = rollout_state.good_spec.filter(|_| is_unfinished) else { return Ok(None) };
    if good == now.hash && rollout_state.halted.is_some() {
        return Err(Error::Invalid(format!(
            "{} already has its last good spec, so its rollout failed because of a secret, a file or the program itself; restore that and apply, or pass --to with a revision from `trueup history`",
            now.address
        )));
    }
    let found = specs.iter().find(|(_, spec)| Record::hash_of(spec) == good && good != now.hash);
    let Some((revision, mut spec)) = found.cloned() else { return Ok(None) };
    service::set_count_within_bounds(&mut spec, service::count(&now.spec));
    fields::set(&mut spec, &["state"], now.spec.get("state").cloned());
    Ok(Some((revision, spec)))
}

/// Returns the last rollback of a whole operation, unless something has been applied since.
pub fn rollback_in_effect(state: &State) -> Option<Author> {
    let applied = state.last_apply.as_ref().map(|apply| apply.at);
    state.last_rollback.clone().filter(|rollback| Some(rollback.at) >= applied)
}

/// Returns whether an operation that made these edits to a record counts as a deploy.
pub fn is_deploy(verb: Verb, address: &Address, edits: &[Difference]) -> bool {
    let sets_var = address.kind() == var::KIND && edits.iter().any(|edit| edit.field == var::VALUE);
    verb == Verb::Apply || (verb == Verb::Set && sets_var)
}
