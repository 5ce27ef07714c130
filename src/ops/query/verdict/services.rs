//! Finds what is wrong with a service's instances, and whether a deploy is to blame.

use std::time::Duration;

use super::{Evidence, first_line};
use crate::{
    engine::resolve,
    kinds::{
        condition::Condition,
        placement,
        service::{Label, autoscale::Autoscale},
    },
    model::{Address, ProcessState, Record, Revision, Timestamp, text},
    monitor::{Cause, Level, Load, Remedy},
    ops::query::{
        history,
        instances::{self, InstanceView},
    },
    store::Stored,
};

/// Trouble that begins within this time of a deploy is taken to come from it.
const BLAMES_DEPLOY_FOR: Duration = Duration::from_mins(30);
/// How far apart the times in a record and in the operation that wrote it may be.
const SAME_OPERATION: Duration = Duration::from_secs(5);

/// An autoscaler's figure is missing for a moment whenever an instance or a balancer starts.
const MISSING_LOAD_FOR: Duration = Duration::from_mins(1);

pub(super) struct Service<'a> {
    evidence: Evidence<'a>,
    pub record: &'a Stored<Record>,
    pub instances: Vec<InstanceView>,
    pub desired: usize,
    pub ready: usize,
    /// What is wrong with it, without regard to its routes.
    pub cause: Option<Cause>,
    /// The same, worded to follow the name of a route.
    pub explanation: Option<String>,
}

impl<'a> Service<'a> {
    pub fn of(evidence: Evidence<'a>, record: &'a Stored<Record>) -> Self {
        let instances = instances::instances(evidence.state, &record.address);
        let (desired, ready) =
            (placement::due(evidence.state, record) as usize, instances::ready(&instances));
        let mut own =
            Self { evidence, record, instances, desired, ready, cause: None, explanation: None };
        if let Some(cause) = own.trouble() {
            let (name, what) = (record.address.name(), &cause.message);
            let is_named = what.starts_with(&format!("{name}["));
            let prefix = if is_named { String::new() } else { format!("{name}: ") };
            let message = format!("{prefix}{what}; {ready} of {desired} healthy");
            own.explanation = Some(what.clone());
            own.cause = Some(Cause { message, ..cause });
        }
        own
    }

    pub fn address_of(&self, instance: &InstanceView) -> Address {
        self.record.address.with_part(instance.index)
    }

    /// Returns the instances' names, such as `web[2] and web[3]`.
    pub fn names(&self, instances: &[&InstanceView]) -> String {
        let name = self.record.address.name();
        let mut names: Vec<_> =
            instances.iter().map(|it| format!("{name}[{}]", it.index)).collect();
        names.dedup();
        text::and_listed(names)
    }

    /// Whether its instances are being replaced.
    pub fn is_changing(&self) -> bool {
        let condition = self.evidence.condition(&self.record.address);
        matches!(condition, Condition::Changing(_) | Condition::Pending)
    }

    /// Returns a note such as ` (release 3, deployed 5m ago)` if the instances share a version.
    pub fn version_note(&self, instances: &[&InstanceView]) -> String {
        let note = |label: &Label| {
            format!(
                " ({}, deployed {} ago)",
                label.name(),
                text::age(self.evidence.now.since(label.at))
            )
        };
        shared_label(instances).map(note).unwrap_or_default()
    }

    /// Returns a cause that blames these instances. Its remedy is a rollback if their version was
    /// deployed shortly before the trouble with `address` began, and no older instance is to blame.
    pub fn blame(&self, mut cause: Cause, instances: &[&InstanceView]) -> Cause {
        let Evidence { report, now, .. } = self.evidence;
        let onset =
            cause.address.as_ref().and_then(|it| report.onsets.get(it)).copied().unwrap_or(now);
        cause.blames = instances.iter().map(|instance| self.address_of(instance)).collect();
        cause.blames.push(self.record.address.clone());
        let label = shared_label(instances)
            .filter(|label| label.has_previous && onset.since(label.at) < BLAMES_DEPLOY_FOR);
        let command = label.and_then(|label| self.rollback_of(label.revision, label.at));
        let rollback = label
            .zip(command)
            .map(|(it, command)| Remedy { label: format!("roll back {}", it.name()), command });
        Cause { remedy: rollback.or(cause.remedy), ..cause }
    }

    /// Returns the command that takes back the record's change with this revision and time, unless
    /// it has been taken back or later changes are in the way.
    fn rollback_of(&self, revision: Revision, at: Timestamp) -> Option<String> {
        let state = self.evidence.state;
        let is_since = |other: Timestamp| other + SAME_OPERATION >= at;
        if history::rollback_in_effect(state).is_some_and(|rollback| is_since(rollback.at)) {
            return None;
        }
        match state.last_apply.as_ref().filter(|it| is_since(it.at) && it.at <= at + SAME_OPERATION)
        {
            Some(deploy) => Some(format!("rollback --operation {}", deploy.operation.short())),
            None => (self.record.revision == revision)
                .then(|| format!("rollback {}", self.record.address)),
        }
    }

