//! Kubernetes runtime: each service is a Deployment.

mod access;
mod containers;
mod deployment;
mod desired;
mod ownership;
mod pods;
mod secrets;

use async_trait::async_trait;
use futures_util::{AsyncReadExt, StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Pod, Secret},
};
use kube::{
    Api,
    api::{
        DeleteParams, ListParams, LogParams, Patch, PatchParams, PostParams, Preconditions,
        WatchParams,
    },
};
use serde::Deserialize;
use serde_json::{Value, json};

pub use self::access::Spec;
use self::{access::describe_error, desired::Desired, ownership::MANAGER};
use super::{
    Assignment, ClusterRuntime, Observed, Output, Owner, POLL_INTERVAL, Running, RuntimeError,
    Workload,
};
use crate::{
    model::{Member, text::root_cause},
    os::Folder,
};

pub struct Kubernetes {
    deployments: Api<Deployment>,
    pods: Api<Pod>,
    secrets: Api<Secret>,
}

fn written<T>(result: kube::Result<T>) -> Result<T, RuntimeError> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 409 => Err(RuntimeError::Conflict),
        other => other.map_err(|error| describe_error(&error).into()),
    }
}

impl Kubernetes {
    pub async fn new(folder: &Folder, spec: &Spec) -> Result<Self, String> {
        let client = spec.client(folder).await?;
        Ok(Self {
            deployments: Api::default_namespaced(client.clone()),
            pods: Api::default_namespaced(client.clone()),
            secrets: Api::default_namespaced(client),
        })
    }

    /// Applies the desired fields. Fails if the Deployment has changed since it was read.
    async fn apply(
        &self,
        name: &str,
        found: &Observed,
        desired: Desired,
    ) -> Result<(), RuntimeError> {
        let (mut fields, mut version) = (desired.deployment, json!(resource_version(found)));
        if desired.owners.has_changed {
            let owners = desired.owners.managed_fields();
            let patch =
                json!({ "metadata": { "resourceVersion": version, "managedFields": owners } });
            let handed_over =
                self.deployments.patch(name, &as_trueup(), &Patch::Merge(patch)).await;
            version = json!(written(handed_over)?.metadata.resource_version);
        }
        fields["metadata"]["resourceVersion"] = version;
        // Without the UID, the apply would recreate a Deployment that has just been deleted.
        fields["metadata"]["uid"] = found.object["metadata"]["uid"].clone();
        written(self.deployments.patch(name, &as_trueup().force(), &Patch::Apply(fields)).await)
            .map(drop)
    }

    /// Sets the replica count. With a `version`, fails unless the Deployment is still at that
    /// version.
    async fn set_count(
        &self,
        assignment: &Assignment,
        version: Option<&str>,
    ) -> Result<(), RuntimeError> {
        let mut patch = json!({ "spec": { "replicas": assignment.instances } });
        if let Some(version) = version {
            patch["metadata"] = json!({ "resourceVersion": version });
        }
        let name = &assignment.name;
        written(self.deployments.patch_scale(name, &as_trueup(), &Patch::Merge(patch)).await)
            .map(drop)
    }

    /// Deletes the Secrets of versions that no pod runs any more. The previous version's is kept
    /// for `kubectl rollout undo`.
    async fn prune_secrets(
        &self,
        assignment: &Assignment,
        old: &Value,
    ) -> Result<(), RuntimeError> {
        let theirs = ListParams::default().labels(&deployment::selector(old)?);
        let pods: Vec<_> =
            written(self.pods.list(&theirs).await)?.iter().map(|it| json!(it)).collect();
        let new = secrets::name(assignment);
        let used = pods.iter().chain([&old["spec"]["template"]]).flat_map(secrets::used_by);
        let kept: Vec<_> = used.chain([&*new]).collect();
        written(secrets::prune(&self.secrets, assignment, &kept).await)
    }
}

fn as_trueup() -> PatchParams {
    PatchParams::apply(MANAGER)
}

fn resource_version(found: &Observed) -> &str {
    found.object["metadata"]["resourceVersion"].as_str().unwrap_or_default()
}

