//! Kubernetes. A service is a Deployment.

mod deployment;
mod pods;

use std::{env, path::PathBuf};

use async_trait::async_trait;
use futures_util::{AsyncReadExt, StreamExt, TryStreamExt, stream};
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::{
    Api, Client, Config,
    api::{
        DeleteParams, ListParams, LogParams, Patch, PatchParams, PostParams, Preconditions,
        WatchParams,
    },
    config::{KubeConfigOptions, Kubeconfig},
};
use serde::Deserialize;
use serde_json::json;

use super::{Assignment, Cluster, Found, Output, Owner, QUIET, Refusal, Running, Workload};
use crate::{
    model::{Fields, Member, fields, text::root_cause},
    os::Folder,
};

#[derive(Deserialize)]
pub struct Spec {
    /// Several are parted by colons.
    kubeconfig: Option<String>,
    context: Option<String>,
    namespace: Option<String>,
}

impl Spec {
    fn config(&self, folder: &Folder) -> Result<Kubeconfig, String> {
        let usual = || env::home_dir().unwrap_or_default().join(".kube/config");
        let paths: Vec<PathBuf> = self
            .kubeconfig
            .as_ref()
            .map_or_else(|| vec![usual()], |all| env::split_paths(all).collect());
        let mut there: Vec<_> = paths.iter().map(|path| folder.root().join(path)).collect();
        if there.iter().any(|path| path.exists()) {
            there.retain(|path| path.exists());
        }
        there.iter().try_fold(Kubeconfig::default(), |all, path| {
            let merged = Kubeconfig::read_from(path).and_then(|next| all.merge(next));
            merged.map_err(|error| format!("cannot use {}: {}", path.display(), root_cause(&error)))
        })
    }

    /// The context and the namespace that it stands for at this moment.
    pub fn current(&self, folder: &Folder) -> Option<Fields> {
        let config = self.config(folder).ok()?;
        let name = self.context.clone().or(config.current_context)?;
        let context = config.contexts.into_iter().find(|it| it.name == name)?.context?;
        let namespace = self.namespace.clone().or(context.namespace).unwrap_or("default".into());
        Some(fields::of(&json!({ "context": name, "namespace": namespace })))
    }
}

pub struct Kubernetes {
    deployments: Api<Deployment>,
    pods: Api<Pod>,
}

fn told(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => {
            format!("Kubernetes answered {}: {}", status.code, status.message)
        }
        _ => format!("cannot reach Kubernetes: {}", root_cause(error)),
    }
}

fn written<T>(result: kube::Result<T>) -> Result<(), Refusal> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 409 => Err(Refusal::Stale),
        other => other.map(drop).map_err(|error| told(&error).into()),
    }
}

impl Kubernetes {
    pub async fn new(folder: &Folder, spec: &Spec) -> Result<Self, String> {
        let options = KubeConfigOptions { context: spec.context.clone(), ..Default::default() };
        let mut config = (Config::from_custom_kubeconfig(spec.config(folder)?, &options).await)
            .map_err(|error| format!("its kubeconfig: {}", root_cause(&error)))?;
        config.proxy_url = None;
        let namespace = spec.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        let client = Client::try_from(config).map_err(|error| told(&error))?;
        let deployments = Api::namespaced(client.clone(), &namespace);
        Ok(Self { deployments, pods: Api::namespaced(client, &namespace) })
    }
}

fn resource_version(found: &Found) -> &str {
    found.object["metadata"]["resourceVersion"].as_str().unwrap_or_default()
}

#[async_trait]
impl Cluster for Kubernetes {
    fn noun(&self) -> &'static str {
        "Deployment"
    }

    async fn survey(&self) -> Result<Vec<Running>, String> {
        let all = self.deployments.list(&ListParams::default()).await.map_err(|it| told(&it))?;
        Ok(all.iter().map(|it| deployment::running(&json!(it))).collect())
    }

    async fn read(&self, assignment: &Assignment) -> Result<Option<Found>, String> {
        let read = self.deployments.get_opt(&assignment.name).await.map_err(|it| told(&it))?;
        let Some(object) = read.map(|it| json!(it)) else { return Ok(None) };
        let theirs = ListParams::default().labels(&deployment::selector(&object)?);
        let pods = self.pods.list(&theirs).await.map_err(|it| told(&it))?;
        let mark = |name| object["metadata"]["annotations"][name].as_str().map(str::to_owned);
        Ok(Some(Found {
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

    async fn changed(&self, assignment: &Assignment, found: &Found) {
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
        // The list of pods is younger than the Deployment, whose own version may be too old to watch from.
        let deployment = async { first(self.deployments.watch(&own, &found.cursor).await).await };
        let pods = async { first(self.pods.watch(&theirs, &found.cursor).await).await };
        let limit = if found.is_rolled_out { QUIET } else { QUIET / 10 };
        tokio::select! {
            () = deployment => {}
            () = pods => {}
            () = tokio::time::sleep(limit) => {}
        }
    }

    async fn put(
        &self,
        assignment: &Assignment,
        workload: &Workload,
        found: Option<&Found>,
    ) -> Result<(), Refusal> {
        let (name, post) = (&assignment.name, PostParams::default());
        let Some(found) = found else {
            let new = Deployment::deserialize(deployment::new(assignment, workload));
            let new = new.map_err(|error| error.to_string())?;
            return written(self.deployments.create(&post, &new).await);
        };
        let patch = Patch::Strategic(deployment::patch(&found.object, assignment, workload));
        written(self.deployments.patch(name, &PatchParams::default(), &patch).await)
    }

    async fn scale(&self, assignment: &Assignment, found: &Found) -> Result<(), Refusal> {
        let patch = Patch::Merge(json!({
            "metadata": { "resourceVersion": resource_version(found) },
            "spec": { "replicas": assignment.instances },
        }));
        written(
            self.deployments.patch_scale(&assignment.name, &PatchParams::default(), &patch).await,
        )
    }

    async fn remove(&self, assignment: &Assignment, found: &Found) -> Result<(), Refusal> {
        let uid = found.object["metadata"]["uid"].as_str().map(str::to_owned);
        let only_it = DeleteParams::background().preconditions(Preconditions {
            uid,
            resource_version: Some(resource_version(found).to_owned()),
        });
        written(self.deployments.delete(&assignment.name, &only_it).await)
    }

    async fn logs(
        &self,
        found: &Found,
        (assignment, member): (&Assignment, &Member),
        tail: usize,
        follow: bool,
    ) -> Vec<Output> {
        let container = deployment::container(&found.object, &assignment.name);
        let asked = LogParams {
            container: container.and_then(|it| it["name"].as_str()).map(str::to_owned),
            follow,
            tail_lines: tail.try_into().ok(),
            ..LogParams::default()
        };
        let (pods, pod) = (self.pods.clone(), member.id.clone());
        let opened = async move {
            let reader = Box::pin(pods.log_stream(&pod, &asked).await.map_err(|it| told(&it))?);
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
