//! State shared by the jobs on one balancer, so that many routes need few requests.

use std::{collections::BTreeSet, time::Duration};

use tokio::{
    sync::{Mutex, Semaphore},
    time::Instant,
};

use crate::{
    drivers::balancer::{BalancerDriver, BalancerError, Pool, Pools},
    engine::within,
    kinds::balancer::Spec,
};

/// The maximum number of concurrent calls other than reads. Each needs a connection.
const AT_ONCE: usize = 16;

pub struct Access {
    /// Held for each write, since the pools of one balancer may share a file or a reload.
    pub turn: Mutex<()>,
    pub calls: Semaphore,
    /// The pools that jobs are waiting to read.
    asked: parking_lot::Mutex<BTreeSet<String>>,
    /// The last read: its start time, the balancer settings that it used, and its result.
    last: Mutex<Option<(Instant, Spec, Pools)>>,
}

impl Default for Access {
    fn default() -> Self {
        let (turn, asked, last) = Default::default();
        Self { turn, calls: Semaphore::new(AT_ONCE), asked, last }
    }
}

/// Reads all pools in one request. If that fails, each pool gets the error.
pub async fn read_pools(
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

impl Access {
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
