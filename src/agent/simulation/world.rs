//! Everything that outlives an agent, and the handle through which one agent reaches it.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use fastrand::Rng;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::traffic::Traffic;
use crate::{
    drivers::balancer::{Rule, weights::Weights},
    model::{Address, Endpoints, EntryId, Id, Timestamp},
    runtime::process::Launch,
    store::{Item, Shared, State},
};

/// The value of the one secret. It must reach processes, and never the store.
pub const SECRET: &str = "correct-horse-battery";
pub const DRAIN_TIMEOUT: Duration = Duration::from_secs(3);
/// The external balancer. The built-in one is `FRONT`.
pub const EDGE: &str = "edge";
pub const FRONT: &str = "front";
/// A member that someone else has put in each of the external balancer's pools.
pub const FOREIGN: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 9)), 80);

/// A way in which the model misleads the agent, to show that the invariants can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sabotage {
    AdoptsNothing,
    HidesOpenRequests,
    PassesEveryCheck,
    /// An engine that does not answer counts as having no container.
    TakesSilenceForAbsence,
}

pub struct Process {
    pub entry: EntryId,
    pub launch: Launch,
    /// When it starts to pass health checks. `None` if it never will, or no longer does.
    pub healthy_from: Option<Timestamp>,
    pub has_failed_check: bool,
    pub is_stopping: bool,
    pub requests: u32,
    pub exited: CancellationToken,
}

#[derive(Default)]
pub struct Pool {
    pub rule: Option<Rule>,
    pub serving: Endpoints,
    pub weights: Weights,
    /// Removed members, each with the time at which its last request ends.
    pub busy_until: BTreeMap<SocketAddr, Timestamp>,
}

#[derive(Default)]
#[expect(clippy::struct_excessive_bools, reason = "the flags are independent")]
pub struct Model {
    pub rng: Rng,
    pub now: Timestamp,
    pub trace: Vec<String>,
    /// The first invariant that was violated.
    pub broken: Option<String>,
    /// The fault rate, in percent of all calls.
    pub faults: u32,
    /// The number of crash points passed so far, and the one at which the agent dies.
    pub crash_points: u64,
    pub crash_at: Option<u64>,

    /// The store's content, raw and decoded.
    pub items: BTreeMap<String, Item>,
    pub state: State,
    /// A shared store can be unreachable, and its agent outlives its lease.
    pub is_shared: bool,
    pub store_is_down: bool,
    pub agent_leases: Vec<Id>,
    pub expired: BTreeSet<Id>,

    /// The running processes by pid, and each entry's launch file.
    pub processes: BTreeMap<i32, Process>,
    pub launch_files: BTreeMap<EntryId, (i32, Launch)>,
    pub last_pid: i32,
    pub ports_used: u16,
    /// Whether the services with ports are containers, and whether their engine does not answer.
    pub has_containers: bool,
    pub engine_is_down: bool,
    /// The endpoints whose latest instance has passed a health check.
    pub has_been_healthy: Endpoints,

    /// Pools by balancer and name.
    pub pools: BTreeMap<(String, String), Pool>,
    pub hung: BTreeSet<String>,
    pub traffic: Traffic,
    /// The indices that each service's rollout has begun to replace, and not finished.
    pub replacing: BTreeMap<Address, BTreeSet<u32>>,
}

impl Model {
    pub fn log(&mut self, line: impl std::fmt::Display) {
        if self.broken.is_none() {
            self.trace.push(format!("{:>7} {line}", self.now.0));
        }
    }

    pub fn require(&mut self, holds: bool, otherwise: impl FnOnce() -> String) {
        if !holds {
            let what = otherwise();
            self.log(format!("BROKEN: {what}"));
            self.broken.get_or_insert(what);
        }
    }

    pub fn chance(&mut self, percent: u32) -> bool {
        self.rng.u32(..100) < percent
    }

    pub fn has_fault(&mut self) -> bool {
        self.chance(self.faults)
    }

    pub fn millis(&mut self, most: u64) -> Duration {
        Duration::from_millis(self.rng.u64(1..=most))
    }

    pub fn exit(&mut self, pid: i32, why: &str) {
        let Some(process) = self.processes.remove(&pid) else { return };
        self.log(format!("{} (pid {pid}) {why}", process.entry));
        // A built-in balancer's pools exist only in its memory, and in that of its successor.
        let is_front = |process: &Process| process.entry.address.name() == FRONT;
        if is_front(&process) && !self.processes.values().any(is_front) {
            self.pools.retain(|(balancer, _), _| balancer != FRONT);
        }
        process.exited.cancel();
    }
}

pub struct World {
    pub store: Shared,
    /// Wakes the store's watchers in the order in which they began to wait. A `watch` channel would
    /// wake them in random order.
    pub written: Notify,
    pub sabotage: Option<Sabotage>,
    began: Instant,
    model: Mutex<Model>,
}

impl World {
    pub fn new(seed: u64, store: Shared, sabotage: Option<Sabotage>) -> Arc<Self> {
        let mut model = Model { rng: Rng::with_seed(seed), ..Model::default() };
        model.traffic.rng = Rng::with_seed(!seed);
        let model = model.into();
        Arc::new(Self { store, written: Notify::new(), sabotage, began: Instant::now(), model })
    }

    pub fn now(&self) -> Timestamp {
        Timestamp(0) + self.began.elapsed()
    }

    pub fn model(&self) -> MutexGuard<'_, Model> {
        let mut model = self.model.lock();
        model.now = self.now();
        model
    }

    /// Changes the model after a delay, whether or not an agent is running then.
    pub fn later(
        self: &Arc<Self>,
        delay: Duration,
        change: impl FnOnce(&mut Model) + Send + 'static,
    ) {
        let world = self.clone();
        tokio::spawn(async move {
            sleep(delay).await;
            change(&mut world.model());
        });
    }
}

/// One agent's or operator's access to the world. Once it is dead, its calls never return.
#[derive(Clone)]
pub struct Caller {
    pub world: Arc<World>,
    pub is_agent: bool,
    pub dead: CancellationToken,
}

impl Caller {
    /// Takes a seeded time, so that the seed decides the order of concurrent calls.
    pub async fn turn(&self) {
        let pause = self.world.model().millis(6);
        sleep(pause).await;
        if self.dead.is_cancelled() {
            pending::<()>().await;
        }
    }

    pub async fn may_crash(&self, at: &str) {
        self.turn().await;
        if self.is_agent {
            let mut model = self.world.model();
            if model.crash_at == Some(model.crash_points) {
                model.log(format!("the agent crashes {at}"));
                self.dead.cancel();
            }
            model.crash_points += 1;
        }
        if self.dead.is_cancelled() {
            pending::<()>().await;
        }
    }

    /// Runs a side effect, with a crash point before and after it.
    pub async fn effect<T>(&self, what: &str, effect: impl FnOnce(&mut Model) -> T) -> T {
        self.may_crash(&format!("before {what}")).await;
        let result = effect(&mut self.world.model());
        self.may_crash(&format!("after {what}")).await;
        result
    }
}
