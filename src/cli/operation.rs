//! Runs an operation from the command line: prompts, shows progress and prints the summary.

use std::{
    io::{IsTerminal, Write, stderr, stdin},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{oneshot, watch};
use tokio_util::sync::CancellationToken;

use super::{exit::Exit, options::Options, output};
use crate::{
    model::{Action, Operation, Outcome, StepReport, StepState, fields, text},
    ops::{self, Error, Operator, Question, Request, Result, Stack, Summary},
    os::{clock, current_process, signals},
    render::{self, Severity},
};

const CLEAR_LINE: &str = "\r\x1b[K";

const STOPPING_NOTICE: &str = "finishing the running steps; press Ctrl-C again to exit now";

struct Terminal {
    json: bool,
    yes: bool,
    prune: bool,
    operation: Mutex<Option<watch::Receiver<Operation>>>,
    /// Whether a progress line is on screen. Locked during a prompt.
    progress_shown: tokio::sync::Mutex<bool>,
    /// Steps reported during a prompt, printed once it is answered.
    held_back: Mutex<Vec<StepReport>>,
}

pub async fn perform(stack: &Stack, request: &Request, options: &Options) -> Result<Exit> {
    let cancel = signals::stop_requests(true).map_err(super::failed)?;
    // Each running step keeps a few files open.
    current_process::raise_file_limit();
    let terminal = Arc::new(Terminal {
        json: options.json,
        yes: options.yes,
        prune: options.prune,
        operation: Mutex::default(),
        progress_shown: tokio::sync::Mutex::default(),
        held_back: Mutex::default(),
    });
    let work = ops::perform(stack, request, options.limits(), terminal.clone(), cancel.clone());
    let result = tokio::select! {
        result = work => result,
        never = terminal.show_progress(&cancel) => match never {},
    };
    clear(&mut *terminal.progress_shown.lock().await);
    let summary = result?;
    let exit = Exit::from(summary.outcome);
    if options.json {
        let mut event = fields::of(&summary);
        event.extend(fields::of(
            &json!({ "event": "summary", "operation": request.verb(), "exit": exit as u8 }),
        ));
        output::json(&event);
    } else {
        print_summary(request, &summary);
    }
    Ok(exit)
}

fn clear(shown: &mut bool) {
    if std::mem::take(shown) {
        let _ = write!(stderr(), "{CLEAR_LINE}");
    }
}

impl Terminal {
    async fn show_progress(&self, cancel: &CancellationToken) -> std::convert::Infallible {
        if !stderr().is_terminal() || self.json {
            cancel.cancelled().await;
            output::message(Severity::Warning, STOPPING_NOTICE);
            return std::future::pending().await;
        }
        loop {
            tokio::time::sleep(Duration::from_millis(100)).await;
            let mut shown = self.progress_shown.lock().await;
            let Some(line) =
                self.operation.lock().as_ref().map(|operation| progress_line(&operation.borrow()))
            else {
                continue;
            };
            let line = if cancel.is_cancelled() { STOPPING_NOTICE.to_owned() } else { line };
            let width =
                crossterm::terminal::size().map_or(80, |(columns, _)| usize::from(columns).max(20));
            let _ = write!(
                stderr(),
                "{CLEAR_LINE}{}",
                text::shorten(&text::printable(&line), width - 1)
            );
            *shown = true;
        }
    }

    fn print(&self, step: &StepReport) {
        let took = step.ended.map(|ended| ended.since(step.started));
        if self.json {
            let (status, took_ms) = (step.status(), took.map(|took| took.as_millis()));
            let event = json!({
                "event": "step", "address": step.address, "action": step.action,
                "status": status, "took_ms": took_ms, "note": step.note,
            });
            return output::json(&event);
        }
        if !is_printed(step) {
            return;
        }
        let (severity, sign) = render::step_style(step.state);
        let note = output::advice(step.note.as_deref().unwrap_or_default());
        output::line(
            severity,
            format!(
                "{sign} {:<8} {:<24} {:>6}  {note}",
                step.word(),
                step.address,
                took.map(text::brief).unwrap_or_default()
            )
            .trim_end(),
        );
    }
}

fn is_printed(step: &StepReport) -> bool {
    match step.state {
        StepState::Running => matches!(step.action, Action::Pull | Action::Build),
        // Every record waits for its dependencies, which is no news. A canary and a slow balancer are.
        StepState::Waiting => step.address.part().is_some() || step.waits_for_canary(),
        state => (step.action, state) != (Action::Read, StepState::Done),
    }
}

fn progress_line(operation: &Operation) -> String {
    let now = clock::now();
    let count = operation
        .stage
        .map(|stage| format!(" {}/{}  {:.0}/s", stage.done, stage.total, stage.rate(now)));
    let oldest =
        operation.active.iter().min_by_key(|step| (step.state == StepState::Waiting, step.started));
    let doing = oldest.map(|step| {
        format!("  {} {} {}", step.word(), step.address, step.note.as_deref().unwrap_or_default())
    });
    format!(
        "{}{}  {}{}",
        operation.verb.name(),
        count.unwrap_or_default(),
        text::brief(now.since(operation.started)),
        doing.unwrap_or_default()
    )
}

#[async_trait]
impl Operator for Terminal {
    fn is_asked(&self) -> bool {
        !self.yes
    }

    fn prunes(&self) -> bool {
        self.prune
    }

    async fn confirm(&self, Question { prompt, mut preview }: Question) -> Result<()> {
        let prompt = format!("{}{prompt}", output::environment_prefix());
        preview.warnings = preview.warnings.iter().map(|it| output::advice(it)).collect();
        let mut shown = self.progress_shown.lock().await;
        clear(&mut shown);
        for (severity, line) in preview.lines() {
            output::stderr_line(severity, &line);
        }
        if !stdin().is_terminal() {
            return Err(Error::Invalid(format!(
                "{prompt} There is no terminal to prompt on; add --yes to confirm"
            )));
        }
        let _ = write!(stderr(), "\n{} [y/N] ", text::printable(&prompt));
        let (sender, answer) = oneshot::channel();
        std::thread::spawn(move || sender.send(stdin().lines().next()));
        let answer = answer.await.ok().flatten().and_then(Result::ok).unwrap_or_default();
        self.held_back.lock().drain(..).for_each(|step| self.print(&step));
        if matches!(answer.trim().to_lowercase().as_str(), "y" | "yes") {
            Ok(())
        } else {
            Err(Error::Declined)
        }
    }

    fn begun(&self, operation: watch::Receiver<Operation>) {
        *self.operation.lock() = Some(operation);
    }

    fn step(&self, report: &StepReport) {
        match self.progress_shown.try_lock() {
            Ok(mut shown) => {
                if is_printed(report) {
                    clear(&mut shown);
                }
                self.print(report);
            }
            Err(_) => self.held_back.lock().push(report.clone()),
        }
    }
}

fn print_summary(request: &Request, summary: &Summary) {
    for (target, share) in summary.targets.iter().filter_map(|it| Some((it, it.share.as_ref()?))) {
        let sign = match share.severity {
            Severity::Good => '✓',
            Severity::Bad => '✗',
            Severity::Warning => '!',
            _ => '·',
        };
        let (subject, ready) = (
            format!("{} on {}", share.service, target.name),
            format!("{}/{}", share.ready, share.desired),
        );
        output::line(
            share.severity,
            &format!("{sign} {:<8} {subject:<24} {ready:>6}  {}", "target", share.state),
        );
    }
    for target in summary.targets.iter().filter(|target| target.error.is_none()) {
        let Some(route) = &target.route else { continue };
        let changes = target
            .create
            .iter()
            .map(|added| format!("+{added}"))
            .chain(target.destroy.iter().map(|gone| format!("-{gone}")));
        let changes = changes.collect::<Vec<_>>().join(" ");
        let (severity, sign, result) = if changes.is_empty() {
            (Severity::Good, '✓', "in sync")
        } else {
            (Severity::Warning, '!', changes.as_str())
        };
        output::line(
            severity,
            &format!(
                "{sign} {:<8} {:<24} {:>4}ms  {result}",
                "target",
                route.with_part(&target.name),
                target.took_ms
            ),
        );
    }
    for address in &summary.pending {
        output::line(
            Severity::Warning,
            &format!("! {:<8} {address:<24}         has unapplied changes", "found"),
        );
    }
    for warning in &summary.warnings {
        output::message(Severity::Warning, &format!("warning: {warning}"));
    }
    for failure in &summary.failures {
        output::message(Severity::Bad, &format!("error: {}: {}", failure.address, failure.error));
    }
    if let Some(command) = summary.rollback_command() {
        output::message(
            Severity::Plain,
            &format!("To roll back this operation: {} {command}", output::program()),
        );
    }
    let revision = summary.after.iter().map(|after| format!("revision {}", after.revision));
    let id =
        summary.id.filter(|_| summary.is_reversible).map(|id| format!("operation {}", id.short()));
    let marks = match revision.chain(id).collect::<Vec<_>>().join(", ") {
        none if none.is_empty() => none,
        marks => format!(" ({marks})"),
    };
    let severity =
        if summary.outcome == Outcome::Done { Severity::Plain } else { Severity::Warning };
    output::line(
        severity,
        &format!(
            "{}{}: {}{marks}",
            output::environment_prefix(),
            request.verb().name(),
            summary.message
        ),
    );
}
