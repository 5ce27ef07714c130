//! Runs one worker per service and cluster, so that a hung cluster delays no other.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

use super::worker::{ClusterWorker, Desired, Status};
use crate::{
    agent::{Writer, supervisor::SupervisorContext},
    model::{Address, ClusterReport, Place},
    runtime::cluster::Connections,
    store::State,
};

struct Handle {
    wishes: watch::Sender<Desired>,
    status: Arc<Mutex<Option<Status>>>,
    _task: AbortOnDropHandle<()>,
    wanted: bool,
}

pub struct ClusterWorkers {
    context: Arc<SupervisorContext>,
    writer: Arc<Writer>,
    connections: Arc<Connections>,
    all: BTreeMap<Address, Handle>,
    news: Arc<Notify>,
}

impl ClusterWorkers {
    pub fn new(context: Arc<SupervisorContext>, writer: Arc<Writer>) -> Self {
        Self {
            context,
            writer,
            connections: Arc::default(),
            all: BTreeMap::new(),
            news: Arc::default(),
        }
    }

    /// Sets a placement's desired state. Returns its status once the worker has acted on that
    /// state.
    pub fn want(&mut self, share: &Address, place: &Place, desired: &Desired) -> Option<Status> {
        let handle = self.all.entry(share.clone()).or_insert_with(|| {
            let ((wishes, orders), status) = (watch::channel(desired.clone()), Arc::default());
            let keeper = ClusterWorker::new(
                self.context.clone(),
                self.writer.clone(),
                self.connections.clone(),
                share,
                place,
            );
            let task = tokio::spawn(keeper.run(orders, Arc::clone(&status), self.news.clone()));
            Handle { wishes, status, _task: AbortOnDropHandle::new(task), wanted: true }
        });
        handle.wanted = true;
        handle.wishes.send_if_modified(|old| std::mem::replace(old, desired.clone()) != *desired);
        // A request that disappeared when its command exited needs no new work.
        let answers = |Status { desired: old, .. }: &Status| {
            (&old.assignment, old.is_wanted) == (&desired.assignment, desired.is_wanted)
                && old.asked >= desired.asked
        };
        handle.status.lock().clone().filter(answers)
    }

    pub fn unmark(&mut self) {
        self.all.values_mut().for_each(|handle| handle.wanted = false);
    }

    /// Stops the workers that no service has used since [`Self::unmark`].
    pub fn forget_others(&mut self) {
        self.all.retain(|_, handle| handle.wanted);
    }

    pub async fn changed(&self) {
        self.news.notified().await;
    }

    /// Returns each placement's report, or `None` if its cluster has not been read yet.
    pub fn reports(&self, state: &State) -> BTreeMap<&Address, Option<ClusterReport>> {
        let cluster_report = |share: &Address, status: &Status| {
            let earlier = || {
                Some(
                    state
                        .cluster_reports
                        .get(share)
                        .filter(|_| status.unread.is_some())?
                        .members
                        .clone(),
                )
            };
            let members = status.found.as_ref().map(|found| found.members.clone()).or_else(earlier);
            ClusterReport { members: members.unwrap_or_default(), error: status.unread.clone() }
        };
        let each = self.all.iter();
        each.map(|(share, it)| {
            (share, it.status.lock().as_ref().map(|it| cluster_report(share, it)))
        })
        .collect()
    }
}
