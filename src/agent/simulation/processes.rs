//! A runtime whose processes exist only in the model. The command decides how one behaves: `serve`
//! works, `hang` never passes a check, `crash` exits at once, and `fade` exits after a while.

use crate::runtime::Exit;
use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio_util::sync::CancellationToken;

use super::{
    invariants,
    world::{Caller, Model, Process, SECRET, Sabotage},
};
use crate::{
    model::{Address, EntryId, ProcessId, fields, quoting::Syntax},
    os::process::Stopped,
    runtime::{Instance, Runtime, StartError, failure::Failure, process::Launch},
    secrets::Vault,
};

/// The longest that a process takes to become healthy, or to stop, in milliseconds.
pub const SLOWEST: u64 = 600;

fn process_id(pid: i32) -> ProcessId {
    ProcessId { boot: "simulation".to_owned(), pid, started: 0 }
}

struct ModelInstance {
    caller: Caller,
    id: ProcessId,
    exited: CancellationToken,
}

impl Caller {
    fn instance(&self, model: &Model, pid: i32) -> Option<Box<dyn Instance>> {
        let exited = model.processes.get(&pid)?.exited.clone();
        Some(Box::new(ModelInstance { caller: self.clone(), id: process_id(pid), exited }))
    }

    /// Fails for a container while its engine is down.
    fn reach(&self, launch: &Launch) -> Result<(), Failure> {
        let is_down = launch.container.is_some() && self.world.model().engine_is_down;
        if is_down {
            Err(Failure::Unknown("the engine does not answer".to_owned()))
        } else {
            Ok(())
        }
    }

    fn spawn(&self, model: &mut Model, id: &EntryId, launch: &Launch) -> i32 {
        model.last_pid += 1;
        let (pid, command) = (model.last_pid, launch.program.argv.last().unwrap());
        model.log(format!("{id} starts as pid {pid}"));
        if model.launch_files.insert(id.clone(), (pid, launch.clone())).is_none() {
            model.has_been_healthy.retain(|endpoint| Some(*endpoint) != launch.listen);
        }
        let lifetime = match command.split(' ').next() {
            Some("crash") => Some(Duration::from_millis(50)),
            Some("fade") => Some(Duration::from_secs(2)),
            _ => None,
        };
        if let Some(lifetime) = lifetime {
            self.world.later(lifetime, move |model| model.exit(pid, "exits"));
        }
        let is_broken = command.starts_with("hang") || command.starts_with("crash");
        let process = Process {
            entry: id.clone(),
            launch: launch.clone(),
            healthy_from: (!is_broken).then(|| model.now + model.millis(SLOWEST)),
            has_failed_check: false,
            is_stopping: false,
            requests: 0,
            exited: CancellationToken::new(),
        };
        model.processes.insert(pid, process);
        invariants::check_processes(model);
        pid
    }
}

#[async_trait]
impl Runtime for Caller {
    fn accepts(&self, _: &Launch) -> bool {
        true
    }

    fn list(&self) -> Vec<(EntryId, Launch)> {
        let model = self.world.model();
        model.launch_files.iter().map(|(id, (_, launch))| (id.clone(), launch.clone())).collect()
    }

    fn read(&self, id: &EntryId) -> Option<ProcessId> {
        self.world.model().launch_files.get(id).map(|&(pid, _)| process_id(pid))
    }

    fn is_running(&self, process: &ProcessId) -> bool {
        self.world.model().processes.contains_key(&process.pid)
    }

    fn configure(&self, _: &EntryId, _: &Launch) {}

