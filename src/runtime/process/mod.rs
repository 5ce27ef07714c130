//! Processes that the agent keeps running: service instances and built-in balancers.

pub mod control_socket;
mod env_file;
mod http_check;
mod instance;
pub mod launch_file;
pub mod pre_start;
mod probe;
mod runtime;

use std::{net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::{
    env_file::{EnvFile, EnvPaths, add_variables},
    http_check::HttpCheck,
    instance::{end_of, output_since},
    probe::{Check, Probe, check_health, check_remote},
    runtime::ProcessRuntime,
};
use super::{
    command::{self, SHELL},
    container_spec::Container,
};
use crate::{
    model::{EntryId, Fields, Hash, Observation, ProcessId, fields, quoting::Syntax, secret_ref},
    os::{
        self, Folder,
        launch::Program,
        process::{Process, Reach, Signal, Stop, Stopped},
    },
    secrets::Vault,
};

pub const SIGNALS: &[&str] = &["TERM", "INT", "QUIT", "HUP", "USR1", "USR2", "WINCH", "KILL"];
pub const RELOAD_SIGNALS: &[&str] = &["HUP", "USR1", "USR2", "WINCH", "INT", "QUIT", "TERM"];

/// The default stop signal and timeout, on both machines and clusters.
pub const STOP_SIGNAL: &str = "TERM";
pub const STOP_TIMEOUT: Duration = Duration::from_secs(10);

/// Everything needed to start, monitor and stop one process without the store.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub program: Program,
    /// The address that the process will listen on.
    pub listen: Option<SocketAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub also_listens: Option<SocketAddr>,
    /// Whether it gets its ports from the process that it replaces, while that is still running.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub takes_over: bool,
    /// Without a probe, a running process counts as healthy.
    pub probe: Option<Probe>,
    pub stop_signal: String,
    pub stop_timeout: Duration,
    /// Provides the variables that the program does not already set.
    pub env_file: Option<EnvFile>,
    /// The log's size limit in bytes.
    pub log_limit: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pre_start: Option<PreStart>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reload: Option<Reload>,
    /// If set, the program's arguments, folder and user are the container's. No arguments and
    /// a relative folder stand for the image's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub container: Option<Container>,
}

/// A command that runs before each start, with the program's folder, variables and user.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PreStart {
    pub argv: Vec<String>,
    pub timeout: Duration,
}

/// A process gets `signal` whenever `token` changes while it runs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reload {
    pub signal: String,
    pub token: Hash,
}

fn signal_named(name: &str) -> Signal {
    match name {
        "INT" => Signal::INT,
        "QUIT" => Signal::QUIT,
        "HUP" => Signal::HUP,
        "USR1" => Signal::USR1,
        "USR2" => Signal::USR2,
        "WINCH" => Signal::WINCH,
        "KILL" => Signal::KILL,
        _ => Signal::TERM,
    }
}

impl Launch {
    pub fn port(&self) -> Option<u16> {
        self.listen.map(|listen| listen.port())
    }

    pub fn listens(&self) -> impl Iterator<Item = SocketAddr> + use<> {
        self.listen.into_iter().chain(self.also_listens)
    }

    /// Returns the launch with all its variables and secret values. The result must never be stored
    /// or logged.
    pub fn prepared(&self, folder: &Folder, vault: &Vault) -> Result<Self, String> {
        let mut launch = self.revealed(vault)?;
        if let Some(file) = &launch.env_file {
            add_variables(file.content(folder)?.variables, &mut launch.program);
        }
        Ok(launch)
    }

    /// Returns the launch with its `env_file` fixed to one version. `last` identifies the variables
    /// that it was last started with. If the store has no digest, as on a host, those count as the
    /// applied ones.
    pub fn pinned(&self, folder: &Folder, last: Option<String>) -> Result<Self, String> {
        let mut pinned = self.clone();
        if let Some(file) = &mut pinned.env_file {
            file.digest = file.digest.take().or(last);
            file.digest = Some(file.content(folder)?.digest);
        }
        Ok(pinned)
    }

    /// Keeps this launch's secrets out of the arguments of `program`, which is derived from it.
    pub fn hide_secrets(&self, program: &mut Program, vault: &Vault) {
        let secret_refs = secret_ref::all_in(&fields::of(self));
        if !secret_refs.is_empty() {
            command::hide_secrets(program, &vault.mask(secret_refs));
        }
    }

    /// Returns the launch with its secret values, but without reading its `env_file`.
    pub fn revealed(&self, vault: &Vault) -> Result<Self, String> {
        let is_shell = |argv: &[String]| argv.len() == 3 && argv[..2] == SHELL;
        let checks_in_shell = self
            .probe
            .as_ref()
            .is_some_and(|probe| matches!(&probe.check, Check::Command(argv) if is_shell(argv)));
        let syntax = |field: &str| {
            Some(match field {
                "program.argv.2" if is_shell(&self.program.argv) => Syntax::Shell,
                "probe.check.command.2" if checks_in_shell => Syntax::Shell,
                "pre_start.argv.2" if self.pre_start.iter().any(|it| is_shell(&it.argv)) => {
                    Syntax::Shell
                }
                "probe.check.http" => Syntax::Url,
                _ => Syntax::Plain,
            })
        };
        fields::parse(&vault.reveal(&fields::of(self), syntax)?)
    }

    fn how_to_stop(&self) -> Stop {
        // A server never exits by itself, so there is no point in waiting for it.
        Stop {
            signal: signal_named(&self.stop_signal),
            timeout: self.stop_timeout,
            is_urgent: self.listen.is_some(),
        }
    }

    /// Stops the process and all its descendants.
    pub async fn stop(&self, process: Process) -> Stopped {
        process.stop(Reach::Tree, self.how_to_stop()).await
    }

    /// Stops the processes left behind by a process that has exited.
    pub async fn stop_leftovers(&self, leader: &ProcessId) {
        os::process::stop_leftovers(leader, Reach::Tree, self.how_to_stop()).await;
    }
}

/// Observes a supervised process. Never returns `Absent`, because a process that is down is about
/// to be restarted.
pub async fn observe(folder: &Folder, id: &EntryId, vault: &Vault) -> Observation {
    let file = launch_file::read(folder, id).filter(|file| os::process::is_alive(&file.process));
    let Some(file) = file else { return Observation::unhealthy("not running") };
    match probe::check_health(folder, &file.launch, &file.process, vault).await {
        Ok(_) => Observation::present(Vec::new(), Fields::new()),
        Err(cause) => Observation::unhealthy(cause),
    }
}
