//! The state of the Timeline pane and of the Events tab.

use std::time::Duration;

use super::Console;
use crate::{
    kinds::{balancer, route, service},
    model::{Address, Timestamp},
    monitor::{Chart, Event, FINE_STEP, Sample},
    ops::Gathered,
};

/// The times that one column can cover. At 70 columns, they span from six minutes to over a week.
pub const STEPS: [Duration; 8] = [
    FINE_STEP,
    Duration::from_secs(15),
    Duration::from_secs(30),
    Duration::from_mins(1),
    Duration::from_mins(5),
    Duration::from_mins(20),
    Duration::from_hours(1),
    Duration::from_hours(3),
];
/// With a shared store, the chart moves on in longer steps, because each takes a call to each host.
const SHARED_PACE: Duration = Duration::from_secs(30);

/// A value that is read in the background, one read at a time.
pub struct Feed<K, T> {
    /// What the last read asked for.
    pub asked: Option<K>,
    pub is_loading: bool,
    pub value: Option<T>,
}

impl<K, T> Default for Feed<K, T> {
    fn default() -> Self {
        Self { asked: None, is_loading: false, value: None }
    }
}

impl<K: PartialEq, T> Feed<K, T> {
    /// Returns whether a read for `key` has to start now.
    pub fn wants(&mut self, key: K) -> bool {
        let is_due = !self.is_loading && self.asked.as_ref() != Some(&key);
        if is_due {
            (self.asked, self.is_loading) = (Some(key), true);
        }
        is_due
    }

    pub fn fill(&mut self, value: T) {
        (self.value, self.is_loading) = (Some(value), false);
    }
}

/// A chart with the figures that were read for it.
type Charted = (Chart, Gathered<Vec<Sample>>);
/// A subject, and numbers that change with the agents' events and with the history.
type EventsKey = (Option<Address>, u64, Option<u64>);

#[derive(Default)]
pub struct Timeline {
    /// The position in [`STEPS`], once the operator has chosen one.
    pub zoom: Option<usize>,
    /// The key also has the time of the newest figures.
    pub chart: Feed<(Chart, Timestamp), Charted>,
    /// The operators' changes. The key changes whenever the history does.
    pub changes: Feed<u64, Vec<Event>>,
}

#[derive(Default)]
pub struct EventsTab {
    /// Whether to show only the selected record's events.
    pub follows_selection: bool,
    pub events: Feed<EventsKey, Gathered<Vec<Event>>>,
    /// The selected event. `None` is the newest.
    pub chosen: Option<Event>,
}

impl Console {
    /// Returns the position in [`STEPS`]. Until the operator chooses, it is the closest that shows
    /// how the current or last trouble began.
    pub fn zoom_level(&self, columns: u32) -> usize {
        let verdict = &self.live.verdict;
        let incident = verdict.last_incident.as_ref().map(|it| it.since);
        let since = verdict.worst().and_then(|cause| cause.since).or(incident);
        let wanted = since.map_or(Duration::ZERO, |since| self.now.since(since)) * 9 / 8;
        let fitting = STEPS.iter().position(|&step| step * columns >= wanted);
        self.timeline.zoom.or(fitting).unwrap_or(STEPS.len() - 1)
    }

    /// Returns the time up to which the agents have recorded figures.
    pub fn recorded_until(&self) -> Timestamp {
        (self.now - Duration::from_millis(500)).floor(if self.here.shared {
            SHARED_PACE
        } else {
            FINE_STEP
        })
    }

    /// Returns the chart that the Timeline pane should show. It ends now, or else has the chosen
    /// time in view.
    pub fn wanted_chart(&self, columns: u32) -> Chart {
        let step = STEPS[self.zoom_level(columns)];
        let end = (self.recorded_until() - Duration::from_millis(1)).floor(step) + step;
        let (mut from, page) = (end - step * columns, step * (columns / 2).max(1));
        if let Some(behind) =
            self.rewind.as_ref().filter(|it| it.at < from).map(|it| from.since(it.at))
        {
            from = from
                - page
                    * u32::try_from(behind.as_millis() / page.as_millis() + 1).unwrap_or(u32::MAX);
        }
        let has_figures = |it: &&Address| {
            [service::KIND, route::KIND, balancer::KIND].contains(&it.kind())
                && !it.name().is_empty()
        };
        Chart { subject: self.listing.selected().filter(has_figures).cloned(), from, step, columns }
    }

    /// Returns the events that had happened at the time that the panes show, newest first.
    pub fn shown_events(&self) -> impl Iterator<Item = &Event> {
        self.events.events.value.iter().flat_map(|events| events.value.iter().rev())
    }

    pub fn event_cursor(&self) -> usize {
        let identity =
            |it: &Event| (it.since, it.kind, it.address.clone(), it.summary().to_owned());
        let Some(chosen) = self.events.chosen.as_ref().map(identity) else { return 0 };
        let is_chosen = |event: &Event| event.since == chosen.0 && identity(event) == chosen;
        self.shown_events().position(is_chosen).unwrap_or(0)
    }
}
