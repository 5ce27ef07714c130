//! The background process that reconciles one machine's services, balancers and routes.
//!
//! It works in rounds. Each round reads the store and the process states, commits the next moves,
//! and publishes status. No round depends on an earlier one, so a new agent recovers simply by
//! taking over the previous agent's claims. Crashed processes are restarted separately, each by its
//! supervisor.

pub mod controllers;
mod last_known;
mod lifecycle;
mod pace;
mod presence;
mod reports;
mod supervisor;
mod writer;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
    pin::pin,
    sync::Arc,
    time::Duration,
};

use futures_util::future::{join, join_all};
use tokio::time::{sleep, timeout};

pub use self::lifecycle::{AgentExit, AgentOptions, end_everything, run};
use self::{
    controllers::{
        balancers,
        bindings::Bindings,
        clusters::ClusterWorkers,
        context::{Context, Lookups, Reconciled},
        dependencies::Dependencies,
        routes::{self, probes::Probes},
        services,
    },
    last_known::LastKnown,
    pace::Pace,
    presence::RemoteCallServer,
    supervisor::processes::Processes,
    writer::Writer,
};
use crate::{
    kinds::{balancer, route, service},
    model::{Address, Ending, Operation, Outcome, Phase, Place},
    ops::{self, Stack},
    os::{self, clock},
    store::{Mirror, Result, Session, StoreError, keys},
};

/// The interval at which routes are still reconciled while a round waits for the store.
const STALLED_TICK: Duration = Duration::from_millis(500);

struct Agent<'a> {
    stack: &'a Stack,
    writer: Arc<Writer>,
    mirror: Mirror,
    processes: &'a mut Processes,
    bindings: Bindings,
    clusters: ClusterWorkers,
    probes: Probes,
    _remote_calls: Option<RemoteCallServer>,
    dependencies: Dependencies,
    /// The records affected by store changes and not yet reconciled.
    affected: BTreeSet<Address>,
    /// The result of each placement's last reconcile, without its moves.
    results: BTreeMap<Address, Reconciled>,
    pace: Pace,
    published: Option<Operation>,
    saved: Option<LastKnown>,
}

enum Round {
    /// The round wrote to the store, so the next one starts at once.
    Wrote,
    /// The round skipped some records, so a full round is needed.
    Partial,
    Waiting,
    Quiet,
    /// The project is now in another folder, so the round did nothing.
    Moved,
}

impl<'a> Agent<'a> {
    async fn start(stack: &'a Stack, processes: &'a mut Processes) -> ops::Result<Self> {
        let session = Session::open(stack.store.clone()).await?;
        let lease = session.lease();
        let started = Self::start_in(stack, processes, session).await;
        if started.is_err() {
            let _ = stack.store.revoke(lease).await;
        }
        started
    }

    async fn start_in(
        stack: &'a Stack,
        processes: &'a mut Processes,
        session: Session,
    ) -> ops::Result<Self> {
        presence::announce(stack, &session).await?;
        // The first round needs the keys to check whether this folder has the applied secrets.
        stack.fetch_keys().await?;
        let writer = Arc::new(Writer::new(session, &stack.here));
        let mut ranges = keys::everything();
        ranges.retain(|range| {
            !range.contains(keys::OPERATIONS) && !range.contains(keys::OBSERVATIONS)
        });
        let mirror = Mirror::open(&*stack.store, &ranges).await?;
        let bindings = Bindings::new(stack.folder.clone(), writer.clone());
        let clusters = ClusterWorkers::new(processes.context(), writer.clone());
        Ok(Self {
            _remote_calls: RemoteCallServer::open(stack, &writer).await?,
            stack,
            writer,
            mirror,
            processes,
            bindings,
            clusters,
            probes: Probes::default(),
            dependencies: Dependencies::default(),
            affected: BTreeSet::new(),
            results: BTreeMap::new(),
            pace: Pace::new(),
            published: None,
            saved: None,
        })
    }

    fn note_changes(&mut self) {
        let changed = take(&mut self.mirror.changed);
        self.affected.extend(self.dependencies.update(&self.mirror.state, changed));
    }

    /// Reconciles balancers, then routes, then services: routes need their balancers' status, and
    /// services need their routes' members.
    fn reconcile(
        &mut self,
        scope: Option<&BTreeSet<Address>>,
        with_services: bool,
    ) -> BTreeMap<Address, Reconciled> {
        let mut cx = Context {
            kinds: &self.stack.kinds,
            state: &self.mirror.state,
            journal: &self.writer.journal,
            processes: self.processes,
            bindings: &mut self.bindings,
            clusters: &mut self.clusters,
            probes: &self.probes,
            now: clock::now(),
            here: &self.stack.here,
            place: Place::local(),
            room: Some(self.stack.store.capacity()).filter(|&it| it < usize::MAX).map(|it| it / 4),
            results: BTreeMap::new(),
            earlier: &self.results,
            dependencies: &self.dependencies,
            lookups: Lookups::default(),
        };
        cx.reconcile_all(balancer::KIND, scope, balancers::reconcile);
        cx.reconcile_all(route::KIND, scope, routes::reconcile);
        if with_services {
            cx.reconcile_all(service::KIND, scope, services::reconcile);
        }
        cx.results
    }

    /// Reconciles the balancers against the last known state, without committing a round.
    fn reconcile_routes(&mut self) {
        if self.stack.here.shared && self.mirror.state.importing.is_none() {
            self.bindings.collect();
            self.note_changes();
            self.reconcile(None, false);
        }
    }

