//! What the jobs on one balancer share, so that many routes make few exchanges with it.

use std::{collections::BTreeSet, time::Duration};

use tokio::{
    sync::{Mutex, Semaphore},
    time::Instant,
};

use crate::{
    engine::within,
    providers::balancer::{Pool, Pools, Spec, Target, Trouble},
};

/// Calls other than reads, each of which takes a connection.
const AT_ONCE: usize = 16;

pub struct Access {
    /// Held for each write, since the pools of one balancer may share a file or a reload.
    pub turn: Mutex<()>,
    pub calls: Semaphore,
    /// The pools that jobs are waiting to have read.
    asked: parking_lot::Mutex<BTreeSet<String>>,
    /// The last read, with when it began and how the balancer was reached.
    last: Mutex<Option<(Instant, Spec, Pools)>>,
}

impl Default for Access {
    fn default() -> Self {
        let (turn, asked, last) = Default::default();
        Self { turn, calls: Semaphore::new(AT_ONCE), asked, last }
    }
}

/// One exchange for all of them. Where that fails, it fails for each.
pub async fn read_pools(target: &dyn Target, pools: &BTreeSet<String>, limit: Duration) -> Pools {
    let read = async {
        match pools.first().filter(|_| pools.len() == 1) {
            Some(only) => Ok([(only.clone(), target.read(only).await)].into()),
            None => target.read_all(pools).await,
        }
    };
    let read = within(limit, read).await.map_err(Trouble::from).flatten();
    read.unwrap_or_else(|why| pools.iter().map(|pool| (pool.clone(), Err(why.clone()))).collect())
}

impl Access {
    /// The pool as it is now or a moment later. Jobs that ask together share one exchange.
    pub async fn read(
        &self,
        (spec, target): (&Spec, &dyn Target),
        pool: &str,
        limit: Duration,
    ) -> Result<Pool, Trouble> {
        let asked_at = Instant::now();
        self.asked.lock().insert(pool.to_owned());
        let shared = async {
            let mut last = self.last.lock().await;
            let fresh = last.as_ref().filter(|(begun, of, _)| *begun > asked_at && of == spec);
            if let Some(found) = fresh.and_then(|(.., pools)| pools.get(pool)) {
                return Some(found.clone());
            }
            // Those that were started with this job get to ask before it begins.
            tokio::task::yield_now().await;
            let (begun, mut pools) = (Instant::now(), std::mem::take(&mut *self.asked.lock()));
            pools.insert(pool.to_owned());
            let found = read_pools(target, &pools, limit).await;
            last.insert((begun, spec.clone(), found)).2.get(pool).cloned()
        };
        within(limit, shared)
            .await?
            .unwrap_or_else(|| Err(format!("it says nothing of `{pool}`").into()))
    }
}
