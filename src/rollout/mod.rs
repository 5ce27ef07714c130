//! A pure function from a service, its instances, its routes' view of them and the time to the
//! next moves. It remembers nothing, so an agent that starts anew carries on where the last left off.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::model::{Generation, Hash, ProcessReport, ProcessState, Span, Timestamp};

/// A process that has exited this often is not just unlucky.
const CRASH_LOOP: u32 = 3;

#[derive(Clone, Debug)]
pub struct Goal {
    pub count: u32,
    /// The version on which instances start: the desired one, or else the last good one.
    pub version: Option<Hash>,
    /// Whether instances on other versions are replaced.
    pub rolling: bool,
    /// The last version that worked.
    pub good: Option<Hash>,
    /// The port of instance 0, where ports are fixed.
    pub first_port: Option<u16>,
    pub batch: usize,
    pub timeout: Duration,
    /// For which an instance of an unproven version has to stay healthy.
    pub min_healthy: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub index: u32,
    pub generation: Generation,
}

#[derive(Clone, Debug)]
pub struct Instance {
    pub slot: Slot,
    pub version: Hash,
    pub port: Option<u16>,
    pub stage: Stage,
    pub process: ProcessReport,
    /// Every balancer that answers has it as it should.
    pub joined: bool,
    /// Set while some balancer may still be using it: the longest that it waits for that.
    pub held: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Creating(Timestamp),
    Settled,
    /// Its create ended without it being healthy.
    Flawed,
    Deleting(Timestamp),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Move {
    Start(u32),
    /// It is healthy: its create succeeds, and it may get traffic.
    Admit(Slot),
    /// It did not turn healthy. With `halt`, that stops the rollout.
    Reject {
        slot: Slot,
        reason: String,
        halt: bool,
    },
    /// It is no longer wanted, before its create has ended.
    Abandon(Slot),
    /// A flawed one has turned healthy after all.
    Absolve(Slot),
    /// Its delete begins, which takes it out of the balancers.
    Retire(Slot),
    Stop {
        slot: Slot,
        drained: bool,
    },
    /// It has stopped, and its delete succeeds.
    Forget(Slot),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    Working,
    /// The right indices are up, healthy and in the balancers.
    Steady,
    /// Some are missing, and there is no version to start them on.
    Short,
    Ailing {
        index: u32,
        reason: String,
    },
}

/// Why a process that is not healthy should no longer be waited for.
pub fn ailment(process: &ProcessReport, timeout: Duration, now: Timestamp) -> Option<String> {
    let reason = process.reason.as_deref().unwrap_or("it is still starting");
    match process.state {
        ProcessState::Healthy => None,
        ProcessState::Unhealthy => Some(reason.to_owned()),
        _ if process.crashes >= CRASH_LOOP => Some(reason.to_owned()),
        _ => (now.since(process.since) >= timeout)
            .then(|| format!("not healthy within {}: {reason}", Span(timeout))),
    }
}

impl Instance {
    fn is_healthy(&self) -> bool {
        self.process.state == ProcessState::Healthy
    }

    fn is_serving(&self) -> bool {
        self.is_healthy() && self.joined && self.stage == Stage::Settled
    }

    fn is_in_flight(&self) -> bool {
        matches!(self.stage, Stage::Creating(_) | Stage::Deleting(_))
    }
}

/// At most one move for each index.
pub fn next(goal: &Goal, instances: &[Instance], now: Timestamp) -> (Vec<Move>, Verdict) {
    let mut indices: BTreeMap<u32, Vec<&Instance>> =
        (0..goal.count).map(|index| (index, Vec::new())).collect();
    for instance in instances {
        indices.entry(instance.slot.index).or_default().push(instance);
    }
    let mut round = Round { goal, instances, now, moves: Vec::new(), taken: BTreeSet::new() };
    for (&index, copies) in &indices {
        if let Some(step) = round.tend(index, copies) {
            round.taken.insert(index);
            round.moves.push(step);
        }
        if copies.iter().any(|copy| copy.is_in_flight()) {
            round.taken.insert(index);
        }
    }
    let wanted = || indices.range(..goal.count);
    let is_changing = |copies: &[&Instance]| match copies {
        [only] => only.is_in_flight() || (goal.is_current(only) && !only.is_serving()),
        _ => true,
    };
    let mut budget =
        goal.batch.saturating_sub(wanted().filter(|(_, copies)| is_changing(copies)).count());
    for (&index, copies) in wanted().filter(|_| goal.version.is_some()) {
        match copies[..] {
            [] => round.start(index),
            [old]
                if goal.rolling
                    && budget > 0
                    && !goal.is_current(old)
                    && !round.taken.contains(&index) =>
            {
                budget -= 1;
                round.start(index);
            }
            _ => {}
        }
    }
    let short = wanted().any(|(_, copies)| copies.is_empty());
    let verdict = round.verdict(short);
    (round.moves, verdict)
}

impl Goal {
    fn is_proven(&self, instance: &Instance) -> bool {
        self.good.as_ref() == Some(&instance.version)
    }

