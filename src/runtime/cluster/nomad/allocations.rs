//! Converts a task group's allocations to instances.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use futures_util::{StreamExt, stream};
use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::{api::Api, job};
use crate::{
    model::{Member, ProcessState},
    runtime::cluster::Assignment,
};

/// The maximum number of concurrent requests for allocation checks.
const MAX_CONCURRENT: usize = 8;
/// The timeout for a node to report its checks, so that a hung node cannot occupy all of the
/// cluster's request slots.
const NODE_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Allocation {
    #[serde(rename = "ID")]
    id: String,
    /// For example `job.group[3]`.
    name: String,
    task_group: String,
    job_version: u64,
    create_index: u64,
    desired_status: String,
    client_status: String,
    #[serde(default)]
    deployment_status: Value,
    #[serde(default)]
    allocated_resources: Value,
    task_states: Option<BTreeMap<String, Task>>,
    #[serde(default, rename = "NextAllocation")]
    successor: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Task {
    state: String,
    restarts: u32,
    events: Option<Vec<Value>>,
}

pub struct Seen {
    pub members: Vec<Member>,
    /// Whether every live allocation runs the job's current version.
    pub are_current: bool,
}

pub fn is_active(deployment: &Value) -> bool {
    let ended = ["successful", "failed", "cancelled"];
    deployment["Status"].as_str().is_some_and(|status| !ended.contains(&status))
}

async fn list(api: &Api, job: &str) -> Result<Vec<Allocation>, String> {
    let filter = format!("JobID == {}", Value::from(job));
    Ok(api.get(&["allocations"], &[("resources", "true"), ("filter", &filter)]).await?.0)
}

pub async fn any_alive(api: &Api, job: &str, group: Option<&Value>) -> Result<bool, String> {
    let is_meant = |it: &&Allocation| group.is_none_or(|group| *group == it.task_group);
    Ok(list(api, job).await?.iter().filter(is_meant).any(Allocation::is_alive))
}

/// Returns whether any live allocation that should keep running has this job version or an earlier
/// one.
pub async fn any_up_to(api: &Api, job: &str, version: u64) -> Result<bool, String> {
    let all = list(api, job).await?;
    Ok(all.iter().any(|it| it.is_alive() && it.is_wanted() && it.job_version <= version))
}

pub async fn read(
    api: &Api,
    assignment: &Assignment,
    (job, group): (&Value, &Value),
    deployment: &Value,
) -> Result<Seen, String> {
    let mut all = list(api, &assignment.name).await?;
    let born = job["CreateIndex"].as_u64().unwrap_or(0);
    all.retain(|it| {
        let awaits_replacement =
            it.is_wanted() && it.successor.is_empty() && it.create_index >= born;
        group["Name"] == it.task_group && (it.is_alive() || awaits_replacement)
    });
    all.sort_by_key(|it| (it.rank(), it.create_index));
    let are_current = all.iter().all(|it| !it.is_alive() || job["Version"] == it.job_version);
    let has_checks = job::has_checks(group);
    let label = assignment.port.and(job::port_label(group, assignment)).map(|it| it.best);
    let member = |allocation: Allocation| async move {
        let is_up = allocation.is_wanted() && allocation.client_status == "running";
        let is_current = job["Version"] == allocation.job_version;
        let checks =
            if has_checks && is_up { checks(api, &allocation.id, is_current).await } else { None };
        let (state, reason) = allocation.state_and_reason(checks, deployment);
        Member {
            rank: allocation.rank(),
            state,
            endpoint: label.and_then(|label| allocation.endpoint(label)),
            restarts: allocation.tasks().map(|task| task.restarts).sum(),
            reason,
            id: allocation.id,
        }
    };
    let members = stream::iter(all).map(member).buffered(MAX_CONCURRENT).collect().await;
    Ok(Seen { members, are_current })
}

/// Returns whether all of an allocation's checks pass. Returns `None` if its node cannot be
/// queried, or if it runs an earlier job version that had no checks.
async fn checks(api: &Api, id: &str, is_current: bool) -> Option<Result<(), String>> {
    let path = ["client", "allocation", id, "checks"];
    let request = api.request(Method::GET, &path, &[]).timeout(NODE_TIMEOUT);
    let (all, _) = api.fetch::<Option<BTreeMap<String, Value>>>(request).await.ok()?;
    let all = all.unwrap_or_default();
    Some(match all.values().find(|check| check["Status"] != "success") {
        Some(check) => Err(check["Output"].as_str().unwrap_or_default().trim().to_owned()),
        None if all.is_empty() && !is_current => return None,
        None if all.is_empty() => Err("health checks have not run yet".to_owned()),
        None => Ok(()),
    })
}

impl Allocation {
    fn is_alive(&self) -> bool {
        ["pending", "running", "unknown"].contains(&&*self.client_status)
    }

    fn is_wanted(&self) -> bool {
        self.desired_status == "run"
    }

    fn tasks(&self) -> impl Iterator<Item = &Task> {
        self.task_states.iter().flat_map(BTreeMap::values)
    }

    fn rank(&self) -> u32 {
        let digits = self.name.rsplit_once('[').map(|(_, rest)| rest.trim_end_matches(']'));
        digits.and_then(|digits| digits.parse().ok()).unwrap_or(0)
    }

    /// Returns the endpoint of the labelled port. A sole port matches any label, because an older
    /// job version may have named it differently.
    fn endpoint(&self, label: &str) -> Option<std::net::SocketAddr> {
        let ports = self.allocated_resources["Shared"]["Ports"].as_array()?;
        let port = ports.iter().find(|port| port["Label"] == label || ports.len() == 1)?;
        let ip: IpAddr = port["HostIP"].as_str()?.parse().ok()?;
        Some((ip, u16::try_from(port["Value"].as_u64()?).ok()?).into())
    }

    /// Returns the most recent task failure message.
    fn last_failure(&self) -> Option<String> {
        let bad = ["Terminated", "Driver Failure", "Setup Failure", "Failed Validation"];
        let events = self.tasks().flat_map(|task| task.events.iter().flatten());
        let event = events.filter(|it| bad.iter().any(|bad| it["Type"] == *bad)).last()?;
        event["DisplayMessage"].as_str().map(str::to_owned)
    }

    fn state_and_reason(
        &self,
        checks: Option<Result<(), String>>,
        deployment: &Value,
    ) -> (ProcessState, Option<String>) {
        let is_restarting = self.tasks().any(|task| task.state == "pending" && task.restarts > 0);
        let verdict = self.deployment_status["Healthy"].as_bool();
        // Scaling clears the health verdict of long-running allocations, so only those created by
        // the active deployment count as starting.
        let is_on_trial = verdict.is_none()
            && is_active(deployment)
            && deployment["CreateIndex"].as_u64() <= Some(self.create_index);
        match (&*self.client_status, checks) {
            _ if !self.is_wanted() => (ProcessState::Draining, None),
            ("unknown", _) => (ProcessState::Unknown, Some("node is unreachable".into())),
            _ if is_restarting || !self.is_alive() => (ProcessState::Crashed, self.last_failure()),
            ("pending", _) => (ProcessState::Starting, self.last_failure()),
            (_, Some(Err(why))) if is_on_trial => (ProcessState::Starting, Some(why)),
            (_, Some(Err(why))) => (ProcessState::Unhealthy, Some(why)),
            (_, None) if is_on_trial => (ProcessState::Starting, None),
            (_, None) if verdict == Some(false) => (ProcessState::Unhealthy, self.last_failure()),
            _ => (ProcessState::Healthy, None),
        }
    }
}
