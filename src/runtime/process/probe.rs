//! Runs one health check on one process.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::{net::TcpStream, time::timeout};

use super::{HttpCheck, Launch, control_socket};
use crate::{
    model::{ProcessId, Span, text::root_cause},
    os::{
        Folder,
        launch::{Program, Streams},
        run_command::RunningCommand,
    },
    secrets::Vault,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub check: Check,
    /// The request headers for [`Check::Http`].
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub headers: BTreeMap<String, String>,
    pub interval: Duration,
    pub timeout: Duration,
    /// How many consecutive checks must fail before a healthy process counts as unhealthy.
    pub failures: u32,
    /// How long checks may fail after a start, until the first one passes.
    pub grace: Duration,
    /// How long the process may stay unhealthy before it is restarted. `None` means never.
    pub restart_after: Option<Duration>,
}

impl Probe {
    pub fn http(&self) -> Option<HttpCheck> {
        let Check::Http(url) = &self.check else { return None };
        Some(HttpCheck { url: url.clone(), headers: self.headers.clone() })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Tcp(SocketAddr),
    /// Passes if the URL returns a status below 400.
    Http(String),
    /// Passes if the command exits 0. It runs in the process's folder and environment.
    Command(Vec<String>),
    /// Passes if a built-in balancer's control socket responds. The path is relative to the project
    /// folder.
    Socket(PathBuf),
}

/// Runs the health check. A check that passes may still return a warning.
pub async fn check_health(
    folder: &Folder,
    launch: &Launch,
    process: &ProcessId,
    vault: &Vault,
) -> Result<Option<String>, String> {
    // A port check does not need the secrets.
    let revealed = match launch.probe.as_ref().map(|probe| &probe.check) {
        Some(Check::Command(_)) => launch.prepared(folder, vault)?,
        Some(Check::Http(_)) => launch.revealed(vault).unwrap_or_else(|_| launch.clone()),
        _ => launch.clone(),
    };
    let hide = |program: &mut Program| launch.hide_secrets(program, vault);
    check(folder, &revealed, process, hide)
        .await
        .map_err(|cause| vault.mask(Vec::new()).text(&cause))
}

async fn check(
    folder: &Folder,
    launch: &Launch,
    process: &ProcessId,
    hide_secrets: impl Fn(&mut Program),
) -> Result<Option<String>, String> {
    let Some(probe) = &launch.probe else { return Ok(None) };
    let check = async {
        let passed = match &probe.check {
            Check::Tcp(address) => TcpStream::connect(address)
                .await
                .map(drop)
                .map_err(|error| format!("{address}: {}", root_cause(&error))),
            Check::Socket(path) => return control_socket::check(&folder.root().join(path)).await,
            Check::Http(url) => {
                HttpCheck { url: url.clone(), headers: probe.headers.clone() }.run().await
            }
            Check::Command(argv) => {
                let (argv, part_of) = (argv.clone(), Some(process.clone()));
                let mut program = Program { argv, part_of, ..launch.program.clone() };
                hide_secrets(&mut program);
                command(folder, program).await
            }
        };
        passed.map(|()| None)
    };
    let late = |_| Err(format!("health check timed out after {}", Span(probe.timeout)));
    timeout(probe.timeout, check).await.unwrap_or_else(late)
}

/// Checks an endpoint on another machine, with the HTTP check if there is one or else a TCP
/// connection.
pub async fn check_remote(endpoint: SocketAddr, http: Option<&HttpCheck>, limit: Duration) -> bool {
    let check = async {
        match http {
            Some(http) => http.run().await.is_ok(),
            None => TcpStream::connect(endpoint).await.is_ok(),
        }
    };
    timeout(limit, check).await.unwrap_or(false)
}

async fn command(folder: &Folder, program: Program) -> Result<(), String> {
    let start = async { RunningCommand::start(folder, None, program, Streams::silent()?).await };
    match start.await {
        Ok(command) => match command.end(None).await {
            exit if exit.code() == Some(0) => Ok(()),
            exit => Err(format!("health command {exit}")),
        },
        Err(error) => Err(format!("cannot run the health command: {}", root_cause(&error))),
    }
}
