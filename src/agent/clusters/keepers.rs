//! Runs one worker per service and cluster, so that a hung cluster delays no other.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::task::AbortOnDropHandle;

use super::keeper::{Keeper, Standing, Wish};
use crate::{
    agent::{Writer, supervisor::Surroundings},
    model::{Address, Fleet, Place},
    runtime::cluster::Connections,
    store::State,
};

struct Handle {
    wishes: watch::Sender<Wish>,
    standing: Arc<Mutex<Option<Standing>>>,
    _task: AbortOnDropHandle<()>,
    wanted: bool,
}

pub struct Keepers {
    around: Arc<Surroundings>,
    writer: Arc<Writer>,
    connections: Arc<Connections>,
    all: BTreeMap<Address, Handle>,
    news: Arc<Notify>,
}

impl Keepers {
    pub fn new(around: Arc<Surroundings>, writer: Arc<Writer>) -> Self {
        Self {
            around,
            writer,
            connections: Arc::default(),
            all: BTreeMap::new(),
            news: Arc::default(),
        }
    }

    /// Sets a placement's desired state. Returns its status once the worker has acted on that
    /// state.
    pub fn want(&mut self, share: &Address, place: &Place, wish: &Wish) -> Option<Standing> {
        let handle = self.all.entry(share.clone()).or_insert_with(|| {
            let ((wishes, orders), standing) = (watch::channel(wish.clone()), Arc::default());
            let keeper = Keeper::new(
                self.around.clone(),
                self.writer.clone(),
                self.connections.clone(),
                share,
                place,
            );
            let task = tokio::spawn(keeper.run(orders, Arc::clone(&standing), self.news.clone()));
            Handle { wishes, standing, _task: AbortOnDropHandle::new(task), wanted: true }
        });
        handle.wanted = true;
        handle.wishes.send_if_modified(|old| std::mem::replace(old, wish.clone()) != *wish);
        // A request that disappeared when its command exited needs no new work.
        let answers = |Standing { wish: old, .. }: &Standing| {
            (&old.assignment, old.is_wanted) == (&wish.assignment, wish.is_wanted)
                && old.asked >= wish.asked
        };
        handle.standing.lock().clone().filter(answers)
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
    pub fn reports(&self, state: &State) -> BTreeMap<&Address, Option<Fleet>> {
        let fleet = |share: &Address, standing: &Standing| {
            let earlier = || {
                Some(state.fleets.get(share).filter(|_| standing.unread.is_some())?.members.clone())
            };
            let members =
                standing.found.as_ref().map(|found| found.members.clone()).or_else(earlier);
            Fleet { members: members.unwrap_or_default(), error: standing.unread.clone() }
        };
        let each = self.all.iter();
        each.map(|(share, it)| (share, it.standing.lock().as_ref().map(|it| fleet(share, it))))
            .collect()
    }
}
