//! The part of a job that removes members from a pool and waits for their requests to finish.

use std::time::Duration;

use tokio::time::sleep;

use super::{
    departures::{Departure, Departures},
    job::{Effect, Job},
};
use crate::{
    drivers::balancer::{PoolChange, Trouble},
    kinds::{balancer::Spec, route::Link},
    model::Endpoints,
    os::{self, clock},
};

/// How long connections still count after `drain_timeout`, so that a stop that cuts them off gives
/// a warning.
const LATE_STOP: Duration = Duration::from_secs(1);

impl Job {
    /// Drops the members that another binding has taken over.
    pub(super) fn unclaimed(&self, departures: Departures) -> Departures {
        self.wish.heirs.iter().fold(departures, Departures::outside)
    }

    /// Removes the binding's members from a pool, except those that a successor needs there. A
    /// missing balancer counts as having removed them all, with a warning.
    pub(super) async fn leave(
        &self,
        old: &Link,
        owned: &Endpoints,
        effect: &mut Effect,
    ) -> Result<(), String> {
        let left = match self.wish.heirs.iter().find(|heir| heir.shares_pool(old)) {
            Some(heir) => {
                let change = PoolChange {
                    rule: heir.rule.clone(),
                    ..PoolChange::draining(&(owned - &heir.members))
                };
                let is_due = !change.drain.is_empty() || heir.balancer != old.balancer;
                if is_due { self.change(heir, change, owned).await.map(drop) } else { Ok(()) }
            }
            None => self.write(self.target(old).release(&old.pool, owned)).await,
        };
        match left {
            Ok(()) => {}
            Err(Trouble::Absent(why)) => effect.warning = Some(why),
            Err(Trouble::Failed(why)) => return Err(why),
        }
        effect.departures.add(old, owned.clone(), clock::now());
        effect.departures = self.unclaimed(std::mem::take(&mut effect.departures));
        Ok(())
    }

    async fn busy(&self, departure: &Departure) -> Result<Endpoints, String> {
        let link = &departure.link;
        let mut busy = match self.ask(self.target(link).drain(&link.pool, &link.members)).await {
            Ok(busy) => busy,
            Err(Trouble::Absent(_)) => Endpoints::new(),
            Err(Trouble::Failed(why)) => return Err(why),
        };
        busy.extend(departure.waited_for(clock::now()));
        // A members file cannot report open requests, so look at TCP connections instead. That does
        // not work for Caddy, which keeps idle connections open for minutes after a reload.
        if matches!(link.balancer, Spec::File(_))
            && busy != link.members
            && clock::now().since(departure.at) < link.patience() + LATE_STOP
        {
            let members = link.members.clone();
            busy.extend(os::blocking(move || os::port::connected(&members)).await);
        }
        Ok(busy)
    }

    /// Returns the members that are still busy, and the removals that still need tracking.
    pub(super) async fn follow_up(
        &self,
        link: &Link,
        all: Departures,
    ) -> Result<(Endpoints, Departures), String> {
        let (mut draining, mut open) = (Endpoints::new(), Departures::default());
        for departure in all.departed {
            let is_stale = clock::now().since(departure.at) > departure.link.patience();
            let busy = match self.busy(&departure).await {
                // An error from a previous balancer must not fail the binding forever.
                Err(_) if is_stale && !departure.link.shares_pool(link) => Endpoints::new(),
                busy => busy?,
            };
            draining.extend(&busy);
            open.departed.extend((!departure.is_over(&busy, clock::now())).then_some(departure));
        }
        Ok((draining, open))
    }

    /// Removes all members and waits for their requests to finish, since the route's service may be
    /// deleted next.
    pub(super) async fn vacate(&self) -> Result<Effect, String> {
        let owned = self.owned();
        let mut effect = Effect { departures: self.departures(), ..Effect::default() };
        for link in self.recorded() {
            self.leave(&link, &owned, &mut effect).await?;
        }
        let departures = std::mem::take(&mut effect.departures).departed;
        for departure in departures.iter().filter(|it| !it.link.members.is_empty()) {
            let link = &departure.link;
            while !self.busy(departure).await?.is_empty() {
                if clock::now().since(departure.at) >= link.patience() {
                    self.ask(self.target(link).evict(&link.pool, &link.members)).await?;
                    effect.warning =
                        Some("did not finish draining within drain_timeout".to_owned());
                    break;
                }
                sleep(link.balancer.pace(true)).await;
            }
        }
        Ok(effect)
    }
}
