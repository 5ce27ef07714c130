//! A record's processes, as the agent last reported them.

use std::{collections::BTreeSet, ffi::OsStr, net::SocketAddr, process::Command, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    engine::resolve,
    kinds::{
        placement::{self, index_of},
        service::{self, Label},
    },
    model::{
        Address, Entry, Generation, Member, Place, ProcessId, ProcessState, SlowCrashes,
        StepStatus, Timestamp, fields, text,
    },
    monitor::{Subject, Traffic},
    ops::stack::{
        Stack,
        error::{Error, Result},
    },
    os,
    runtime::{
        container::one_off,
        container_spec::{RESOLVED_IMAGE, ResolvedImage},
    },
    secrets::Reader,
    store::{State, Stored, keys},
};

/// How long a process that crashed repeatedly must stay up to count as healthy.
pub const MIN_UPTIME_AFTER_CRASHES: Duration = Duration::from_secs(10);
/// The number of slow crashes from which an instance keeps crashing.
const SLOW_CRASH_LOOP: u32 = 3;

/// One instance, or one built-in balancer, as the agent last reported it.
#[derive(Clone, Debug, Serialize)]
pub struct InstanceView {
    pub index: u32,
    pub state: ProcessState,
    /// The name of the host or cluster that the instance is on.
    pub host: String,
    pub place: Place,
    /// The id of the allocation or pod.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// The name of its container.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub container: Option<String>,
    /// The tag and the id of the image that it runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_id: Option<String>,
    pub endpoint: Option<SocketAddr>,
    pub pid: Option<i32>,
    pub port: Option<u16>,
    pub restarts: u32,
    /// Why the instance is not healthy.
    pub reason: Option<String>,
    pub last_exit: Option<String>,
    pub next_try: Option<Timestamp>,
    /// The name of the version that it runs, such as `release 3`.
    pub version: Option<String>,
    pub started_at: Option<Timestamp>,
    /// Traffic, CPU and memory use are filled in only by `status`.
    pub traffic: Option<Traffic>,
    pub cpu_percent: Option<f64>,
    pub memory_bytes: Option<u64>,
    #[serde(skip)]
    pub generation: Generation,
    /// The id that its machine or cluster uses for it, such as a pid.
    #[serde(skip)]
    pub handle: Option<String>,
    #[serde(skip)]
    pub process: Option<ProcessId>,
    #[serde(skip)]
    pub label: Option<Label>,
    /// If it has crashed several times in a row: when it last became healthy, or stopped being so.
    #[serde(skip)]
    pub crashing_since: Option<Timestamp>,
    #[serde(skip)]
    pub slow_crashes: Option<SlowCrashes>,
}

impl InstanceView {
    /// Whether it has crashed several times in a row, and has not stayed up since.
    pub fn keeps_crashing(&self, now: Timestamp) -> bool {
        self.slow_crashes.is_some_and(|it| it.count >= SLOW_CRASH_LOOP && now < it.over_at)
            || self.crashing_since.is_some_and(|since| match self.state {
                ProcessState::Healthy => now.since(since) < MIN_UPTIME_AFTER_CRASHES,
                ProcessState::Starting | ProcessState::Unhealthy | ProcessState::Crashed => true,
                _ => false,
            })
    }

    /// Returns the key of its figures.
    pub fn subject(&self, service: &Address) -> Subject {
        Subject::copy(&service.with_part(self.index), self.generation)
    }

    /// Returns whether the instance is healthy but reports a warning.
    pub fn warns(&self) -> bool {
        self.state == ProcessState::Healthy && self.reason.is_some()
    }

    /// Describes the instance's current or last problem, and when it will be retried.
    pub fn remark(&self, now: Timestamp) -> Option<String> {
        let earlier = || self.last_exit.as_ref().map(|exit| format!("earlier: {exit}"));
        let next = self.next_try.map(|at| format!("; next try in {}", text::brief(at.since(now))));
        Some(self.reason.clone().or_else(earlier)? + &next.unwrap_or_default())
    }

    /// Checks the report against the running processes, because no agent may have been running to
    /// update it.
    pub fn confirmed(self) -> Self {
        match &self.process {
            // The process's children may outlive it, so it can still be stopping.
            Some(process) if self.place.is_local() && self.state == ProcessState::Stopping => {
                Self { pid: self.pid.filter(|_| os::process::is_alive(process)), ..self }
            }
            _ if self.state == ProcessState::Unknown => self,
            Some(process) if self.place.is_local() && !os::process::is_alive(process) => {
                let state = if self.state >= ProcessState::Draining {
                    ProcessState::Stopped
                } else {
                    ProcessState::Crashed
                };
                Self {
                    state,
                    pid: None,
                    handle: None,
                    reason: Some("not running".to_owned()),
                    ..self
                }
            }
            _ => self,
        }
    }
}

