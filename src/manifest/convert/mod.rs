//! Creates a first manifest from another tool's file. Anything that cannot be converted is reported
//! in a note, and no secret from `.env` is copied into a command, a variable or a note.

mod compose;
mod crontab;
mod dollars;
mod foreman;
mod invalid;
mod layout;
mod ports;
mod process_compose;
mod procfile;
mod supervisord;
pub mod terraform;
#[cfg(test)]
mod tests;
mod yaml;

use std::{
    collections::{BTreeMap, BTreeSet},
    env,
    fmt::{Display, Write},
    path::{Path, PathBuf},
};

use serde::Serialize;
use serde_json::{Value, json};

pub use self::compose::FILES as COMPOSE_FILES;
use super::{parse, table};
use crate::{
    kinds::{Kinds, service},
    model::{
        Address, Fields, fields, template,
        text::{listed, printable, root_cause},
    },
    os::{Folder, launch, text_file},
    runtime::process::{EnvFile, EnvPaths},
    secrets::{
        dotenv::{self, Variables},
        expansion, likely,
    },
};

const MAX_FILE_BYTES: u64 = 4 << 20;
/// The maximum number of passes that drop invalid fields. Dropping one can reveal another.
const MAX_PASSES: usize = 8;

/// Files next to the converted one that the other tool would also read.
const PROCFILE_COMPANIONS: &[&str] = &[".overmind.env"];
const PROCESS_COMPOSE_COMPANIONS: &[&str] = &[
    "process-compose.override.yaml",
    "process-compose.override.yml",
    "compose.override.yaml",
    "compose.override.yml",
];

/// A note about something that was left out or that behaves differently in trueup.
#[derive(Debug, PartialEq, Serialize)]
pub struct Note {
    pub subject: String,
    pub message: String,
}

#[derive(Default)]
pub struct Conversion {
    name: Option<String>,
    pub tables: Vec<(Address, Fields)>,
    pub notes: Vec<Note>,
    /// The passwords that were taken out of the source, which `.env` must get.
    pub secrets: Variables,
    taken: BTreeSet<String>,
    /// The source's `file:line` for records and fields, by their dotted names.
    lines: BTreeMap<String, String>,
}

/// The folder and environment files around the file being converted.
#[derive(Clone)]
struct SourceContext {
    folder: Folder,
    /// The file's folder, relative to the manifest's. Empty if they are the same.
    dir: PathBuf,
    /// `.env`, or the files that `.foreman` names instead. `dotenv` holds their variables.
    env_files: Vec<String>,
    dotenv: Option<Variables>,
    /// The variables whose values contain a reference that gets expanded.
    composed: BTreeSet<String>,
    foreman: foreman::Options,
}

/// Converts `file`, with the Compose files in `more` laid over it. Returns the conversion and the
/// text of a valid manifest.
pub fn convert(
    folder: &Folder,
    file: &Path,
    more: &[PathBuf],
) -> Result<(Conversion, String), String> {
    let shown = file.strip_prefix(folder.root()).unwrap_or(file);
    let text = text_file::read(file, MAX_FILE_BYTES)
        .map_err(|error| format!("cannot read {}: {}", shown.display(), root_cause(&error)))?;
    if compose::is_compose(&text, file) {
        let shell = env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let (mut converted, origin) = compose::convert(folder, file, more, &shell.collect())?;
        let manifest = converted.valid_text(folder, &origin)?;
        return Ok((converted, manifest));
    }
    if !more.is_empty() {
        return Err(format!(
            "{} is not a Compose file, and only those can be combined",
            shown.display()
        ));
    }
    let located = |why| format!("{}: {why}", shown.display());
    let mut converted = if supervisord::is_config(&text) {
        supervisord::convert(&text, file, folder).map_err(located)?
    } else if crontab::is_crontab(&text) {
        crontab::convert(&text, file).map_err(located)?
    } else {
        convert_processes(folder, shown, &text)?
    };
    // The other tools never run two copies at once, and a process may listen on a port that trueup
    // does not know about.
    for (address, spec) in &mut converted.tables {
        if address.kind() == service::KIND && !spec.contains_key("port") {
            fields::set(spec, &["rollout", "stop_first"], Some(true.into()));
        }
    }
    let manifest = converted.valid_text(folder, &shown.to_string_lossy())?;
    Ok((converted, manifest))
}

