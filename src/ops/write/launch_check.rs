//! Finds, before anything changes, what would stop a service or task from starting: a bad
//! `env_file`, a larger environment than Linux allows, or a limit that cannot be enforced. Also
//! warns about instances of an old release.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use crate::{
    engine::{Providers, resolve},
    kinds::{file, placement, service, task},
    model::{Address, Fields, Place, Record, fields, template, text},
    ops::stack::{
        Stack,
        error::{Error, Result},
    },
    os::{launch::Program, limits::cpu_refused, paths},
    runtime::{
        container_spec::is_container,
        limits::{self, LimitFields},
        process::{EnvFile, EnvPaths, add_variables, launch_file},
    },
    secrets::dotenv,
    store::{State, keys},
};

/// Checks the records and returns warnings. `state` must include everything that they depend on.
pub fn check<'a>(
    stack: &Stack,
    state: &State,
    records: impl Iterator<Item = &'a Record>,
) -> Result<Vec<String>> {
    let mut warnings = Vec::new();
    for record in records.filter(|it| [service::KIND, task::KIND].contains(&it.address.kind())) {
        let address = &record.address;
        let unset = check_one(stack, state, record)
            .map_err(|why| Error::Invalid(format!("{address}: {why}")))?;
        if !unset.is_empty() {
            let names = text::listed(unset.iter().map(|name| format!("${{{name}}}")));
            warnings.push(format!(
                "{address}: its env_file uses {names}, which is not set at that point and expands to nothing"
            ));
        }
    }
    Ok(warnings)
}

/// Refuses a limit that the process that would start the record's program cannot enforce. An agent
/// that is not running refuses it later, before it stops anything.
pub async fn check_limits<'a>(
    stack: &Stack,
    records: impl Iterator<Item = &'a Record>,
) -> Result<()> {
    let limited: Vec<_> = records
        .filter(|it| limits::FIELDS.iter().any(|&field| it.spec.contains_key(field)))
        .filter(|it| !is_container(&it.spec))
        .collect();
    if limited.is_empty() {
        return Ok(());
    }
    let state = State::load(&*stack.store, &keys::under(&[keys::AGENT, keys::PRESENCES])).await?;
    for record in limited {
        let own = fields::parse::<LimitFields>(&record.spec).unwrap_or_default().parsed();
        for place in record.places() {
            let presence = state.presences.get(place.address()).map(|it| &it.value.cpu_refusal);
            let agent = presence.or(state
                .agent
                .as_ref()
                .filter(|_| place.is_local())
                .map(|it| &it.cpu_refusal));
            let is_own_task = stack.here.is(&place) && !stack.kinds.is_read_by_agent(record);
            let checked = match agent {
                _ if is_own_task => own.check().map_err(|why| {
                    format!("{why}; this task is run by the command that applies it")
                }),
                Some(Some(why)) if own.cpu.is_some() => Err(cpu_refused(why)),
                // The agent would be started by this process, and inherit what it may do.
                None if stack.here.is(&place) => own.check(),
                _ => Ok(()),
            };
            let there = if place.is_host() { format!(" on {place}") } else { String::new() };
            checked.map_err(|why| Error::Invalid(format!("{}{there}: {why}", record.address)))?;
        }
    }
    Ok(())
}

/// Returns warnings for services started through a symlink that now points to another folder.
pub fn old_releases(stack: &Stack, scope: &BTreeSet<Address>) -> Vec<String> {
    let mut stale = BTreeMap::new();
    for (id, launched) in launch_file::by_entry(&stack.folder) {
        let address = id.address.root();
        if address.kind() != service::KIND || !scope.contains(&address) {
            continue;
        }
        let now = stack.folder.release_of(&launched.launch.program);
        let moved = launched.release.into_iter().zip(now).find(|(then, now)| then != now);
        // If the project folder was renamed, its processes moved with it.
        let moved = moved.filter(|(then, _)| then.exists() || stack.folder.link().is_some());
        stale.extend(moved.map(|both| (address, both)));
    }
    let warning = |(address, (then, now)): (Address, (PathBuf, PathBuf))| {
        format!(
            "{address} was started from {}, but its link now points to {}; if this change does not restart it, run `trueup restart {}`",
            then.display(),
            now.display(),
            address.name()
        )
    };
    stale.into_iter().map(warning).collect()
}