    fn is_current(&self, instance: &Instance) -> bool {
        self.version.as_ref() == Some(&instance.version)
    }
}

struct Round<'a> {
    goal: &'a Goal,
    instances: &'a [Instance],
    now: Timestamp,
    moves: Vec<Move>,
    /// The indices that have a move or a step already.
    taken: BTreeSet<u32>,
}

impl Round<'_> {
    /// The move for the copies that an index has: anything but starting another.
    fn tend(&self, index: u32, copies: &[&Instance]) -> Option<Move> {
        let goal = self.goal;
        if let Some(busy) = copies.iter().find(|copy| copy.is_in_flight()) {
            return self.advance(busy);
        }
        let keeper = copies
            .iter()
            .max_by_key(|copy| (goal.is_current(copy), copy.is_healthy(), copy.slot))?;
        let is_surplus = |copy: &&&Instance| {
            index >= goal.count
                || (copy.stage == Stage::Flawed && !goal.is_current(copy) && goal.version.is_some())
                || (copy.slot != keeper.slot && (keeper.is_serving() || !copy.is_healthy()))
        };
        match copies.iter().find(is_surplus) {
            Some(surplus) => Some(Move::Retire(surplus.slot)),
            None => (keeper.stage == Stage::Flawed && self.has_passed(keeper))
                .then_some(Move::Absolve(keeper.slot)),
        }
    }

    fn probation(&self, instance: &Instance) -> Duration {
        if self.goal.is_proven(instance) { Duration::ZERO } else { self.goal.min_healthy }
    }

    fn has_passed(&self, instance: &Instance) -> bool {
        instance.is_healthy() && self.now.since(instance.process.since) >= self.probation(instance)
    }

    fn advance(&self, instance: &Instance) -> Option<Move> {
        let (goal, now, slot, process) = (self.goal, self.now, instance.slot, &instance.process);
        match instance.stage {
            Stage::Deleting(_) if process.state == ProcessState::Stopped => {
                Some(Move::Forget(slot))
            }
            Stage::Deleting(since) => {
                (instance.held.is_none_or(|patience| now.since(since) >= patience))
                    .then_some(Move::Stop { slot, drained: instance.held.is_none() })
            }
            Stage::Creating(_) if slot.index >= goal.count || !goal.is_current(instance) => {
                Some(Move::Abandon(slot))
            }
            Stage::Creating(_) if self.has_passed(instance) => Some(Move::Admit(slot)),
            Stage::Creating(since) => {
                let reason = process.reason.clone().unwrap_or_default();
                let flapping = process.restarts >= CRASH_LOOP
                    || now.since(since) >= 2 * (goal.timeout + self.probation(instance));
                let reason = ailment(process, goal.timeout, now)
                    .or(flapping.then(|| format!("it does not stay healthy: {reason}")))?;
                Some(Move::Reject {
                    slot,
                    reason,
                    halt: !goal.is_proven(instance) && goal.good.is_some(),
                })
            }
            Stage::Settled | Stage::Flawed => None,
        }
    }

    /// Where ports are fixed, whichever instance has the port goes first.
    fn start(&mut self, index: u32) {
        let port = self.goal.first_port.map(|first| u32::from(first) + index);
        let holder =
            self.instances.iter().find(|other| port.is_some() && other.port.map(u32::from) == port);
        let (touched, step) = holder.map_or((index, Move::Start(index)), |holder| {
            (holder.slot.index, Move::Retire(holder.slot))
        });
        if self.taken.insert(touched) {
            self.moves.push(step);
        }
    }

    fn verdict(&self, short: bool) -> Verdict {
        let mut verdict = if short { Verdict::Short } else { Verdict::Steady };
        for instance in self.instances.iter().rev() {
            match ailment(&instance.process, self.goal.timeout, self.now) {
                Some(reason) => verdict = Verdict::Ailing { index: instance.slot.index, reason },
                None if !instance.is_serving() => return Verdict::Working,
                None => {}
            }
        }
        if self.taken.is_empty() { verdict } else { Verdict::Working }
    }
}
