//! A Procfile: one `name: command` on each line.

use std::{collections::BTreeMap, num::NonZeroU16};

use serde_json::json;

use super::{Conversion, Surroundings, dollars};
use crate::{
    model::template,
    providers::{service, task},
};

/// Heroku runs it to its end before each release.
const RELEASE: &str = "release";
/// Foreman and Honcho give the first process this port, and each further one 100 more.
const FIRST_PORT: u16 = 5000;
const PORTS_APART: usize = 100;

pub(super) fn convert(text: &str, around: &Surroundings) -> Result<Conversion, String> {
    let mut converted = Conversion::default();
    let processes = read(text, &mut converted)?;
    let first_port = match around.variable("PORT") {
        Some(port) => port.parse().map_err(|_| "PORT in .env is no port number")?,
        None => FIRST_PORT,
    };
    let has_release = processes.iter().any(|&(name, _)| name == RELEASE);
    let mut portless = Vec::new();
    for (at, &(name, command)) in processes.iter().enumerate() {
        let mut spec = around.spec();
        let mut set = |field: &str, value| drop(spec.insert(field.to_owned(), value));
        set("command", template::escaped(command).into());
        let names_port = dollars::names(command).any(|name| name == "PORT");
        let has_port = name != RELEASE && (name == "web" || names_port);
        let stated = stated_port(command).filter(|_| has_port && !names_port);
        if name == RELEASE {
            let advice = "put a variable in `run_on` to have it run for each release";
            converted
                .note(name, format!("is a task, which runs once for each change of it; {advice}"));
        } else if has_port {
            set("port", stated.unwrap_or(usize::from(first_port) + at * PORTS_APART).into());
        } else {
            portless.push(name);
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
        let is_set = |it: &str| around.variable(it).is_some() || (has_port && it == "PORT");
        converted.note_unset(name, command, is_set);
        let kind = if name == RELEASE { task::KIND } else { service::KIND };
        let address = converted.address(kind, name)?;
        converted.tables.push((address, spec));
    }
    if !portless.is_empty() {
        converted.note(portless.join(", "), "no PORT of its own; add `port` to one that listens");
    }
    Ok(converted)
}

/// As in `rails server -p 3000`.
fn stated_port(command: &str) -> Option<usize> {
    let words: Vec<_> = command.split([' ', '\t', '=']).collect();
    let flagged = words.windows(2).filter(|pair| ["-p", "--port"].contains(&pair[0]));
    flagged.filter_map(|pair| pair[1].parse::<NonZeroU16>().ok()).map(|it| it.get().into()).next()
}

/// Each name with its command.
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
            converted.note(format!("line {number}"), "left out, since it is not `name: command`");
            continue;
        };
        if command.is_empty() || command.starts_with('#') {
            converted.note(name, "left out, since it has no command");
            continue;
        }
        let command = uncommented(command);
        if command.ends_with('\\') {
            return Err(format!("line {number} ends in `\\`; a command has to be on one line"));
        }
        if let Some(first) = lines.insert(name, number) {
            return Err(format!("line {number} names `{name}`, as line {first} does; keep one"));
        }
        processes.push((name, command));
    }
    if processes.is_empty() {
        return Err("it has no line of the form `name: command`".to_owned());
    }
    Ok(processes)
}

/// A comment stays where it takes a shell to tell whether it is one, and does no harm there.
fn uncommented(command: &str) -> &str {
    let before_each = command.match_indices('#').map(|(at, _)| &command[..at]);
    let mut before_each = before_each.filter(|before| before.ends_with([' ', '\t']));
    let is_whole = |before: &str| {
        !before.contains(['`', '\\', '(', '{']) && shell_words::split(before).is_ok()
    };
    before_each.next().filter(|before| is_whole(before)).map_or(command, str::trim_end)
}
