//! `[task.NAME]`: a command that runs to completion once for each change of its inputs.

mod transcript;

use std::{collections::BTreeMap, path::PathBuf, sync::LazyLock, time::Duration};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use self::transcript::Transcript;
use super::{
    KindStatus,
    condition::Condition,
    kind::{self, Kind},
};
use crate::{
    engine::{Applied, Call, Editor, Fault, Provider, ReadCapability, once, resolve},
    model::{
        Action, Address, Entry, FieldFlags, Fields, Observation, Span, StepStatus, Timestamp,
        fields,
        quoting::Syntax,
        text::{brief, root_cause},
    },
    os::{
        Folder, clock,
        launch::Program,
        run_command::{self, Exit, RunningCommand},
    },
    runtime::{
        command::{self, CommandLine, env_field, env_file_field},
        process::{EnvFile, EnvPaths, add_variables},
    },
    schema::{Schema, Shape, non_empty, optional, required, word},
    secrets::likely,
    store::State,
};

pub const KIND: &str = "task";

static SCHEMA: LazyLock<Schema> = LazyLock::new(|| {
    kind::schema([
        required(
            "command",
            "The command to run to completion, once each time the task changes.",
            Shape::Command,
        )
        .credential()
        .payload(),
        optional("dir", "The working directory.", non_empty()).payload(),
        optional("user", "The user to run as: \"name\" or \"name:group\".", non_empty()).payload(),
        env_field().credential().payload(),
        env_file_field().payload(),
        optional(
            "run_on",
            "Additional values that run the task again when they change.",
            Shape::list(word()),
        )
        .payload(),
        kind::on_host().access(),
    ])
});

#[derive(Deserialize)]
struct Inputs {
    command: CommandLine,
    dir: Option<PathBuf>,
    user: Option<String>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    env_file: Option<EnvPaths>,
    env_file_digest: Option<String>,
}

/// The last successful run, stored as the entry's private state.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastRun {
    pub by: String,
    pub at: Timestamp,
    /// `None` if an operator marked the task as done.
    pub took_ms: Option<u64>,
}

impl LastRun {
    pub fn of(entry: &Entry) -> Option<Self> {
        fields::parse(&entry.private).ok()
    }

    pub fn describe(&self) -> String {
        match self.took_ms {
            Some(took) => format!("ran for {}", brief(Duration::from_millis(took))),
            None => "marked as done".to_owned(),
        }
    }
}

/// Builds the program for a run with these inputs. Also accepts a service's inputs.
pub fn program(folder: &Folder, inputs: &Fields) -> Result<Program, String> {
    let Inputs { command, dir, user, env, env_file, env_file_digest } = fields::parse(inputs)?;
    let dir = dir.unwrap_or_else(|| ".".into());
    let mut program = Program { dir, env, user, ..Program::new(command.argv()) };
    if let Some(path) = env_file {
        add_variables(
            EnvFile { path, digest: env_file_digest }.content(folder)?.variables,
            &mut program,
        );
    }
    Ok(program)
}

pub struct Task(pub Folder);

impl Task {
    /// Returns the condition of a task that has not yet succeeded with its current inputs.
    fn pending(&self, state: &State, address: &Address) -> Option<Condition> {
        let (record, entry) = (state.records.get(address)?, state.entry(address).map(|it| &**it));
        let Ok(inputs) = resolve::inputs(self, record, state) else { return Some(Condition::Due) };
        let due = once::decide(self, record, &inputs, entry)?;
        Some(match entry.and_then(|entry| once::failure(self, entry, &inputs)) {
            Some(failed) => Condition::Failed(failed.reason.clone()),
            None if due.action == Action::Record => Condition::Pending,
            None => Condition::Due,
        })
    }
    async fn run(&self, entry: &Entry, call: &Call<'_>) -> Result<Applied, Fault> {
        let (folder, address) = (&self.0, &entry.address);
        let by = entry.step.as_ref().map(|step| step.owner.actor.clone()).unwrap_or_default();
        self.leftover_process(entry).map_or(Ok(()), Err)?;
        let mut program = program(folder, &entry.inputs)?;
        let stated = |name: &str| entry.inputs["env"].get(name).is_some();
        for (name, value) in
            likely::among(&program.env).into_iter().filter(|(name, _)| !stated(name))
        {
            call.mask.learn(name, &value);
        }
        command::hide_secrets(&mut program, &call.mask);
        let unlogged = |error| format!("cannot write the task's log: {}", root_cause(&error));
        let transcript = Transcript::begin(folder, address, &by, call).map_err(unlogged)?;
        let began = clock::now();
        let streams = transcript.streams().await.map_err(unlogged)?;
        let command = match RunningCommand::start(folder, Some(address), program, streams).await {
            Ok(command) => command,
            Err(error) => {
                let cause = root_cause(&error);
                transcript.end(call, &cause).await;
                return Err(cause.into());
            }
        };
        let exit = tokio::select! {
            exit = command.detached().end(Some((call.deadline, call.limit))) => exit,
            never = transcript.follow(call) => match never {},
        };
        let (at, took) = (clock::now(), clock::now().since(began));
        let how = match exit {
            Exit::Status(status) if status.code().is_none() => {
                format!("was {exit} after {}", brief(took))
            }
            Exit::Status(_) => format!("{exit} after {}", brief(took)),
            Exit::TimedOut(_) | Exit::Lost => exit.to_string(),
        };
        let output_tail = transcript.end(call, &how).await;
        match exit.code() {
            Some(0) => {
                let took_ms = Some(took.as_millis().try_into().unwrap_or(u64::MAX));
                Ok(Applied {
                    private: fields::of(&LastRun { by, at, took_ms }),
                    ..Applied::default()
                })
            }
            Some(_) => Err(Fault::Failed(format!("the command {how}{output_tail}"))),
            None => Err(Fault::Unknown(format!("the command {how}"))),
        }
    }
}

