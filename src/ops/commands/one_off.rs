//! The `run` operation: runs an operator's command in the environment of a service or task.

use std::{ffi::OsString, process::Command};

use crate::{
    engine::{self, Providers, resolve},
    kinds::{service, task},
    model::{Address, Fields, text},
    ops::stack::{
        Stack,
        error::{Error, Result},
        lookup,
    },
    runtime::spec,
    secrets::Reader,
};

/// Builds a command for `argv` with the working directory, environment and user of the record
/// called `name`.
pub async fn one_off(stack: &Stack, name: &str, argv: &[OsString]) -> Result<Command> {
    let address = lookup::find(stack, name, Some(service::KIND)).await?;
    let reader = match address.kind() {
        service::KIND => Reader::Agent,
        task::KIND => Reader::Command,
        _ => {
            return Err(Error::Invalid(format!(
                "run is for services and tasks, and {address} is neither"
            )));
        }
    };
    let (first, rest) = argv
        .split_first()
        .ok_or_else(|| Error::Invalid("there is no command to run".to_owned()))?;
    let failed = |cause| Error::Invalid(format!("{address}: {cause}"));
    let mut inputs = inputs(stack, &address).await?.map_err(failed)?;
    // Secrets used only by the record's own command or health check are not needed here.
    inputs.retain(|field, _| {
        ["dir", "user", "env", "env_file", spec::ENV_FILE_DIGEST].contains(&field.as_str())
    });
    inputs.insert("command".to_owned(), vec![first.to_string_lossy()].into());
    let mut vault = stack.vault(reader).await?;
    if reader == Reader::Agent {
        vault = vault.with_applied_values(&inputs);
    }
    let provider = stack.kinds.provider(address.kind());
    let inputs = engine::revealed_inputs(provider, &vault, &inputs, false).map_err(failed)?;
    let program = task::program(&stack.folder, &inputs).map_err(failed)?;
    if !stack.folder.root().join(&program.dir).is_dir() {
        return Err(failed(format!(
            "its working directory {} does not exist",
            program.dir.display()
        )));
    }
    let mut command = program.beside(stack.folder.root(), first).map_err(failed)?;
    command.args(rest);
    Ok(command)
}

/// Returns the inputs to run with. For a service they are those of the version that is serving,
/// which a failed deploy does not change. For a task they are those of its next run, which helps to
/// debug a failure.
async fn inputs(stack: &Stack, address: &Address) -> Result<Result<Fields, String>> {
    let state = stack.load_around(&[address.clone()].into()).await?;
    let deleted = || Error::Missing(format!("{address} has been deleted"));
    let record = state.records.get(address).ok_or_else(deleted)?;
    if !record.places().iter().any(|place| stack.here.serves(place)) {
        let places = text::listed(record.places());
        return Ok(Err(format!(
            "runs on {places}, and `run` works only on a host, from its agent's folder"
        )));
    }
    if let Some(serving) = resolve::settled(&state, address).filter(|entry| entry.group) {
        return Ok(Ok(serving.inputs.clone()));
    }
    Ok(resolve::inputs(stack.kinds.provider(address.kind()), record, &state))
}