    fn trouble(&self) -> Option<Cause> {
        let (Evidence { state, now, .. }, address) = (self.evidence, &self.record.address);
        let those = |test: &dyn Fn(&InstanceView) -> bool| {
            Some(self.instances.iter().filter(|it| test(it)).collect::<Vec<_>>())
                .filter(|it| !it.is_empty())
        };
        let about =
            |instances: Vec<&InstanceView>, [one, several]: [&str; 2], why: Option<&String>| {
                let (names, first) = (self.names(&instances), self.address_of(instances[0]));
                let verb = if instances.len() == 1 { one } else { several };
                let why = why.map(|why| format!(": {}", first_line(why))).unwrap_or_default();
                let message = format!("{names} {verb}{why}{}", self.version_note(&instances));
                let cause = Cause::new(address, Level::Warning, message)
                    .with_remedy(format!("logs of {}", first.short()), format!("logs {first}"));
                Some(self.blame(cause, &instances))
            };
        let condition = self.evidence.condition(address);
        let unknown = self.instances.iter().find(|it| it.state == ProcessState::Unknown);
        if let Some(why) = unknown.and_then(|instance| instance.reason.as_ref()) {
            return Some(Cause::new(address, Level::Unknown, first_line(why)));
        }
        if let Some(all) = those(&|it| it.keeps_crashing(now)) {
            let why = all[0].last_exit.as_ref().or(all[0].reason.as_ref());
            return about(all, ["keeps crashing", "keep crashing"], why);
        }
        if let Some(all) = those(&|it| it.state == ProcessState::Unhealthy) {
            let why = all[0].reason.as_ref();
            return about(all, ["is unhealthy", "are unhealthy"], why);
        }
        let is_restarting = |it: &InstanceView| {
            it.state == ProcessState::Crashed
                || (it.state == ProcessState::Starting && it.restarts > 0)
        };
        if let Some(all) = those(&is_restarting) {
            let why = all[0].last_exit.as_ref().or(all[0].reason.as_ref());
            return about(all, ["is restarting", "are restarting"], why);
        }
        match condition {
            Condition::Failed(why) => Some(self.failure(&why)),
            Condition::Unknown(why) => Some(Cause::new(address, Level::Unknown, why)),
            Condition::Waiting(why) if self.ready == 0 && self.desired > 0 => {
                // While an apply runs, a new service waits for its turn.
                let is_new = !resolve::is_ready(state, address);
                Some(Cause::new(
                    address,
                    if is_new { Level::Starting } else { Level::Warning },
                    why,
                ))
            }
            _ if self.ready == 0 && self.desired > 0 => {
                Some(Cause::new(address, Level::Starting, "starting".to_owned()))
            }
            _ => self.missing_load(),
        }
    }

    fn missing_load(&self) -> Option<Cause> {
        let (Evidence { report, now, .. }, address) = (self.evidence, &self.record.address);
        let Load::Missing { why, since } = report.loads.get(address)? else { return None };
        let is_lasting =
            Autoscale::active(self.record).is_some() && now.since(*since) >= MISSING_LOAD_FOR;
        is_lasting.then(|| {
            Cause::new(address, Level::Warning, format!("its autoscaler holds the count: {why}"))
        })
    }

    /// Describes a failed rollout, and names the version that serves in its place.
    fn failure(&self, why: &str) -> Cause {
        let (record, address) = (self.record, &self.record.address);
        let healthy: Vec<_> =
            self.instances.iter().filter(|it| it.state == ProcessState::Healthy).collect();
        let serves = shared_label(&healthy).map(|label| format!("{} still serves, ", label.name()));
        let rollout = self.evidence.state.rollouts.get(address);
        let evidence = rollout.and_then(|it| it.failure()).filter(|it| it.fails_requests);
        let why = evidence
            .map_or_else(|| first_line(why), |it| format!("rollout stopped: {}", it.reason));
        let message = format!("{}{why}", serves.unwrap_or_default());
        let cause = Cause::new(address, Level::Warning, message);
        // The record may have been scaled since the deploy.
        match (self
            .rollback_of(record.revision, rollout.map_or(record.changed_at, |it| it.deployed)))
        .filter(|_| !healthy.is_empty() && record.serial > 1)
        {
            Some(command) => cause.with_remedy(format!("roll back {}", address.name()), command),
            None => {
                cause.with_remedy(format!("logs of {}", address.name()), format!("logs {address}"))
            }
        }
    }
}

fn shared_label<'a>(instances: &[&'a InstanceView]) -> Option<&'a Label> {
    let first = instances.first()?.label.as_ref()?;
    instances.iter().all(|it| it.version == instances[0].version).then_some(first)
}
