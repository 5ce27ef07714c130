//! The commands that only look: `plan`, `get` and `status`.

use super::{args::Options, exit::Exit, output};
use crate::{
    model::{Merged, ProcessState, text},
    ops::{self, RecordView, Result, Status, Tone},
    os::clock,
};

pub async fn plan(options: &Options, names: &[String], check: bool) -> Result<Exit> {
    let preview = ops::plan(&options.stack().await?, names).await?;
    if options.json {
        output::json(&preview);
    } else {
        let lines = preview.lines();
        for (tone, line) in &lines {
            output::line(*tone, line);
        }
        gap(!lines.is_empty());
        output::line(Tone::Plain, &format!("plan: {}", preview.tally()));
    }
    Ok(if check && !preview.steps.is_empty() { Exit::Differs } else { Exit::Done })
}

fn gap(wanted: bool) {
    if wanted {
        output::line(Tone::Plain, "");
    }
}

pub async fn get(options: &Options, name: Option<&str>) -> Result<Exit> {
    let records = ops::get(&options.stack().await?, name).await?;
    let changed = |record: &RecordView| {
        format!("{} ago by {}", text::age(clock::now().since(record.changed_at)), record.changed_by)
    };
    match (name.and(records.first()), options.json) {
        (Some(record), true) => output::json(record),
        (None, true) => output::json(&records),
        (Some(record), false) => {
            output::line(
                Tone::Faint,
                &format!("# revision {}, changed {}", record.revision, changed(record)),
            );
            output::line(Tone::Faint, &format!("# hash {}", record.hash));
            output::line(Tone::Plain, &format!("[{}]", record.address));
            for (field, value) in &record.spec {
                // TOML has no null, which a document's body can hold.
                let value = toml::Value::try_from(value)
                    .map_or_else(|_| value.to_string(), |value| value.to_string());
                format!("{field} = {value}")
                    .lines()
                    .for_each(|line| output::line(Tone::Plain, line));
            }
        }
        (None, false) if records.is_empty() => output::aside(Tone::Plain, NOTHING),
        (None, false) => {
            let row = |r: &RecordView| {
                (
                    Tone::Plain,
                    vec![
                        r.address.to_string(),
                        r.revision.to_string(),
                        format!("{:.12}", r.hash),
                        changed(r),
                    ],
                )
            };
            output::table(
                &["ADDRESS", "REVISION", "HASH", "CHANGED"],
                records.iter().map(row).collect(),
            );
        }
    }
    Ok(Exit::Done)
}

const NOTHING: &str = "There are no records here; `trueup apply` applies the manifest.";

pub async fn status(options: &Options, check: bool) -> Result<Exit> {
    let status = ops::status(&options.stack().await?, options.limits()).await?;
    if options.json {
        output::json(&status);
    } else if status.records == 0 && status.problems.is_empty() {
        output::line(Tone::Plain, NOTHING);
    } else {
        print_status(&status);
    }
    Ok(if check && !status.problems.is_empty() { Exit::Differs } else { Exit::Done })
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

fn tone_of(state: ProcessState) -> Tone {
    if state == ProcessState::Healthy { Tone::Plain } else { ops::process_tone(state) }
}

fn section(header: &[&str], rows: Vec<(Tone, Vec<String>)>) {
    if !rows.is_empty() {
        gap(true);
        output::table(header, rows);
    }
}

fn print_status(status: &Status) {
    let agent = status
        .agent
        .as_ref()
        .map_or_else(|| "no agent".to_owned(), |agent| format!("agent up (pid {})", agent.pid));
    let name = status.name.as_deref().unwrap_or_default();
    output::line(
        Tone::Plain,
        &format!("{name}: {}, {agent}", text::counted(status.records, "record")),
    );

    print_processes(status);
    print_routes(status);
    print_remarks(status);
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
        rows.extend(service.instances.iter().map(|instance| {
            let name = format!("  {}[{}]", service.address.name(), instance.index);
            let (pid, port, reason) = (
                or_dash(instance.pid),
                or_dash(instance.port),
                instance.reason.clone().unwrap_or_default(),
            );
            (
                tone_of(instance.state),
                vec![
                    name,
                    instance.state.name().to_owned(),
                    String::new(),
                    pid,
                    port,
                    instance.restarts.to_string(),
                    reason,
                ],
            )
        }));
    }
    section(&["SERVICE", "STATE", "READY", "PID", "PORT", "RESTARTS"], rows);

    let rows = status.balancers.iter().map(|balancer| {
        (
            tone_of(balancer.state),
            vec![
                balancer.address.to_string(),
                balancer.state.name().to_owned(),
                or_dash(balancer.pid),
                or_dash(balancer.url.as_ref()),
            ],
        )
    });
    section(&["BALANCER", "STATE", "PID", "URL"], rows.collect());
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
                step.status.action().ongoing().to_owned(),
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
