//! A single blocking query that notifies all of a cluster's services when their jobs change.
//!
//! Nomad accepts 100 connections per address, and an abandoned query still counts until its wait
//! expires. Services therefore share one query.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::Value;
use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use super::api::Api;
use crate::runtime::cluster::POLL_INTERVAL;

/// The minimum interval between two job listings, however busy the cluster is.
const MIN_LIST_INTERVAL: Duration = Duration::from_millis(200);

/// For each job, a token that changes whenever the job or its allocation summary does.
type Marks = BTreeMap<String, String>;

pub struct JobWatch {
    marks: watch::Receiver<Marks>,
    _task: AbortOnDropHandle<()>,
}

impl JobWatch {
    /// Watches the cluster until the returned value is dropped.
    pub fn follow(api: Arc<Api>) -> Self {
        let (sender, marks) = watch::channel(Marks::new());
        let task = tokio::spawn(async move { list(&api, &sender).await });
        Self { marks, _task: AbortOnDropHandle::new(task) }
    }

    pub fn mark(&self, job: &str) -> String {
        self.marks.borrow().get(job).cloned().unwrap_or_default()
    }

    pub async fn after(&self, job: &str, mark: &str) {
        let differs = |marks: &Marks| marks.get(job).map_or("", String::as_str) != mark;
        if self.marks.clone().wait_for(differs).await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}

async fn list(api: &Api, marks: &watch::Sender<Marks>) {
    let mark = |job: &Value| {
        let mark = format!("{} {}", job["ModifyIndex"], job["JobSummary"]["ModifyIndex"]);
        Some((job["ID"].as_str()?.to_owned(), mark))
    };
    let mut index = String::new();
    loop {
        if let Ok((jobs, next)) =
            api.get::<Vec<Value>>(&["jobs"], &[("index", &index), ("wait", "30s")]).await
        {
            marks.send_replace(jobs.iter().filter_map(mark).collect());
            index = next;
            sleep(MIN_LIST_INTERVAL).await;
        } else {
            index.clear();
            sleep(POLL_INTERVAL).await;
        }
    }
}
