//! Converts a Procfile, which has one `name: command` per line.

use std::collections::BTreeMap;

use serde_json::json;

use super::{Conversion, SourceContext, dollars, ports::listening_port};
use crate::{
    kinds::{service, task},
    model::{template, text::look_alike_in},
    secrets::dotenv::Variables,
};

/// The process that Heroku runs to completion before each release.
const RELEASE: &str = "release";
/// Foreman and Honcho give the first process this port, and each further one 100 more.
const FIRST_PORT: u16 = 5000;
const PORT_STEP: usize = 100;

pub(super) fn convert(text: &str, context: &SourceContext) -> Result<Conversion, String> {
    let mut converted = Conversion::default();
    let processes = read(text, &mut converted)?;
    let given = context.foreman.port.as_deref().or(context.variable("PORT"));
    let first_port = given.map_or(Ok(FIRST_PORT), str::parse).unwrap_or_else(|_| {
        converted.note("PORT", format!("is not a port number, so the ports start at {FIRST_PORT}"));
        FIRST_PORT
    });
    context.foreman.note_unconverted(&mut converted);
    let has_release = processes.iter().any(|&(name, _)| name == RELEASE);
    let (mut portless, as_written) = (Vec::new(), as_written(context, &mut converted));
    for (at, &(name, command)) in processes.iter().enumerate() {
        let mut spec = context.spec();
        let mut set = |field: &str, value| drop(spec.insert(field.to_owned(), value));
        let (mut script, mut env) = (template::escaped(command), as_written.clone());
        let names_port = dollars::names(command).any(|name| name == "PORT");
        let has_port = name != RELEASE && (name == "web" || names_port);
        let stated = listening_port(command).filter(|_| has_port && !names_port).map(usize::from);
        let foremans = usize::from(first_port) + at * PORT_STEP;
        if name == RELEASE {
            let advice = "to run it for each release, put a variable in `run_on`";
            converted.note(
                name,
                format!("converted to a task, which reruns only when it changes; {advice}"),
            );
        } else if has_port {
            set("port", stated.unwrap_or(foremans).into());
        } else if context.foreman.count(name) > 1 {
            script = format!("export PORT=$(({foremans} + INSTANCE)); {script}");
        } else {
            // The process may not listen on this port, so it gets no health check.
            env.insert("PORT".to_owned(), foremans.to_string());
            portless.push(name);
        }
        set("command", script.into());
        if !env.is_empty() {
            set("env", json!(env));
        }
        match context.foreman.count(name) {
            count if count != 1 && name != RELEASE => set("instances", count.into()),
            _ => {}
        }
        if let Some(port) = stated {
            converted.note(
                name,
                format!("has port {port} in its command; write $PORT there to scale it"),
            );
        } else if has_port && !names_port {
            converted
                .note(name, "is healthy once it listens on $PORT; if it does not, change `port`");
        }
        if has_release && name != RELEASE {
            set("depends_on", json!([format!("{}.{RELEASE}", task::KIND)]));
        }
        let is_set = |it: &str| context.variable(it).is_some() || (name != RELEASE && it == "PORT");
        converted.note_unset(name, command, is_set);
        let kind = if name == RELEASE { task::KIND } else { service::KIND };
        let address = converted.address(kind, name)?;
        converted.tables.push((address, spec));
    }
    if !portless.is_empty() {
        converted.note(
            portless.join(", "),
            "PORT is set in `env`; if the process listens on it, use `port` instead",
        );
    }
    Ok(converted)
}

/// Returns `env` entries that keep `.env` values unexpanded. Foreman and Honcho do not expand
/// references in `.env`, and trueup does not expand them in a secret.
fn as_written(context: &SourceContext, converted: &mut Conversion) -> Variables {
    let is_secret = context.env_files == [".env"];
    let note = if is_secret {
        "is passed as a secret, so that its `$` is kept; remove it from `env` to expand its references"
    } else {
        "its references are now expanded; put the value in single quotes to prevent that"
    };
    for name in &context.composed {
        converted.note(name, note);
    }
    let names = context.composed.iter().filter(|name| is_secret && *name != "PORT");
    names.map(|name| (name.clone(), format!("${{{{ secret.{name} }}}}"))).collect()
}

/// Returns each process's name and command.
fn read<'a>(text: &'a str, converted: &mut Conversion) -> Result<Vec<(&'a str, &'a str)>, String> {
    let (mut processes, mut lines) = (Vec::new(), BTreeMap::new());
    for (number, line) in (1..).zip(text.lines().map(str::trim)) {
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let process = line.split_once(':').map(|(name, command)| (name.trim(), command.trim()));
        let is_name = |name: &str| {
            !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c))
        };
        let Some((name, command)) = process.filter(|(name, _)| is_name(name)) else {
            let why = format!("left out, because it is not `name: command`{}", look_alike_in(line));
            converted.note(format!("line {number}"), why);
            continue;
        };
        if command.is_empty() || command.starts_with('#') {
            converted.note(name, "left out, because it has no command");
            continue;
        }
        let command = uncommented(command);
        if command.ends_with('\\') {
            converted.note(
                name,
                format!(
                    "left out, because line {number} ends in `\\`; a command must be on one line"
                ),
            );
            continue;
        }
        let (at, line) = *lines.entry(name).or_insert((processes.len(), number));
        if let Some(earlier) = processes.get_mut(at) {
            converted.note(name, format!("line {number} overrides line {line}"));
            *earlier = (name, command);
        } else {
            processes.push((name, command));
        }
    }
    if processes.is_empty() {
        return Err("the file has no line of the form `name: command`".to_owned());
    }
    Ok(processes)
}

/// Strips a trailing comment. If only a shell could tell whether `#` starts one, the text is kept,
/// which is harmless.
fn uncommented(command: &str) -> &str {
    let before_each = command.match_indices('#').map(|(at, _)| &command[..at]);
    let mut before_each = before_each.filter(|before| before.ends_with([' ', '\t']));
    let is_whole = |before: &str| {
        !before.contains(['`', '\\', '(', '{']) && shell_words::split(before).is_ok()
    };
    before_each.next().filter(|before| is_whole(before)).map_or(command, str::trim_end)
}
