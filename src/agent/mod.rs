//! The background process that reconciles one machine's services, balancers and routes.
//!
//! It works in rounds. Each round reads the store and the process states, commits the next moves,
//! and publishes status. No round depends on an earlier one, so a new agent recovers simply by
//! taking over the previous agent's claims. Crashed processes are restarted separately, each by its
//! supervisor.

mod auditions;
mod balancers;
mod clusters;
mod dependencies;
mod instance_steps;
mod keyring;
mod last_known;
mod links;
mod members;
mod pace;
mod pass;
mod presence;
mod probes;
mod processes;
mod reports;
mod routes;
mod services;
mod shares;
mod supervisor;
mod tenure;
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

pub use self::tenure::{Left, Terms, end_everything, run};
use self::{
    clusters::Keepers,
    dependencies::Dependencies,
    last_known::LastKnown,
    links::Links,
    pace::Pace,
    pass::{Lookups, Pass, Tending},
    presence::Switchboard,
    probes::Probes,
    processes::Processes,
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
    links: Links,
    keepers: Keepers,
    probes: Probes,
    _switchboard: Option<Switchboard>,
    dependencies: Dependencies,
    /// The records affected by store changes and not yet reconciled.
    affected: BTreeSet<Address>,
    /// The result of each placement's last reconcile, without its moves.
    tended: BTreeMap<Address, Tending>,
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
        ranges
            .retain(|range| !range.contains(keys::OPERATIONS) && !range.contains(keys::SIGHTINGS));
        let mirror = Mirror::open(&*stack.store, &ranges).await?;
        let links = Links::new(stack.folder.clone(), writer.clone());
        let keepers = Keepers::new(processes.surroundings(), writer.clone());
        Ok(Self {
            _switchboard: Switchboard::open(stack, &writer).await?,
            stack,
            writer,
            mirror,
            processes,
            links,
            keepers,
            probes: Probes::default(),
            dependencies: Dependencies::default(),
            affected: BTreeSet::new(),
            tended: BTreeMap::new(),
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
    fn tend(
        &mut self,
        scope: Option<&BTreeSet<Address>>,
        with_services: bool,
    ) -> BTreeMap<Address, Tending> {
        let mut pass = Pass {
            kinds: &self.stack.kinds,
            state: &self.mirror.state,
            journal: &self.writer.journal,
            processes: self.processes,
            links: &mut self.links,
            keepers: &mut self.keepers,
            probes: &self.probes,
            now: clock::now(),
            here: &self.stack.here,
            place: Place::local(),
            room: Some(self.stack.store.capacity()).filter(|&it| it < usize::MAX).map(|it| it / 4),
            tended: BTreeMap::new(),
            earlier: &self.tended,
            dependencies: &self.dependencies,
            lookups: Lookups::default(),
        };
        pass.tend_all(balancer::KIND, scope, balancers::tend);
        pass.tend_all(route::KIND, scope, routes::tend);
        if with_services {
            pass.tend_all(service::KIND, scope, services::tend);
        }
        pass.tended
    }

    /// Reconciles the balancers against the last known state, without committing a round.
    fn tend_routes(&mut self) {
        if self.stack.here.shared && self.mirror.state.importing.is_none() {
            self.links.collect();
            self.note_changes();
            self.tend(None, false);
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
    fn tend_due(&mut self, is_full: bool) -> BTreeMap<Address, Tending> {
        self.note_changes();
        let affected = take(&mut self.affected);
        if !is_full {
            for root in &affected {
                let own = self.tended.range(root..).map(|(share, _)| share.clone());
                for share in own.take_while(|share| share.is_within(root)).collect::<Vec<_>>() {
                    self.tended.remove(&share);
                }
            }
            return self.tend(Some(&affected), true);
        }
        self.tended.clear();
        self.links.unmark();
        self.keepers.unmark();
        self.probes.unmark();
        let tended = self.tend(None, true);
        self.links.forget_others();
        self.keepers.forget_others();
        self.probes.forget_others();
        tended
    }

    async fn round(&mut self) -> Result<Round> {
        self.links.collect();
        self.mirror
            .catch_up(self.writer.session.latest())
            .await
            .inspect_err(|_| self.tend_routes())?;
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
        let mut tended = self.tend_due(is_full);

        let waiting = tended.values().any(|tending| tending.phase == Phase::Working);
        let all = self.tended.values().chain(tended.values());
        let mut active: Vec<_> = all.flat_map(|tending| tending.active.iter().cloned()).collect();
        active.extend(self.links.active());
        active.sort_by(|one, other| one.address.cmp(&other.address));
        self.writer.progress.edit(|operation| operation.active = active);
        let operation = self.writer.progress.snapshot();
        let changed =
            Some(&operation).filter(|&operation| self.published.as_ref() != Some(operation));
        let (reports, writer) =
            (reports::changed(self, (&tended, is_full), changed), self.writer.clone());
        if is_full {
            self.pace.note_full_round(clock::thread_time().saturating_sub(began));
        }

        let moves = tended.values_mut().filter(|tending| !tending.txn.is_empty());
        let moves = join_all(
            moves.map(|it| writer.commit_moves(take(&mut it.txn), take(&mut it.finished))),
        );
        self.tended.extend(tended);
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
                Err(_) => self.tend_routes(),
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
            () = self.links.attention(), if heeds_all => {}
            () = self.keepers.changed(), if heeds_all => {}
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
        drop((self.links, self.keepers));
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
