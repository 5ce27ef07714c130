//! All that the console knows. It names records by address, never by row.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use ratatui::layout::Size;
use tui_input::Input;

use super::Opening;
use crate::{
    model::{Address, Id, Operation, Record, Revision, Timestamp, Verb},
    ops::{Condition, Request, Tone},
    os::Folder,
    providers::{Kinds, service},
    store::{State, Stored},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pane {
    Desired,
    Steps,
    Reconcile,
    Detail,
}

impl Pane {
    pub const ALL: [Self; 4] = [Self::Desired, Self::Steps, Self::Reconcile, Self::Detail];
}

/// Names one request that this console has made.
pub type JobId = u64;

pub struct Job {
    pub verb: Verb,
    /// Fresher than the store's copy, and a check has no other.
    pub operation: Option<Operation>,
    pub finished: bool,
}

pub struct Notice {
    pub tone: Tone,
    pub text: String,
    pub until: Timestamp,
}

pub enum Dialog {
    Help,
    /// Text to read; with `on_yes`, a question.
    Text {
        title: String,
        lines: Vec<(Tone, String)>,
        question: Option<(String, OnYes)>,
    },
    Count {
        address: Address,
        seen: Revision,
        input: Input,
        fresh: bool,
    },
}

pub enum OnYes {
    /// A job is waiting for the answer, whichever it is.
    Resume(JobId),
    Perform(Vec<Request>),
    Quit,
}

pub struct Console {
    pub kinds: Arc<Kinds>,
    pub folder: Folder,
    pub opening: Opening,
    pub now: Timestamp,
    pub size: Size,

    pub store: State,
    /// Set while the store cannot be read.
    pub store_error: Option<String>,
    /// In the order in which they are listed.
    pub rows: BTreeMap<(usize, Address), Condition>,
    /// How many rows there are in each condition.
    pub tally: BTreeMap<(Tone, &'static str), usize>,

    pub selected: Option<Address>,
    /// The operator has moved the selection, so it no longer stays with the first row.
    pub chosen: bool,
    pub marks: BTreeSet<Address>,
    /// Changes of count, not yet committed.
    pub staged: BTreeMap<Address, i64>,
    pub focus: Pane,
    pub zoomed: bool,
    /// The first line shown in each pane.
    pub scroll: [usize; 4],
    /// The first is shown, and the others wait their turn.
    pub dialogs: VecDeque<Dialog>,
    pub dialog_scroll: usize,
    pub notice: Option<Notice>,

    pub jobs: BTreeMap<JobId, Job>,
    pub summoned: Timestamp,
    pub quitting: bool,
}

impl Console {
    pub fn new(
        folder: &Folder,
        kinds: Arc<Kinds>,
        store: State,
        opening: Opening,
        now: Timestamp,
    ) -> Self {
        let mut console = Self {
            kinds,
            folder: folder.clone(),
            opening,
            now,
            size: Size::new(80, 24),
            store,
            store_error: None,
            rows: BTreeMap::new(),
            tally: BTreeMap::new(),
            selected: None,
            chosen: false,
            marks: BTreeSet::new(),
            staged: BTreeMap::new(),
            focus: Pane::Desired,
            zoomed: false,
            scroll: [0; 4],
            dialogs: VecDeque::new(),
            dialog_scroll: 0,
            notice: None,
            jobs: BTreeMap::new(),
            summoned: Timestamp::default(),
            quitting: false,
        };
        console.revise(console.store.roots());
        console
    }

    pub fn key(&self, address: &Address) -> (usize, Address) {
        (self.kinds.rank(address), address.clone())
    }

    /// Brings the rows of these addresses up to date with the store.
    pub fn revise(&mut self, addresses: BTreeSet<Address>) {
        for address in addresses {
            let key = self.key(&address);
            if let Some(old) = self.rows.remove(&key) {
                self.tally.entry((old.tone(), old.word())).and_modify(|count| *count -= 1);
            }
            if self.store.records.contains_key(&address)
                || self.store.family(&address).next().is_some()
            {
                let condition = Condition::of(&self.kinds, &self.store, &address);
                *self.tally.entry((condition.tone(), condition.word())).or_default() += 1;
                self.rows.insert(key, condition);
            } else {
                self.marks.remove(&address);
                self.staged.remove(&address);
            }
        }
        self.tally.retain(|_, count| *count > 0);
        if !self.chosen || self.selected.is_none() {
            self.selected = self.rows.keys().next().map(|(_, address)| address.clone());
        }
    }

    /// The selected address stays selected after it has gone, so that a key meant for it reaches no other.
    pub fn selection(&self) -> Option<(&Address, &Condition)> {
        let address = self.selected.as_ref()?;
        Some((address, self.rows.get(&self.key(address))?))
    }

    /// Where the selected address is, or would be, among the rows.
    pub fn position(&self) -> usize {
        self.selected.as_ref().map_or(0, |address| self.rows.range(..self.key(address)).count())
    }

    pub fn selected_record(&self) -> Option<&Stored<Record>> {
        self.store.records.get(self.selected.as_ref()?)
    }

    pub fn selected_service(&self) -> Option<&Stored<Record>> {
        self.selected_record().filter(|record| record.address.kind() == service::KIND)
    }

    /// The count that committing would give.
    pub fn staged_count(&self, record: &Record) -> Option<u32> {
        let count = i64::from(service::count(&record.spec)) + self.staged.get(&record.address)?;
        Some(count.try_into().unwrap_or(0))
    }

    /// Everyone's operations, with this console's own at their freshest.
    pub fn operations(&self) -> Vec<&Operation> {
        let mut all: BTreeMap<Id, &Operation> =
            self.store.operations.iter().map(|(id, stored)| (*id, &stored.value)).collect();
        all.extend(
            self.jobs
                .values()
                .filter_map(|job| job.operation.as_ref())
                .map(|operation| (operation.id, operation)),
        );
        all.into_values().collect()
    }

    pub fn running_jobs(&self) -> impl DoubleEndedIterator<Item = (&JobId, &Job)> {
        self.jobs.iter().filter(|(_, job)| !job.finished)
    }

    pub fn is_animated(&self) -> bool {
        let is_moving = |operation: &&Operation| {
            operation.ending.is_none()
                && (operation.verb != Verb::Agent || !operation.active.is_empty())
        };
        self.operations().iter().any(is_moving)
    }

    pub fn notify(&mut self, tone: Tone, text: impl Into<String>) {
        let seconds = if tone >= Tone::Warning { 15 } else { 6 };
        self.notice = Some(Notice {
            tone,
            text: text.into(),
            until: self.now + std::time::Duration::from_secs(seconds),
        });
    }
}
