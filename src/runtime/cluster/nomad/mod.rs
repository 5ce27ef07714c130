//! Nomad runtime, using the HTTP API. Each service is one task group of a job.

mod allocations;
mod api;
mod desired;
mod job;
mod job_watch;
mod network;
mod variables;

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{StreamExt, future::try_join_all, stream};
use reqwest::Method;
use serde_json::{Value, json};

pub use self::api::{Spec, base};
use self::{
    api::{Api, ApiError},
    desired::Desired,
    job::edit_list,
    job_watch::JobWatch,
};
use super::{
    Assignment, ClusterRuntime, Observed, Output, Owner, POLL_INTERVAL, Running, RuntimeError,
    Workload, items,
};
use crate::{
    model::{Member, ProcessState, text::root_cause},
    os::Folder,
    secrets::dotenv::Variables,
};

/// The polling interval while an allocation's checks have not passed yet. No blocking query covers
/// checks.
const FAST_POLL_INTERVAL: Duration = Duration::from_millis(300);
/// How long to wait for the scheduler to update allocations in place.
const IN_PLACE_UPDATE_TIMEOUT: Duration = Duration::from_secs(3);
/// The assumed length of a log line, because Nomad's log offsets are in bytes.
const BYTES_PER_LINE: usize = 512;

pub struct Nomad {
    api: Arc<Api>,
    /// Started the first time a caller waits for a change.
    job_watch: OnceLock<JobWatch>,
    driver: Option<String>,
}

impl From<ApiError> for RuntimeError {
    fn from(error: ApiError) -> Self {
        match error.to_string() {
            _ if matches!(error, ApiError::Conflict) => Self::Conflict,
            why if why.contains("Enforcing job modify index") => Self::Conflict,
            why if why.contains("active deployment") => Self::Busy(why),
            why => Self::Failed(why),
        }
    }
}

impl Nomad {
    pub fn new(folder: &Folder, spec: Spec) -> Result<Self, String> {
        let driver = spec.driver.clone();
        Ok(Self { api: Arc::new(Api::new(folder, spec)?), job_watch: OnceLock::new(), driver })
    }

