//! Pane 4's Detail tab: the selected record, its instances, and its desired, applied and observed
//! fields.

use super::{
    page::{Page, Scroll},
    rollout,
    row::Row,
    runs, symbols,
    table::Table,
    traffic,
    value_diff::shown,
};
use crate::{
    console::{
        settings::Role,
        state::{Console, Line, Pane, is_kind_row},
    },
    engine::resolve,
    kinds::{balancer, host, route, service, task, var},
    model::{Action, Address, InFlight, fields, secret_ref, text},
    monitor::Subject,
    ops::{self, Condition, InstanceView, Interruption},
    render::{self, Severity},
};

/// If a service has more instances than this, unhealthy ones are listed first.
const INSTANCES_IN_ORDER: usize = 8;
const FEW_LINES: usize = 8;

pub fn page(console: &Console, size: (usize, usize)) -> Page {
    Page::of(size, Scroll::Line(console.scroll[Pane::Detail as usize]), |page| {
        let selected = console.listing.under_cursor();
        match selected.and_then(|at| Some((at, console.listing.condition(&at.root())?))) {
            Some((address, condition)) => fill(page, console, address, condition),
            None => page.paragraph(
                Severity::Faint,
                &match console.listing.selected() {
                    Some(kind) if is_kind_row(kind) => format!(
                        "Every {} record. Only those with a problem are listed until you press {}.",
                        kind.kind(),
                        console.key_for("confirm")
                    ),
                    Some(gone) if console.rewind.is_some() => {
                        format!("{gone} did not exist at that time.")
                    }
                    Some(gone) if gone.part().is_some() => {
                        format!("{gone} no longer exists. Select another row.")
                    }
                    Some(gone) => format!(
                        "{gone} was deleted. Select another row, or press {} to restore it.",
                        console.key_for("rollback")
                    ),
                    None => "Nothing is selected.".to_owned(),
                },
            ),
        }
    })
}

fn fill(page: &mut Page, console: &Console, selected: &Address, condition: &Condition) {
    let address = selected.root();
    let record = console.store.records.get(&address);
    page.line(|row| {
        let row = row
            .name(Role::Strong(Severity::Plain), address.as_str(), 13)
            .gap(2)
            .text(condition.severity(), condition.word());
        row.aside(record.into_iter().flat_map(|record| {
            let (revision, age, by) =
                (record.revision, console.age(record.changed_at), &record.changed_by);
            [
                format!("rev {revision}, {age} ago by {by}"),
                format!("{age} ago by {by}"),
                format!("rev {revision}"),
            ]
        }))
    });
    problem_lines(page, console, &address, condition);
    let routed =
        record.filter(|_| address.kind() == route::KIND).and_then(|it| route::service_of(it));
    rollout::versions(page, console, routed.as_ref().unwrap_or(&address));
    if let Some(record) = record.filter(|_| address.kind() == service::KIND) {
        rollout::autoscaler(page, console, record);
    }
    if let Some(record) = record.filter(|_| address.kind() == task::KIND) {
        runs::fill(page, console, record);
    }
    if [service::KIND, balancer::KIND].contains(&address.kind()) {
        instances(page, console, selected);
    }
    traffic::table(page, console, selected);
    let Some(record) = record else { return };
    if page.height > FEW_LINES {
        page.blank();
    }
    Table::of(console, record).fill(page);
    page.blank();
    let note = |page: &mut Page, label: &str, text: &str| {
        page.line(|row| row.cell(Severity::Faint, label, 10).text(Severity::Plain, text));
    };
    let signed = |by: &str, at| format!("by {by}, {} ago", console.age(at));
    for live in ops::overrides(&console.kinds, [record]) {
        let manifest = shown(live.manifest.as_ref()).unwrap_or("none".to_owned());
        note(page, "set live", &format!("{}; the manifest has {manifest}", live.field));
        note(page, "", &signed(&live.changed_by, live.changed_at));
    }
    if address.kind() == var::KIND {
        note(page, "manifest", var::value(&record.manifest));
    }
    for (label, remark) in console.kinds.status(&console.store, &address).details {
        note(page, &label, &console.remark(remark));
    }
    if let Some(home) = record.home.as_ref().filter(|_| address.kind() != route::KIND) {
        note(
            page,
            "machine",
            &format!(
                "{}{}",
                home.address().name(),
                if console.here.is(home) { " (this machine)" } else { "" }
            ),
        );
    }
    for (name, value) in &record.vars {
        note(page, "variable", &format!("{name} = {value}"));
    }
    if !record.dependencies.is_empty() {
        note(page, "needs", &text::listed(&record.dependencies));
    }
    let outputs = resolve::settled(&console.store, &address)
        .map(|entry| resolve::as_last_read(&console.store, entry));
    for (name, value) in fields::flatten(&outputs.unwrap_or_default()) {
        let value = shown(Some(&secret_ref::bare_value(&value)));
        note(page, "output", &format!("{name} = {}", value.unwrap_or_default()));
    }
    if console.store.entry(&address).is_some_and(|entry| !entry.found.is_empty()) {
        note(page, "adopted", "existed before trueup managed it; a delete leaves it in place");
    }
    record.spec.get("annotation").iter().for_each(|text| note(page, "note", &fields::show(text)));
}

