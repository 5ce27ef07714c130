//! What each key does.

use tui_input::Input;

use super::{
    Opening,
    effects::Effect,
    state::{Console, Dialog, Job, OnYes, Pane},
    view,
};
use crate::{
    model::{Address, Revision, Verb, text},
    ops::{Count, Edit, Guard, Request, Tone},
    providers::service,
};

/// How many of its finished jobs the console keeps showing.
const JOBS_KEPT: usize = 16;

#[derive(Clone, Copy)]
pub enum Move {
    Lines(isize),
    Pages(isize),
}

impl Move {
    pub fn from(self, position: usize, page: usize, last: usize) -> usize {
        let lines = match self {
            Self::Lines(lines) => lines,
            Self::Pages(pages) => pages * page.max(1).cast_signed(),
        };
        position.min(last).saturating_add_signed(lines).min(last)
    }
}

fn change(address: &Address, edit: Edit, revision: Option<Revision>) -> Request {
    Request::Change { name: address.to_string(), edit, guard: Guard { revision, hash: None } }
}

impl Console {
    pub fn perform(&mut self, request: Request, confirmed: bool) -> Effect {
        let job = self.jobs.last_key_value().map_or(0, |(last, _)| last + 1);
        self.jobs.insert(job, Job { verb: request.verb(), operation: None, finished: false });
        if self.jobs.len() > JOBS_KEPT
            && let Some((&oldest, _)) = self.jobs.iter().find(|(_, job)| job.finished)
        {
            self.jobs.remove(&oldest);
        }
        self.scroll[Pane::Steps as usize] = 0;
        Effect::Perform { job, request, confirmed }
    }

    fn ask(
        &mut self,
        title: &str,
        prompt: String,
        lines: Vec<(Tone, String)>,
        on_yes: OnYes,
    ) -> Vec<Effect> {
        self.dialogs.push_back(Dialog::Text {
            title: title.to_owned(),
            lines,
            question: Some((prompt, on_yes)),
        });
        Vec::new()
    }

    fn decline(&mut self, why: impl Into<String>) -> Vec<Effect> {
        self.notify(Tone::Plain, why);
        Vec::new()
    }

    pub fn stage(&mut self, step: i64) -> Vec<Effect> {
        let Some(record) = self.selected_service() else {
            return self.decline("only a service has a count; select one");
        };
        let (address, now, bounds) =
            (record.address.clone(), service::count(&record.spec), service::bounds(&record.spec));
        let wanted = i64::from(self.staged_count(record).unwrap_or(now)) + step;
        if !u32::try_from(wanted).is_ok_and(|wanted| bounds.contains(&wanted)) {
            return self.decline(format!(
                "{address} takes from {} to {} instances",
                bounds.start(),
                bounds.end()
            ));
        }
        self.staged.insert(address, wanted - i64::from(now));
        self.staged.retain(|_, step| *step != 0);
        self.chosen = true;
        Vec::new()
    }

    /// What is staged is a change by so many, so another operator's change in between is kept too.
    pub fn commit(&mut self) -> Vec<Effect> {
        let (mut requests, mut emptied) = (Vec::new(), Vec::new());
        for (address, &step) in &self.staged {
            let Some(record) = self.store.records.get(address) else { continue };
            if self.staged_count(record) == Some(0) {
                emptied.push(address.clone());
                requests.push(change(address, Edit::Scale(Count::To(0)), Some(record.revision)));
            } else {
                requests.push(change(address, Edit::Scale(Count::Nudge(step)), None));
            }
        }
        self.staged.clear();
        self.scale(requests, &emptied)
    }

    pub fn commit_count(&mut self, address: Address, count: u32, seen: Revision) -> Vec<Effect> {
        self.staged.remove(&address);
        let request = change(&address, Edit::Scale(Count::To(count)), Some(seen));
        self.scale(vec![request], (count == 0).then_some(address).as_slice())
    }

    fn scale(&mut self, requests: Vec<Request>, emptied: &[Address]) -> Vec<Effect> {
        if emptied.is_empty() {
            return requests.into_iter().map(|request| self.perform(request, false)).collect();
        }
        let lines = vec![(Tone::Plain, "Every instance drains and stops.".to_owned())];
        self.ask(
            "Scale to 0",
            format!("Scale {} to 0?", text::listed(emptied)),
            lines,
            OnYes::Perform(requests),
        )
    }

    pub fn ask_count(&mut self) -> Vec<Effect> {
        let Some(record) = self.selected_service() else {
            return self.decline("only a service has a count; select one");
        };
        let input = Input::new(service::count(&record.spec).to_string());
        self.dialogs.push_back(Dialog::Count {
            address: record.address.clone(),
            seen: record.revision,
            input,
            fresh: true,
        });
        Vec::new()
    }

