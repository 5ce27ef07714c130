//! Decides which unhealthy instance is restarted next.
//!
//! When every check fails because a database is down, restarts fix nothing, and restarting
//! everything at once would leave nothing running when it returns. So a service restarts one
//! instance, and moves on to the next only once that has helped, or after a pause that grows each
//! time it has not.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use crate::{
    model::{Address, EntryId},
    os::clock,
};

/// The minimum time between any two health restarts on this machine.
const SPACING: Duration = Duration::from_secs(1);
const FIRST_PAUSE: Duration = Duration::from_secs(30);
const LONGEST_PAUSE: Duration = Duration::from_mins(10);

#[derive(Default)]
pub struct RestartQueue {
    services: BTreeMap<Address, Queue>,
    last: Option<Instant>,
}

#[derive(Default)]
struct Queue {
    /// The instances in request order, each with when it last passed a check.
    waiting: Vec<(EntryId, Option<Instant>)>,
    /// The last restart, until its instance is healthy again.
    trial: Option<Trial>,
    unhelpful_restarts: u32,
}

struct Trial {
    of: EntryId,
    began: Instant,
    until: Instant,
}

impl RestartQueue {
    /// Returns whether the instance may restart now. Called after each failed check once a restart
    /// is needed. `takes` is the longest that it may need to stop and become healthy again.
    pub fn ask(&mut self, id: &EntryId, passed: Option<Instant>, takes: Duration) -> bool {
        let now = Instant::now();
        let queue = self.services.entry(id.address.root()).or_default();
        if queue.waiting.iter().all(|(other, _)| other != id) {
            queue.waiting.push((id.clone(), passed));
        }
        // An instance that was healthy after the last restart has a different problem.
        let may_go = |passed: Option<Instant>| {
            queue.trial.as_ref().is_none_or(|trial| {
                now >= trial.until || (passed > Some(trial.began) && now >= trial.began + takes)
            })
        };
        let first = queue.waiting.iter().find(|(_, passed)| may_go(*passed));
        if first.is_none_or(|(first, _)| first != id)
            || self.last.is_some_and(|last| now < last + SPACING)
        {
            return false;
        }
        queue.waiting.retain(|(other, _)| other != id);
        let until =
            now + takes + clock::back_off(queue.unhelpful_restarts, FIRST_PAUSE, LONGEST_PAUSE);
        queue.trial = Some(Trial { of: id.clone(), began: now, until });
        queue.unhelpful_restarts += 1;
        self.last = Some(now);
        true
    }

    /// Removes an instance from the queue, because it has exited or no longer needs a restart.
    pub fn withdraw(&mut self, id: &EntryId) {
        if let Some(queue) = self.services.get_mut(&id.address.root()) {
            queue.waiting.retain(|(other, _)| other != id);
        }
    }

    /// Records that an instance is healthy or permanently stopped.
    pub fn mark_recovered(&mut self, id: &EntryId) {
        self.withdraw(id);
        if let Some(queue) = self.services.get_mut(&id.address.root())
            && queue.trial.take_if(|trial| trial.of == *id).is_some()
        {
            // If an outage has just ended, give the other instances a moment to recover.
            (queue.unhelpful_restarts, self.last) = (0, Some(Instant::now()));
        }
        self.services.retain(|_, queue| queue.trial.is_some() || !queue.waiting.is_empty());
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn id(address: &str) -> EntryId {
        EntryId { address: address.parse().unwrap(), generation: 1 }
    }

    /// Requests a restart for every instance each second. Returns the second and instance of each
    /// restart.
    async fn outage(
        restarts: &mut RestartQueue,
        ailing: &[&str],
        seconds: u32,
    ) -> Vec<(u32, usize)> {
        let mut restarted = Vec::new();
        for second in 0..seconds {
            let due = (0..ailing.len()).filter(|&at| restarts.ask(&id(ailing[at]), None, SECOND));
            restarted.extend(due.map(|at| (second, at)));
            advance(SECOND).await;
        }
        restarted
    }

    const FLEET: [&str; 3] = ["service.web[0]", "service.web[1]", "service.web[2]"];

    #[tokio::test(start_paused = true)]
    async fn restarts_that_do_not_help_come_ever_further_apart_and_to_each_in_turn() {
        let restarted = outage(&mut RestartQueue::default(), &FLEET, 3600).await;
        assert_eq!(restarted[..4].iter().map(|&(_, at)| at).collect::<Vec<_>>(), [0, 1, 2, 0]);
        assert!(restarted[1].0 >= 15 && restarted.len() < 20, "{restarted:?}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_restart_that_helps_makes_way_for_the_next() {
        let mut restarts = RestartQueue::default();
        assert_eq!(outage(&mut restarts, &FLEET, 5).await, [(0, 0)]);
        restarts.mark_recovered(&id(FLEET[0]));
        assert_eq!(outage(&mut restarts, &FLEET[1..], 5).await, [(1, 0)]);
    }

    #[tokio::test(start_paused = true)]
    async fn an_instance_that_stays_broken_holds_up_no_later_case() {
        let mut restarts = RestartQueue::default();
        assert_eq!(outage(&mut restarts, &FLEET[..1], 5).await, [(0, 0)]);
        assert!(restarts.ask(&id(FLEET[1]), Some(Instant::now()), SECOND));
    }

    #[tokio::test(start_paused = true)]
    async fn different_services_do_not_restart_together() {
        let restarted =
            outage(&mut RestartQueue::default(), &["service.a[0]", "service.b[0]"], 5).await;
        assert_eq!(restarted, [(0, 0), (1, 1)]);
    }
}