pub fn instances(state: &State, address: &Address) -> Vec<InstanceView> {
    let view = |entry: &Stored<Entry>| {
        let place = entry.place();
        let unreachable_message = placement::unreachable_reason(state, &place);
        let has_agent =
            unreachable_message.is_none() && (state.agent.is_some() || !place.is_local());
        let report = state.processes.get(&entry.id());
        let process = report.and_then(|report| report.process.clone());
        let state = match (report.map(|report| report.state), entry.status()) {
            _ if unreachable_message.is_some() => ProcessState::Unknown,
            (Some(late @ (ProcessState::Stopping | ProcessState::Stopped)), _) => late,
            (_, Some(StepStatus::Deleting)) => ProcessState::Draining,
            (None, _) | (Some(ProcessState::Healthy), Some(_)) => ProcessState::Starting,
            (Some(reported), _) => reported,
        };
        let label = Label::of(entry);
        let image = fields::get(&entry.inputs, &["version", RESOLVED_IMAGE]);
        let image = image.and_then(|it| ResolvedImage::deserialize(it).ok());
        let (image, image_id) = image.map(|it| (it.name, it.id)).unzip();
        InstanceView {
            index: entry.address.index().unwrap_or(0),
            version: label.as_ref().map(Label::name),
            label,
            started_at: report.filter(|_| process.is_some()).and_then(|report| report.started),
            crashing_since: report.filter(|report| report.crashes > 1).map(|report| report.since),
            slow_crashes: report.and_then(|report| report.slow_crashes),
            traffic: None,
            state,
            host: place.address().name().to_owned(),
            place,
            id: None,
            container: report.and_then(|report| report.container.clone()),
            image,
            image_id,
            endpoint: service::endpoint_of(entry),
            pid: process.as_ref().map(|process| process.pid),
            port: report.and_then(|report| report.port),
            restarts: report.map_or(0, |report| report.restarts),
            reason: unreachable_message.or_else(|| report?.reason.clone()),
            last_exit: report.and_then(|report| report.last_exit.clone()),
            next_try: report.and_then(|report| report.next_try).filter(|_| has_agent),
            cpu_percent: None,
            memory_bytes: None,
            generation: entry.generation,
            handle: process.as_ref().map(|process| process.pid.to_string()),
            process,
        }
    };
    let (placements, own): (Vec<_>, Vec<_>) =
        state.family(address).filter(|entry| !entry.group).partition(|it| it.place().is_cluster());
    let mut all: Vec<_> = own.into_iter().map(view).collect();
    let clusters: BTreeSet<_> = placements.iter().map(|placement| placement.place()).collect();
    all.extend(clusters.iter().flat_map(|place| in_cluster(state, address, place)));
    all.sort_by_key(|instance| instance.index);
    all
}

fn in_cluster(state: &State, service: &Address, place: &Place) -> Vec<InstanceView> {
    let Some(cluster_report) = state.cluster_reports.get(&place.placement_of(service)) else {
        return Vec::new();
    };
    let unreachable_message = placement::unreachable_reason(state, place);
    let doubt = unreachable_message.or(cluster_report.error.clone());
    // A cluster does not say which version an instance runs, so it is known only between rollouts.
    let record = state.records.get(service).filter(|_| resolve::is_ready(state, service));
    let label = record.map(|record| Label::new(record, record.serial > 1, None));
    let view = |member: &Member| InstanceView {
        version: label.as_ref().map(Label::name),
        label: label.clone(),
        started_at: None,
        crashing_since: None,
        slow_crashes: None,
        traffic: None,
        index: index_of(state, service, place, member),
        state: if doubt.is_some() { ProcessState::Unknown } else { member.state },
        host: place.address().name().to_owned(),
        place: place.clone(),
        id: Some(member.id.clone()),
        container: None,
        image: None,
        image_id: None,
        endpoint: member.endpoint,
        pid: None,
        port: member.endpoint.map(|endpoint| endpoint.port()),
        restarts: member.restarts,
        reason: doubt.clone().or(member.reason.clone()),
        last_exit: None,
        next_try: None,
        cpu_percent: None,
        memory_bytes: None,
        generation: 0,
        handle: Some(member.handle()),
        process: None,
    };
    cluster_report.members.iter().map(view).collect()
}

/// Counts the indices that have a healthy instance. During a rollout an index may have two.
pub fn ready(instances: &[InstanceView]) -> usize {
    let healthy = instances.iter().filter(|instance| instance.state == ProcessState::Healthy);
    healthy.map(|instance| instance.index).collect::<BTreeSet<_>>().len()
}

/// Returns the command that opens a shell in an instance's container, or else runs `shell` with the
/// instance's working directory, environment and user.
pub async fn shell(stack: &Stack, instance: &Address, shell: &OsStr) -> Result<Command> {
    let state = State::load(&*stack.store, &keys::about(instance)).await?;
    let entry = (state.entry(instance).filter(|entry| stack.here.serves(&entry.place())))
        .ok_or_else(|| Error::Missing(format!("there is no {instance} on this machine")))?;
    let (inputs, index): (service::Instance, _) =
        (fields::parse(&entry.inputs).ok().zip(instance.index()))
            .ok_or_else(|| Error::Missing(format!("there is no {instance}")))?;
    let folder = &stack.folder;
    if inputs.version.image().is_some() {
        let program = one_off::shell(folder, &entry.id());
        return program.and_then(|it| it.interactive(folder)).map_err(Error::Failed);
    }
    let vault = stack.vault(Reader::Agent).await?.with_applied_values(&entry.inputs);
    let launch = inputs.launch(index).prepared(folder, &vault);
    launch.and_then(|it| it.program.beside(folder, shell)).map_err(Error::Failed)
}
