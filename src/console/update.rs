//! From a message to a new state, and to the effects that it calls for. There is no I/O here.

use std::time::Duration;

use crossterm::event::{Event, KeyCode, KeyEvent, KeyModifiers};
use tui_input::backend::crossterm::EventHandler;

use super::{
    Opening,
    actions::Move,
    commands,
    effects::Effect,
    state::{Console, Dialog, JobId, OnYes},
    view,
};
use crate::{
    model::{Operation, Outcome, text},
    ops::{self, Count, Error, Preview, Question, Request, Summary, Tone},
    store::{StoreError, Update},
};

const SUMMON_EVERY: Duration = Duration::from_secs(1);

pub enum Message {
    Opened,
    Key(KeyEvent),
    /// Time has passed, or the terminal has another size.
    Tick,
    TerminalGone,
    Store(Result<Update, StoreError>),
    Progress(JobId, Box<Operation>),
    Asked(JobId, Box<Question>),
    Finished(JobId, Box<ops::Result<Summary>>),
    Planned(ops::Result<Box<Preview>>),
    AgentFailed(String),
}

impl Console {
    pub fn update(&mut self, message: Message) -> Vec<Effect> {
        match message {
            Message::Opened if self.opening == Opening::Demo => {
                return vec![
                    self.perform(Request::Apply { names: Vec::new(), may_remove: false }, true),
                ];
            }
            Message::Opened | Message::Tick => return self.tick(),
            Message::Key(key) => return self.press(key),
            Message::TerminalGone => self.quitting = true,
            Message::Store(update) => {
                self.store_error = update
                    .and_then(|update| self.follow(&update))
                    .err()
                    .map(|error| error.to_string());
            }
            Message::Progress(job, operation) => {
                self.jobs.entry(job).and_modify(|job| job.operation = Some(*operation));
            }
            Message::Asked(job, question) => {
                let Question { prompt, preview } = *question;
                let title = self.jobs.get(&job).map_or("", |job| job.verb.name());
                let title = format!("{title}: {}", preview.tally());
                self.dialogs.push_back(Dialog::Text {
                    title,
                    lines: preview.lines(),
                    question: Some((prompt, OnYes::Resume(job))),
                });
            }
            Message::Finished(job, result) => self.finished(job, *result),
            Message::Planned(Ok(preview)) => {
                let mut lines = preview.lines();
                if preview.steps.is_empty() {
                    lines.insert(
                        0,
                        (Tone::Plain, "The manifest is applied as it stands.".to_owned()),
                    );
                }
                self.show(format!("plan: {}", preview.tally()), lines);
            }
            Message::Planned(Err(error)) => self.complain("plan", &error),
            Message::AgentFailed(cause) => self.notify(Tone::Bad, cause),
        }
        Vec::new()
    }

    /// An open console sees to it that there is an agent, for as long as one is needed.
    fn tick(&mut self) -> Vec<Effect> {
        let now = self.now;
        self.notice.take_if(|notice| notice.until <= now);
        let due = now.since(self.summoned) >= SUMMON_EVERY || now < self.summoned;
        if self.store.agent.is_some() || !due || !ops::wants_agent(&self.kinds, &self.store) {
            return Vec::new();
        }
        self.summoned = now;
        vec![Effect::SummonAgent]
    }

    fn follow(&mut self, update: &Update) -> Result<(), StoreError> {
        let had_agent = self.store.agent.is_some();
        let mut touched = self.store.apply(update)?;
        if update.reset || had_agent != self.store.agent.is_some() {
            let rows = self.rows.keys().map(|(_, address)| address);
            touched.extend(
                rows.filter(|address| update.reset || self.kinds.is_delegated(address)).cloned(),
            );
        }
        self.revise(touched);
        Ok(())
    }

    fn finished(&mut self, id: JobId, result: ops::Result<Summary>) {
        let Some(job) = self.jobs.get_mut(&id) else { return };
        job.finished = true;
        let verb = job.verb.name();
        self.dialogs.retain(|dialog| match dialog {
            Dialog::Text { question: Some((_, OnYes::Resume(asker))), .. } => *asker != id,
            _ => true,
        });
        let summary = match result {
            Ok(summary) => summary,
            Err(error) => return self.complain(verb, &error),
        };
        let cause = summary
            .failures
            .first()
            .map(|failure| format!("{}: {}", failure.address, failure.error));
        let (tone, remark) = match (summary.outcome, cause.or(summary.warnings.first().cloned())) {
            (Outcome::Failed | Outcome::Undecided, remark) => (Tone::Bad, remark),
            (_, Some(warning)) => (Tone::Warning, Some(warning)),
            (Outcome::Done | Outcome::Differs, _)
                if verb != "reconcile" && !summary.drifted.is_empty() =>
            {
                (Tone::Warning, Some(format!("c repairs {}", text::listed(&summary.drifted))))
            }
            (Outcome::Done, None) => (Tone::Good, None),
            (Outcome::Differs | Outcome::Cancelled, None) => (Tone::Warning, None),
        };
        self.notify(
            tone,
            format!(
                "{verb}: {}{}",
                summary.message,
                remark.map(|remark| format!("; {remark}")).unwrap_or_default()
            ),
        );
    }

