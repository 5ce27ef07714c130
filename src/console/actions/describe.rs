//! Describes the selection as plain text, to show in a dialog or to copy.

use serde_json::Value;

use super::{Arguments, Done, plain};
use crate::{
    console::{
        panes::logs,
        state::{Console, Dialog, Effect, Line, Pane, Tab, step_groups},
    },
    kinds::route,
    manifest::table,
    model::{Address, StepReport, fields, text},
    ops::Event,
    render::{self, Severity},
};

/// A title and the lines of text under it.
type Description = (String, Vec<Line>);

fn step_lines(step: &StepReport) -> Vec<Line> {
    let (severity, sign) = render::step_style(step.state);
    let took = step.ended.map(|ended| format!(" in {}", text::brief(ended.since(step.started))));
    let head = format!("{sign} {:<8} {}{}", step.word(), step.address, took.unwrap_or_default());
    let note =
        step.note.iter().flat_map(|note| note.lines()).map(|note| plain(format!("    {note}")));
    [(severity, head)].into_iter().chain(note).collect()
}

fn describe_event(event: &Event) -> Description {
    let (severity, outcome) = event.outcome.look();
    let author = &event.author;
    let mut lines = vec![(
        severity,
        format!("{} by {} at {} UTC: {outcome}", author.verb.name(), author.actor, author.at),
    )];
    lines.push((Severity::Faint, format!("operation {}", author.operation.short())));
    lines.extend(event.message.iter().cloned().chain(event.remarks()).map(plain));
    for edit in &event.edits {
        let side = |severity, sign, value: &Option<Value>| {
            Some((severity, format!("{sign} {} = {}", edit.field, fields::show(value.as_ref()?))))
        };
        lines.extend(side(Severity::Bad, '-', &edit.from).into_iter().chain(side(
            Severity::Good,
            '+',
            &edit.to,
        )));
    }
    if let Some(spec) = &event.spec {
        lines.push(plain(""));
        lines.extend(table::write(&event.address, spec).lines().map(plain));
    }
    let revision = event.revision.map(|revision| format!(" at revision {revision}"));
    (format!("{}{}", event.address, revision.unwrap_or_default()), lines)
}

impl Console {
    fn describe_record(&self, address: &Address) -> Result<Description, String> {
        let record =
            self.store.records.get(address).ok_or_else(|| format!("{address} has no record"))?;
        let changed = format!(
            "# revision {}, changed by {} at {} UTC",
            record.revision, record.changed_by, record.changed_at
        );
        let mut lines =
            vec![(Severity::Faint, changed), (Severity::Faint, format!("# hash {}", record.hash))];
        lines.extend(table::write(address, &record.spec).lines().map(plain));
        Ok((address.to_string(), lines))
    }

    fn describe_operation(&self) -> Result<Description, String> {
        let operation = self.chosen()?;
        let begun = format!(
            "started by {} at {} UTC; operation {}",
            operation.actor, operation.started, operation.id
        );
        let mut lines = vec![(Severity::Faint, begun)];
        lines.extend(operation.ending.iter().map(|ending| plain(&ending.message)));
        for group in step_groups::groups(self).iter().filter(|it| it.operation.id == operation.id) {
            lines.push(plain(""));
            lines.extend(group.active.iter().chain(&group.ended).flat_map(|step| step_lines(step)));
            lines.extend((group.forgotten > 0).then(|| {
                (
                    Severity::Faint,
                    format!("and {} more steps that are no longer recorded", group.forgotten),
                )
            }));
        }
        Ok((operation.verb.with(&operation.subject), lines))
    }

    fn describe_targets(&self) -> Description {
        let mut lines = Vec::new();
        for (link, report) in
            self.store.records_of(route::KIND).flat_map(|route| self.answers(route))
        {
            let Some(report) = report else {
                lines.push(plain(format!("? {link} has not responded yet")));
                continue;
            };
            let age = self.age(report.at);
            let (severity, sign) = if report.error.is_some() {
                (Severity::Bad, '✗')
            } else {
                (Severity::Good, '✓')
            };
            lines.push((severity, format!("{sign} {link}, took {}ms, {age} ago", report.took_ms)));
            lines.extend(
                report
                    .error
                    .iter()
                    .flat_map(|error| error.lines())
                    .map(|it| plain(format!("    {it}"))),
            );
            let [added, removed] =
                if report.check { ["would add", "would remove"] } else { ["added", "removed"] };
            let sets = [
                ("serving", &report.serving),
                ("draining", &report.draining),
                (added, &report.create),
                (removed, &report.destroy),
            ];
            for (word, set) in
                sets.into_iter().filter(|(_, set)| report.error.is_none() && !set.is_empty())
            {
                let all: Vec<_> = set.iter().map(ToString::to_string).collect();
                lines.push(plain(format!("    {word} {}", all.join(" "))));
            }
        }
        ("Route status by balancer".to_owned(), lines)
    }

    fn description(&self) -> Result<Description, String> {
        match (self.focus, self.tab) {
            (Pane::Steps, _) => self.describe_operation(),
            (Pane::Reconcile, _) => Ok(self.describe_targets()),
            (Pane::Detail, Tab::History) => {
                Ok(describe_event(self.past.event().ok_or("no change is selected")?))
            }
            _ => self.describe_record(&self.selection()?.root()),
        }
    }

    pub(super) fn open_description(&mut self) -> Done {
        let (title, lines) = self.description()?;
        self.open(Dialog::text(title, lines))
    }

    pub fn get(&mut self, arguments: &mut Arguments) -> Done {
        let (title, lines) = self.describe_record(&self.subject(arguments)?.root())?;
        self.open(Dialog::text(title, lines))
    }

    pub fn copy(&mut self) -> Done {
        let lines: Vec<String> = match (self.focus, self.tab) {
            (Pane::Desired, _) => super::names(&self.subjects(&[])?),
            (Pane::Detail, Tab::Logs) => {
                let mut numbers: Vec<_> =
                    self.logs.in_view(logs::window(self)).map(|((number, _), _)| number).collect();
                numbers.dedup();
                numbers
                    .into_iter()
                    .filter_map(|number| Some(self.logs.line(number)?.text.clone()))
                    .collect()
            }
            (Pane::Detail, Tab::Events) => {
                let event = self.shown_events().nth(self.event_cursor());
                let text = event.map(|it| {
                    format!("{} {} {}: {}", it.at, it.kind.name(), it.address, it.message)
                });
                text.iter().flat_map(|text| text.lines()).map(str::to_owned).collect()
            }
            _ => self.description()?.1.into_iter().map(|(_, line)| line).collect(),
        };
        self.copy_lines(&lines)
    }

    pub fn copy_lines(&mut self, lines: &[String]) -> Done {
        let what = match lines {
            [] => return Err("there is nothing to copy".to_owned()),
            [only] => only.clone(),
            _ => text::counted(lines.len(), "line"),
        };
        self.notify(Severity::Plain, format!("sent to the terminal's clipboard: {what}"));
        self.send(Effect::Copy(lines.join("\n")))
    }

    pub fn messages(&mut self) -> Done {
        let lines = self.notices.iter().map(|notice| {
            (notice.severity, format!("{:>4} ago  {}", self.age(notice.at), notice.text))
        });
        let none = self.notices.is_empty().then(|| plain("No messages yet."));
        self.open(Dialog::text("Messages", lines.chain(none).collect()))
    }
}
