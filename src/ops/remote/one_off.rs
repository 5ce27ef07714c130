//! Prepares an operator's command to run in the environment of a service or task.

use std::{ffi::OsString, process::Command};

use crate::{
    engine::{self, Providers, resolve},
    kinds::{placement, service, task},
    model::{Address, Fields, Place, Record, text},
    ops::stack::{
        Stack,
        error::{Error, Result},
        lookup,
    },
    os::launch::Program,
    runtime::{
        container::one_off::{self, Kind},
        container_spec::RESOLVED_IMAGE,
        spec,
    },
    secrets::Reader,
    store::{State, Stored},
};

pub enum OneOff {
    Here(Box<Command>),
    /// The record runs only on other machines, such as this one.
    On(Place, Address),
}

/// Prepares `argv` to run with the working directory, environment and user of the record or instance
/// called `name`.
pub async fn one_off(stack: &Stack, name: &str, argv: &[OsString]) -> Result<OneOff> {
    let (name, index) = lookup::split_index(name)?;
    let address = lookup::find(stack, name, Some(service::KIND)).await?;
    if ![service::KIND, task::KIND].contains(&address.kind()) {
        return Err(Error::Invalid(format!(
            "run is for services and tasks, and {address} is neither"
        )));
    }
    let state = stack.load_around(&[address.clone()].into()).await?;
    let mut places = record_of(&state, &address)?.places();
    if let Some(index) = index {
        places = placement::of_index(&places, index).cloned().into_iter().collect();
    }
    if places.iter().any(|place| stack.here.serves(place)) {
        let reader = if address.kind() == task::KIND { Reader::Command } else { Reader::Agent };
        return Ok(OneOff::Here(command(stack, &address, reader, argv).await?.into()));
    }
    let machines = || places.iter().filter(|place| !place.is_cluster());
    let reachable = machines().filter(|place| !placement::is_unreachable(&state, place));
    match (reachable.min_by_key(|place| placement::is_drained(&state, place)), machines().next()) {
        (Some(place), _) => Ok(OneOff::On(place.clone(), address)),
        (None, Some(_)) => Err(Error::Failed(format!(
            "{address}: no agent answers on {}",
            text::listed(machines())
        ))),
        (None, None) => Err(Error::Invalid(format!(
            "{address}: runs on {}, and `run` works only on a host; use the cluster's own `exec`",
            text::listed(&places)
        ))),
    }
}

fn record_of<'a>(state: &'a State, address: &Address) -> Result<&'a Stored<Record>> {
    state.records.get(address).ok_or_else(|| Error::Missing(format!("{address} has been deleted")))
}

/// Builds the command on the machine that runs the record.
pub(super) async fn command(
    stack: &Stack,
    address: &Address,
    reader: Reader,
    argv: &[OsString],
) -> Result<Command> {
    let (first, rest) = argv
        .split_first()
        .ok_or_else(|| Error::Invalid("there is no command to run".to_owned()))?;
    let failed = |cause| Error::Invalid(format!("{address}: {cause}"));
    let mut inputs = inputs(stack, address).await?.map_err(failed)?;
    // Secrets used only by the record's own command or health check are not needed here.
    inputs.retain(|field, _| {
        ["dir", "user", "env", "env_file", spec::ENV_FILE_DIGEST].contains(&field.as_str())
            || ["on", "image", "build", RESOLVED_IMAGE, "volumes", "container"]
                .contains(&field.as_str())
    });
    inputs.insert("command".to_owned(), vec![first.to_string_lossy()].into());
    let mut vault = stack.vault(reader).await?;
    if reader == Reader::Agent {
        vault = vault.with_applied_values(&inputs);
    }
    let provider = stack.kinds.provider(address.kind());
    let inputs = engine::revealed_inputs(provider, &vault, &inputs, false).map_err(failed)?;
    let program = task::program(&stack.folder, &inputs).map_err(failed)?;
    if let Some(container) = task::container(&inputs).map_err(failed)? {
        let words = argv.iter().map(|word| word.to_str().map(str::to_owned)).collect::<Option<_>>();
        let argv =
            words.ok_or_else(|| failed("a container's arguments must be UTF-8".to_owned()))?;
        let program =
            one_off::program(address, Program { argv, ..program }, container, Kind::Operator);
        return program.interactive(&stack.folder).map_err(failed);
    }
    if !stack.folder.root().join(&program.dir).is_dir() {
        return Err(failed(format!(
            "its working directory {} does not exist",
            program.dir.display()
        )));
    }
    let mut command = program.beside(&stack.folder, first).map_err(failed)?;
    command.args(rest);
    Ok(command)
}

/// Returns the inputs to run with. For a service they are those of the version that is serving,
/// which a failed deploy does not change. For a task they are those of its next run, which helps to
/// debug a failure.
async fn inputs(stack: &Stack, address: &Address) -> Result<Result<Fields, String>> {
    let state = stack.load_around(&[address.clone()].into()).await?;
    let record = record_of(&state, address)?;
    if let Some(serving) = resolve::settled(&state, address).filter(|entry| entry.group) {
        return Ok(Ok(serving.inputs.clone()));
    }
    Ok(resolve::inputs(stack.kinds.provider(address.kind()), record, &state))
}
