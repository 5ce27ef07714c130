//! Quits or suspends the console, and asks what to do with running operations.

use super::{Done, plain};
use crate::{
    console::state::{Choice, Console, Dialog, Effect, Job, Leaving, Opening, Then},
    model::text,
};

impl Console {
    pub fn quit(&mut self) -> Done {
        self.ask_to_leave(Leaving::Quit)
    }

    /// Suspends the console once no operation is running: a suspended operation would keep its
    /// claims and block others.
    pub fn suspend(&mut self) -> Done {
        self.ask_to_leave(Leaving::Suspend)
    }

    #[expect(clippy::unnecessary_wraps, reason = "two command handlers return its result")]
    fn ask_to_leave(&mut self, how: Leaving) -> Done {
        let describe = |(_, job): (_, &Job)| {
            let subject = job.operation.as_ref().map_or("", |operation| &operation.subject);
            job.request.verb().with(subject)
        };
        let running = text::listed(self.running_jobs().map(describe));
        if running.is_empty() {
            self.leave(how);
            return Ok(());
        }
        let (title, verb) =
            if how == Leaving::Quit { ("Quit", "quit") } else { ("Suspend", "suspend") };
        let mut lines = vec![plain(
            "If you cancel, no more steps start. Changes already stored are kept: the agent keeps reconciling the services, and the next apply or reconcile finishes the rest.",
        )];
        if (self.opening, how) == (Opening::Demo, Leaving::Quit) {
            lines = vec![plain("Either way, the demo's folder and processes are removed.")];
        }
        let choices = vec![
            Choice::new('w', format!("Wait, then {verb}"), Then::Leave { how, cancel: false }),
            Choice::new('y', format!("Cancel it and {verb}"), Then::Leave { how, cancel: true }),
        ];
        self.dialogs.push_front(Dialog::question(
            title,
            lines,
            format!("Still running: {running}"),
            choices,
        ));
        Ok(())
    }

    /// Leaves once this console's operations have finished, so that no step is interrupted.
    pub fn leave_after(&mut self, how: Leaving, cancel: bool) {
        self.leaving = Some(how);
        if cancel {
            let jobs: Vec<_> = self.running_jobs().map(|(&job, _)| Effect::Cancel(job)).collect();
            self.effects.extend(jobs);
        }
    }

    pub fn leave(&mut self, how: Leaving) {
        self.leaving = None;
        match how {
            Leaving::Quit => self.quitting = true,
            Leaving::Suspend => {
                self.away = true;
                self.effects.push(Effect::Suspend);
            }
        }
    }
}