/// Converts a Procfile or a process-compose file. `shown` is its path from the project folder.
fn convert_processes(folder: &Folder, shown: &Path, text: &str) -> Result<Conversion, String> {
    let name = shown.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_yaml = name.split('.').any(|ending| ending == "yaml" || ending == "yml")
        || text.lines().any(|line| line.trim_end() == "processes:");
    let context = SourceContext::of(folder, shown.parent().unwrap_or(Path::new("")), !is_yaml)?;
    let (converted, companions) = if is_yaml {
        (process_compose::convert(text, &context), PROCESS_COMPOSE_COMPANIONS)
    } else {
        (procfile::convert(text, &context), PROCFILE_COMPANIONS)
    };
    let mut converted = converted.map_err(|why| format!("{}: {why}", shown.display()))?;
    for companion in companions.iter().filter(|name| context.has(name)) {
        converted.note(companion, "not read; copy what you need from it");
    }
    if context.variable("INSTANCE").is_some() {
        converted.note(".env: INSTANCE", "trueup sets it to the instance's index");
    }
    Ok(converted)
}

fn env_file_field(files: &[String]) -> Option<(String, Value)> {
    let value = if let [only] = files { json!(only) } else { json!(files) };
    (!files.is_empty()).then(|| ("env_file".to_owned(), value))
}

fn is_container(spec: &Fields) -> bool {
    spec.contains_key("image") || spec.contains_key("build")
}

impl Conversion {
    pub fn has_containers(&self) -> bool {
        self.tables.iter().any(|(_, spec)| is_container(spec))
    }

    /// Returns the manifest text after dropping, with a note, whatever fails validation.
    fn valid_text(&mut self, folder: &Folder, origin: &str) -> Result<String, String> {
        let kinds = Kinds::new(folder);
        for _ in 0..MAX_PASSES {
            let text = self.text(origin);
            let Err(mistakes) = parse::manifest(&text, folder, &kinds) else { return Ok(text) };
            self.leave_out(&mistakes.0);
        }
        let notes =
            self.notes.iter().rev().take(20).map(|it| format!("\n{}: {}", it.subject, it.message));
        Err(format!("cannot convert {origin} to a valid manifest:{}", notes.collect::<String>()))
    }

    fn note(&mut self, subject: impl Display, message: impl Into<String>) {
        let note = Note { subject: subject.to_string(), message: message.into() };
        if self.notes.last() != Some(&note) {
            self.notes.push(note);
        }
    }

