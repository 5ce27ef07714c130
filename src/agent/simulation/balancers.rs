//! The model's clock, ports and balancers.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::{Instant, sleep};

use super::{
    invariants,
    world::{Caller, DRAIN_TIMEOUT, EDGE, FOREIGN, FRONT, Model, Sabotage},
};
use crate::{
    agent::{
        monitor::{LoadQuery, RecentTraffic},
        system::{Reservation, System},
    },
    drivers::balancer::{
        BalancerDriver, BalancerError, Pool, PoolChange, Pools, Spec, driver::Result,
    },
    model::{Address, Endpoints, Timestamp},
    os::port::AUTOMATIC,
};

pub struct ModelSystem {
    pub caller: Caller,
    /// How much CPU time a round takes. With more than none, some rounds are partial.
    pub round_cost: Duration,
    pub readings: AtomicU32,
}

#[async_trait]
impl System for ModelSystem {
    fn now(&self) -> Timestamp {
        self.caller.world.now()
    }

    fn cpu_time(&self) -> Duration {
        self.round_cost * self.readings.fetch_add(1, Relaxed)
    }

    fn reserve_port(&self, _: u16) -> io::Result<Reservation> {
        Ok(Box::new(()))
    }

    fn reserve_free_port(&self, _: IpAddr) -> io::Result<(u16, Reservation)> {
        let mut model = self.caller.world.model();
        model.ports_used += 1;
        Ok((AUTOMATIC.start + model.ports_used, Box::new(())))
    }

    fn check_port(&self, _: SocketAddr) -> io::Result<()> {
        Ok(())
    }

    async fn write_file(&self, path: PathBuf, content: Vec<u8>) -> io::Result<()> {
        self.caller.effect("a file is written", |_| std::fs::write(path, content)).await
    }

    async fn traffic(
        &self,
        service: &Address,
        after: Option<Instant>,
        recent: Duration,
    ) -> RecentTraffic {
        sleep(Duration::from_secs(after.is_some().into())).await;
        self.caller.world.model().traffic.recent(service, after, recent)
    }

    async fn load(&self, _: &Address, _: &LoadQuery) -> Option<f64> {
        self.caller.turn().await;
        self.caller.world.model().traffic.read_load()
    }

    fn balancer_replacing(
        &self,
        _: &Spec,
        name: &str,
        _: &[Spec],
        _: &Endpoints,
    ) -> Box<dyn BalancerDriver> {
        Box::new(ModelBalancer { caller: self.caller.clone(), name: name.to_owned() })
    }
}

struct ModelBalancer {
    caller: Caller,
    name: String,
}

impl ModelBalancer {
    /// Waits for as long as the balancer hangs.
    async fn connect(&self) {
        self.caller.turn().await;
        while self.caller.world.model().hung.contains(&self.name) {
            sleep(Duration::from_millis(200)).await;
            self.caller.turn().await;
        }
    }

    fn pool(&self, model: &Model, name: &str) -> Result<Pool> {
        let mut running = model.processes.values();
        if self.name == FRONT && !running.any(|it| it.entry.address.name() == FRONT) {
            return Err(BalancerError::Absent("not running".to_owned()));
        }
        let mut found = Pool::default();
        if let Some(pool) = model.pools.get(&(self.name.clone(), name.to_owned())) {
            (found.rule, found.serving) = (pool.rule.clone(), pool.serving.clone());
            found.weights.clone_from(&pool.weights);
            if self.caller.world.sabotage != Some(Sabotage::HidesOpenRequests) {
                let busy = pool.busy_until.iter().filter(|(_, until)| model.now < **until);
                found.draining = busy.map(|(&member, _)| member).collect();
            }
        }
        found.serving.extend((self.name == EDGE).then_some(FOREIGN));
        Ok(found)
    }
}

#[async_trait]
impl BalancerDriver for ModelBalancer {
    async fn ping(&self) -> Result<()> {
        self.read("").await.map(drop)
    }

    async fn read(&self, pool: &str) -> Result<Pool> {
        self.connect().await;
        let mut model = self.caller.world.model();
        if model.has_fault() {
            Err("the reply was lost".to_owned().into())
        } else {
            self.pool(&model, pool)
        }
    }

    async fn read_all(&self, pools: &BTreeSet<String>) -> Result<Pools> {
        self.ping().await?;
        let model = self.caller.world.model();
        Ok(pools.iter().map(|name| (name.clone(), self.pool(&model, name))).collect())
    }

    async fn change(&self, name: &str, change: PoolChange) -> Result<Pool> {
        self.connect().await;
        let write = |model: &mut Model| {
            self.pool(model, name)?;
            if model.has_fault() {
                return Err("the write was refused".to_owned().into());
            }
            model.log(format!("{}: {name} +{:?} -{:?}", self.name, change.add, change.drain));
            invariants::check_pool_change(model, &self.name, name, &change);
            // Most requests end soon, and a few outlast the drain timeout.
            let longest = if model.has_fault() { 2 * DRAIN_TIMEOUT } else { DRAIN_TIMEOUT / 4 };
            let until = model.now + longest.mul_f64(model.rng.f64());
            let pool = model.pools.entry((self.name.clone(), name.to_owned())).or_default();
            pool.busy_until
                .extend((&pool.serving & &change.drain).into_iter().map(|it| (it, until)));
            pool.busy_until.retain(|member, _| !change.add.contains(member));
            pool.weights = change.weights.unwrap_or(std::mem::take(&mut pool.weights));
            (pool.rule, pool.serving) =
                (change.rule, &(&pool.serving | &change.add) - &change.drain);
            if model.has_fault() {
                Err("the reply was lost".to_owned().into())
            } else {
                self.pool(model, name)
            }
        };
        self.caller.effect("a balancer is written", write).await
    }

    /// A real balancer forgets a member's weight together with the member.
    async fn release(&self, pool: &str, members: &Endpoints) -> Result<()> {
        let change = PoolChange { weights: Some([].into()), ..PoolChange::draining(members) };
        self.change(pool, change).await.map(drop)
    }

    async fn drain(&self, pool: &str, members: &Endpoints) -> Result<Endpoints> {
        Ok(&self.read(pool).await?.draining & members)
    }

    async fn evict(&self, pool: &str, members: &Endpoints) -> Result<()> {
        self.connect().await;
        let evict = |model: &mut Model| {
            let pool = model.pools.entry((self.name.clone(), pool.to_owned())).or_default();
            pool.busy_until.retain(|member, _| !members.contains(member));
        };
        self.caller.effect("an eviction", evict).await;
        Ok(())
    }
}
