//! Live progress of an operation. Results are kept; progress updates are coalesced.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{
    model::{Action, Address, Operation, Stage, StepReport, StepState, text},
    os::clock,
};

/// How many finished steps an operation keeps.
const RECENT: usize = 128;

type Listener = dyn Fn(&StepReport) + Send + Sync;

#[derive(Clone)]
pub struct Progress {
    operation: watch::Sender<Operation>,
    /// Called for every step that starts, waits or finishes, without coalescing.
    listener: Arc<Listener>,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Progress {
    pub fn new(
        operation: Operation,
        listener: impl Fn(&StepReport) + Send + Sync + 'static,
    ) -> Self {
        Self {
            operation: watch::Sender::new(operation),
            listener: Arc::new(listener),
            warnings: Arc::default(),
        }
    }

    /// Adds a warning to the operation's summary.
    pub fn warn(&self, warning: String) {
        self.warnings.lock().push(warning);
    }

    pub fn take_warnings(&self) -> Vec<String> {
        std::mem::take(&mut self.warnings.lock())
    }

    pub fn watch(&self) -> watch::Receiver<Operation> {
        self.operation.subscribe()
    }

    pub fn snapshot(&self) -> Operation {
        self.operation.borrow().clone()
    }

    pub fn edit(&self, change: impl FnOnce(&mut Operation)) {
        self.operation.send_modify(change);
    }

    pub fn stage(&self, total: usize) {
        let total = u32::try_from(total).unwrap_or(u32::MAX);
        if total > 0 {
            self.edit(|operation| {
                operation.stage = Some(Stage { started: clock::now(), total, done: 0 });
            });
        }
    }

    pub fn advance(&self) {
        let advance = |stage: &mut Stage| stage.done = stage.total.min(stage.done + 1);
        self.edit(|operation| operation.stage.iter_mut().for_each(advance));
    }

    pub fn start(&self, address: &Address, action: Action) {
        self.activate(&StepReport::running(address.clone(), action, clock::now()));
    }

    pub fn wait(&self, address: &Address, action: Action, note: String) {
        let report = StepReport::running(address.clone(), action, clock::now());
        self.activate(&StepReport { state: StepState::Waiting, note: Some(note), ..report });
    }

    fn activate(&self, report: &StepReport) {
        self.edit(|operation| {
            operation.active.retain(|step| step.address != report.address);
            operation.active.push(report.clone());
        });
        (self.listener)(report);
    }

    pub fn note(&self, address: &Address, note: &str) {
        self.edit(|operation| {
            for step in operation.active.iter_mut().filter(|step| step.address == *address) {
                step.note = Some(text::shorten(note, StepReport::MAX_NOTE_CHARS));
            }
        });
    }

    /// Removes a step from the active list without reporting it.
    pub fn forget(&self, address: &Address) {
        self.edit(|operation| operation.active.retain(|step| step.address != *address));
    }

    pub fn finish(
        &self,
        address: &Address,
        action: Action,
        state: StepState,
        note: Option<String>,
    ) {
        let now = clock::now();
        let started = (self.operation.borrow().active.iter())
            .find(|step| step.address == *address && step.state == StepState::Running)
            .map_or(now, |step| step.started);
        self.forget(address);
        self.log(StepReport::running(address.clone(), action, started).ended(state, now, note));
    }

    /// Records a finished step. Reads that found no change are not kept, because they would crowd
    /// out everything else.
    pub fn log(&self, mut report: StepReport) {
        self.relay(&report);
        if (report.action, report.state) == (Action::Read, StepState::Done) {
            return;
        }
        report.note = report.note.map(|note| text::shorten(&note, StepReport::MAX_NOTE_CHARS));
        self.edit(|operation| {
            if operation.recent.len() == RECENT {
                let plain = operation.recent.iter().position(|step| step.state == StepState::Done);
                operation.recent.remove(plain.filter(|_| operation.stage.is_some()).unwrap_or(0));
            }
            operation.recent.push_back(report);
            operation.logged += 1;
        });
    }

    /// Notifies the listener of a step that another operation records.
    pub fn relay(&self, report: &StepReport) {
        (self.listener)(report);
    }
}
