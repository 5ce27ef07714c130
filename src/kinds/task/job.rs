//! Runs a task's command once, with its output in a log.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::transcript::Transcript;
use crate::{
    model::{
        Address, Fields, fields,
        text::{brief, root_cause},
    },
    os::{
        Folder, clock,
        launch::Program,
        process::Reach,
        run_command::{Deadline, Exit, RunningCommand},
    },
    runtime::{
        command::{self, CommandLine},
        container::one_off::{self, Kind},
        container_spec::{Container, UNRESOLVED, is_container},
        limits::LimitFields,
        process::{EnvFile, EnvPaths, add_variables},
    },
    secrets::{Mask, likely},
};

#[derive(Deserialize)]
struct Inputs {
    command: Option<CommandLine>,
    dir: Option<PathBuf>,
    user: Option<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    env_file: Option<EnvPaths>,
    env_file_digest: Option<String>,
    #[serde(flatten)]
    limits: LimitFields,
}

/// Builds the program for a run with these inputs. Also accepts a service's inputs.
pub fn program(folder: &Folder, inputs: &Fields) -> Result<Program, String> {
    let Inputs { command, dir, user, env, env_file, env_file_digest, limits } =
        fields::parse(inputs)?;
    let (dir, limits) = (dir.unwrap_or_else(|| ".".into()), limits.parsed());
    let argv = command.iter().flat_map(CommandLine::argv).collect();
    let mut program = Program { dir, env, user, limits, ..Program::new(argv) };
    if let Some(path) = env_file {
        add_variables(
            EnvFile { path, digest: env_file_digest }.content(folder)?.variables,
            &mut program,
        );
    }
    Ok(program)
}

/// Returns the container that the program runs in, if it does.
pub fn container(inputs: &Fields) -> Result<Option<Container>, String> {
    match is_container(inputs).then(|| fields::parse::<Container>(inputs)).transpose()? {
        Some(Container { resolved_image: None, .. }) => Err(UNRESOLVED.to_owned()),
        container => Ok(container),
    }
}

/// It has secret values, so it must never be stored or logged.
#[derive(Serialize, Deserialize)]
#[expect(clippy::unsafe_derive_deserialize, reason = "the `unsafe` is inside `select!`")]
pub struct Job {
    /// The task, or one numbered run of it. The output goes to this address's log.
    address: Address,
    by: String,
    program: Program,
}

pub struct Finished {
    pub exit: Exit,
    pub took: Duration,
    /// A phrase such as `exited with status 1 after 2s`.
    pub how: String,
    /// The last output, to append to a message.
    pub tail: String,
}

impl Job {
    /// `inputs` have their secret values. `mask` learns those in the `env_file`.
    pub fn new(
        folder: &Folder,
        (address, by): (&Address, &str),
        inputs: &Fields,
        mask: &Mask,
    ) -> Result<Self, String> {
        let mut program = program(folder, inputs)?;
        let container = container(inputs)?;
        if container.is_none() {
            program.limits.check()?;
        }
        let stated = |name: &str| inputs["env"].get(name).is_some();
        for (name, value) in
            likely::among(&program.env).into_iter().filter(|(name, _)| !stated(name))
        {
            mask.learn(name, &value);
        }
        command::hide_secrets(&mut program, mask);
        if let Some(container) = container {
            program = one_off::program(&address.root(), program, container, Kind::Task);
        }
        Ok(Self { address: address.clone(), by: by.to_owned(), program })
    }

    /// An error means that the command did not start. If the future is dropped, the command goes on.
    pub async fn run(
        self,
        (folder, mask): (&Folder, &Mask<'_>),
        (deadline, cancel): (Deadline, &CancellationToken),
        report: impl Fn(&str),
    ) -> Result<Finished, String> {
        let Self { address, by, program } = self;
        let unlogged = |error| format!("cannot write the task's log: {}", root_cause(&error));
        let transcript = Transcript::begin(folder, &address, &by, mask).map_err(unlogged)?;
        let began = clock::now();
        let streams = transcript.streams().await.map_err(unlogged)?;
        let command =
            match RunningCommand::start(folder, Some(&address.root()), program, streams).await {
                Ok(command) => command,
                Err(error) => {
                    let cause = root_cause(&error);
                    transcript.end(&cause).await;
                    return Err(cause);
                }
            };
        let exit = tokio::select! {
            exit = command.detached().end_or_cancel(Some(deadline), cancel, Reach::Tree) => exit,
            never = transcript.follow(report) => match never {},
        };
        let took = clock::now().since(began);
        let how = match exit {
            Exit::TimedOut(_) | Exit::Lost => exit.to_string(),
            _ => format!("{} after {}", phrase(exit), brief(took)),
        };
        Ok(Finished { exit, took, tail: transcript.end(&how).await, how })
    }
}

/// Describes an exit in words that follow "the command".
pub fn phrase(exit: Exit) -> String {
    match exit {
        Exit::Status(status) if status.code().is_none() => format!("was {exit}"),
        _ => exit.to_string(),
    }
}