    /// Waits until the job, or one `group` of it, has no live allocations.
    async fn until_gone(
        &self,
        assignment: &Assignment,
        group: Option<&Value>,
    ) -> Result<(), String> {
        while allocations::any_alive(&self.api, &assignment.name, group).await? {
            tokio::time::sleep(FAST_POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn register(&self, job: Value, sets_count: bool) -> Result<(), RuntimeError> {
        let index = job["JobModifyIndex"].as_u64().unwrap_or(0);
        let order = json!({ "Job": job, "EnforceIndex": true, "JobModifyIndex": index, "PreserveCounts": !sets_count });
        Ok(self.api.write(Method::POST, (&["jobs"], &[]), Some(&order)).await?)
    }
}

#[async_trait]
impl ClusterRuntime for Nomad {
    fn noun(&self) -> &'static str {
        "job"
    }

    async fn list(&self) -> Result<Vec<Running>, String> {
        let (jobs, _): (Vec<Value>, _) = self.api.get(&["jobs"], &[]).await?;
        let services = jobs.iter().filter(|job| job["Type"] == "service" && job["Stop"] != true);
        let whole = |id| async move { self.api.get::<Value>(&["job", id], &[]).await };
        let asked: Vec<_> = services.filter_map(|job| job["ID"].as_str()).map(whole).collect();
        Ok(try_join_all(asked).await?.iter().flat_map(|(job, _)| job::running(job)).collect())
    }

    async fn read(&self, assignment: &Assignment) -> Result<Option<Observed>, String> {
        let name = &assignment.name;
        let cursor = self.job_watch.get().map(|job_watch| job_watch.mark(name)).unwrap_or_default();
        let job: Value = match self.api.get(&["job", name], &[]).await {
            Err(ApiError::Missing(_)) => return Ok(None),
            read => read?.0,
        };
        let group = job::group(&job, assignment)?;
        let (deployment, _): (Value, _) = self.api.get(&["job", name, "deployment"], &[]).await?;
        let seen = allocations::read(&self.api, assignment, (&job, group), &deployment).await?;
        let is_current = deployment["JobVersion"] == job["Version"];
        let is_stopped = job["Stop"] == true;
        let mark = |name| job::mark(&job, group, name).map(str::to_owned);
        Ok(Some(Observed {
            count: if is_stopped { 0 } else { job::count(group) },
            owner: mark(job::OWNER).and_then(|text| Owner::parse(&text)),
            version: mark(job::VERSION).filter(|_| !is_stopped),
            is_rolled_out: seen.are_current && !allocations::is_active(&deployment),
            failure: (deployment["StatusDescription"].as_str())
                .filter(|_| is_current && deployment["Status"] == "failed")
                .map(str::to_owned),
            members: seen.members,
            cursor,
            object: job,
        }))
    }

    async fn changed(&self, assignment: &Assignment, found: &Observed) {
        let is_settled = found.is_rolled_out
            && found.members.iter().all(|member| member.state == ProcessState::Healthy);
        let limit = if is_settled { POLL_INTERVAL } else { FAST_POLL_INTERVAL };
        let job_watch = self.job_watch.get_or_init(|| JobWatch::follow(self.api.clone()));
        tokio::select! {
            () = job_watch.after(&assignment.name, &found.cursor) => {}
            () = tokio::time::sleep(limit) => {}
        }
    }

    async fn apply(
        &self,
        assignment: &Assignment,
        workload: &Workload,
        found: Option<&Observed>,
        sets_count: bool,
    ) -> Result<(), RuntimeError> {
        let old = found.map(|found| &found.object);
        let Desired { job, path, secret } =
            Desired::new(old, assignment, workload, self.driver.as_deref(), sets_count)?;
        // An allocation stops with the settings of its own job version, so add the shutdown delay
        // first. Nomad applies that change in place.
        if let Some(delayed) = old.and_then(|old| desired::with_shutdown_delay(old, assignment)) {
            let version = delayed["Version"].as_u64().unwrap_or(0);
            self.register(delayed, false).await?;
            let updated = async {
                while allocations::any_up_to(&self.api, &assignment.name, version).await == Ok(true)
                {
                    tokio::time::sleep(FAST_POLL_INTERVAL).await;
                }
            };
            let _ = tokio::time::timeout(IN_PLACE_UPDATE_TIMEOUT, updated).await;
            return Err(RuntimeError::Conflict);
        }
        let kept = match found {
            Some(_) => variables::versions_in_use(&self.api, assignment).await?,
            None => Vec::new(),
        };
        variables::write(&self.api, &path, assignment, &secret, &kept).await?;
        self.register(job, sets_count).await
    }

    async fn scale(&self, assignment: &Assignment, found: &Observed) -> Result<(), RuntimeError> {
        let (job, name) = (&found.object, &assignment.name);
        if job["Stop"] == true {
            return Err(format!("the job {name} is stopped; start it in Nomad").into());
        }
        let group = &job::group(job, assignment)?["Name"];
        let order = json!({
            "Count": assignment.instances,
            "Target": { "Group": group },
            "Message": "scaled by trueup",
            "EnforceIndex": true,
            "JobModifyIndex": job["JobModifyIndex"],
        });
        let scaled =
            self.api.write(Method::POST, (&["job", name, "scale"], &[]), Some(&order)).await;
        match scaled.map_err(RuntimeError::from) {
            // trueup's own job need not wait for its active deployment: registering the job
            // supersedes it.
            Err(RuntimeError::Busy(_)) if assignment.workload.is_some() => {
                self.register(job::with_count(job, group, assignment.instances), true).await
            }
            other => other,
        }
    }

    async fn remove(
        &self,
        assignment: &Assignment,
        found: Option<&Observed>,
    ) -> Result<(), RuntimeError> {
        let secrets = variables::path(assignment, found.map_or(&Value::Null, |it| &it.object));
        let none = Variables::new();
        let remove_secrets = variables::write(&self.api, &secrets, assignment, &none, &[]);
        let Some(found) = found else { return Ok(remove_secrets.await?) };
        let (job, group) = (&found.object, &job::group(&found.object, assignment)?["Name"]);
        if job::has_several_groups(job) && job["Meta"][job::OWNER].is_null() {
            // Only this group was adopted, so keep the rest of the job.
            let mut rest = job.clone();
            edit_list(&mut rest["TaskGroups"], |all| all.retain(|it| it["Name"] != *group));
            self.register(rest, false).await?;
            self.until_gone(assignment, Some(group)).await?;
            return Ok(remove_secrets.await?);
        }
        let path = ["job", &assignment.name];
        // Stop the job and wait before purging: a purge also removes the allocation records that
        // show when they have exited.
        if found.object["Stop"] != true {
            let mut stopped = found.object.clone();
            stopped["Stop"] = true.into();
            self.register(stopped, false).await?;
        }
        self.until_gone(assignment, None).await?;
        // A purge cannot be made conditional on an index, so check again just before it.
        let (now, _) = self.api.get::<Value>(&path, &[]).await?;
        if now["Stop"] != true || now["Meta"] != found.object["Meta"] {
            return Err(RuntimeError::Conflict);
        }
        remove_secrets.await?;
        Ok(self.api.write(Method::DELETE, (&path, &[("purge", "true")]), None).await?)
    }

    async fn logs(
        &self,
        found: &Observed,
        (assignment, member): (&Assignment, &Member),
        tail: usize,
        follow: bool,
    ) -> Vec<Output> {
        let group = job::group(&found.object, assignment).unwrap_or(&Value::Null);
        let tasks = items(&group["Tasks"]).filter_map(|task| task["Name"].as_str());
        let (offset, follow) =
            (tail.saturating_mul(BYTES_PER_LINE).to_string(), follow.to_string());
        let open = |(task, stream)| {
            let query = [
                ("task", task),
                ("type", stream),
                ("plain", "true"),
                ("origin", "end"),
                ("offset", &offset),
                ("follow", &follow),
            ];
            let path = ["client", "fs", "logs", &member.id];
            let opened = api::send(self.api.request(Method::GET, &path, &query));
            let chunks = stream::once(opened).flat_map(|opened| match opened {
                Err(error) => stream::iter([Err(error.to_string())]).boxed(),
                Ok(response) => stream::try_unfold(response, |mut response| async {
                    let chunk = response.chunk().await.map_err(|error| root_cause(&error))?;
                    Ok(chunk.map(|chunk| (chunk, response)))
                })
                .boxed(),
            });
            chunks.boxed()
        };
        tasks.flat_map(|task| [(task, "stdout"), (task, "stderr")]).map(open).collect()
    }
}