/// Describes an interrupted step: who was doing what, and whether the outcome can be determined.
pub fn explain(
    console: &Console,
    Interruption { step, action, unreadable }: &Interruption,
) -> Vec<Line> {
    let InFlight { owner, since, .. } = step;
    let (who, age) = (&owner.actor, console.age(*since));
    let action = action.name();
    let what = format!("{who} started to {action} it {age} ago, but was interrupted.");
    let outlook = match unreadable {
        None => "trueup can read the resource to see how far the step got.".to_owned(),
        Some((why, _)) => {
            format!(
                "The outcome is unknown: {why}. Its dependents are blocked until you resolve it."
            )
        }
    };
    vec![(Severity::Bad, what), (Severity::Plain, outlook)]
}

/// Draws the record's problem, if it has one, and the keys that fix it.
fn problem_lines(page: &mut Page, console: &Console, address: &Address, condition: &Condition) {
    if let Some(interruption) = Interruption::at(&console.kinds, &console.store, address) {
        for (severity, line) in explain(console, &interruption) {
            page.paragraph(severity, &line);
        }
    } else if let Some(detail) =
        condition.detail().filter(|_| !matches!(condition, Condition::Degraded(_)))
    {
        page.paragraph(condition.severity(), detail);
    }
    let record = console.store.records.get(address);
    let route = record.filter(|_| address.kind() == route::KIND);
    for (link, report) in route.iter().flat_map(|route| console.answers(route)) {
        let error = report.and_then(|report| report.error.as_ref());
        if let Some(error) =
            error.filter(|&error| !condition.detail().is_some_and(|it| it.contains(error)))
        {
            page.paragraph(Severity::Bad, &format!("{}: {error}", link.part().unwrap_or_default()));
        }
    }
    let has_canary = console.store.has_canary(address);
    let has_runs = console.store.task_runs.contains_key(address);
    let remedies: &[_] = match condition {
        _ if has_canary && record.is_some_and(|it| !it.vars.is_empty()) => {
            &[("promote", "promote"), ("take-back", "undo deploy")]
        }
        _ if has_canary => &[("promote", "promote"), ("rollback", "roll back")],
        Condition::Interrupted | Condition::Undecided(_) => &[("confirm", "resolve")],
        Condition::Drifted(_) => &[("reconcile", "reconcile the marked rows, or all")],
        Condition::Unknown(_)
            if address.kind() == host::KIND || console.kinds.is_delegated(address) =>
        {
            &[]
        }
        Condition::Unknown(_) => &[("refresh", "refresh")],
        Condition::Pending | Condition::Undeleted => &[("retry", "retry")],
        Condition::Unhealthy(_) if !has_runs => &[("retry", "retry")],
        Condition::Due => &[("retry", "run now")],
        Condition::Changing(Action::Run) | Condition::Unhealthy(_) if has_runs => {
            &[("logs", "follow output"), ("cancel", "cancel the run")]
        }
        Condition::Failed(_) if has_runs => &[("logs", "show logs"), ("run", "run again")],
        Condition::Changing(Action::Run) => &[("logs", "follow output")],
        // Rolling back only this record would leave the rest of its deploy in place.
        Condition::Failed(_)
            if address.kind() == task::KIND || record.is_some_and(|it| !it.vars.is_empty()) =>
        {
            &[("logs", "show logs"), ("take-back", "undo deploy"), ("retry", "retry")]
        }
        Condition::Failed(_) if address.kind() != service::KIND => &[("retry", "retry")],
        Condition::Degraded(_) | Condition::Failing(_) | Condition::Down(_)
            if address.kind() == service::KIND =>
        {
            &[("logs", "show logs"), ("restart", "restart")]
        }
        Condition::Failed(_) if record.is_none_or(|it| it.serial < 2) => {
            &[("logs", "show logs"), ("retry", "retry")]
        }
        Condition::Failed(_) => {
            &[("logs", "show logs"), ("rollback", "roll back"), ("retry", "retry")]
        }
        _ => &[],
    };
    if !remedies.is_empty() && !console.is_read_only() {
        let remedy = |row: Row, (name, effect): &(&str, &str)| {
            row.text(Role::Key, console.key_for(name))
                .text(Severity::Faint, format!(" {effect}"))
                .gap(3)
        };
        page.line(|row| remedies.iter().fold(row, remedy));
    }
}

