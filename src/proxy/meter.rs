//! Counts one pool's requests until the agent collects them.

use std::{collections::BTreeMap, net::SocketAddr};

use parking_lot::Mutex;

use crate::model::traffic::{Backlog, Counts, PoolTraffic, Reading};

#[derive(Default)]
pub struct Meter(Mutex<Tally>);

#[derive(Default)]
pub struct Tally {
    pub total: Counts,
    members: BTreeMap<SocketAddr, (Counts, Backlog)>,
}

impl Tally {
    pub fn counts(&mut self, member: SocketAddr) -> &mut Counts {
        &mut self.members.entry(member).or_default().0
    }

    pub fn backlog(&mut self, member: SocketAddr) -> &mut Backlog {
        &mut self.members.entry(member).or_default().1
    }
}

impl Meter {
    pub fn count(&self, change: impl FnOnce(&mut Tally)) {
        change(&mut self.0.lock());
    }

    /// Counts an attempt that a member did not answer. The request goes on to another member.
    pub fn count_failed_attempt(&self, member: SocketAddr) {
        self.count(|tally| tally.counts(member).record(true, None));
    }

    /// Counts a request for which no member was left.
    pub fn count_unanswered(&self) {
        self.count(|tally| tally.total.record(true, None));
    }

    /// Returns the traffic since the last call, or `None` if the pool has been idle. `in_flight`
    /// gives each member's open requests, and `held` those that wait for a member.
    pub fn take(
        &self,
        in_flight: impl Iterator<Item = (SocketAddr, usize)>,
        held: u64,
    ) -> Option<PoolTraffic> {
        let Tally { total, members } = {
            let mut tally = self.0.lock();
            let taken = std::mem::take(&mut *tally);
            for (&member, (_, backlog)) in taken.members.iter().filter(|(_, it)| it.1.waiting > 0) {
                tally.backlog(member).waiting = backlog.waiting;
            }
            taken
        };
        let reading = |counts| Reading { counts: Some(counts), ..Reading::default() };
        let of_member =
            |(member, (counts, backlog))| (member, Reading { backlog, ..reading(counts) });
        let mut traffic = PoolTraffic {
            total: Reading { in_flight: held, ..reading(total) },
            members: members.into_iter().map(of_member).collect(),
        };
        for (member, open) in in_flight.filter(|&(_, open)| open > 0) {
            let own = traffic.members.entry(member).or_insert_with(|| reading(Counts::default()));
            own.in_flight += open as u64;
            traffic.total.in_flight += open as u64;
        }
        (!traffic.members.is_empty() || traffic.total != reading(Counts::default()))
            .then_some(traffic)
    }
}