#[async_trait]
impl Provider for Task {
    fn inputs(&self, spec: &Fields) -> Fields {
        kind::own_fields(spec)
    }

    fn syntax(&self, field: &str) -> Syntax {
        if field == "command" { Syntax::Shell } else { Syntax::Plain }
    }

    /// A task is read only after an interrupted delete, which has nothing to remove.
    async fn read(&self, _: &Entry, _: &Call) -> Observation {
        Observation::Absent
    }

    /// Effectively no timeout: killing a migration halfway does more harm than letting it run long.
    fn default_timeout(&self) -> Duration {
        Span::LONGEST
    }

    fn grace(&self) -> Duration {
        3 * run_command::KILL_DELAY
    }

    fn editor(&self) -> Option<&dyn Editor> {
        Some(self)
    }
}

#[async_trait]
impl Editor for Task {
    fn identity(&self, _: &Fields) -> Option<String> {
        None
    }

    fn field_flags(&self, field: &str) -> FieldFlags {
        SCHEMA.flags(field)
    }

    fn runs_once(&self) -> bool {
        true
    }

    fn read_capability(&self, entry: &Entry) -> ReadCapability {
        match entry.status() {
            Some(StepStatus::Deleting) => ReadCapability::Existence,
            _ => ReadCapability::None { why: "trueup cannot tell how far it got", needs: None },
        }
    }

    fn predict(&self, _: &Fields, _: &Fields) -> Fields {
        Fields::new()
    }

    async fn create(&self, new: &Entry, call: &Call) -> Result<Applied, Fault> {
        self.run(new, call).await
    }

    async fn update(&self, _: &Entry, new: &Entry, call: &Call) -> Result<Applied, Fault> {
        self.run(new, call).await
    }

    async fn delete(&self, _: &Entry, _: &Call) -> Result<(), Fault> {
        Ok(())
    }

    /// A run that outlives the trueup command that started it is left to finish.
    async fn abandon(&self, entry: &Entry) {
        run_command::tidy(&self.0, &entry.address);
    }

    fn leftover_process(&self, entry: &Entry) -> Option<String> {
        let pid = run_command::running(&self.0, &entry.address)?;
        Some(format!(
            "an interrupted run is still active as process {pid}; wait for it to exit, or kill it"
        ))
    }
}

impl Kind for Task {
    fn name(&self) -> &str {
        KIND
    }

    fn schema(&self) -> &Schema {
        &SCHEMA
    }

    fn status(&self, state: &State, address: &Address) -> Option<KindStatus> {
        let last = resolve::settled(state, address).and_then(LastRun::of);
        let summary = last.as_ref().map(|run| ("ran".to_owned(), Some(run.at)));
        let latest = latest_run(state, address)
            .map(|(what, by, at)| (format!("{what}; by {by},"), Some(at)));
        Some(KindStatus {
            condition: self.pending(state, address),
            summary: summary.or(Some(("never ran".to_owned(), None))),
            details: latest.map(|remark| ("last run".to_owned(), remark)).into_iter().collect(),
        })
    }
}

/// Returns the result of a task's last run, who started it, and when.
pub fn latest_run(state: &State, address: &Address) -> Option<(String, String, Timestamp)> {
    let failed = state.entry(address).and_then(|entry| entry.value.runs.failed.clone());
    let failed = failed.map(|it| ("failed".to_owned(), it.owner.actor, it.at));
    let last = || resolve::settled(state, address).and_then(LastRun::of);
    failed.or_else(|| last().map(|run| (run.describe(), run.by, run.at)))
}