    async fn preflight(
        &self,
        _: &Address,
        launch: &Launch,
        _: &(dyn for<'a> Fn(&'a str) + Send + Sync),
    ) -> Result<(), Failure> {
        self.turn().await;
        self.reach(launch)
    }

    async fn adopt(
        &self,
        id: &EntryId,
        launch: &Launch,
        _: bool,
    ) -> Result<Option<Box<dyn Instance>>, StartError> {
        self.turn().await;
        match self.reach(launch) {
            Err(_) if self.world.sabotage == Some(Sabotage::TakesSilenceForAbsence) => {
                self.world.model().launch_files.remove(id);
            }
            reached => reached?,
        }
        let found = self.read(id).filter(|_| self.world.sabotage != Some(Sabotage::AdoptsNothing));
        Ok(found.and_then(|process| self.instance(&self.world.model(), process.pid)))
    }

    async fn start(
        &self,
        id: &EntryId,
        launch: &Launch,
        vault: Arc<Vault>,
        _: bool,
    ) -> Result<Box<dyn Instance>, StartError> {
        let env = vault.reveal(&fields::of(&launch.program.env), |_| Some(Syntax::Plain));
        let token = env.map_err(StartError::Failed)?.get("TOKEN").cloned();
        self.reach(launch)?;
        let start = |model: &mut Model| {
            model.require(token.is_none_or(|it| it == SECRET), || {
                format!("{id} gets a wrong secret")
            });
            let is_predecessor = |it: &Process| launch.takes_over && it.entry.address == id.address;
            let mut others =
                model.processes.values().filter(|it| it.entry != *id && !is_predecessor(it));
            if let Some(port) =
                launch.port().filter(|_| others.any(|it| it.launch.listen == launch.listen))
            {
                return Err(StartError::PortTaken(port, "the port is in use".to_owned()));
            }
            if model.has_fault() {
                return Err(StartError::Failed("failed by the seed".to_owned()));
            }
            let pid = self.spawn(model, id, launch);
            if launch.container.is_some() && (model.engine_is_down || model.has_fault()) {
                return Err(StartError::Unknown("the engine's reply was lost".to_owned()));
            }
            Ok(self.instance(model, pid).unwrap())
        };
        self.effect("a start", start).await
    }

    async fn probe(
        &self,
        launch: &Launch,
        process: &ProcessId,
        _: &Vault,
    ) -> Result<Option<String>, Failure> {
        self.turn().await;
        let mut model = self.world.model();
        let now = model.now;
        let process = model.processes.get_mut(&process.pid).ok_or("not running".to_owned())?;
        let passes = launch.probe.is_none() || process.healthy_from.is_some_and(|from| now >= from);
        process.has_failed_check = !passes;
        model.has_been_healthy.extend(launch.listen.filter(|_| passes));
        if passes || self.world.sabotage == Some(Sabotage::PassesEveryCheck) {
            return Ok(None);
        }
        Err("connection refused".to_owned().into())
    }

    async fn remove(&self, id: &EntryId, launch: &Launch) -> Result<(), Failure> {
        self.reach(launch)?;
        if !self.dead.is_cancelled() {
            self.world.model().launch_files.remove(id);
        }
        Ok(())
    }
}

#[async_trait]
impl Instance for ModelInstance {
    fn id(&self) -> &ProcessId {
        &self.id
    }

    async fn exited(&self) {
        self.exited.cancelled().await;
    }

    async fn reap(self: Box<Self>) -> Exit {
        self.caller.turn().await;
        Exit { reason: "exited with status 1".to_owned(), output: String::new(), is_clean: false }
    }

    async fn stop(self: Box<Self>, launch: &Launch) -> Stopped {
        while self.caller.reach(launch).is_err() {
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
        let pid = self.id.pid;
        let signal = |model: &mut Model| {
            if model.processes.get(&pid).is_some_and(|it| !it.is_stopping) {
                invariants::check_stop(model, pid);
                model.processes.entry(pid).and_modify(|it| it.is_stopping = true);
                self.caller
                    .world
                    .later(model.millis(SLOWEST), move |it| it.exit(pid, "has stopped"));
            }
        };
        self.caller.effect("a stop signal", signal).await;
        self.exited.cancelled().await;
        Stopped { exit: "killed by signal 15".to_owned(), timed_out: false }
    }
}