    async fn save_last_known(&mut self) {
        let known =
            self.stack.here.shared.then(|| LastKnown::of(&self.mirror.state, &self.stack.here));
        if let Some(known) = known.filter(|known| self.saved.as_ref() != Some(known)) {
            let folder = self.stack.folder.clone();
            self.saved = os::blocking(move || known.save(&folder).ok().map(|()| known)).await;
        }
    }

    /// Reconciles all records in a full round, and otherwise only the affected ones.
    fn reconcile_due(&mut self, is_full: bool) -> BTreeMap<Address, Reconciled> {
        self.note_changes();
        let affected = take(&mut self.affected);
        if !is_full {
            for root in &affected {
                let own = self.results.range(root..).map(|(share, _)| share.clone());
                for share in own.take_while(|share| share.is_within(root)).collect::<Vec<_>>() {
                    self.results.remove(&share);
                }
            }
            return self.reconcile(Some(&affected), true);
        }
        self.results.clear();
        self.bindings.unmark();
        self.clusters.unmark();
        self.probes.unmark();
        let results = self.reconcile(None, true);
        self.bindings.forget_others();
        self.clusters.forget_others();
        self.probes.forget_others();
        results
    }

    async fn round(&mut self) -> Result<Round> {
        self.bindings.collect();
        self.mirror
            .catch_up(self.writer.session.latest())
            .await
            .inspect_err(|_| self.reconcile_routes())?;
        // A command registers its folder before it commits, so no change is executed in the old
        // folder.
        if self.stack.folder.newer_release().is_some() {
            return Ok(Round::Moved);
        }
        let state = &self.mirror.state;
        let is_announced = |place: Place| {
            let presence = state.presences.get(place.address());
            place.is_local() || presence.is_some_and(|it| it.lease == self.writer.session.lease())
        };
        if !self.stack.here.places().all(is_announced) {
            return Err(StoreError::LeaseEnded);
        }
        if state.importing.is_some() {
            return Ok(Round::Waiting);
        }
        let (is_full, began) = (self.pace.until_full_round().is_zero(), clock::thread_time());
        self.processes.follow(state, &self.stack.here);
        if is_full {
            self.save_last_known().await;
        }
        let mut results = self.reconcile_due(is_full);

        let waiting = results.values().any(|out| out.phase == Phase::Working);
        let all = self.results.values().chain(results.values());
        let mut active: Vec<_> = all.flat_map(|out| out.active.iter().cloned()).collect();
        active.extend(self.bindings.active());
        active.sort_by(|one, other| one.address.cmp(&other.address));
        self.writer.progress.edit(|operation| operation.active = active);
        let operation = self.writer.progress.snapshot();
        let changed =
            Some(&operation).filter(|&operation| self.published.as_ref() != Some(operation));
        let (reports, writer) =
            (reports::changed(self, (&results, is_full), changed), self.writer.clone());
        if is_full {
            self.pace.note_full_round(clock::thread_time().saturating_sub(began));
        }

        let moves = results.values_mut().filter(|out| !out.txn.is_empty());
        let moves = join_all(
            moves.map(|it| writer.commit_moves(take(&mut it.txn), take(&mut it.finished))),
        );
        self.results.extend(results);
        let publish = async {
            for piece in reports {
                let _ = writer.session.commit(piece).await?;
            }
            Ok::<_, StoreError>(())
        };
        let mut both = pin!(join(moves, publish));
        let (committed, published) = loop {
            match timeout(STALLED_TICK, &mut both).await {
                Ok(both) => break both,
                Err(_) => self.reconcile_routes(),
            }
        };
        published?;
        self.published = Some(operation);
        Ok(if committed.into_iter().collect::<Result<Vec<_>>>()?.contains(&true) {
            Round::Wrote
        } else if !is_full {
            Round::Partial
        } else if waiting {
            Round::Waiting
        } else {
            Round::Quiet
        })
    }

    /// Waits until another round may have work to do.
    async fn rest(&mut self, round: &Round) -> Result<()> {
        let tick = match round {
            Round::Wrote | Round::Moved => return Ok(()),
            Round::Partial => self.pace.until_full_round(),
            Round::Waiting => self.pace.pause(true),
            Round::Quiet => self.pace.pause(false),
        };
        let store_changed = async {
            while !self.mirror.advance().await? {}
            Ok(())
        };
        // Events from outside the store need a full round, and after a partial round one is coming
        // anyway.
        let heeds_all = !matches!(round, Round::Partial);
        tokio::select! {
            changed = store_changed => return changed,
            () = self.processes.changed(), if heeds_all => {}
            () = self.bindings.attention(), if heeds_all => {}
            () = self.clusters.changed(), if heeds_all => {}
            () = self.probes.changed(), if heeds_all => {}
            () = sleep(tick) => {}
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        !ops::wants_agent(&self.stack.kinds, &self.mirror.state, &self.stack.here)
    }

    /// Saves the agent's operation to the history and closes its session. The processes keep
    /// running.
    async fn leave(self) {
        drop((self.bindings, self.clusters));
        let mut operation = self.writer.progress.snapshot();
        operation.active.clear();
        operation.ending = Some(Ending {
            at: clock::now(),
            outcome: Outcome::Done,
            message: "agent exited".to_owned(),
        });
        if operation.logged > 0
            && let Ok(txn) = ops::keep_finished(&*self.stack.store, &operation).await
        {
            let _ = self.writer.session.commit(txn).await;
        }
        self.writer.session.close().await;
    }
}