    fn complain(&mut self, verb: &str, error: &Error) {
        let message = error.to_string();
        match error {
            Error::Declined => self.notify(Tone::Plain, format!("{verb}: {message}")),
            Error::Manifest(_) => self.show(
                format!("{verb} failed"),
                message.lines().map(|line| (Tone::Bad, line.to_owned())).collect(),
            ),
            _ => self.notify(Tone::Bad, format!("{verb}: {message}")),
        }
    }

    fn show(&mut self, title: String, lines: Vec<(Tone, String)>) {
        self.dialogs.push_back(Dialog::Text { title, lines, question: None });
    }

    fn press(&mut self, key: KeyEvent) -> Vec<Effect> {
        let interrupt = key.modifiers == KeyModifiers::CONTROL && key.code == KeyCode::Char('c');
        match self.dialogs.front_mut() {
            Some(Dialog::Text { question: Some((_, OnYes::Quit)), .. }) if interrupt => {
                self.close_dialog(true)
            }
            Some(_) if interrupt => self.close_dialog(false),
            None if interrupt => self.quit(),
            None => commands::find(key).map(|command| (command.run)(self)).unwrap_or_default(),
            Some(Dialog::Count { input, fresh, .. }) => match key.code {
                KeyCode::Esc => self.close_dialog(false),
                KeyCode::Enter => self.close_dialog(true),
                KeyCode::Char(typed) if key.modifiers.is_empty() && !typed.is_ascii_digit() => {
                    Vec::new()
                }
                code => {
                    // The prefilled count gives way to the first digit typed.
                    if std::mem::take(fresh) && matches!(code, KeyCode::Char(_)) {
                        input.reset();
                    }
                    input.handle_event(&Event::Key(key));
                    Vec::new()
                }
            },
            Some(dialog) => {
                let is_question = matches!(dialog, Dialog::Text { question: Some(_), .. });
                let step = match key.code {
                    KeyCode::Char('y') if is_question && key.modifiers.is_empty() => {
                        return self.close_dialog(true);
                    }
                    KeyCode::Esc | KeyCode::Enter | KeyCode::Char('n' | 'q' | '?') => {
                        return self.close_dialog(false);
                    }
                    KeyCode::Char('j') | KeyCode::Down => Move::Lines(1),
                    KeyCode::Char('k') | KeyCode::Up => Move::Lines(-1),
                    KeyCode::Char('g') | KeyCode::Home => Move::Lines(isize::MIN),
                    KeyCode::Char('G') | KeyCode::End => Move::Lines(isize::MAX),
                    KeyCode::Char(' ') | KeyCode::PageDown => Move::Pages(1),
                    KeyCode::PageUp => Move::Pages(-1),
                    _ => return Vec::new(),
                };
                let (page, length) = view::dialog_extent(self);
                self.dialog_scroll =
                    step.from(self.dialog_scroll, page, length.saturating_sub(page));
                Vec::new()
            }
        }
    }

    fn close_dialog(&mut self, yes: bool) -> Vec<Effect> {
        self.dialog_scroll = 0;
        match (self.dialogs.pop_front(), yes) {
            (Some(Dialog::Text { question: Some((_, on_yes)), .. }), _) => match (on_yes, yes) {
                (OnYes::Resume(job), _) => return vec![Effect::Answer(job, yes)],
                (OnYes::Perform(requests), true) => {
                    return requests
                        .into_iter()
                        .map(|request| self.perform(request, false))
                        .collect();
                }
                (OnYes::Quit, true) => self.quitting = true,
                (_, false) => {}
            },
            (Some(Dialog::Count { address, seen, input, .. }), true) => match input.value().parse()
            {
                Ok(Count::To(count)) => return self.commit_count(address, count, seen),
                parsed => {
                    self.notify(
                        Tone::Warning,
                        parsed
                            .err()
                            .unwrap_or_else(|| "type the count itself, without a sign".to_owned()),
                    );
                    self.dialogs.push_front(Dialog::Count { address, seen, input, fresh: true });
                }
            },
            _ => {}
        }
        Vec::new()
    }
}
