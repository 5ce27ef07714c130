//! A first manifest from another tool's file. Whatever cannot be carried over is named, and no
//! value of `.env` is copied into a command, a variable or a note.

mod compose;
mod dollars;
mod procfile;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeSet,
    fmt::{Display, Write},
    path::{Path, PathBuf},
};

use serde::Serialize;
use serde_json::Value;

use super::{parse, table};
use crate::{
    model::{
        Address, Fields,
        text::{printable, root_cause},
    },
    os::{Folder, launch, saved},
    providers::Kinds,
    secrets::dotenv::{self, Variables},
};

const LARGEST: u64 = 4 << 20;

/// Files beside the converted one that its tool would read too.
const PROCFILE_COMPANIONS: &[&str] = &[".foreman", ".overmind.env"];
const COMPOSE_COMPANIONS: &[&str] = &[
    "process-compose.override.yaml",
    "process-compose.override.yml",
    "compose.override.yaml",
    "compose.override.yml",
];

/// Something that is left out, or that works in another way than it did.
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
    taken: BTreeSet<String>,
}

/// What lies beside the file.
#[derive(Default)]
struct Surroundings {
    /// Its folder, from the manifest's. Empty where the two are one.
    dir: PathBuf,
    dotenv: Option<Variables>,
}

/// What `file` comes to, and that as the text of a manifest that has no mistakes.
pub fn convert(folder: &Folder, file: &Path) -> Result<(Conversion, String), String> {
    let shown = file.strip_prefix(folder.root()).unwrap_or(file);
    let text = saved::read(file, LARGEST)
        .map_err(|error| format!("cannot read {}: {}", shown.display(), root_cause(&error)))?;
    let dir = shown.parent().unwrap_or(Path::new("")).to_owned();
    let is_there = |name: &&str| folder.root().join(&dir).join(name).is_file();
    let dotenv = is_there(&".env").then(|| dotenv::read_required(folder, &dir.join(".env")));
    let around = Surroundings { dir: dir.clone(), dotenv: dotenv.transpose()? };

    let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_yaml = name.split('.').any(|ending| ending == "yaml" || ending == "yml")
        || text.lines().any(|line| line.trim_end() == "processes:");
    let (converted, companions) = if is_yaml {
        (compose::convert(&text, &around), COMPOSE_COMPANIONS)
    } else {
        (procfile::convert(&text, &around), PROCFILE_COMPANIONS)
    };
    let mut converted = converted.map_err(|why| format!("{}: {why}", shown.display()))?;
    for companion in companions.iter().copied().filter(is_there) {
        converted.note(companion, "not read; copy what you need of it");
    }
    converted.note_dotenv(&around);
    let manifest = converted.text(&shown.to_string_lossy());
    let Err(mistakes) = parse::manifest(&manifest, folder, &Kinds::new(folder)) else {
        return Ok((converted, manifest));
    };
    let told = mistakes.0.iter().map(|it| {
        it.subject
            .as_ref()
            .map_or(it.message.clone(), |subject| format!("{subject}: {}", it.message))
    });
    Err(format!(
        "{} makes no valid manifest:\n{}",
        shown.display(),
        told.collect::<Vec<_>>().join("\n")
    ))
}

impl Conversion {
    fn note(&mut self, subject: impl Display, message: impl Into<String>) {
        let note = Note { subject: subject.to_string(), message: message.into() };
        if self.notes.last() != Some(&note) {
            self.notes.push(note);
        }
    }

    fn address(&mut self, kind: &str, name: &str) -> Result<Address, String> {
        let address = Address::unused(kind, name, &mut self.taken).map_err(|it| it.to_string())?;
        if address.name() != name {
            self.note(name, format!("is called {} here", address.name()));
        }
        Ok(address)
    }

    /// The other tools pass on the operator's whole environment, and trueup only a few variables.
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
            let advice = "it gets few of your shell's variables, so set that in .env or `env`";
            self.note(subject, format!("uses {names}; {advice}"));
        }
    }

    /// A `$` in a password is no variable, and no note may quote what follows it.
    fn note_dotenv(&mut self, around: &Surroundings) {
        let is_variable = |name| around.variable(name).is_some() || is_always_set(name);
        for (name, value) in around.dotenv.iter().flatten() {
            if name == "INSTANCE" {
                self.note(".env: INSTANCE", "trueup sets it, to the instance's index");
            } else if value.contains("${") || dollars::names(value).any(is_variable) {
                self.note(
                    format!(".env: {name}"),
                    "trueup expands no variable in it; write it out",
                );
            }
        }
    }

    fn text(&self, origin: &str) -> String {
        let mut text = format!("# Converted from {}.\n", printable(origin));
        if !self.notes.is_empty() {
            text += "# Not carried over as it was:\n";
        }
        for Note { subject, message } in &self.notes {
            let _ = writeln!(text, "# - {}: {}", printable(subject), printable(message));
        }
        if let Some(name) = &self.name {
            let _ = writeln!(text, "\nname = {}", toml::Value::from(&**name));
        }
        for (address, spec) in &self.tables {
            text = text + "\n" + &table::write(address, spec);
        }
        text
    }
}

/// By trueup, or by the shell.
fn is_always_set(name: &str) -> bool {
    launch::INHERITED.contains(&name) || ["INSTANCE", "PWD", "RANDOM"].contains(&name)
}

impl Surroundings {
    fn variable(&self, name: &str) -> Option<&str> {
        self.dotenv.as_ref()?.get(name).map(String::as_str)
    }

    /// A path that starts beside the file, as the manifest has to give it.
    fn path(&self, path: &str) -> Value {
        let joined = self.dir.join(path);
        let text = joined.to_string_lossy();
        if path.is_empty() { text.trim_end_matches('/').into() } else { text.into() }
    }

    /// What every process has.
    fn spec(&self) -> Fields {
        let dir = (!self.dir.as_os_str().is_empty()).then(|| ("dir".to_owned(), self.path("")));
        let env_file = self.dotenv.as_ref().map(|_| ("env_file".to_owned(), self.path(".env")));
        dir.into_iter().chain(env_file).collect()
    }
}
