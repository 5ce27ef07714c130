//! One version of a service.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::Label;
use crate::{
    model::{Fields, Hash, Record, Span, fields, rollout::VersionId},
    os::{Folder, account::Account},
    runtime::{
        container_spec::{ImageCheck, MountSource, ResolvedImage, UNRESOLVED, is_container},
        process::EnvFile,
        spec::{Fingerprinted, Health, Port, RESTARTS, Rollout},
    },
};

/// How long a new version without a health check must stay running, unless its spec sets
/// `min_healthy`.
const MIN_ALIVE: Duration = Duration::from_secs(1);

/// How long one instance of a new version must stay healthy before the version counts as good: with
/// a health check, and without one.
const CHECKED_TRIAL: Duration = Duration::from_secs(3);
const UNCHECKED_TRIAL: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    #[serde(flatten)]
    pub fixed: Fingerprinted,
    #[serde(default)]
    pub health: Health,
    pub stop_signal: Option<String>,
    pub stop_timeout: Option<Span>,
    pub log_limit: Option<String>,
    #[serde(default)]
    pub rollout: Rollout,
    #[serde(default)]
    pub restarts: Restarts,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub label: Option<Label>,
    #[serde(flatten)]
    pub reloading: Reloading,
}

/// What makes a running instance get a signal when it changes, and that signal.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reloading {
    /// The digest of each record in `reload_on`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub reload_on: BTreeMap<String, String>,
    /// The counter that `reload` increments.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reloads: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reload_signal: Option<String>,
}

impl Reloading {
    pub fn signal(&self) -> &str {
        self.reload_signal.as_deref().unwrap_or("HUP")
    }

    /// Returns a value that changes whenever a reload is due. `None` if nothing asks for one.
    pub fn token(&self) -> Option<Hash> {
        let Self { reload_on, reloads, .. } = self;
        (!reload_on.is_empty() || reloads.is_some())
            .then(|| Hash::of_fields(&fields::of(&json!({ "on": reload_on, "count": reloads }))))
    }
}

/// The counter that `restart` increments: its value at the last restart of all instances, and at
/// each later restart of a single one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Restarts {
    pub(super) all: u64,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    one: BTreeMap<String, u64>,
}

impl Restarts {
    pub fn of(record: &Record) -> Self {
        Self::deserialize(&record.extra[RESTARTS]).unwrap_or_default()
    }

    pub(super) fn at(&self, index: u32) -> u64 {
        self.one.get(&index.to_string()).copied().unwrap_or(self.all)
    }

    /// Whether the instance at `index`, which has the counter `running`, needs no restart.
    pub fn is_met_by(&self, index: u32, running: &Self) -> bool {
        self.at(index) == running.all
    }

    /// Sets the counter for `index` to that of `running`, so that the running instance is not
    /// restarted.
    pub fn accept(&mut self, index: u32, running: &Self) {
        if self.at(index) != running.all {
            self.one.insert(index.to_string(), running.all);
        }
    }

    pub fn raise(&mut self, index: Option<u32>) {
        let next = self.one.values().fold(self.all, |highest, &one| highest.max(one)) + 1;
        match index {
            Some(index) => drop(self.one.insert(index.to_string(), next)),
            None => *self = Self { all: next, one: BTreeMap::new() },
        }
    }
}

impl Version {
    /// Reads the inputs of a service that runs on a machine. Fails if they have nothing to run, as
    /// before the first apply, or if they would run a container's command on the machine itself.
    pub fn of(inputs: &Fields) -> Result<Self, String> {
        let version: Self = fields::parse(inputs)?;
        if version.image().is_none() && (is_container(inputs) || version.fixed.command.is_none()) {
            return Err(UNRESOLVED.to_owned());
        }
        Ok(version)
    }

    /// Returns a hash of everything that rolls an instance when it changes. Unset fields are
    /// omitted, so a field added by a later trueup does not change it.
    pub fn fingerprint(&self) -> Hash {
        Hash::of_fields(&fields::of(&json!({ "fixed": self.fixed, "restarts": self.restarts })))
    }

    /// Returns a hash of everything that affects whether a rollout succeeds.
    pub fn attempt(&self) -> Hash {
        let rollout_inputs = json!({ "version": self.fingerprint(), "health": self.health, "rollout": self.rollout });
        Hash::of_fields(&fields::of(&rollout_inputs))
    }

    /// Like [`Self::attempt`], but the same on every host and after every restart.
    pub fn settings(&self) -> Hash {
        Self { restarts: Restarts::default(), ..self.portable() }.attempt()
    }

    /// Returns this version without what differs from host to host.
    fn portable(&self) -> Self {
        Self { fixed: Fingerprinted { address: None, ..self.fixed.clone() }, ..self.clone() }
    }

    pub fn id(&self) -> VersionId {
        let launch = Hash::of_fields(&fields::of(&self.portable().fixed));
        VersionId { launch, restarts: self.restarts.all }
    }

    /// Returns whether an instance that runs this version has all that a rollout of `id` brings.
    pub fn has(&self, id: &VersionId) -> bool {
        self.restarts.all >= id.restarts && self.id().launch == id.launch
    }

