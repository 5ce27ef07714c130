//! When an alert sends a message, and what it says. This does no I/O.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use serde::Serialize;

use crate::{
    agent::monitor::incidents::Incidents,
    model::{
        Address, Place, Timestamp,
        alert::{AlertState, Firing, Sending},
        text,
    },
    monitor::{Cause, Incident, Level},
    os::clock,
};

/// A message waits until no problem has been added for the first time, but no longer than the
/// second. Two messages of one sort are also at least the second apart.
const GATHER: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(15));
/// How long a problem has to stay away before it is reported as over, unless `after` is shorter.
const STAYS_AWAY: Duration = Duration::from_secs(30);
const RETRY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_mins(1));
/// The time, beyond the timeout, after which another agent's delivery counts as interrupted.
const DELIVERY_SLACK: Duration = Duration::from_secs(30);
/// These keep the stored state, and a message, small.
const MAX_PROBLEMS: usize = 250;
const MAX_TEXT_CHARS: usize = 300;
const MAX_LISTED: usize = 10;

/// The agent that acts, and the alert's settings.
pub struct Sender {
    pub place: Place,
    /// The agents that have been away for so long that this one ends their problems.
    pub gone: BTreeSet<Place>,
    pub after: Duration,
    pub timeout: Duration,
    pub now: Timestamp,
}

/// What a receiver gets. `address` and `since` are those of the first problem.
#[derive(Debug, Serialize)]
pub struct Message {
    pub text: String,
    state: &'static str,
    stack: String,
    environment: Option<String>,
    address: Option<Address>,
    since: Option<Timestamp>,
    addresses: Vec<Address>,
}

impl AlertState {
    /// Ends the delivery in progress. `outcome` is `None` unless this agent has just made it.
    ///
    /// A delivery whose agent died counts as made, so that it is never repeated, unless the receiver
    /// was already failing.
    pub fn conclude(&mut self, sender: &Sender, outcome: Option<Result<(), String>>) {
        let is_over = |it: &mut Sending| {
            it.by == sender.place || sender.now.since(it.at) > sender.timeout + DELIVERY_SLACK
        };
        let Some(Sending { is_resolved, addresses, .. }) = self.sending.take_if(is_over) else {
            return;
        };
        if let Err(why) = outcome.unwrap_or_else(|| self.error.clone().map_or(Ok(()), Err)) {
            self.next_try = sender.now + clock::back_off(self.failures, RETRY.0, RETRY.1);
            (self.failures, self.error) = (self.failures + 1, Some(why));
            return;
        }
        (self.failures, self.error) = (0, None);
        *(if is_resolved { &mut self.resolved_at } else { &mut self.fired_at }) = Some(sender.now);
        for address in addresses {
            match self.firing.get_mut(&address) {
                Some(firing) if is_resolved && firing.ended.is_some() => {
                    drop(self.firing.remove(&address));
                }
                // If it came back while it was being reported as over, it is news again.
                Some(firing) => firing.is_sent = !is_resolved,
                None => {}
            }
        }
    }

    /// Adds the problems that have lasted long enough, and marks those that are over.
    pub fn observe(&mut self, sender: &Sender, incidents: &Incidents) {
        let now = sender.now;
        let open =
            || incidents.open.iter().filter(|(_, it)| it.worst.cause.level != Level::Starting);
        let involved: BTreeSet<_> = open().flat_map(|(_, it)| it.latest.involved()).collect();
        for (address, firing) in &mut self.firing {
            let is_own = firing.seen_by == sender.place || sender.gone.contains(&firing.seen_by);
            if involved.contains(address) && (is_own || firing.ended.is_some()) {
                (firing.ended, firing.seen_by) = (None, sender.place.clone());
            } else if is_own && now >= incidents.warm_at {
                firing.ended.get_or_insert(now);
            }
        }
        let mut due: Vec<_> =
            open().filter(|(_, it)| it.worst.until.since(it.worst.since) >= sender.after).collect();
        due.sort_by_key(|(_, it)| Reverse(it.latest.level));
        for (address, open) in due {
            let Incident { cause, since, .. } = &open.worst;
            let cause = if open.latest.level == cause.level { &open.latest } else { cause };
            // A problem is news again when it gets worse for users.
            let is_known = self.firing.iter().any(|(other, firing)| {
                let is_same =
                    other == address || (firing.ended.is_none() && firing.covers.contains(address));
                let is_worse = cause.level > firing.level && cause.level.affects_users();
                is_same && (!is_worse || self.sending.is_some())
            });
            if is_known || self.firing.len() >= MAX_PROBLEMS {
                continue;
            }
            let text = format!("{} · {}", cause.level.word().to_uppercase(), cause.message);
            let firing = Firing {
                text: text::shorten(&text, MAX_TEXT_CHARS),
                since: *since,
                level: cause.level,
                covers: cause.blames.iter().map(Address::root).collect(),
                seen_by: sender.place.clone(),
                added: now,
                is_sent: false,
                ended: None,
            };
            self.firing.insert(address.clone(), firing);
        }
    }

