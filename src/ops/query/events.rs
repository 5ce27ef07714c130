//! The `events` operation: what the agents have recorded, beside the operators' changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::ControlFlow,
    time::Duration,
};

use tokio::time::sleep;

use super::{
    history::{self, EventStatus},
    observer::{Gathered, Observer},
};
use crate::{
    kinds::{route, service, task, var},
    model::{Address, Outcome, Record, Revision, Timestamp, Verb, text},
    monitor::{Event, EventFilter, EventKind},
    ops::stack::{
        Stack,
        error::{Error, Result},
        lookup,
    },
    render::diff,
    store::{Range, State, keys},
};

/// The pause between two reads when following, with the embedded store and with a shared one.
const POLL_INTERVALS: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(2)];
/// When following, how much earlier than the newest event another may still turn up.
const LATENESS: Duration = Duration::from_secs(30);
/// An operation that changes more records of one kind than this is one event for that kind.
const RECORDS_ONE_BY_ONE: usize = 8;
const MAX_VALUE_WIDTH: usize = 32;

fn of_change(change: &history::Event) -> Event {
    let history::Event { author, address, edits, .. } = change;
    let shown = edits.iter().map(|it| format!("{} {}", it.field, diff::brief(it, MAX_VALUE_WIDTH)));
    let what = text::listed(shown.chain(change.remarks()));
    let outcome = match change.outcome {
        EventStatus::Running | EventStatus::Ended(Outcome::Done) => String::new(),
        other => format!(" ({})", other.look().1),
    };
    let colon = if what.is_empty() { "" } else { ": " };
    let message = format!("{} by {}{outcome}{colon}{what}", author.verb.name(), author.actor);
    let is_routine = !edits.is_empty() && edits.iter().all(|it| Record::is_routine(&it.field));
    let is_deploy = [service::KIND, var::KIND].contains(&address.kind())
        && matches!(author.verb, Verb::Apply | Verb::Set | Verb::Rollback | Verb::Restart)
        && !is_routine;
    let kind = if is_deploy { EventKind::Deploy } else { EventKind::Change };
    Event::new(author.at, address, kind, message)
}

/// Returns the operators' changes, and the drift that their latest reads found. With `is_large`,
/// it reads only the history of what decides whether users are served.
pub async fn changes(stack: &Stack, filter: &EventFilter, is_large: bool) -> Result<Vec<Event>> {
    let subject = filter.subject.as_ref().map(Address::root);
    let mut ranges = history::ranges_of(subject.as_ref()).to_vec();
    if is_large && subject.is_none() {
        let of_kind =
            |kind| [keys::CHANGES, keys::VERDICTS].map(|it| Range::Prefix(format!("{it}{kind}.")));
        ranges = [service::KIND, var::KIND, route::KIND, task::KIND].map(of_kind).concat();
    }
    let mut by_operation = BTreeMap::<_, Vec<_>>::new();
    let all = history::read(stack, subject.as_ref(), ranges).await?;
    for change in all.iter().filter(|change| change.author.at >= filter.since) {
        by_operation
            .entry((change.author.operation, change.address.kind()))
            .or_default()
            .push(change);
    }
    let mut events = Vec::new();
    for same in by_operation.into_values() {
        if same.len() <= RECORDS_ONE_BY_ONE {
            events.extend(same.into_iter().map(of_change));
        } else {
            let first = of_change(same[0]);
            let message = format!("{}, and {} more of its kind", first.message, same.len() - 1);
            events.push(Event { message, ..first });
        }
    }
    let state = State::load(&*stack.store, &keys::under(&[keys::OPERATIONS])).await?;
    let drift = state.operations.values().flat_map(|operation| Event::drift_in(operation));
    events.extend(drift.filter(|event| filter.accepts(event)));
    Ok(events)
}

/// Returns the agents' events and the given changes together, oldest first.
pub async fn with_recorded(
    observer: &Observer,
    filter: &EventFilter,
    changes: Vec<Event>,
) -> Gathered<Vec<Event>> {
    let Gathered { value: recorded, missing } = observer.events(filter).await;
    Gathered { value: Event::merge(recorded.into_iter().chain([changes])), missing }
}

/// Returns the revision of the latest operation, with which the history has last changed.
async fn last_operation(stack: &Stack) -> Result<Option<Revision>> {
    let operations = stack.store.list(&keys::under(&[keys::OPERATIONS])).await?.items;
    Ok(operations.iter().map(|item| item.revision).max())
}

/// Passes the events to `emit`, oldest first, until it returns `Break`. With `follow`, continues
/// with new events, and with each event that has happened again.
pub async fn events(
    stack: &Stack,
    name: Option<&str>,
    (since, follow): (Timestamp, bool),
    mut emit: impl FnMut(&[Event]) -> ControlFlow<()>,
) -> Result<()> {
    let mut filter = EventFilter { since, ..EventFilter::default() };
    if let Some(name) = name {
        let (record, index) = lookup::split_index(name)?;
        let record = lookup::find_any(stack, record, Some(service::KIND)).await?;
        filter.subject = Some(index.map_or(record.clone(), |index| record.with_part(index)));
    }
    let (observer, mut seen, mut known) = (Observer::new(stack), BTreeSet::new(), None);
    let missing = loop {
        let operation = last_operation(stack).await?;
        let (_, changed) = match known.take().filter(|(at, _)| *at == operation) {
            Some(same) => known.insert(same),
            None => known.insert((operation, changes(stack, &filter, false).await?)),
        };
        let mut new = with_recorded(&observer, &filter, changed.clone()).await;
        new.value.retain(|it| {
            let identity = (it.at, it.address.clone(), it.kind, it.summary().to_owned());
            it.at >= filter.since && seen.insert(identity)
        });
        if emit(&new.value).is_break() || !follow {
            break new.missing;
        }
        filter.since =
            new.value.last().map_or(filter.since, |it| filter.since.max(it.at - LATENESS));
        seen.retain(|(at, ..)| *at >= filter.since);
        sleep(POLL_INTERVALS[usize::from(stack.here.shared)]).await;
    };
    observer.close().await;
    missing.map_or(Ok(()), |why| Err(Error::Failed(format!("some events are missing: {why}"))))
}
