//! The state of the History tab in pane 4.

use crate::{
    model::{Address, Id},
    ops::Event,
};

/// The records whose history is shown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Subject {
    All,
    Of(Address),
}

#[derive(Default)]
pub struct HistoryTab {
    /// The history to show instead of following the selection.
    pub pinned: Option<Subject>,
    /// The last subject requested, and a number that changes whenever the history may have changed.
    pub asked: Option<(Subject, u64)>,
    /// Whether a read is in progress. Only one runs at a time.
    pub loading: bool,
    pub events: Option<Result<Vec<Event>, String>>,
    chosen: Option<(Id, Address)>,
}

fn identity(event: &Event) -> (Id, Address) {
    (event.author.operation, event.address.clone())
}

impl HistoryTab {
    pub fn subject(&self) -> Option<&Subject> {
        self.asked.as_ref().map(|(subject, _)| subject)
    }

    pub fn all(&self) -> &[Event] {
        self.events.as_ref().and_then(|events| events.as_deref().ok()).unwrap_or_default()
    }

    pub fn cursor(&self) -> Option<usize> {
        self.all().iter().position(|event| Some(identity(event)) == self.chosen)
    }

    pub fn event(&self) -> Option<&Event> {
        self.all().get(self.cursor()?)
    }

    pub fn choose(&mut self, at: usize) {
        self.chosen = self.all().get(at).map(identity);
    }

    /// Replaces the events. The selected event stays selected, even if new ones are inserted before
    /// it.
    pub fn show(&mut self, events: Result<Vec<Event>, String>) {
        self.events = Some(events);
        if self.chosen.is_none() {
            self.choose(0);
        }
    }

    pub fn clear(&mut self) {
        (self.asked, self.events, self.chosen) = (None, None, None);
    }
}
