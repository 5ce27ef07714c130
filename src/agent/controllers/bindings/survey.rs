//! Checks idle route bindings for drift, with one request per balancer. Only a binding whose pool
//! has changed gets a job.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    Bindings, Tracked,
    access::{Access, read_pools},
};
use crate::{
    drivers::balancer::{Pool, Pools},
    model::{Address, Endpoints},
};

/// A balancer with more pools than this is read proportionally less often.
const POOLS_AT_FULL_PACE: usize = 250;
/// The pause before a balancer with no idle binding is considered again.
const RECHECK: Duration = Duration::from_millis(500);

pub struct Balancer {
    pub access: Arc<Access>,
    /// When its next drift check starts. `None` while one is running.
    pub due: Option<Instant>,
}

impl Default for Balancer {
    fn default() -> Self {
        Self { access: Arc::default(), due: Some(Instant::now() + RECHECK) }
    }
}

pub struct Survey {
    balancer: String,
    bindings: Vec<Address>,
    pools: Pools,
    pause: Duration,
}

impl Tracked {
    fn is_resting(&self) -> bool {
        self.due.is_none() && self.running.is_none() && !self.desired.starting
    }
}

impl Bindings {
    pub(super) fn start_surveys(&mut self) {
        let now = Instant::now();
        for (name, balancer) in &mut self.balancers {
            if balancer.due.is_none_or(|due| due > now) {
                continue;
            }
            let own =
                self.tracked.iter().filter(|(at, it)| it.is_resting() && at.part() == Some(name));
            let own: Vec<_> = own
                .filter_map(|(at, it)| Some((at, it.binding.as_ref()?, it.desired.timeout)))
                .collect();
            let Some(&(address, first, limit)) = own.first() else {
                balancer.due = Some(now + RECHECK);
                continue;
            };
            // A binding that still uses older settings for its balancer is not read, and so gets a
            // job.
            let alike = own.iter().filter(|(_, binding, _)| binding.balancer == first.balancer);
            let pools = alike.map(|(_, binding, _)| binding.pool.clone()).collect();
            let slowdown = u32::try_from(own.len().div_ceil(POOLS_AT_FULL_PACE)).unwrap_or(1);
            let (driver, pause) =
                (first.driver(&self.folder, address), first.balancer.pace(false) * slowdown);
            let (balancer_name, bindings) =
                (name.clone(), own.iter().map(|&(at, ..)| at.clone()).collect());
            balancer.due = None;
            self.surveys.spawn(async move {
                Survey {
                    balancer: balancer_name,
                    bindings,
                    pools: read_pools(&*driver, &pools, limit).await,
                    pause,
                }
            });
        }
    }

    /// Processes the result of a drift check. Returns whether any binding now needs a job.
    pub(super) fn take_survey(
        &mut self,
        Survey { balancer, bindings, mut pools, pause }: Survey,
    ) -> bool {
        let (now, mut any) = (Instant::now(), false);
        self.balancers.entry(balancer).and_modify(|balancer| balancer.due = Some(now + pause));
        for address in &bindings {
            let Some(tracked) = self.tracked.get_mut(address).filter(|it| it.is_resting()) else {
                continue;
            };
            let found = tracked.binding.as_ref().and_then(|binding| pools.remove(&binding.pool));
            let comparable = |pool| Pool { draining: Endpoints::new(), ..pool };
            if found.map(|found| found.map(comparable).map_err(String::from)) != tracked.seen {
                (tracked.due, any) = (Some(now), true);
            }
        }
        any
    }
}