    /// Returns this version as the instance at `index` runs it.
    pub fn at(&self, index: u32) -> Self {
        let restarts = Restarts { all: self.restarts.at(index), one: BTreeMap::new() };
        Self { restarts, ..self.clone() }
    }

    /// Checks for problems that would prevent every instance from starting, before any old one is
    /// stopped.
    pub fn preflight(&self, folder: &Folder) -> Result<(), String> {
        if self.image().is_none() {
            self.fixed.user.iter().try_for_each(|user| Account::find(user).map(drop))?;
            self.fixed.limits.parsed().check()?;
        }
        self.env_file().iter().try_for_each(|file| file.content(folder).map(drop))
    }

    /// Returns the image, if the instances are containers.
    pub fn image(&self) -> Option<&ResolvedImage> {
        self.fixed.container.resolved_image.as_ref()
    }

    /// Returns the image's own health check, if the spec chooses none.
    pub(super) fn image_check(&self) -> Option<&ImageCheck> {
        self.image()?.health.as_ref().filter(|_| self.health.is_same_check(&Health::default()))
    }

    pub(super) fn env_file(&self) -> Option<EnvFile> {
        Some(EnvFile {
            path: self.fixed.env_file.clone()?,
            digest: self.fixed.env_file_digest.clone(),
        })
    }

    /// Returns how long after a start failed checks are ignored.
    pub(super) fn grace(&self) -> Duration {
        self.health.grace.unwrap_or(self.rollout.timeout).0
    }

    /// Returns how long a new instance may take to become healthy.
    pub fn start_timeout(&self) -> Duration {
        self.rollout.timeout.0.max(self.grace())
    }

    /// Returns how long each instance of a new version must stay healthy.
    pub fn min_healthy(&self) -> Duration {
        let unset = if self.is_probed() { Duration::ZERO } else { MIN_ALIVE };
        self.rollout.min_healthy.map_or(unset, |span| span.0)
    }

    /// Returns how long the version's first instance must stay healthy. Zero if `min_healthy` is
    /// set, which applies instead.
    pub fn trial(&self) -> Duration {
        match self.rollout.min_healthy {
            Some(_) => Duration::ZERO,
            None if self.is_probed() => CHECKED_TRIAL,
            None => UNCHECKED_TRIAL,
        }
    }

    /// Returns whether the old instance stops before the new one starts. A process's fixed
    /// `health.port` forces this, or the old instance would answer the new one's check.
    pub fn stops_first(&self) -> bool {
        let is_on_machine =
            self.image().is_none() || self.fixed.container.settings().network.is_some();
        self.rollout.stop_first
            || (self.health.port.is_some() && is_on_machine)
            || !self.fixed.container.publish.is_empty()
            || self.exclusive_mount().is_some()
    }

    /// Returns the path of a mount that a container must not have together with its successor. A
    /// canary says that two versions can share a folder of the machine, but not a volume.
    pub fn exclusive_mount(&self) -> Option<String> {
        let has_canary = self.rollout.canary().is_some();
        let mut mounts = self.fixed.container.exclusive_mounts();
        Some(mounts.find(|it| !(has_canary && matches!(it.source, MountSource::Path(_))))?.target)
    }

    /// Returns why the version cannot have its canary because of a mount.
    pub fn canary_conflict(&self) -> Option<String> {
        let target = self.rollout.canary().and(self.exclusive_mount())?;
        Some(format!(
            "has a `canary`, which would write to {target} together with the old instance; if that is safe, give that volume the option `concurrent`"
        ))
    }

    /// Returns the IP address at which the instances are reached.
    pub fn ip(&self) -> IpAddr {
        self.fixed.address.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    /// Returns the port of the instance at `index`, unless it is chosen at start.
    pub fn fixed_port(&self, index: u32) -> Option<u16> {
        let Some(Port::From(first)) = self.fixed.port else { return None };
        u16::try_from(u32::from(first) + index).ok()
    }

    pub fn has_port(&self) -> bool {
        self.fixed.port.is_some() || self.fixed.container.port.is_some()
    }

    /// Returns whether instances have a health check beyond being alive.
    pub(super) fn is_probed(&self) -> bool {
        self.health.command.is_some()
            || self.image_check().is_some()
            || ((self.has_port() || self.health.port.is_some())
                && (self.health.http.is_some() || self.health.tcp != Some(false)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// If one of these changed, an upgrade would restart every instance or retry a failed rollout.
    #[test]
    fn fingerprints_are_the_same_in_every_release() {
        let inputs = json!({
            "command": "serve", "dir": "app", "user": "www", "port": "auto", "env": { "B": "2", "A": "1" },
            "env_file": "web.env", "env_file_digest": "abc", "address": "10.0.0.1",
            "health": { "http": "/up" }, "rollout": { "batch": 2 }, "restarts": { "all": 1, "one": { "3": 2 } },
        });
        let version: Version = serde_json::from_value(inputs).unwrap();
        assert_eq!(
            version.fingerprint().to_string(),
            "053c504cb7b30635a0a135e8f3aa2ac54ce69bc428d4d4f54951c00bc2195404"
        );
        assert_eq!(
            version.attempt().to_string(),
            "bf11276ef3f1093c39c84d7a6d1bbe4fde33665c13f105e135f4efa9a2f816c2"
        );
    }
}
