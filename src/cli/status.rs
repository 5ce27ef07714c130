//! The `status` command and its tables.

use super::{
    exit::Exit,
    options::Options,
    output::{self, NO_RECORDS, gap},
};
use crate::{
    model::{Merged, ProcessState, text},
    ops::{self, HostState, HostStatus, InstanceView, Result, Status, TaskStatus, Variable},
    os::clock,
    render::{self, Tone, plan},
};

pub async fn status(options: &Options, check: bool) -> Result<Exit> {
    let status = ops::status(&options.stack().await?, options.limits()).await?;
    if options.json {
        output::json(&status);
    } else if status.records == 0 && status.problems.is_empty() {
        output::line(Tone::Plain, NO_RECORDS);
    } else {
        print_status(&status);
    }
    Ok(if check && !status.problems.is_empty() { Exit::Differs } else { Exit::Done })
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

fn tone_of(state: ProcessState) -> Tone {
    if state == ProcessState::Healthy { Tone::Plain } else { render::process_tone(state) }
}

fn section(header: &[&str], rows: Vec<(Tone, Vec<String>)>) {
    if !rows.is_empty() {
        gap(true);
        output::table(header, rows);
    }
}

fn print_status(status: &Status) {
    let name = status.name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
    output::line(Tone::Plain, &(name + &status.headline()));
    for line in plan::last_deploys(status.last_apply.as_ref(), status.last_rollback.as_ref()) {
        output::line(Tone::Plain, &line);
    }

    print_hosts(status);
    print_vars(status);
    print_processes(status);
    print_tasks(status);
    print_routes(status);
    print_remarks(status);
}

fn print_hosts(status: &Status) {
    let row = |host: &HostStatus| {
        let tone = if host.state == HostState::Unknown { Tone::Warning } else { Tone::Plain };
        let (name, count) = (host.address.to_string(), host.instances.to_string());
        (tone, vec![name, host.state.name().to_owned(), or_dash(host.ip), count, or_dash(host.pid)])
    };
    section(
        &["HOST", "STATE", "ADDRESS", "INSTANCES", "AGENT"],
        status.hosts.iter().map(row).collect(),
    );
}

fn print_vars(status: &Status) {
    let row = |var: &Variable| {
        let [value, manifest] = [&var.value, &var.manifest].map(|it| text::shorten(it, 64));
        let (who, when) = (var.changed_by.clone(), var.changed_at.to_string());
        (Tone::Plain, vec![var.name.clone(), value, manifest, who, when])
    };
    let header = ["VARIABLE", "VALUE", "MANIFEST", "SET BY", "WHEN (UTC)"];
    section(&header, status.vars.iter().map(row).collect());
}

fn print_tasks(status: &Status) {
    let row = |task: &TaskStatus| {
        let mut cells = vec![task.address.to_string(), task.state.to_owned()];
        let latest = task.latest().map(|(what, who, at)| [what, who.to_owned(), at.to_string()]);
        cells.extend(latest.unwrap_or_else(|| ["-"; 3].map(str::to_owned)));
        (if task.tone == Tone::Good { Tone::Plain } else { task.tone }, cells)
    };
    let header = ["TASK", "STATE", "LAST RUN", "BY", "WHEN (UTC)"];
    section(&header, status.tasks.iter().map(row).collect());
}

fn instance_row((indent, service): (&str, &str), instance: &InstanceView) -> (Tone, Vec<String>) {
    let cells = vec![
        format!("{indent}{service}[{}]", instance.index),
        instance.state.name().to_owned(),
        String::new(),
        or_dash(instance.handle.as_ref()),
        or_dash(instance.port),
        or_dash(instance.cpu_percent.map(|percent| format!("{percent:.1}%"))),
        or_dash(instance.memory_bytes.map(text::size)),
        instance.restarts.to_string(),
        instance.remark(clock::now()).unwrap_or_default(),
    ];
    (tone_of(instance.state), cells)
}

fn print_processes(status: &Status) {
    let mut rows = Vec::new();
    for service in &status.services {
        rows.push((
            Tone::Plain,
            vec![
                service.address.to_string(),
                service.state.to_owned(),
                format!("{}/{}", service.ready, service.desired),
            ],
        ));
        let name = service.address.name();
        for place in &service.places {
            let (tone, ready) = (
                if place.tone == Tone::Good { Tone::Plain } else { place.tone },
                format!("{}/{}", place.ready, place.desired),
            );
            rows.push((tone, vec![format!("  {}", place.name), place.state.to_owned(), ready]));
            let there = service.instances.iter().filter(|instance| instance.place == place.name);
            rows.extend(there.map(|instance| instance_row(("    ", name), instance)));
        }
        let all = service.instances.iter().filter(|_| service.places.is_empty());
        rows.extend(all.map(|instance| instance_row(("  ", name), instance)));
    }
    section(&["SERVICE", "STATE", "READY", "PID", "PORT", "CPU", "MEMORY", "RESTARTS"], rows);

    let rows = status.balancers.iter().map(|balancer| {
        let (tone, state) = match balancer.state {
            ProcessState::Healthy if balancer.error.is_some() => (Tone::Warning, "degraded"),
            state => (tone_of(state), state.name()),
        };
        (
            tone,
            vec![
                balancer.address.to_string(),
                balancer.kind.to_owned(),
                state.to_owned(),
                or_dash(balancer.pid),
                or_dash(balancer.url.as_ref().or(balancer.at.as_ref())),
            ],
        )
    });
    section(&["BALANCER", "KIND", "STATE", "PID", "AT"], rows.collect());
}

fn print_routes(status: &Status) {
    let mut rows = Vec::new();
    for route in &status.routes {
        let (tone, all) = match &route.merged {
            Merged::Serving(endpoints) => {
                (Tone::Plain, format!("{} on all: {}", endpoints.len(), text::listed(endpoints)))
            }
            Merged::Unknown(names) => {
                (Tone::Warning, format!("unknown: no answer from {}", text::listed(names)))
            }
            Merged::NoTargets => (Tone::Warning, "no targets".to_owned()),
        };
        rows.push((tone, vec![route.address.to_string(), all]));
        rows.extend(route.balancers.iter().map(|target| {
            let serving: usize =
                target.serving.iter().flatten().map(|(_, ports)| ports.len()).sum();
            let (tone, result) = target
                .error
                .clone()
                .map_or((Tone::Plain, serving.to_string()), |error| (Tone::Bad, error));
            (tone, vec![format!("  {}", target.name), result])
        }));
    }
    section(&["ROUTE", "SERVING"], rows);
}

fn print_remarks(status: &Status) {
    let rows = status.steps.iter().map(|step| {
        let (tone, note) = match (step.undecided, step.interrupted) {
            (true, _) => (Tone::Bad, "interrupted; needs a decision"),
            (_, true) => (Tone::Bad, "interrupted"),
            _ => (Tone::Busy, ""),
        };
        let age = text::brief(clock::now().since(step.since));
        (
            tone,
            vec![
                step.address.to_string(),
                step.action.ongoing().to_owned(),
                age,
                step.owner.clone(),
                note.to_owned(),
            ],
        )
    });
    section(&["STEP", "STATUS", "FOR", "OWNER"], rows.collect());
    section(
        &["SET LIVE"],
        status.overrides.iter().map(|live| (Tone::Plain, vec![live.describe()])).collect(),
    );
    let rows = status.problems.iter().map(|problem| {
        (
            Tone::Warning,
            vec![
                problem.address.as_ref().map_or("agent".to_owned(), ToString::to_string),
                problem.message.clone(),
            ],
        )
    });
    section(&["PROBLEM"], rows.collect());
}