    /// Adds a note for the variables in `env` that look like passwords.
    fn note_secrets(&mut self, subject: &str, spec: &Fields) {
        let env = spec["env"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, it)| (name.clone(), fields::show(it)));
        let env: Variables = env.filter(|(_, value)| !template::is_template(value)).collect();
        let names: BTreeSet<_> = likely::among(&env).into_iter().map(|(name, _)| name).collect();
        if !names.is_empty() {
            let advice = "move the value to a secret before you commit the manifest";
            self.note(subject, format!("{} may be secret; {advice}", listed(names)));
        }
    }

    fn address(&mut self, kind: &str, name: &str) -> Result<Address, String> {
        let address = Address::unused(kind, name, &mut self.taken).map_err(|it| it.to_string())?;
        if address.name() != name {
            self.note(name, format!("renamed to {}", address.name()));
        }
        Ok(address)
    }

    /// Adds a note for variables that `command` uses but nothing sets. The other tools pass on the
    /// operator's whole environment; trueup passes only a few variables.
    fn note_unset(&mut self, subject: &str, command: &str, is_set: impl Fn(&str) -> bool) {
        let is_assigned = |name: &str| {
            let mut words = command.split([' ', '\t', '\n', ';', '(', '&', '|']);
            let sets = |word: &str| {
                let value = word.strip_prefix(name).and_then(|rest| rest.strip_prefix('='));
                value.is_some_and(|value| dollars::names(value).all(|used| used != name))
            };
            words.any(sets) || command.contains(&format!("for {name} "))
        };
        let is_missing = |name: &&str| !is_set(name) && !is_always_set(name) && !is_assigned(name);
        let missing = dollars::required(command).filter(is_missing).map(|name| format!("${name}"));
        let names = Vec::from_iter(missing.collect::<BTreeSet<_>>()).join(", ");
        if !names.is_empty() {
            let advice = "few of your shell's variables are inherited, so set what it needs in .env or `env`";
            self.note(subject, format!("uses {names}; {advice}"));
        }
    }

    fn text(&self, origin: &str) -> String {
        let mut text = format!("# Converted from {}.\n", printable(origin));
        if !self.notes.is_empty() {
            text += "# These settings were changed or left out:\n";
        }
        for Note { subject, message } in &self.notes {
            let _ = writeln!(text, "# - {}: {}", printable(subject), printable(message));
        }
        if let Some(name) = &self.name {
            let _ = writeln!(text, "\nname = {}", toml::Value::from(&**name));
        }
        for (address, spec) in &self.tables {
            let write = if is_container(spec) { layout::write } else { table::write };
            text = text + "\n" + &write(address, spec);
        }
        text
    }
}

/// Returns whether trueup or the shell always sets this variable.
fn is_always_set(name: &str) -> bool {
    launch::INHERITED.contains(&name) || ["INSTANCE", "PWD", "RANDOM"].contains(&name)
}

impl SourceContext {
    fn of(folder: &Folder, dir: &Path, is_procfile: bool) -> Result<Self, String> {
        let mut context = Self {
            folder: folder.clone(),
            dir: dir.to_owned(),
            env_files: Vec::new(),
            dotenv: None,
            composed: BTreeSet::new(),
            foreman: foreman::Options::default(),
        };
        if is_procfile && context.has(foreman::FILE) {
            context.foreman =
                foreman::Options::parse(&dotenv::load(folder, &dir.join(foreman::FILE))?);
        }
        let usual = (context.foreman.env.is_empty() && context.has(".env")).then_some(".env");
        let files = context.foreman.env.iter().map(String::as_str).chain(usual);
        context.env_files = files.map(|file| context.path(file)).collect();
        context.dotenv = Some(context.read_variables(&context.env_files)?);
        let texts = context.env_files.iter().map(|file| dotenv::load(folder, file.as_ref()));
        let as_written: Variables =
            texts.flat_map(|text| dotenv::parse(&text?)).flatten().collect();
        let differs = |(name, text): &(String, String)| context.variable(name) != Some(text);
        context.composed = as_written.into_iter().filter(differs).map(|(name, _)| name).collect();
        Ok(context)
    }

    fn has(&self, name: &str) -> bool {
        self.folder.root().join(&self.dir).join(name).is_file()
    }

    fn read_variables(&self, files: &[String]) -> Result<Variables, String> {
        let file = EnvFile::at(EnvPaths::Several(files.iter().map(PathBuf::from).collect()));
        Ok(expansion::alone(file.read(&self.folder)?.variables))
    }

    fn variable(&self, name: &str) -> Option<&str> {
        self.dotenv.as_ref()?.get(name).map(String::as_str)
    }

    /// Converts a path relative to the source file into one relative to the manifest.
    fn path(&self, path: &str) -> String {
        let joined = self.dir.join(path);
        let text = joined.to_string_lossy();
        if path.is_empty() { text.trim_end_matches('/').into() } else { text.into() }
    }

    /// Returns the fields common to every process.
    fn spec(&self) -> Fields {
        let dir =
            (!self.dir.as_os_str().is_empty()).then(|| ("dir".to_owned(), self.path("").into()));
        dir.into_iter().chain(env_file_field(&self.env_files)).collect()
    }
}
