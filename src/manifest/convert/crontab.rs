//! Converts a crontab, as Vixie cron and cronie read it, into scheduled tasks.

use std::{collections::BTreeMap, path::Path};

use serde_json::json;

use super::Conversion;
use crate::{
    kinds::task::{self, schedule},
    model::{Address, fields, template, text::look_alike_in},
    os::account::Account,
};

/// Words that only lead up to the program that gives a task its name.
const WRAPPERS: [&str; 17] = [
    "sh", "bash", "env", "nice", "ionice", "flock", "timeout", "sudo", "exec", "python", "python3",
    "php", "perl", "ruby", "node", "bundle", "chronic",
];
/// Variables that configure cron itself.
const CRONS_OWN: [&str; 6] =
    ["MAILTO", "MAILFROM", "CONTENT_TYPE", "CRON_TZ", "RANDOM_DELAY", "START_HOURS_RANGE"];

/// Splits off the first word.
fn word(text: &str) -> (&str, &str) {
    let (first, rest) = text.split_once([' ', '\t']).unwrap_or((text, ""));
    (first, rest.trim_start_matches([' ', '\t']))
}

fn lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    (1..)
        .zip(text.lines().map(str::trim))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
}

/// Returns a job's time fields, and the rest of its line.
fn job(line: &str) -> Option<(Vec<&str>, &str)> {
    let count = if line.starts_with('@') { 1 } else { 5 };
    line.starts_with(|c: char| c.is_ascii_digit() || "*@".contains(c)).then_some(())?;
    let (mut times, mut rest) = (Vec::new(), line);
    for _ in 0..count {
        let (first, after) = word(rest);
        times.push(first);
        rest = after;
    }
    (!rest.is_empty() && !times[0].ends_with(':')).then_some((times, rest))
}

fn assignment(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once('=').map(|(name, value)| (name.trim(), value.trim()))?;
    let unquoted = |quote| value.strip_prefix(quote)?.strip_suffix(quote);
    let is_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_name.then(|| (name, unquoted('"').or(unquoted('\'')).unwrap_or(value)))
}

pub(super) fn is_crontab(text: &str) -> bool {
    lines(text)
        .find(|(_, line)| assignment(line).is_none())
        .is_some_and(|(_, line)| job(line).is_some())
}

/// Whether a user's name comes before each command, as in `/etc/crontab` and `/etc/cron.d`.
fn has_user_column(text: &str, file: &Path) -> bool {
    let rests = || lines(text).filter_map(|(_, line)| Some(word(job(line)?.1)));
    // Some users, such as `backup` and `sync`, are named like commands.
    let is_user = |(name, rest): (&str, &str)| {
        !rest.is_empty()
            && !rest.starts_with('-')
            && Account::ids(name).is_ok()
            && name.parse::<u32>().is_err()
    };
    file == Path::new("/etc/crontab")
        || file.parent().is_some_and(|it| it.ends_with("cron.d"))
        || rests().all(is_user)
        || rests()
            .any(|it| is_user(it) && ["root", "www-data", "nobody", "postgres"].contains(&it.0))
}

