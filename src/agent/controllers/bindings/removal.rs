//! The part of a job that removes members from a pool and waits for their requests to finish.

use std::time::Duration;

use tokio::time::sleep;

use super::{
    draining::{DrainingMembers, Removal},
    job::{Effect, Job},
};
use crate::{
    drivers::balancer::{BalancerError, PoolChange},
    kinds::{balancer::Spec, route::RouteBinding},
    model::Endpoints,
    os,
};

/// How long connections still count after `drain_timeout`, so that a stop that cuts them off gives
/// a warning.
const DRAIN_TIMEOUT_MARGIN: Duration = Duration::from_secs(1);

impl Job {
    /// Drops the members that another binding has taken over.
    pub(super) fn without_taken_over(&self, draining_members: DrainingMembers) -> DrainingMembers {
        self.desired.successors.iter().fold(draining_members, DrainingMembers::outside)
    }

    /// Removes the binding's members from a pool, except those that a successor needs there. A
    /// missing balancer counts as having removed them all, with a warning.
    pub(super) async fn leave_pool(
        &self,
        old: &RouteBinding,
        owned: &Endpoints,
        effect: &mut Effect,
    ) -> Result<(), String> {
        let left = match self.desired.successors.iter().find(|successor| successor.shares_pool(old))
        {
            Some(successor) => {
                let change = PoolChange {
                    rule: successor.rule.clone(),
                    ..PoolChange::draining(&(owned - &successor.members))
                };
                let is_due = !change.drain.is_empty() || successor.balancer != old.balancer;
                if is_due { self.change(successor, change, owned).await.map(drop) } else { Ok(()) }
            }
            None => self.write(self.driver(old).release(&old.pool, owned)).await,
        };
        match left {
            Ok(()) => {}
            Err(BalancerError::Absent(why)) => effect.warning = Some(why),
            Err(BalancerError::Failed(why)) => return Err(why),
        }
        effect.draining_members.add(old, owned.clone(), self.now());
        effect.draining_members =
            self.without_taken_over(std::mem::take(&mut effect.draining_members));
        Ok(())
    }

    async fn busy(&self, removal: &Removal) -> Result<Endpoints, String> {
        let binding = &removal.binding;
        let mut busy =
            match self.ask(self.driver(binding).drain(&binding.pool, &binding.members)).await {
                Ok(busy) => busy,
                Err(BalancerError::Absent(_)) => Endpoints::new(),
                Err(BalancerError::Failed(why)) => return Err(why),
            };
        busy.extend(removal.in_fixed_wait(self.now()));
        // A members file cannot report open requests, so look at TCP connections instead. That does
        // not work for Caddy, which keeps idle connections open for minutes after a reload.
        if matches!(binding.balancer, Spec::File(_))
            && busy != binding.members
            && self.now().since(removal.at) < binding.drain_limit() + DRAIN_TIMEOUT_MARGIN
        {
            let members = binding.members.clone();
            busy.extend(os::blocking(move || os::port::connected(&members)).await);
        }
        Ok(busy)
    }

    /// Returns the members that are still busy, and the removals that still need tracking.
    pub(super) async fn check_draining(
        &self,
        binding: &RouteBinding,
        all: DrainingMembers,
    ) -> Result<(Endpoints, DrainingMembers), String> {
        let (mut draining, mut open) = (Endpoints::new(), DrainingMembers::default());
        for removal in all.removals {
            let is_stale = self.now().since(removal.at) > removal.binding.drain_limit();
            let busy = match self.busy(&removal).await {
                // An error from a previous balancer must not fail the binding forever.
                Err(_) if is_stale && !removal.binding.shares_pool(binding) => Endpoints::new(),
                busy => busy?,
            };
            draining.extend(&busy);
            open.removals.extend((!removal.is_over(&busy, self.now())).then_some(removal));
        }
        Ok((draining, open))
    }

    /// Removes all members and waits for their requests to finish, since the route's service may be
    /// deleted next.
    pub(super) async fn remove_all_members(&self) -> Result<Effect, String> {
        let mut owned = self.owned();
        if let Some(last) = self.recorded().last().filter(|_| !self.unrecorded.is_subset(&owned))
            && let Ok(found) = self.ask(self.driver(&last).read(&last.pool)).await
        {
            owned.extend(&self.unrecorded & &found.serving);
        }
        let mut effect = Effect { draining_members: self.draining_members(), ..Effect::default() };
        for binding in self.recorded() {
            self.leave_pool(&binding, &owned, &mut effect).await?;
        }
        let draining_members = std::mem::take(&mut effect.draining_members).removals;
        for removal in draining_members.iter().filter(|it| !it.binding.members.is_empty()) {
            let binding = &removal.binding;
            while !self.busy(removal).await?.is_empty() {
                if self.now().since(removal.at) >= binding.drain_limit() {
                    self.ask(self.driver(binding).evict(&binding.pool, &binding.members)).await?;
                    effect.warning =
                        Some("did not finish draining within drain_timeout".to_owned());
                    break;
                }
                sleep(binding.balancer.poll_interval(true)).await;
            }
        }
        Ok(effect)
    }
}
