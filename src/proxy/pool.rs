//! One route's members: whose turn it is, which are still draining, and the requests that wait for
//! one.

use std::{
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Semaphore, watch},
    time::{Instant, sleep, timeout_at},
};

use super::{meter::Meter, own_reply::OwnReply};
use crate::{
    drivers::balancer::{self, PoolChange, Rule, weights::Weights},
    model::traffic::PoolTraffic,
};

/// The most requests that one route holds.
const MAX_HELD: u32 = 10_000;
/// Held requests go on this far apart, so that they do not overflow an instance's backlog.
const RELEASE_EVERY: Duration = Duration::from_micros(500);
/// How many requests may wait at the route's instances for the start of their bodies. Those of
/// known length lose only the chance of an early reply. The others may be conversations.
const SIZED_UPLOADS: usize = 2;
const OPEN_UPLOADS: usize = 32;

/// A request holds a reference to its member until its last byte, so a member is drained once all
/// references are dropped.
pub type Member = Arc<SocketAddr>;

pub struct Pool {
    state: Mutex<State>,
    pub meter: Meter,
    changed: watch::Sender<()>,
    held: Arc<AtomicU32>,
    pub sized_uploads: Arc<Semaphore>,
    pub open_uploads: Arc<Semaphore>,
}

#[derive(Default)]
struct State {
    /// `None` once the pool is released.
    rule: Option<Arc<Rule>>,
    /// Its hosts that it has served without `tls`. An empty name stands for any host.
    plain_hosts: Vec<String>,
    serving: Vec<Member>,
    draining: Vec<(SocketAddr, Weak<SocketAddr>)>,
    weights: Weights,
    /// The running sum of the serving members' weights. Empty if there are no weights.
    weight_sums: Vec<u64>,
    turn: usize,
}

pub enum Pick {
    Member(Member),
    /// The request should be held until this reports a change.
    Wait(watch::Receiver<()>),
    Nothing,
}

impl State {
    fn drain(&mut self, leaves: impl Fn(&SocketAddr) -> bool) {
        let leaving = self.serving.extract_if(.., |member| leaves(member));
        self.draining.extend(leaving.map(|member| (*member, Arc::downgrade(&member))));
    }

    fn sum_weights(&mut self) {
        let weighted = self.serving.iter().filter(|_| !self.weights.is_empty());
        let sums = weighted.scan(0, |sum, member| {
            *sum += u64::from(self.weights.get(member).copied().unwrap_or(1));
            Some(*sum)
        });
        self.weight_sums = sums.collect();
    }

    /// Returns the position of the member whose turn it is.
    fn next_turn(&mut self) -> usize {
        let turn = self.turn;
        self.turn = turn.wrapping_add(1);
        let Some(&total) = self.weight_sums.last() else { return turn % self.serving.len().max(1) };
        // Multiples of the golden ratio spread evenly and have no period, so a canary gets its share
        // of even a few requests, and of each kind of request that comes at a regular interval.
        let fraction = (turn as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
        self.weight_sums.partition_point(|&sum| sum <= (fraction * total) >> 32)
    }
}

impl Default for Pool {
    fn default() -> Self {
        let (state, meter, changed, held) = Default::default();
        let [sized_uploads, open_uploads] =
            [SIZED_UPLOADS, OPEN_UPLOADS].map(|turns| Semaphore::new(turns).into());
        Self { state, meter, changed, held, sized_uploads, open_uploads }
    }
}

impl Pool {
    pub fn rule(&self) -> Option<Arc<Rule>> {
        self.state.lock().rule.clone()
    }

    pub fn plain_hosts(&self) -> Vec<String> {
        self.state.lock().plain_hosts.clone()
    }

    pub fn has_members(&self) -> bool {
        !self.state.lock().serving.is_empty()
    }

    /// Returns the next member, in round-robin order or by weight, that this request has not tried.
    /// A request that has been held goes on waiting until there is one.
    pub fn pick(&self, tried: &[SocketAddr], hold: &Hold) -> Pick {
        let state = &mut *self.state.lock();
        let Some(rule) = &state.rule else {
            // Another pool may have taken over since this one was looked up.
            let mut change = self.changed.subscribe();
            change.mark_changed();
            return Pick::Wait(change);
        };
        if rule.is_paused || (state.serving.is_empty() && (rule.awaits_members || hold.0.is_some()))
        {
            return Pick::Wait(self.changed.subscribe());
        }
        let turn = state.next_turn().min(state.serving.len());
        let (earlier, later) = state.serving.split_at(turn);
        let member = later.iter().chain(earlier).find(|&member| !tried.contains(member));
        member.cloned().map_or(Pick::Nothing, Pick::Member)
    }

    /// A change with no rule releases the pool.
    pub fn change(&self, change: PoolChange) {
        let state = &mut *self.state.lock();
        state.rule = change.rule.map(Arc::new);
        let was_plain = |host: &str| state.plain_hosts.iter().any(|it| it == host || it.is_empty());
        let hosts = state.rule.iter().flat_map(|rule| {
            rule.hosts_or_any().filter(|host| rule.tls.is_none() || was_plain(host))
        });
        state.plain_hosts = hosts.map(str::to_owned).collect();
        state.drain(|address| change.drain.contains(address));
        for address in change.add {
            if state.serving.iter().all(|member| **member != address) {
                state.serving.push(address.into());
            }
        }
        if let Some(weights) = change.weights {
            state.weights = weights;
        }
        state.sum_weights();
        self.changed.send_replace(());
    }

    pub fn describe(&self) -> balancer::Pool {
        let state = &mut *self.state.lock();
        state.draining.retain(|(_, member)| member.strong_count() > 0);
        balancer::Pool {
            rule: state.rule.as_deref().cloned(),
            serving: state.serving.iter().map(|member| **member).collect(),
            draining: state.draining.iter().map(|&(address, _)| address).collect(),
            weights: state.weights.clone(),
            ..balancer::Pool::default()
        }
    }

    pub fn take_traffic(&self) -> Option<PoolTraffic> {
        let state = self.state.lock();
        // The pool itself holds one reference to each serving member.
        let serving = state.serving.iter().map(|it| (**it, Arc::strong_count(it) - 1));
        let draining = state.draining.iter().map(|(at, it)| (*at, it.strong_count()));
        self.meter.take(serving.chain(draining), self.held.load(Relaxed).into())
    }
}

/// Since when a request has been held, if it has been.
#[derive(Default)]
pub struct Hold(Option<Instant>);

/// Counts one held request for as long as it exists.
struct Counted(Arc<AtomicU32>);

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl Hold {
    /// Waits until the pool has changed.
    pub async fn wait(
        &mut self,
        pool: &Pool,
        mut change: watch::Receiver<()>,
    ) -> Result<(), OwnReply> {
        let Some(rule) = pool.rule() else { return Ok(()) };
        let deadline = *self.0.get_or_insert_with(Instant::now) + rule.hold_limit();
        let (position, _counted) = (pool.held.fetch_add(1, Relaxed), Counted(pool.held.clone()));
        if position >= MAX_HELD {
            return Err(OwnReply(503, "too many requests are waiting for this route"));
        }
        let too_long = OwnReply(503, "the route did not resume in time");
        let _ = timeout_at(deadline, change.changed()).await.map_err(|_| too_long)?;
        sleep(RELEASE_EVERY * position).await;
        Ok(())
    }
}