    /// Begins a delivery if one is due, and returns whether it did. A problem is always reported
    /// before its end is.
    pub fn begin(&mut self, sender: &Sender) -> bool {
        let now = sender.now;
        if self.sending.is_some() || now < self.next_try {
            return false;
        }
        let is_resolved = self.firing.values().all(|firing| firing.is_sent);
        let due_at = |firing: &Firing| match (is_resolved, firing.is_sent) {
            (true, _) => Some(firing.ended? + sender.after.min(STAYS_AWAY)).filter(|&at| at <= now),
            (false, is_sent) => (!is_sent).then_some(firing.added),
        };
        let mut due: Vec<_> =
            self.firing.iter().filter_map(|(at, it)| Some((at, it, due_at(it)?))).collect();
        let times = || due.iter().map(|&(.., at)| now.since(at));
        let last = if is_resolved { self.resolved_at } else { self.fired_at };
        let is_spaced = last.is_none_or(|last| now.since(last) >= GATHER.1 || now < last);
        if !is_spaced || (times().min() < Some(GATHER.0) && times().max() < Some(GATHER.1)) {
            return false;
        }
        due.sort_by_key(|(_, firing, _)| (Reverse(firing.level), firing.since));
        let addresses = due.into_iter().map(|(address, ..)| address.clone()).collect();
        self.sending = Some(Sending { by: sender.place.clone(), at: now, is_resolved, addresses });
        true
    }