#[async_trait]
impl ClusterRuntime for Kubernetes {
    fn noun(&self) -> &'static str {
        "Deployment"
    }

    async fn list(&self) -> Result<Vec<Running>, String> {
        let all = self
            .deployments
            .list(&ListParams::default())
            .await
            .map_err(|it| describe_error(&it))?;
        Ok(all.iter().map(|it| deployment::running(&json!(it))).collect())
    }

    async fn read(&self, assignment: &Assignment) -> Result<Option<Observed>, String> {
        let read =
            self.deployments.get_opt(&assignment.name).await.map_err(|it| describe_error(&it))?;
        let Some(object) = read.map(|it| json!(it)) else { return Ok(None) };
        let theirs = ListParams::default().labels(&deployment::selector(&object)?);
        let pods = self.pods.list(&theirs).await.map_err(|it| describe_error(&it))?;
        let mark = |name| object["metadata"]["annotations"][name].as_str().map(str::to_owned);
        Ok(Some(Observed {
            count: deployment::count(&object),
            owner: mark(deployment::OWNER).and_then(|text| Owner::parse(&text)),
            version: deployment::version(&object),
            is_rolled_out: deployment::is_rolled_out(&object),
            failure: deployment::failure(&object),
            members: pods::members(&pods.items, assignment),
            cursor: pods.metadata.resource_version.unwrap_or_default(),
            object,
        }))
    }

    async fn changed(&self, assignment: &Assignment, found: &Observed) {
        async fn first<T>(events: kube::Result<impl futures_util::Stream<Item = kube::Result<T>>>) {
            let is_news = match events {
                Ok(events) => matches!(std::pin::pin!(events).next().await, Some(Ok(_))),
                Err(_) => false,
            };
            if !is_news {
                std::future::pending::<()>().await;
            }
        }
        let plain = || WatchParams::default().disable_bookmarks();
        let own = plain().fields(&format!("metadata.name={}", assignment.name));
        let theirs = plain().labels(&deployment::selector(&found.object).unwrap_or_default());
        // Watch both from the pod list's resource version, which is newer. The Deployment's own may
        // have expired.
        let deployment = async { first(self.deployments.watch(&own, &found.cursor).await).await };
        let pods = async { first(self.pods.watch(&theirs, &found.cursor).await).await };
        let limit = if found.is_rolled_out { POLL_INTERVAL } else { POLL_INTERVAL / 10 };
        tokio::select! {
            () = deployment => {}
            () = pods => {}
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
        let desired =
            Desired::new(found.map_or(&Value::Null, |it| &it.object), assignment, workload)?;
        if !desired.secret.is_empty() {
            written(secrets::write(&self.secrets, assignment, &desired.secret).await)?;
        }
        let Some(found) = found else {
            let new =
                Deployment::deserialize(desired.whole(assignment)).map_err(|it| it.to_string())?;
            let post =
                PostParams { field_manager: Some(MANAGER.to_owned()), ..PostParams::default() };
            return written(self.deployments.create(&post, &new).await).map(drop);
        };
        self.prune_secrets(assignment, &found.object).await?;
        self.apply(&assignment.name, found, desired).await?;
        if sets_count && found.count != assignment.instances {
            self.set_count(assignment, None).await?;
        }
        Ok(())
    }

    async fn scale(&self, assignment: &Assignment, found: &Observed) -> Result<(), RuntimeError> {
        self.set_count(assignment, Some(resource_version(found))).await
    }

    async fn remove(
        &self,
        assignment: &Assignment,
        found: Option<&Observed>,
    ) -> Result<(), RuntimeError> {
        if let Some(found) = found {
            let only_it = DeleteParams::background().preconditions(Preconditions {
                uid: found.object["metadata"]["uid"].as_str().map(str::to_owned),
                resource_version: Some(resource_version(found).to_owned()),
            });
            written(self.deployments.delete(&assignment.name, &only_it).await)?;
        }
        written(secrets::prune(&self.secrets, assignment, &[]).await)
    }

    async fn logs(
        &self,
        found: &Observed,
        (assignment, member): (&Assignment, &Member),
        tail: usize,
        follow: bool,
    ) -> Vec<Output> {
        let container = containers::main(&found.object["spec"]["template"], assignment);
        let asked = LogParams {
            container: container.and_then(|it| it.best["name"].as_str()).map(str::to_owned),
            follow,
            tail_lines: tail.try_into().ok(),
            ..LogParams::default()
        };
        let (pods, pod) = (self.pods.clone(), member.id.clone());
        let opened = async move {
            let reader =
                Box::pin(pods.log_stream(&pod, &asked).await.map_err(|it| describe_error(&it))?);
            Ok::<_, String>(stream::try_unfold(reader, |mut reader| async {
                let mut chunk = vec![0; 16 << 10];
                let read = reader.read(&mut chunk).await.map_err(|error| root_cause(&error))?;
                chunk.truncate(read);
                Ok((read > 0).then(|| (chunk.into(), reader)))
            }))
        };
        vec![stream::once(opened).try_flatten().boxed()]
    }
}
