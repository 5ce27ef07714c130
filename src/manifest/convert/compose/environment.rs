//! Converts `environment` and `env_file`.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Map;

use super::{
    draft::Draft,
    env_file,
    node::Node,
    paths,
    project::Project,
    secrets::{Place, Secrets},
    variables::Variables,
};
use crate::{
    manifest::convert::env_file_field,
    model::{template, text::listed},
    runtime::process::{EnvFile, EnvPaths},
    secrets::{expansion, likely},
};

/// The variables that trueup sets over those of an `env_file`, but not over those of `env`.
const OWN: [&str; 2] = ["PORT", "INSTANCE"];

/// Shows `secrets` every variable before anything is converted, so that a password is named after
/// its variable, and is also recognised in a command that comes earlier.
pub fn learn_passwords(project: &Project, secrets: &mut Secrets) -> Result<(), String> {
    let mut all = Vec::new();
    let mut ordinary = BTreeSet::new();
    for member in &project.members {
        ordinary.insert(member.name);
        ordinary.extend(member.node.get_str("image").unwrap_or_default().split(['/', ':']));
        for (name, node) in member.node.take_entries("environment")? {
            let Ok(text) = node.text() else { continue };
            if likely::has_non_secret_suffix(name)
                || name.ends_with("DB")
                || name.ends_with("DATABASE")
            {
                ordinary.insert(&text.value);
            }
            all.push((text, Place { service: member.name, variable: Some(name), at: &node.at }));
        }
    }
    all.into_iter()
        .try_for_each(|(text, at)| secrets.learn(text, at, ordinary.contains(&*text.value)))
}

/// `dotenv_grows` says whether `.env` is getting new secrets, which a service that has it as its
/// `env_file` must not see.
pub fn convert(draft: &mut Draft, dotenv_grows: bool) -> Result<(), String> {
    let stated: BTreeMap<_, _> = draft.node.take_entries("environment")?.into_iter().collect();
    let mut env = Map::new();
    for (&name, node) in &stated {
        if node.is_null() {
            let why = "left out, because neither your shell nor .env sets it";
            draft.note(&node.at, &format!("environment.{name}"), why);
        } else {
            env.insert(name.to_owned(), draft.template(node.text()?, Some(name), &node.at)?.into());
            draft.locate(&format!("env.{name}"), &node.at);
        }
    }
    if let Some(list) = draft.node.take("env_file") {
        let Files { mut present, missing, variables } = read_files(draft, list, &stated)?;
        let is_copied = |name: &&String| !stated.contains_key(name.as_str());
        let same = same_in_trueup(draft, &present, &stated, &variables, dotenv_grows);
        let differs = |name: &&String| {
            OWN.contains(&name.as_str()) || same.as_ref().is_none_or(|same| !same.contains(*name))
        };
        let copied: Vec<_> = variables.keys().filter(is_copied).filter(differs).collect();
        for &name in &copied {
            env.insert(
                name.clone(),
                draft.template(&variables[name], Some(name), &list.at)?.into(),
            );
        }
        if same.is_none() {
            present.clear();
            let why = "its variables were copied to `env`, because as an `env_file` it would give the container others too";
            draft.note(&list.at, "env_file", why);
        } else if !copied.is_empty() {
            let names = listed(copied);
            let why = format!("{names} copied to `env`, to keep the value that Compose gave");
            draft.note(&list.at, "env_file", why);
        }
        let files: Vec<_> =
            present.iter().chain(&missing).map(|it| template::escaped(it)).collect();
        if let Some((field, value)) = env_file_field(&files) {
            draft.set(&field, value, &list.at);
        }
    }
    if !env.is_empty() {
        draft.set("env", env, &draft.node.at);
    }
    Ok(())
}

#[derive(Default)]
struct Files {
    present: Vec<String>,
    /// The required files that do not exist yet.
    missing: Vec<String>,
    /// What Compose reads in the files.
    variables: Variables,
}

fn read_files(
    draft: &mut Draft,
    list: &Node,
    stated: &BTreeMap<&str, &Node>,
) -> Result<Files, String> {
    let project = draft.project;
    let outer = |name: &str| {
        project.loaded.variables.get(name).or_else(|| stated.get(name)?.text().ok()).cloned()
    };
    let mut files = Files::default();
    for item in list.items()? {
        let written = item.get("path").unwrap_or(item).str()?;
        let path = paths::absolute(written, &item.at);
        // Unlike a mount, an `env_file` cannot start with `~`.
        let name = if written.starts_with('~') { &path.to_string_lossy() } else { written };
        let name = draft.path(name, &item.at);
        let name = name.strip_prefix("./").unwrap_or(&name).to_owned();
        if files.present.contains(&name) || files.missing.contains(&name) {
            continue;
        }
        project.interpolator.budget.spend(files.present.len() + files.missing.len(), &item.at)?;
        if path.exists() {
            let is_raw = item.get_str("format") == Some("raw");
            let reader =
                env_file::Reader { interpolator: project.interpolator, outer: &outer, is_raw };
            reader.read(&path, name.clone(), &mut files.variables)?;
            files.present.push(name);
        } else if item.take_flag("required")? == Some(false) {
            draft.note(
                &item.at,
                "env_file",
                format!("{name} is left out, because it does not exist"),
            );
        } else {
            draft.note(&item.at, "env_file", format!("create {name} before you apply"));
            files.missing.push(name);
        }
    }
    Ok(files)
}

/// Returns the variables for which trueup reads the same value in `files` as Compose does. Returns
/// `None` if it cannot read them, or would set a variable that Compose does not.
fn same_in_trueup(
    draft: &Draft,
    files: &[String],
    stated: &BTreeMap<&str, &Node>,
    expected: &Variables,
    dotenv_grows: bool,
) -> Option<BTreeSet<String>> {
    let folder = draft.project.folder;
    if dotenv_grows
        && files.iter().any(|file| folder.resolve(file) == folder.resolve(folder.dotenv()))
    {
        return None;
    }
    let paths = EnvPaths::Several(files.iter().map(Into::into).collect());
    let mut read = EnvFile::at(paths).read(folder).ok()?.variables;
    let own = stated
        .iter()
        .filter_map(|(&name, it)| Some((name.to_owned(), it.text().ok()?.value.clone())));
    expansion::complete(&mut read, &own.collect(), |_| None);
    let is_unset = |name: &String| {
        stated.get(name.as_str()).map_or(!expected.contains_key(name), |it| it.is_null())
    };
    if read.keys().any(is_unset) {
        return None;
    }
    read.retain(|name, value| expected.get(name).is_some_and(|it| it.value == *value));
    Some(read.into_keys().collect())
}
