//! The `status` command and its tables.

use super::{
    exit::Exit,
    options::Options,
    output::{self, NO_RECORDS, gap},
};
use crate::{
    model::{Merged, ProcessState, Timestamp, text},
    monitor::Traffic,
    ops::{
        self, HostState, HostStatus, InstanceView, Result, RolloutView, Status, TaskStatus,
        Variable,
    },
    render::{self, Severity, plan, traffic},
};

pub async fn status(options: &Options, check: bool, at: Option<Timestamp>) -> Result<Exit> {
    let stack = options.stack().await?;
    let status = match at {
        Some(at) => ops::status_at(&stack, at).await?,
        None => ops::status(&stack, options.limits()).await?,
    };
    if options.json {
        output::json(&status);
    } else if status.records == 0 && status.problems.is_empty() {
        output::line(Severity::Plain, &output::advice(NO_RECORDS));
    } else {
        print_status(&status);
    }
    let is_well = status.verdict.causes.is_empty() && status.problems.is_empty();
    Ok(if check && !is_well { Exit::Differs } else { Exit::Done })
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

fn severity_of(state: ProcessState) -> Severity {
    if state == ProcessState::Healthy { Severity::Plain } else { render::process_severity(state) }
}

fn section(header: &[&str], rows: Vec<(Severity, Vec<String>)>) {
    if !rows.is_empty() {
        gap(true);
        output::table(header, rows);
    }
}

fn print_status(status: &Status) {
    let (severity, verdict) = status.verdict_line();
    output::line(severity, &output::advice(&verdict));
    if let Some(remedy) = status.verdict.worst().and_then(|cause| cause.remedy.as_ref()) {
        let words: Vec<_> = remedy.command.split(' ').collect();
        output::line(
            Severity::Plain,
            &format!("try: {} {}", output::program(), shell_words::join(words)),
        );
    }
    let environment = status.environment.as_ref().map(|it| format!(" [{it}]")).unwrap_or_default();
    let name = status.name.as_ref().map(|it| format!("{it}{environment}: ")).unwrap_or_default();
    output::line(Severity::Plain, &(name + &status.headline()));
    for line in plan::last_deploys(status.last_apply.as_ref(), status.last_rollback.as_ref()) {
        output::line(Severity::Plain, &line);
    }

    print_hosts(status);
    print_vars(status);
    print_processes(status);
    print_tasks(status);
    print_routes(status);
    print_certificates(status);
    print_traffic(status);
    print_rollouts(status);
    print_autoscalers(status);
    print_remarks(status);
}

fn print_hosts(status: &Status) {
    let row = |host: &HostStatus| {
        let severity =
            if host.state == HostState::Unknown { Severity::Warning } else { Severity::Plain };
        let (name, count) = (host.address.to_string(), host.instances.to_string());
        (
            severity,
            vec![name, host.state.name().to_owned(), or_dash(host.ip), count, or_dash(host.pid)],
        )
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
        (Severity::Plain, vec![var.name.clone(), value, manifest, who, when])
    };
    let header = ["VARIABLE", "VALUE", "MANIFEST", "SET BY", "WHEN (UTC)"];
    section(&header, status.vars.iter().map(row).collect());
}

fn print_tasks(status: &Status) {
    let row = |task: &TaskStatus| {
        let mut cells = vec![task.address.to_string(), task.state.to_owned()];
        let latest = task.latest.clone().map(|(what, who, at)| [what, who, at.to_string()]);
        cells.extend(latest.unwrap_or_else(|| ["-"; 3].map(str::to_owned)));
        cells.push(or_dash(task.next_due));
        cells.extend(task.runs.first().and_then(|run| run.remark.clone()));
        (if task.severity == Severity::Good { Severity::Plain } else { task.severity }, cells)
    };
    let header = ["TASK", "STATE", "LAST RUN", "BY", "WHEN (UTC)", "NEXT (UTC)"];
    section(&header, status.tasks.iter().map(row).collect());
}

fn instance_row(
    (indent, service): (&str, &str),
    instance: &InstanceView,
    now: Timestamp,
) -> (Severity, Vec<String>) {
    let cells = vec![
        format!("{indent}{service}[{}]", instance.index),
        instance.state.name().to_owned(),
        String::new(),
        or_dash(instance.handle.as_ref()),
        or_dash(instance.port),
        or_dash(instance.cpu_percent.map(|percent| format!("{percent:.1}%"))),
        or_dash(instance.memory_bytes.map(text::size)),
        instance.restarts.to_string(),
        or_dash(instance.version.as_ref()),
        or_dash(instance.started_at.map(|at| text::age(now.since(at)))),
        instance.remark(now).unwrap_or_default(),
    ];
    (severity_of(instance.state), cells)
}

fn print_processes(status: &Status) {
    let mut rows = Vec::new();
    for service in &status.services {
        rows.push((
            Severity::Plain,
            vec![
                service.address.to_string(),
                service.state.to_owned(),
                format!("{}/{}", service.ready, service.desired),
            ],
        ));
        let name = service.address.name();
        for place in &service.places {
            let (severity, ready) = (
                if place.severity == Severity::Good { Severity::Plain } else { place.severity },
                format!("{}/{}", place.ready, place.desired),
            );
            rows.push((severity, vec![format!("  {}", place.name), place.state.to_owned(), ready]));
            let there = service.instances.iter().filter(|instance| instance.place == place.name);
            rows.extend(
                there.map(|instance| instance_row(("    ", name), instance, status.time())),
            );
        }
        let all = service.instances.iter().filter(|_| service.places.is_empty());
        rows.extend(all.map(|instance| instance_row(("  ", name), instance, status.time())));
    }
    section(
        &[
            "SERVICE", "STATE", "READY", "PID", "PORT", "CPU", "MEMORY", "RESTARTS", "VERSION",
            "AGE",
        ],
        rows,
    );

    let rows = status.balancers.iter().map(|balancer| {
        let (severity, state) = match balancer.state {
            ProcessState::Healthy if balancer.error.is_some() => (Severity::Warning, "degraded"),
            state => (severity_of(state), state.name()),
        };
        (
            severity,
            vec![
                balancer.address.to_string(),
                balancer.kind.to_owned(),
                state.to_owned(),
                or_dash(balancer.pid),
                or_dash(balancer.url.as_ref().or(balancer.at.as_ref())),
                balancer.tls_url.clone().unwrap_or_default(),
            ],
        )
    });
    section(&["BALANCER", "KIND", "STATE", "PID", "AT"], rows.collect());
}

fn print_routes(status: &Status) {
    let mut rows = Vec::new();
    for route in &status.routes {
        let (severity, all) = match &route.merged {
            Merged::Serving(endpoints) => (
                Severity::Plain,
                route.instead.clone().unwrap_or_else(|| {
                    format!("{} on all: {}", endpoints.len(), text::listed(endpoints))
                }),
            ),
            Merged::Unknown(names) => {
                (Severity::Warning, format!("unknown: no answer from {}", text::listed(names)))
            }
            Merged::NoTargets => (Severity::Warning, "no targets".to_owned()),
        };
        rows.push((severity, vec![route.address.to_string(), all]));
        rows.extend(route.balancers.iter().map(|target| {
            let serving: usize =
                target.serving.iter().flatten().map(|(_, ports)| ports.len()).sum();
            let serving =
                if route.instead.is_some() { "ok".to_owned() } else { serving.to_string() };
            let (severity, result) = target
                .error
                .clone()
                .map_or((Severity::Plain, serving), |error| (Severity::Bad, error));
            (severity, vec![format!("  {}", target.name), result])
        }));
    }
    section(&["ROUTE", "SERVING"], rows);
}

fn print_certificates(status: &Status) {
    let rows = status.routes.iter().flat_map(|route| {
        route.certificates.iter().map(|view| {
            let severity = view
                .trouble(status.time())
                .map_or(Severity::Plain, |(level, _)| render::level_severity(level));
            let left = view.expires_at.map(|at| text::age(at.since(status.time())));
            let cells = [
                view.host.clone(),
                route.address.to_string(),
                or_dash(view.issuer.as_ref()),
                or_dash(view.expires_at),
                or_dash(left),
            ];
            (severity, cells.into_iter().chain(view.error.clone()).collect())
        })
    });
    section(&["CERTIFICATE", "ROUTE", "ISSUER", "EXPIRES (UTC)", "LEFT"], rows.collect());
}

fn print_traffic(status: &Status) {
    let row = |name: String, figures: Option<&Traffic>| {
        let cells =
            figures.map_or(vec!["no figures".to_owned()], |_| traffic::cells(figures).into());
        (Severity::Plain, [name].into_iter().chain(cells).collect())
    };
    let routes = status.routes.iter().map(|it| row(it.address.to_string(), it.traffic.as_ref()));
    let instances = status.services.iter().flat_map(|service| {
        let measured = service.instances.iter().filter(|instance| instance.traffic.is_some());
        measured.map(|it| row(service.address.with_part(it.index).to_string(), it.traffic.as_ref()))
    });
    section(
        &[&["TRAFFIC (10s)"][..], &traffic::HEADINGS].concat(),
        routes.chain(instances).collect(),
    );
}

fn print_rollouts(status: &Status) {
    for service in &status.services {
        let Some(rollout) = &service.rollout else { continue };
        let rows = [&rollout.old, &rollout.new].map(|it| {
            (Severity::Plain, [it.version.clone()].into_iter().chain(it.cells()).collect())
        });
        let title = format!("ROLLOUT {}", service.address.name());
        section(&[&[&*title][..], &RolloutView::HEADINGS].concat(), rows.into());
        output::line(rollout.severity, &output::advice(&rollout.message));
    }
}

fn print_autoscalers(status: &Status) {
    let rows = status.services.iter().filter_map(|service| {
        let own = service.autoscale.as_ref()?;
        Some((
            own.severity,
            vec![service.address.to_string(), own.state.to_owned(), own.message.clone()],
        ))
    });
    section(&["AUTOSCALER", "STATE"], rows.collect());
}

fn print_remarks(status: &Status) {
    let rows = status.steps.iter().map(|step| {
        let (severity, note) = match (step.undecided, step.interrupted) {
            (true, _) => (Severity::Bad, "interrupted; needs a decision"),
            (_, true) => (Severity::Bad, "interrupted"),
            _ => (Severity::Busy, ""),
        };
        let age = text::brief(status.time().since(step.since));
        (
            severity,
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
        status.overrides.iter().map(|live| (Severity::Plain, vec![live.describe()])).collect(),
    );
    let rows = status.problems.iter().map(|problem| {
        (
            Severity::Warning,
            vec![
                problem.address.as_ref().map_or("agent".to_owned(), ToString::to_string),
                output::advice(&problem.message),
            ],
        )
    });
    section(&["PROBLEM"], rows.collect());
}