    /// Returns the message of the delivery in progress.
    pub fn message(&self, stack: &str, environment: Option<&str>) -> Message {
        let (is_resolved, addresses) =
            self.sending.clone().map(|it| (it.is_resolved, it.addresses)).unwrap_or_default();
        let all: Vec<_> = addresses.iter().filter_map(|address| self.firing.get(address)).collect();
        let line = |firing: &&Firing| match firing.ended.filter(|_| is_resolved) {
            Some(ended) => {
                let lasted = text::age(ended.since(firing.since));
                format!("RESOLVED after {lasted}: was {}", Cause::in_the_past(&firing.text))
            }
            None => format!("{} (since {} UTC)", firing.text, firing.since.time_of_day()),
        };
        let mut lines: Vec<_> = all.iter().take(MAX_LISTED).map(line).collect();
        lines.extend(
            all.len().checked_sub(MAX_LISTED + 1).map(|more| format!("and {} more", more + 1)),
        );
        let count =
            format!("{} problems{}:\n", all.len(), if is_resolved { " are over" } else { "" });
        Message {
            text: format!(
                "[{stack}{}] {}{}",
                environment.map(|name| format!(" {name}")).unwrap_or_default(),
                if all.len() > 1 { &count } else { "" },
                text::with_environment_flag(&lines.join("\n"), environment)
            ),
            state: if is_resolved { "resolved" } else { "firing" },
            stack: stack.to_owned(),
            environment: environment.map(str::to_owned),
            address: addresses.first().cloned(),
            since: all.first().map(|firing| firing.since),
            addresses,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// One agent, with a clock in seconds.
    struct Agent {
        place: Place,
        incidents: Incidents,
        level: Level,
    }

    fn agent(name: &str) -> Agent {
        Agent {
            place: Place::at(&format!("host.{name}").parse().unwrap()).unwrap(),
            incidents: Incidents::default(),
            level: Level::Down,
        }
    }

    impl Agent {
        fn sender(&self, second: u64) -> Sender {
            let [after, timeout] = [5, 10].map(Duration::from_secs);
            Sender {
                place: self.place.clone(),
                gone: [].into(),
                after,
                timeout,
                now: Timestamp(1000 * second),
            }
        }

        /// Sees these routes down, and returns the message that it begins to deliver.
        fn tick(&mut self, state: &mut AlertState, second: u64, down: usize) -> Option<Message> {
            let cause = |at| {
                Cause::new(
                    &format!("route.r{at}").parse().unwrap(),
                    self.level,
                    format!("r{at}: down"),
                )
            };
            let sender = self.sender(second);
            self.incidents.update((0..down).map(cause).collect(), sender.now);
            state.conclude(&sender, None);
            state.observe(&sender, &self.incidents);
            state.begin(&sender).then(|| state.message("shop", None))
        }

        /// Plays 200 seconds, and returns the state and size of each message that was delivered.
        fn play(
            &mut self,
            down: impl Fn(u64) -> usize,
            works_from: u64,
        ) -> Vec<(&'static str, usize)> {
            let (mut state, mut delivered) = (AlertState::default(), Vec::new());
            for second in 0..200 {
                let Some(message) = self.tick(&mut state, second, down(second)) else { continue };
                let outcome = if second >= works_from { Ok(()) } else { Err("refused".to_owned()) };
                delivered
                    .extend(outcome.is_ok().then_some((message.state, message.addresses.len())));
                state.conclude(&self.sender(second), Some(outcome));
            }
            assert_eq!(state.firing, [].into());
            delivered
        }
    }

    const ONCE: [(&str, usize); 2] = [("firing", 1), ("resolved", 1)];

    #[test]
    fn a_problem_is_reported_once_it_has_lasted_and_again_when_it_is_over() {
        assert_eq!(agent("a").play(|second| usize::from(second < 60), 0), ONCE);
        assert_eq!(agent("a").play(|second| usize::from(second < 4), 0), []);
    }

    #[test]
    fn a_problem_that_comes_and_goes_is_reported_once() {
        assert_eq!(agent("a").play(|second| usize::from(second < 100 && second % 16 < 8), 0), ONCE);
    }

    #[test]
    fn a_problem_is_reported_again_when_it_gets_worse_and_not_when_it_eases() {
        let (mut state, mut agent) = (AlertState::default(), agent("a"));
        let mut texts = Vec::new();
        for second in 0..120 {
            agent.level = if (40..80).contains(&second) { Level::Down } else { Level::Degraded };
            texts.extend(agent.tick(&mut state, second, 1).map(|it| it.text[..11].to_owned()));
        }
        assert_eq!(texts, ["[shop] DEGR", "[shop] DOWN"]);
    }

    #[test]
    fn a_storm_is_one_message() {
        let spreading =
            |second| if second < 60 { usize::try_from(5 * second).unwrap().min(40) } else { 0 };
        assert_eq!(agent("a").play(spreading, 0), [("firing", 40), ("resolved", 40)]);
    }

    #[test]
    fn a_message_is_tried_until_it_is_delivered_even_if_the_problem_is_over() {
        assert_eq!(agent("a").play(|second| usize::from(second < 20), 60), ONCE);
    }

    #[test]
    fn neither_a_restarted_agent_nor_another_one_repeats_or_ends_a_problem() {
        let (mut state, mut first) = (AlertState::default(), agent("a"));
        let sent = (0..20).find(|&second| first.tick(&mut state, second, 1).is_some()).unwrap();
        // It dies before it can store the outcome.
        let (mut restarted, mut other) = (agent("a"), agent("b"));
        for second in sent + 1..100 {
            assert!(
                other
                    .tick(&mut state, second, 0)
                    .or(restarted.tick(&mut state, second, 1))
                    .is_none()
            );
        }
    }
}
