//! A record's processes, as the agent last reported them.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{Error, Result, Stack, secrets::Sealer};
use crate::{
    model::{
        Address, Entry, Generation, ProcessId, ProcessState, StepStatus, Timestamp, fields, text,
    },
    os::{self, launch::Program},
    providers::service,
    secrets::Reader,
    store::{State, Stored, keys},
};

/// One instance, or one built-in balancer, as the agent last reported it.
#[derive(Clone, Debug, Serialize)]
pub struct InstanceView {
    pub index: u32,
    pub state: ProcessState,
    pub host: &'static str,
    pub pid: Option<i32>,
    pub port: Option<u16>,
    pub restarts: u32,
    /// Why it is not healthy.
    pub reason: Option<String>,
    pub last_exit: Option<String>,
    pub next_try: Option<Timestamp>,
    /// These two are measured by `status` alone.
    pub cpu_percent: Option<f64>,
    pub memory_bytes: Option<u64>,
    #[serde(skip)]
    pub generation: Generation,
    #[serde(skip)]
    pub(super) process: Option<ProcessId>,
}

impl InstanceView {
    /// What ails it, or last did, and when it is tried again.
    pub fn remark(&self, now: Timestamp) -> Option<String> {
        let earlier = || self.last_exit.as_ref().map(|exit| format!("earlier: {exit}"));
        let next = self.next_try.map(|at| format!("; next try in {}", text::brief(at.since(now))));
        Some(self.reason.clone().or_else(earlier)? + &next.unwrap_or_default())
    }

    /// Holds the report against the machine, since no agent may have been there to keep it true.
    pub(super) fn confirmed(self) -> Self {
        match &self.process {
            Some(process) if !os::process::is_alive(process) => {
                let state = if self.state >= ProcessState::Draining {
                    ProcessState::Stopped
                } else {
                    ProcessState::Crashed
                };
                Self { state, pid: None, reason: Some("it is not running".to_owned()), ..self }
            }
            _ => self,
        }
    }
}

pub fn instances(state: &State, address: &Address) -> Vec<InstanceView> {
    let has_agent = state.agent.is_some();
    let view = |entry: &Stored<Entry>| {
        let report = state.processes.get(&entry.id());
        let process = report.and_then(|report| report.process.clone());
        let state = match (report.map(|report| report.state), entry.status()) {
            (Some(late @ (ProcessState::Stopping | ProcessState::Stopped)), _) => late,
            (_, Some(StepStatus::Deleting)) => ProcessState::Draining,
            (None, _) | (Some(ProcessState::Healthy), Some(_)) => ProcessState::Starting,
            (Some(reported), _) => reported,
        };
        InstanceView {
            index: entry.address.index().unwrap_or(0),
            state,
            host: "local",
            pid: process.as_ref().map(|process| process.pid),
            port: report.and_then(|report| report.port),
            restarts: report.map_or(0, |report| report.restarts),
            reason: report.and_then(|report| report.reason.clone()),
            last_exit: report.and_then(|report| report.last_exit.clone()),
            next_try: report.and_then(|report| report.next_try).filter(|_| has_agent),
            cpu_percent: None,
            memory_bytes: None,
            generation: entry.generation,
            process,
        }
    };
    state.family(address).filter(|entry| !entry.group).map(view).collect()
}

/// How many indices have a healthy instance. During a rollout one may have two.
pub fn ready(instances: &[InstanceView]) -> usize {
    let healthy = instances.iter().filter(|instance| instance.state == ProcessState::Healthy);
    healthy.map(|instance| instance.index).collect::<BTreeSet<_>>().len()
}

/// The folder, variables and user of an instance, with the secrets' values. They may not be stored.
pub async fn surroundings(stack: &Stack, instance: &Address) -> Result<Program> {
    let state = State::load(&*stack.store, &keys::about(instance)).await?;
    let inputs = state.entry(instance).and_then(|entry| fields::parse(&entry.inputs).ok());
    let (inputs, index): (service::Instance, _) = (inputs.zip(instance.index()))
        .ok_or_else(|| Error::Missing(format!("there is no {instance}")))?;
    let vault = Sealer::reading_as(Reader::Agent, stack, []).await?.vault;
    Ok(inputs.launch(index).prepared(&stack.folder, &vault).map_err(Error::Failed)?.program)
}