/// Checks one record. Returns the variables that its `env_file` uses but nothing sets.
fn check_one(stack: &Stack, state: &State, record: &Record) -> Result<Vec<String>, String> {
    let provider = stack.kinds.provider(record.address.kind());
    let mut inputs =
        resolve::predicted(provider, record, state, &resolve::Predictions::new()).inputs;
    check_reloaded_mounts(stack, state, record, &inputs)?;
    inputs.remove("env_file");
    let mut program = task::program(&stack.folder, &inputs)?;
    if record.address.kind() == service::KIND && !record.places().iter().any(Place::is_cluster) {
        let given = [Some("INSTANCE"), record.spec.contains_key("port").then_some("PORT")];
        program.env.extend(given.into_iter().flatten().map(|name| (name.into(), "0".into())));
    }
    let unset = add_env_file(stack, state, record, &mut program)?;
    program.check_size().map(|()| unset)
}

/// A container that mounts a single file keeps the old one when that is replaced, so a reload would
/// succeed and change nothing.
fn check_reloaded_mounts(
    stack: &Stack,
    state: &State,
    record: &Record,
    inputs: &Fields,
) -> Result<(), String> {
    let sources = |fields: &Fields| -> Vec<_> {
        let listed = fields["volumes"].as_array().into_iter().flatten();
        listed.filter_map(|it| Some(it.as_str()?.split_once(':')?.0.to_owned())).collect()
    };
    let (written, resolved) = (sources(&record.spec), sources(inputs));
    let watched = record.spec["reload_on"].as_array().into_iter().flatten();
    let watched = watched.filter_map(|it| state.records.get(&it.as_str()?.parse().ok()?));
    for file in watched.filter(|it| it.address.kind() == file::KIND) {
        let (address, path) =
            (&file.address, stack.folder.resolve(fields::show(&file.spec["path"])));
        if written.iter().any(|it| it.replace(' ', "") == format!("${{{{{address}.path}}}}"))
            || resolved.iter().any(|it| stack.folder.resolve(it) == path)
        {
            return Err(format!(
                "its container would not see a change to {address}, which it mounts as a single file; mount its folder instead, or use `restart_on`"
            ));
        }
    }
    Ok(())
}

fn add_env_file(
    stack: &Stack,
    state: &State,
    record: &Record,
    program: &mut Program,
) -> Result<Vec<String>, String> {
    let is_here = record.places().iter().all(|it| placement::is_ours(state, &stack.here, it));
    let Some(paths) = EnvPaths::in_spec(&record.spec).filter(|_| is_here) else {
        return Ok(Vec::new());
    };
    let texts = paths.iter().map(|path| text_of(stack, state, record, path).transpose());
    let Some(texts) = texts.collect::<Option<Result<Vec<_>, _>>>().transpose()? else {
        return Ok(Vec::new());
    };
    Ok(add_variables(EnvFile::at(paths).parse(&stack.folder, &texts)?, program))
}

/// Returns the file's text as the program will see it, or `None` if that is only known after the
/// apply.
fn text_of(
    stack: &Stack,
    state: &State,
    record: &Record,
    path: &Path,
) -> Result<Option<String>, String> {
    let (root, written) = (stack.folder.root(), path.to_string_lossy());
    let writes_it = |other: &&Record| {
        let named = paths::tidy(&root.join(fields::show(&other.spec["path"])));
        let reference = format!("${{{{{}.path}}}}", other.address);
        other.address.kind() == file::KIND
            && !other.is_external()
            && (named == paths::tidy(&root.join(path)) || written.replace(' ', "") == reference)
    };
    let mut needs = record.dependencies.iter().filter_map(|it| Some(&state.records.get(it)?.value));
    if let Some(Record { spec, .. }) = needs.find(writes_it) {
        return Ok(content(spec));
    }
    let may_be_made = !record.dependencies.is_empty() && !root.join(path).exists();
    if template::is_template(&written) || may_be_made {
        return Ok(None);
    }
    dotenv::load(&stack.folder, path).map(Some)
}

fn content(file: &Fields) -> Option<String> {
    let text = file["content"].as_str().filter(|text| !template::is_template(text))?;
    crate::os::text_file::read_stream(text.as_bytes(), dotenv::LARGEST).ok()
}
