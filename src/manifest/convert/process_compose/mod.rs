//! Converts a `process-compose.yaml`. Each key is removed as it is converted, and the remaining
//! keys are reported as left out.

mod environment;
mod health;
mod probed_ports;
mod process;
mod section;
mod words;

use std::{cell::Cell, collections::BTreeMap};

use serde_json::Value;

use self::{probed_ports::Listener, process::Process, section::Section};
use super::{Conversion, SourceContext, yaml};
use crate::{
    kinds::{service, task},
    model::{Address, fields},
};

/// The limit on variables copied in total. Each process gets its own copy of the file's
/// `environment`.
const MAX_COPIED_VARIABLES: usize = 100_000;
/// The limit on the size of all text after expanding `vars`, in bytes.
const MAX_TEXT_BYTES: usize = 32 << 20;

/// Settings shared by all processes in the file.
struct Project<'a> {
    context: &'a SourceContext,
    addresses: BTreeMap<String, Address>,
    environment: Vec<(String, Option<String>)>,
    /// The bytes remaining of [`MAX_TEXT_BYTES`].
    room: Cell<usize>,
    vars: BTreeMap<String, String>,
    /// Whether `$NAME` is expanded before any shell sees it.
    expands: bool,
    /// The configured shell and its argument, if not the default (bash).
    shell: Option<[String; 2]>,
}

/// Results collected from the processes converted so far.
#[derive(Default)]
struct Collected {
    listeners: Vec<Listener>,
    /// The processes that process-compose would not restart after every exit, although trueup will.
    restarted: Vec<String>,
}

pub(super) fn convert(text: &str, context: &SourceContext) -> Result<Conversion, String> {
    let Value::Object(top) = yaml::read(text)? else {
        return Err("the file is not a mapping of keys to values".to_owned());
    };
    let mut top = Section::of(String::new(), top);
    let mut processes = top.section("processes").into_entries();
    if processes.is_empty() {
        return Err("the file has no `processes`, which a process-compose.yaml needs".to_owned());
    }
    let mut converted = Conversion { name: top.text("name"), ..Conversion::default() };
    if converted.name.take_if(|name| name.contains('$')).is_some() {
        converted.note(
            "name",
            "left out, because it contains a variable; the stack uses the folder's name",
        );
    }
    let bare = SourceContext { dotenv: None, env_files: Vec::new(), ..context.clone() };
    let mut shell = top.section("shell");
    let argument = shell.text("shell_argument").unwrap_or_else(|| "-c".to_owned());
    let mut project = Project {
        context: if top.flag("is_dotenv_disabled") { &bare } else { context },
        addresses: BTreeMap::new(),
        environment: top.environment(),
        room: MAX_TEXT_BYTES.into(),
        vars: top.pairs("vars"),
        expands: !top.flag("disable_env_expansion"),
        shell: shell.text("shell_command").map(|command| [command, argument]),
    };
    if project.environment.len() * processes.len() > MAX_COPIED_VARIABLES {
        return Err(format!(
            "each of its {} processes would get a copy of {} variables, and the limit is 100,000 in all; move those to .env",
            processes.len(),
            project.environment.len()
        ));
    }
    top.ignore(&["version", "is_strict"]);
    top.note_unconverted(&mut converted);
    shell.note_unconverted(&mut converted);

    for (name, _) in processes.extract_if(.., |(_, process)| !has_command(process)) {
        converted.note(name, "left out, because it has no `command`");
    }
    let waits = waits(&processes);
    for (name, process) in &processes {
        let is_task = waits.get(name.as_str()).copied().unwrap_or_else(|| is_one_shot(process))
            && process["availability"]["restart"] != "always"
            && yaml::flag(&process["disabled"]) != Some(true);
        let address = converted.address(if is_task { task::KIND } else { service::KIND }, name)?;
        project.addresses.insert(name.clone(), address);
    }
    let mut collected = Collected::default();
    for (name, given) in processes {
        let Value::Object(given) = given else { continue };
        let given = Section::of(name.clone(), given);
        Process::convert(&project, &name, given, &mut collected, &mut converted);
        if project.room.get() == 0 {
            return Err(
                "after expanding `vars` and `environment`, the file is above the limit of 32 MiB"
                    .into(),
            );
        }
    }
    probed_ports::assign(&collected.listeners, &mut converted);
    if !collected.restarted.is_empty() {
        let names = collected.restarted.join(", ");
        converted.note(
            names,
            "restarted after any exit; use a [task] for a process that should run once",
        );
    }
    Ok(converted)
}

fn has_command(process: &Value) -> bool {
    process["command"].as_str().is_some_and(|command| !command.trim().is_empty())
        || process["entrypoint"].as_array().is_some_and(|words| !words.is_empty())
}

/// Returns the processes that others depend on, each with whether any dependant waits for it to
/// complete.
fn waits(processes: &[(String, Value)]) -> BTreeMap<&str, bool> {
    let all = processes.iter().filter_map(|(_, process)| process["depends_on"].as_object());
    let mut waits = BTreeMap::new();
    for (name, how) in all.flatten() {
        *waits.entry(name.as_str()).or_default() |= condition(how).starts_with("process_completed");
    }
    waits
}

/// Guesses whether a process should run only once. Errs towards yes: rerunning a one-shot could do
/// harm, while a server mistaken for one only keeps `apply` waiting.
fn is_one_shot(process: &Value) -> bool {
    let availability = &process["availability"];
    let server_keys = [
        "readiness_probe",
        "liveness_probe",
        "ready_log_line",
        "replicas",
        "is_daemon",
        "is_foreground",
        "schedule",
    ];
    (availability["restart"] == "no" || yaml::flag(&availability["exit_on_end"]) == Some(true))
        && server_keys.iter().all(|&key| process[key].is_null())
}

fn condition(dependency: &Value) -> String {
    fields::show(dependency.get("condition").unwrap_or(dependency))
}
