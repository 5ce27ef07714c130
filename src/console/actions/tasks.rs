//! Commands that run a task now, and that cancel its runs.

use super::{Done, plain};
use crate::{
    console::state::{Console, Then},
    kinds::task::{self, schedule},
    model::{Address, fields},
    ops::Request,
};

impl Console {
    /// Asks first, because a task may be a restore.
    pub(super) fn run_task(&mut self, task: &Address) -> Done {
        let record = self.store.records.get(task).filter(|_| task.kind() == task::KIND);
        let record =
            record.ok_or_else(|| format!("{task} is not a task; give a command after `--`"))?;
        let next = schedule::describe(&record.spec)
            .map(|it| plain(format!("Its schedule, {it}, stays as it is.")));
        let command = fields::show(&record.spec["command"]);
        let lines = command.lines().map(plain).chain(next).collect();
        let request = Request::Run { name: task.to_string(), cancel: false };
        self.ask("Run", format!("Run {task} now?"), lines, Then::Perform(vec![request]))
    }

    /// Returns the selected task, if an agent is running it.
    pub fn running_task(&self) -> Option<&Address> {
        let task = self.listing.selected().filter(|_| self.is_on_a_record())?;
        self.store.task_runs.get(task)?.running().next().map(|_| task)
    }

    pub(super) fn cancel_runs(&mut self, task: &Address) -> Done {
        if self.is_read_only() {
            return Err("this console is read-only, so it cannot cancel a run".to_owned());
        }
        let request = Request::Run { name: task.to_string(), cancel: true };
        let effect = plain("Its command is stopped where it is. The schedule goes on.");
        self.ask(
            "Cancel run",
            format!("Cancel the run of {task}?"),
            vec![effect],
            Then::Perform(vec![request]),
        )
    }
}