    pub fn toggle(&mut self) -> Vec<Effect> {
        let Some(record) = self.selected_service() else {
            return self.decline("only a service stops and starts; select one");
        };
        let instances = text::counted(service::count(&record.spec) as usize, "instance");
        let (title, edit, effect) = if service::is_stopped(&record.spec) {
            ("Start", Edit::Start, format!("It comes back with {instances}."))
        } else {
            (
                "Stop",
                Edit::Stop,
                format!("This drains and stops {instances}. The record and its count stay."),
            )
        };
        let (prompt, request) = (
            format!("{title} {}?", record.address),
            change(&record.address, edit, Some(record.revision)),
        );
        self.ask(title, prompt, vec![(Tone::Plain, effect)], OnYes::Perform(vec![request]))
    }

    pub fn restart(&mut self) -> Vec<Effect> {
        let Some(record) = self.selected_service() else {
            return self.decline("only a service restarts; select one");
        };
        let instances = text::counted(service::desired(&record.spec) as usize, "instance");
        let lines = vec![(Tone::Plain, format!("This replaces {instances}, a batch at a time."))];
        let request = change(&record.address, Edit::Restart(None), Some(record.revision));
        let prompt = format!("Restart {}?", record.address);
        self.ask("Restart", prompt, lines, OnYes::Perform(vec![request]))
    }

    pub fn delete(&mut self) -> Vec<Effect> {
        let Some((address, _)) = self.selection() else {
            return self.decline("nothing is selected");
        };
        let guard =
            Guard { revision: self.selected_record().map(|record| record.revision), hash: None };
        vec![self.perform(Request::Delete { name: address.to_string(), guard }, false)]
    }

    fn marked(&self) -> Vec<String> {
        self.marks.iter().map(Address::to_string).collect()
    }

    /// A key that is held down starts one operation, and not fifty.
    fn once(&mut self, request: Request) -> Vec<Effect> {
        let verb = request.verb();
        if self.running_jobs().any(|(_, job)| job.verb == verb) {
            return self
                .decline(format!("the last {} is still running; x cancels it", verb.name()));
        }
        vec![self.perform(request, false)]
    }

    pub fn refresh(&mut self) -> Vec<Effect> {
        self.once(Request::Refresh { names: self.marked(), check: false })
    }

    pub fn reconcile(&mut self, check: bool) -> Vec<Effect> {
        self.once(Request::Reconcile { names: self.marked(), check })
    }

    pub fn apply(&mut self) -> Vec<Effect> {
        self.once(Request::Apply { names: Vec::new(), may_remove: true })
    }

    pub fn cancel(&mut self) -> Vec<Effect> {
        let Some((&job, _)) = self.running_jobs().next_back() else {
            return self.decline("this console has no operation running");
        };
        vec![Effect::Cancel(job)]
    }

    pub fn mark(&mut self) -> Vec<Effect> {
        if let Some(address) = self.selection().map(|(address, _)| address.clone())
            && !self.marks.remove(&address)
        {
            self.marks.insert(address);
        }
        self.chosen = true;
        Vec::new()
    }

    pub fn back(&mut self) -> Vec<Effect> {
        if !self.staged.is_empty() {
            self.staged.clear();
        } else if !self.marks.is_empty() {
            self.marks.clear();
        } else {
            self.zoomed = false;
        }
        self.notice = None;
        Vec::new()
    }

    pub fn travel(&mut self, step: Move) -> Vec<Effect> {
        let (page, length) = view::extent(self, self.focus);
        if self.focus == Pane::Desired {
            let row = step.from(self.position(), page, length.saturating_sub(1));
            self.selected = self.rows.keys().nth(row).map(|(_, address)| address.clone());
            self.scroll[Pane::Desired as usize] = view::first_row(self, page);
            self.scroll[Pane::Detail as usize] = 0;
            self.chosen = true;
        } else {
            let scroll = &mut self.scroll[self.focus as usize];
            *scroll = step.from(*scroll, page, length.saturating_sub(page));
        }
        Vec::new()
    }

    pub fn focus_on(&mut self, pane: Pane) -> Vec<Effect> {
        self.focus = pane;
        Vec::new()
    }

    pub fn zoom(&mut self) -> Vec<Effect> {
        self.zoomed = !self.zoomed;
        Vec::new()
    }

    pub fn help(&mut self) -> Vec<Effect> {
        self.dialogs.push_back(Dialog::Help);
        Vec::new()
    }

    pub fn quit(&mut self) -> Vec<Effect> {
        let busy = self
            .running_jobs()
            .map(|(_, job)| job.verb)
            .find(|verb| verb.takes_steps())
            .map(Verb::name);
        let Some(verb) = busy.filter(|_| self.opening != Opening::Demo) else {
            self.quitting = true;
            return Vec::new();
        };
        let lines = vec![(
            Tone::Plain,
            "No more of its steps start. The next apply or reconcile does the rest.".to_owned(),
        )];
        self.ask("Quit", format!("Cancel the running {verb}, and quit?"), lines, OnYes::Quit)
    }
}