fn instances(page: &mut Page, console: &Console, selected: &Address) {
    let address = selected.root();
    let mut all = ops::instances(&console.store, &address);
    all.retain(|it| selected.index().is_none_or(|index| index == it.index));
    all.retain(|it| address.kind() == service::KIND || it.pid.is_some() || it.reason.is_some());
    // In a short pane, hide healthy instances to leave room for the fields.
    if page.height <= FEW_LINES && selected.part().is_none() {
        all.retain(|it| render::process_severity(it.state) == Severity::Bad || it.warns());
    }
    if all.len() > INSTANCES_IN_ORDER {
        all.sort_by_key(|instance| std::cmp::Reverse(render::process_severity(instance.state)));
    }
    let most = if console.focus == Pane::Detail {
        all.len()
    } else {
        INSTANCES_IN_ORDER.max(page.height / 3)
    };
    for instance in all.iter().take(most) {
        page.line(|row| instance_line(row, console, &address, instance));
        if let Some(name) =
            instance.container.as_ref().filter(|_| all.len() == 1 || selected.part().is_some())
        {
            page.line(|row| row.text(Severity::Faint, format!("  container {name}")));
        }
        let restarts =
            (instance.restarts > 0).then(|| text::counted(instance.restarts as usize, "restart"));
        let remarks: Vec<_> = restarts.into_iter().chain(instance.remark(console.time())).collect();
        let severity = Some(render::process_severity(instance.state))
            .filter(|&severity| severity == Severity::Bad);
        let severity = severity.or(instance.warns().then_some(Severity::Warning));
        if instance.restarts > 0 || severity.is_some() {
            page.paragraph(
                severity.unwrap_or(Severity::Faint),
                &format!("  {}", remarks.join(", ")),
            );
        }
    }
    if let Some(more @ 1..) = all.len().checked_sub(most) {
        page.line(|row| row.text(Severity::Faint, format!("  and {more} more")));
    }
}

fn instance_line(row: Row, console: &Console, address: &Address, instance: &InstanceView) -> Row {
    let ((severity, sign), most) = (symbols::look(console, address, instance), row.left() * 2 / 5);
    let row = row.text(severity, format!("{sign} "));
    let name = format!("{}[{}]", address.name(), instance.index);
    let row = row
        .column((address.name().len() + 5).min(most), |cell| cell.name(Severity::Plain, &name, 0));
    let mut row = row.cell(severity, symbols::state_word(console, &address.root(), instance), 10);
    if !instance.place.is_local() {
        row = row.cell(Severity::Plain, &instance.host, instance.host.len().clamp(3, 16) + 1);
    }
    if let Some(port) = instance.port {
        row = row.cell(Severity::Faint, format!(":{port}"), 7);
    }
    if let Some(version) = &instance.version {
        let age = instance.started_at.map(|at| console.age(at)).unwrap_or_default();
        row = row.text(Severity::Plain, version).number(Severity::Faint, age, 6);
    }
    let subject = if address.kind() == service::KIND {
        instance.subject(address)
    } else {
        Subject::of(address)
    };
    let series = console.observed().gauges.of(&subject);
    let figures = symbols::CPU_FIGURE + symbols::MEMORY_FIGURE + "cpu  mem ".len();
    if series.is_none() || row.left() >= figures + 12 + 10 {
        row = row.cell(
            Severity::Faint,
            symbols::handle(instance),
            instance.handle.as_ref().map_or(0, |it| it.len() + 1).max(12),
        );
    }
    let Some((series, spare)) = series.zip(row.left().checked_sub(figures)) else { return row };
    let width = (spare / 2).min(30);
    let row = symbols::cpu(row.text(Severity::Faint, "cpu "), series, width);
    symbols::memory(row.text(Severity::Faint, " mem "), series, width)
}
