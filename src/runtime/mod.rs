//! Runtimes: what runs a service's instances.
//!
//! There are two sorts. A [`Runtime`] runs single instances on this machine, and the agent restarts
//! and rolls them. A [`cluster::ClusterRuntime`] is given a whole service, and does that itself.

pub mod cluster;
pub mod command;
pub mod container;
pub mod container_spec;
pub mod failure;
pub mod limits;
pub mod neighbours;
pub mod process;
pub mod spec;

use std::sync::Arc;

use async_trait::async_trait;

use self::{
    container::ContainerRuntime,
    failure::Failure,
    neighbours::Neighbours,
    process::{Launch, ProcessRuntime, Reload},
};
use crate::{
    model::{Address, EntryId, ProcessId},
    os::{Folder, process::Stopped},
    secrets::Vault,
};

/// Runs instances on this machine. They outlive the agent, so a runtime records each one before it
/// runs, and a later agent adopts it. The methods that are not async read only local files.
#[async_trait]
pub trait Runtime: Send + Sync {
    /// Whether this runtime runs such an instance.
    fn accepts(&self, launch: &Launch) -> bool;

    /// Lists the instances that were started and not removed, whether or not they still run.
    fn list(&self) -> Vec<(EntryId, Launch)>;

    /// Returns the process that was last started for the entry.
    fn read(&self, id: &EntryId) -> Option<ProcessId>;

    fn is_running(&self, process: &ProcessId) -> bool;

    /// Applies the settings that need no restart. Called when supervision starts, and on a change.
    fn configure(&self, id: &EntryId, launch: &Launch);

    /// Says what containers may reach on this machine, or with `None` that the stack has none here.
    fn set_neighbours(&self, _neighbours: Option<Neighbours>) {}

    /// Gets what a new version needs, such as its image, before any old instance is stopped.
    async fn preflight(
        &self,
        _instance: &Address,
        _launch: &Launch,
        _progress: &(dyn for<'a> Fn(&'a str) + Send + Sync),
    ) -> Result<(), Failure> {
        Ok(())
    }

    /// Checks that instances could be started and stopped now.
    async fn ping(&self) -> Result<(), Failure> {
        Ok(())
    }

    /// Returns the entry's instance if it is running. Otherwise cleans up what the last one left:
    /// with its stop signal if it `was_stopping`, and else by force.
    async fn adopt(
        &self,
        id: &EntryId,
        launch: &Launch,
        was_stopping: bool,
    ) -> Result<Option<Box<dyn Instance>>, StartError>;

    /// Runs the launch's `pre_start`. Dropping the future stops the command.
    async fn prepare(
        &self,
        _id: &EntryId,
        _launch: &Launch,
        _vault: &Vault,
        _rereads_env: bool,
    ) -> Result<(), Failure> {
        Ok(())
    }

    /// Starts an instance. It gets the same `env_file` variables as the entry's last one, unless
    /// `rereads_env` is set.
    async fn start(
        &self,
        id: &EntryId,
        launch: &Launch,
        vault: Arc<Vault>,
        rereads_env: bool,
    ) -> Result<Box<dyn Instance>, StartError>;

    /// Runs one health check. A check that passes may still return a warning.
    async fn probe(
        &self,
        launch: &Launch,
        process: &ProcessId,
        vault: &Vault,
    ) -> Result<Option<String>, Failure>;

    /// Removes what is left of an entry whose instance has stopped for good.
    async fn remove(&self, id: &EntryId, launch: &Launch) -> Result<(), Failure>;

    /// Finishes background work before the agent exits. Instances keep running.
    async fn close(&self) {}
}

/// One run of an instance. Dropping it leaves the instance running.
#[async_trait]
pub trait Instance: Send + Sync {
    fn id(&self) -> &ProcessId;

    /// Returns the name of its container.
    fn container(&self) -> Option<&str> {
        None
    }

    /// Waits until the instance exits by itself.
    async fn exited(&self);

    /// Kills what an exited instance left running, and describes the exit.
    async fn reap(self: Box<Self>) -> Exit;

    /// Sends the reload signal, unless the instance was started with this token or has had the
    /// signal for it. Returns whether it did.
    async fn reload(&self, _reload: &Reload) -> bool {
        false
    }

    /// Stops the instance and everything that it started.
    async fn stop(self: Box<Self>, launch: &Launch) -> Stopped;
}

/// How an instance exited by itself.
pub struct Exit {
    /// A phrase such as `exited with status 1`.
    pub reason: String,
    /// The last whole lines that this run wrote. Secrets in them are not masked.
    pub output: String,
    /// Whether its exit status was 0.
    pub is_clean: bool,
}

#[derive(Debug)]
pub enum StartError {
    /// Another program listens on the instance's port.
    PortTaken(u16, String),
    Failed(String),
    /// See [`Failure::Unknown`]. The instance may be running.
    Unknown(String),
}

impl From<Failure> for StartError {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Failed(why) => Self::Failed(why),
            Failure::Unknown(why) => Self::Unknown(why),
        }
    }
}

/// The runtimes of one agent. The last one runs whatever no other accepts.
pub struct Runtimes(pub Vec<Arc<dyn Runtime>>);

impl Runtimes {
    pub fn new(folder: &Folder) -> Self {
        let processes = Arc::new(ProcessRuntime::new(folder));
        Self(vec![Arc::new(ContainerRuntime::new(folder, processes.clone())), processes])
    }

    pub fn of(&self, launch: &Launch) -> &dyn Runtime {
        let last = self.0.len() - 1;
        &*self.0[self.0.iter().position(|it| it.accepts(launch)).unwrap_or(last)]
    }

    pub fn list(&self) -> impl Iterator<Item = (EntryId, Launch)> {
        self.0.iter().flat_map(|runtime| runtime.list())
    }
}
