//! Converts a Docker Compose project.
//!
//! `load` combines the files into one tree of `node`s, and `project` decides what each service
//! becomes. `service` then takes the keys that it can convert, and the rest end up in `notes`.

mod container;
mod documents;
mod draft;
mod env_file;
mod environment;
mod health;
mod image;
mod load;
mod merge;
mod mounts;
mod network;
mod node;
mod notes;
mod one_shot;
mod passwords;
mod paths;
mod ports;
mod project;
mod routes;
mod secrets;
mod service;
#[cfg(test)]
mod tests;
mod text;
mod units;
mod variables;

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

pub use self::load::FILES;
use self::{
    draft::{Draft, Output},
    load::{Loaded, Loader},
    node::{Budget, File, Node},
    notes::Notes,
    project::Project,
    secrets::Secrets,
    variables::{Interpolator, Uses},
};
use super::Conversion;
use crate::{
    model::{
        Fields,
        text::{and_listed, listed},
    },
    os::Folder,
    secrets::dotenv,
};

/// Tells a Compose file from the others by its top-level keys. The name decides only if the file is
/// too broken to show any, so that the error is about the right format.
pub fn is_compose(text: &str, path: &Path) -> bool {
    let file = File { name: String::new(), dir: PathBuf::new() };
    let documents = documents::read(text, file, &Budget::default());
    let has = |key: &str| match &documents {
        Ok(all) => all.iter().filter_map(|top| top.get(key)).any(|it| it.text().is_err()),
        Err(_) => text.lines().any(|line| line.trim_end().strip_suffix(':') == Some(key)),
    };
    let is_named = FILES.iter().any(|name| path.ends_with(name)) && !text.contains("processes");
    !has("processes") && (has("services") || has("include") || is_named)
}

/// Converts `first` with `more` laid over it. `shell` has the variables of the operator's shell.
/// Also returns the names of the files that were combined.
pub(super) fn convert(
    folder: &Folder,
    first: &Path,
    more: &[PathBuf],
    shell: &dotenv::Variables,
) -> Result<(Conversion, String), String> {
    let marked = |(name, value): (&String, &String)| {
        (name.clone(), variables::value_of(name, value.as_str().into()))
    };
    let interpolator = Interpolator::default();
    let files = Loader { root: folder.root(), interpolator: &interpolator };
    let loaded = files.load(first, more, &shell.iter().map(marked).collect())?;
    let uses = interpolator.uses.take();
    let mut converted = convert_loaded(folder, &loaded, &interpolator, &uses, false)?;
    if !converted.secrets.is_empty() {
        converted = convert_loaded(folder, &loaded, &interpolator, &uses, true)?;
    }
    let files = loaded.files.iter().map(|file| paths::shown(folder.root(), file));
    Ok((converted, and_listed(files)))
}

fn convert_loaded(
    folder: &Folder,
    loaded: &Loaded,
    interpolator: &Interpolator,
    uses: &BTreeMap<String, Uses>,
    dotenv_grows: bool,
) -> Result<Conversion, String> {
    let existing = dotenv::read(folder)?;
    let mut converted = Conversion { name: Some(loaded.name.clone()), ..Conversion::default() };
    let mut notes = Notes::default();
    let project = Project::new(folder, loaded, interpolator, &mut converted.taken, &mut notes)?;
    let mut output = Output { converted, notes, secrets: Secrets::new(&existing, uses) };
    environment::learn_passwords(&project, &mut output.secrets)?;
    let mut routes = Vec::new();
    for member in &project.members {
        let (node, spec) = (member.node, Fields::new());
        let mut draft = Draft { project: &project, member, node, spec, output: &mut output };
        let Some(own) = service::convert(&mut draft, dotenv_grows)? else { continue };
        let table = (member.address.clone(), draft.spec);
        output.converted.lines.insert(member.address.to_string(), node.at.to_string());
        output.converted.tables.push(table);
        routes.extend(own);
    }
    let Output { mut converted, mut notes, secrets } = output;
    routes::add_all(&routes, &mut converted)?;
    note_top_level(&loaded.top, &mut notes)?;
    note_variables(uses, &mut notes);
    for (name, (value, at)) in secrets.added {
        let why =
            format!("its value was added to {}, which you should not commit", folder.dotenv_name());
        notes.add(&at, "", &format!("secret.{name}"), why);
        converted.secrets.insert(name, value);
    }
    converted.notes = notes.into_list();
    Ok(converted)
}

fn note_top_level(top: &Node, notes: &mut Notes) -> Result<(), String> {
    for key in ["name", "version", "volumes", "secrets", "configs"] {
        top.take(key);
    }
    for (name, network) in top.take_entries("networks")? {
        if name != "default" || !network.is_null() {
            let why = "left out; all of the stack's containers share one network, which can reach outside";
            notes.add(&network.at, "", &format!("networks.{name}"), why);
        }
    }
    notes.add_untaken(top, "", "");
    Ok(())
}

fn note_variables(uses: &BTreeMap<String, Uses>, notes: &mut Notes) {
    for (name, Uses { unset_at, .. }) in uses {
        if let Some(at) = unset_at {
            notes.add(at, "", &format!("${name}"), "is not set, so it is empty, as in Compose");
        }
    }
    let copied =
        uses.iter().filter_map(|(name, it)| Some((it.copied_at.as_ref()?, format!("${name}"))));
    let copied: BTreeSet<_> = copied.collect();
    if let Some((at, _)) = copied.first() {
        let names = listed(copied.iter().map(|(_, name)| name));
        notes.add(at, "", &names, "filled in once; from now on, change the value in the manifest");
    }
}