pub(super) fn convert(text: &str, file: &Path) -> Result<Conversion, String> {
    let (mut converted, mut variables) = (Conversion::default(), BTreeMap::new());
    let has_users = has_user_column(text, file);
    let own_zone = jiff::tz::TimeZone::system();
    for (number, line) in lines(text) {
        let subject = format!("line {number}");
        if let Some((name, value)) = assignment(line) {
            if name == "MAILTO" && !value.is_empty() {
                converted.note(subject, "trueup sends no mail; it keeps each run's log, and an [alert] tells of failures");
            } else if CRONS_OWN.contains(&name) && !["MAILTO", "CRON_TZ"].contains(&name) {
                converted.note(subject, format!("{name} is left out"));
            }
            converted.note_secrets(
                &format!("line {number}"),
                &fields::of(&json!({ "env": { name: value } })),
            );
            variables.insert(name, value);
            continue;
        }
        let Some((times, rest)) = job(line) else {
            converted.note(
                subject,
                format!(
                    "left out, because it is not five time fields and a command{}",
                    look_alike_in(line)
                ),
            );
            continue;
        };
        let schedule = match schedule_of(&times) {
            Ok(schedule) => schedule,
            Err(why) => {
                converted.note(subject, format!("left out: {why}"));
                continue;
            }
        };
        let (user, command) =
            if has_users { (Some(word(rest).0), word(rest).1) } else { (None, rest) };
        let mut env = variables.clone();
        env.retain(|name, _| !CRONS_OWN.contains(name));
        let script = template::escaped(&script(command));
        let mut spec = fields::of(&json!({
            "command": match env.remove("SHELL").filter(|&it| it != "/bin/sh") {
                Some(shell) => json!([shell, "-c", script]),
                None => json!(script),
            },
            "schedule": schedule,
            "timezone": variables.get("CRON_TZ").copied().or(own_zone.iana_name()).filter(|it| !it.ends_with("UTC")),
            "user": user,
            "env": (!env.is_empty()).then(|| env.iter().map(|(name, it)| (*name, template::escaped(it))).collect::<BTreeMap<_, _>>()),
        }));
        spec.retain(|_, value| !value.is_null());
        let inline: BTreeMap<_, _> = command.split_whitespace().filter_map(assignment).collect();
        converted.note_secrets(&subject, &fields::of(&json!({ "env": inline })));
        converted
            .note_unset(&subject, command, |name| variables.contains_key(name) || name == "SHELL");
        let address = Address::unused(task::KIND, name_of(command), &mut converted.taken);
        converted.tables.push((address.map_err(|error| error.to_string())?, spec));
    }
    if converted.tables.is_empty() {
        let notes =
            converted.notes.iter().take(20).map(|it| format!("\n{}: {}", it.subject, it.message));
        return Err(format!(
            "the file has no job that can be converted{}",
            notes.collect::<String>()
        ));
    }
    if has_users {
        converted.note(
            "user",
            "the sixth column was read as a user; the agent has to run as root, or as that user",
        );
    }
    converted.note("all jobs", "each starts in the home folder, as with cron, but is skipped while its last run is going; `overlap = true` allows both");
    converted.note("cron", "still runs these jobs; remove them from it when you apply");
    Ok(converted)
}

fn schedule_of(times: &[&str]) -> Result<String, String> {
    let text = match *times {
        ["@reboot"] => {
            return Err(
                "@reboot has no due time; make it a service, or a service's `pre_start`".to_owned()
            );
        }
        // If either day field starts with a star, cron requires both to match. `+` says that.
        [minute, hour, day, month, weekday]
            if day != "*"
                && weekday != "*"
                && (day.starts_with('*') || weekday.starts_with('*')) =>
        {
            format!("{minute} {hour} {day} {month} +{weekday}")
        }
        _ => times.join(" "),
    };
    schedule::cron(&text).map(|_| text)
}

/// Returns the shell text of a job. For cron, a `%` ends the command, and what follows is its input,
/// with further ones as line ends.
fn script(command: &str) -> String {
    let (mut parts, mut characters) = (vec![String::new()], command.chars());
    while let Some(c) = characters.next() {
        let Some(part) = parts.last_mut() else { break };
        match (c, characters.clone().next()) {
            ('\\', Some('%')) => part.extend(characters.next()),
            ('\\', Some(_)) => part.extend([c].into_iter().chain(characters.next())),
            ('%', _) => parts.push(String::new()),
            _ => part.push(c),
        }
    }
    let command = parts.remove(0);
    if parts.is_empty() {
        return format!("cd; {command}");
    }
    let input = parts.join("\n");
    let input = shell_words::quote(input.strip_suffix('\n').unwrap_or(&input));
    format!("cd; printf '%s\\n' {input} | {{ {command}\n}}")
}

/// Returns the name of the program that does a job's work, without its folder and ending.
fn name_of(command: &str) -> &str {
    let before_output = command.split(['>', '|', '%', '#']).next().unwrap_or_default();
    let mut stages = before_output.split([';', '&']).map(str::trim).filter(|it| !it.is_empty());
    let is_setup = |stage: &str| {
        ["cd", "test", "[", ".", "source", "export", "sleep"].contains(&word(stage).0)
    };
    let words = stages.find(|stage| !is_setup(stage)).unwrap_or_default().split_whitespace();
    let words =
        words.filter(|it| !it.starts_with('-') && !it.contains('=') && !it.contains(".lock"));
    let mut names =
        words.filter_map(|it| it.trim_matches(['"', '\'']).rsplit('/').next()?.split('.').next());
    let is_own = |it: &&str| {
        it.starts_with(|c: char| c.is_ascii_alphabetic())
            && !WRAPPERS.contains(it)
            && *it != "manage"
    };
    names.find(is_own).unwrap_or("job")
}
