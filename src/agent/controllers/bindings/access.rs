//! State shared by the jobs on one balancer, so that many routes need few requests.

use std::{collections::BTreeSet, time::Duration};

use tokio::{
    sync::{Mutex, Semaphore, mpsc, oneshot},
    time::{Instant, sleep},
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    drivers::balancer::{BalancerDriver, BalancerError, Pool, Pools},
    engine::within,
    kinds::{balancer::Spec, route::RouteBinding},
    model::Endpoints,
};

/// The maximum number of concurrent calls other than reads. Each needs a connection.
const MAX_CONCURRENT_CALLS: usize = 16;

/// A balancer with more idle pools than this is checked for drift proportionally less often.
const MAX_POOLS_AT_FULL_RATE: usize = 250;

/// An idle binding that waits for its pool to change. Dropping this ends the wait.
struct Watch {
    spec: Spec,
    pool: String,
    driver: Box<dyn BalancerDriver>,
    limit: Duration,
    seen: Result<Pool, String>,
    waiter: oneshot::Sender<()>,
}

pub struct Access {
    watches: mpsc::UnboundedSender<Watch>,
    _drift_checks: AbortOnDropHandle<()>,
    /// Held for each write, since the pools of one balancer may share a file or a reload.
    pub write_lock: Mutex<()>,
    pub calls: Semaphore,
    /// The pools that jobs are waiting to read.
    asked: parking_lot::Mutex<BTreeSet<String>>,
    /// The last read: its start time, the balancer settings that it used, and its result.
    last: Mutex<Option<(Instant, Spec, Pools)>>,
}

impl Default for Access {
    fn default() -> Self {
        let (write_lock, asked, last) = Default::default();
        let (watches, receiver) = mpsc::unbounded_channel();
        let checks = AbortOnDropHandle::new(tokio::spawn(check_for_drift(receiver)));
        Self {
            watches,
            _drift_checks: checks,
            write_lock,
            calls: Semaphore::new(MAX_CONCURRENT_CALLS),
            asked,
            last,
        }
    }
}

/// Reads all pools in one request. If that fails, each pool gets the error.
async fn read_pools(
    driver: &dyn BalancerDriver,
    pools: &BTreeSet<String>,
    limit: Duration,
) -> Pools {
    let read = async {
        match pools.first().filter(|_| pools.len() == 1) {
            Some(only) => Ok([(only.clone(), driver.read(only).await)].into()),
            None => driver.read_all(pools).await,
        }
    };
    let read = within(limit, read).await.map_err(BalancerError::from).flatten();
    read.unwrap_or_else(|why| pools.iter().map(|pool| (pool.clone(), Err(why.clone()))).collect())
}

/// Reads all watched pools of one balancer in one request, again and again, and ends the watches
/// whose pool has changed.
async fn check_for_drift(mut new: mpsc::UnboundedReceiver<Watch>) {
    let mut watches = Vec::new();
    while !watches.is_empty() || new.recv_many(&mut watches, usize::MAX).await > 0 {
        let slowdown = u32::try_from(watches.len().div_ceil(MAX_POOLS_AT_FULL_RATE)).unwrap_or(1);
        sleep(watches[0].spec.poll_interval(false) * slowdown).await;
        watches.extend(std::iter::from_fn(|| new.try_recv().ok()));
        watches.retain(|watch| !watch.waiter.is_closed());
        let Some(newest) = watches.last() else { continue };
        // A binding that still uses older settings for its balancer is not read, and so gets a job.
        let alike = watches.iter().filter(|watch| watch.spec == newest.spec);
        let pools = alike.map(|watch| watch.pool.clone()).collect();
        let mut found = read_pools(&*newest.driver, &pools, newest.limit).await;
        watches.retain(|watch| {
            let comparable = |pool| Pool { draining: Endpoints::new(), ..pool };
            let now = found.remove(&watch.pool).map(|it| it.map(comparable).map_err(String::from));
            now.as_ref() == Some(&watch.seen)
        });
    }
}

impl Access {
    /// Returns a future that completes once the binding's pool differs from `seen`.
    pub fn drift(
        &self,
        binding: &RouteBinding,
        driver: Box<dyn BalancerDriver>,
        limit: Duration,
        seen: Result<Pool, String>,
    ) -> impl Future<Output = ()> + use<> {
        let (waiter, changed) = oneshot::channel();
        let (spec, pool) = (binding.balancer.clone(), binding.pool.clone());
        let _ = self.watches.send(Watch { spec, pool, driver, limit, seen, waiter });
        async move { _ = changed.await }
    }
    /// Reads the pool as of now or slightly later. Concurrent jobs share one request.
    pub async fn read(
        &self,
        (spec, driver): (&Spec, &dyn BalancerDriver),
        pool: &str,
        limit: Duration,
    ) -> Result<Pool, BalancerError> {
        let asked_at = Instant::now();
        self.asked.lock().insert(pool.to_owned());
        let shared = async {
            let mut last = self.last.lock().await;
            let fresh = last.as_ref().filter(|(begun, of, _)| *begun > asked_at && of == spec);
            if let Some(found) = fresh.and_then(|(.., pools)| pools.get(pool)) {
                return Some(found.clone());
            }
            // Let the jobs that started with this one add their pools before the read begins.
            tokio::task::yield_now().await;
            let (begun, mut pools) = (Instant::now(), std::mem::take(&mut *self.asked.lock()));
            pools.insert(pool.to_owned());
            let found = read_pools(driver, &pools, limit).await;
            last.insert((begun, spec.clone(), found)).2.get(pool).cloned()
        };
        within(limit, shared)
            .await?
            .unwrap_or_else(|| Err(format!("the balancer's reply has no pool `{pool}`").into()))
    }
}
