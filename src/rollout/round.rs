//! Decides the moves of one rollout round.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::{
    BalancerRejection, CRASH_LOOP, Goal, Instance, Move, Stage, Verdict, VersionChoice,
    failure_reason,
};
use crate::model::{ProcessState, Timestamp};

/// Returns the next moves, at most one per index, and the service's status.
pub fn next(goal: &Goal, instances: &[Instance], now: Timestamp) -> (Vec<Move>, Verdict) {
    let mut indices: Indices = goal.indices.iter().map(|&index| (index, Vec::new())).collect();
    for instance in instances {
        indices.entry(instance.slot.index).or_default().push(instance);
    }
    let mut round = Round { goal, instances, now, moves: Vec::new(), taken: BTreeSet::new() };
    for (&index, copies) in &indices {
        if let Some(step) = round.next_for_existing(index, copies) {
            round.taken.insert(index);
            round.moves.push(step);
        }
        if copies.iter().any(|copy| copy.is_in_flight()) {
            round.taken.insert(index);
        }
    }
    let has_surplus = indices.len() > goal.indices.len();
    indices.retain(|index, _| goal.indices.contains(index));
    if let Some(halt) = round.failure() {
        round.moves.push(halt);
        return (round.moves, Verdict::Working);
    }
    if goal.version_choice != VersionChoice::NoVersion {
        round.fill(&indices);
        round.replace(&indices);
    }
    // If old instances stop first, an index is down while its batch is replaced.
    let has_gap = goal.batch_replaces && goal.stops_old_first();
    let is_up = |(index, copies): (&u32, &Vec<&Instance>)| {
        copies.iter().any(|copy| copy.is_serving()) || (has_gap && goal.batch.contains(index))
    };
    let verdict = match round.verdict(indices.values().any(Vec::is_empty)) {
        Verdict::Working if goal.is_under_way() && !has_surplus && indices.iter().all(is_up) => {
            Verdict::Rolling
        }
        other => other,
    };
    (round.moves, verdict)
}

impl Goal {
    /// Returns whether an instance must stop before its replacement can start.
    pub fn stops_old_first(&self) -> bool {
        self.first_port.is_some() || self.stop_first
    }

    fn is_trying(&self) -> bool {
        matches!(self.version_choice, VersionChoice::Trying { .. })
    }

    fn is_under_way(&self) -> bool {
        self.version_choice != VersionChoice::Holding
            && (!self.batch.is_empty() || self.canaries.is_some())
    }

    /// Returns whether the instance is starting on the last good version, for a scale-up that could
    /// not wait for the new one.
    fn is_fallback(&self, instance: &Instance) -> bool {
        matches!(instance.stage, Stage::Creating(_))
            && instance.proven
            && !instance.current
            && self.is_under_way()
    }
}

/// The instances at each index.
type Indices<'a> = BTreeMap<u32, Vec<&'a Instance>>;

struct Round<'a> {
    goal: &'a Goal,
    instances: &'a [Instance],
    now: Timestamp,
    moves: Vec<Move>,
    /// The indices that already have a move or a running step.
    taken: BTreeSet<u32>,
}

impl Round<'_> {
    /// Returns the next move for the existing instances at an index. Never starts a new instance.
    fn next_for_existing(&self, index: u32, copies: &[&Instance]) -> Option<Move> {
        let goal = self.goal;
        if let Some(busy) = copies.iter().find(|copy| copy.is_in_flight()) {
            return self.advance(busy);
        }
        let preferred = copies.iter().max_by_key(|copy| {
            (copy.current, copy.can_take_over(), copy.is_healthy(), copy.proven, copy.slot)
        })?;
        let is_surplus = |copy: &&&Instance| {
            !goal.indices.contains(&index)
                || (copy.stage == Stage::CreateFailed
                    && !copy.current
                    && goal.version_choice != VersionChoice::NoVersion)
                || (copy.slot != preferred.slot
                    && (preferred.can_take_over()
                        || (preferred.rejection.is_none()
                            && !copy.is_healthy()
                            && !(copy.proven && goal.canaries.is_some()))))
        };
        match copies.iter().find(is_surplus) {
            Some(surplus) => Some(Move::Retire(surplus.slot)),
            None => (preferred.stage == Stage::CreateFailed && self.has_passed(preferred))
                .then_some(Move::MarkRecovered(preferred.slot)),
        }
    }

    fn min_healthy_time(&self, instance: &Instance) -> Duration {
        if instance.proven { Duration::ZERO } else { self.goal.min_healthy }
    }

    fn has_passed(&self, instance: &Instance) -> bool {
        instance.is_healthy()
            && self.now.since(instance.process.since) >= self.min_healthy_time(instance)
    }

    fn advance(&self, instance: &Instance) -> Option<Move> {
        let (goal, now, slot, process) = (self.goal, self.now, instance.slot, &instance.process);
        let is_wanted =
            goal.indices.contains(&slot.index) && (instance.current || goal.is_fallback(instance));
        match instance.stage {
            Stage::Deleting(_) if process.state == ProcessState::Stopped => {
                Some(Move::Forget(slot))
            }
            Stage::Deleting(since) => {
                (instance.held.is_none_or(|timeout| now.since(since) >= timeout))
                    .then_some(Move::Stop { slot, drained: instance.held.is_none() })
            }
            Stage::Creating(_) if !is_wanted => Some(Move::Abandon(slot)),
            Stage::Creating(_) if self.has_passed(instance) => Some(Move::Admit(slot)),
            Stage::Creating(since) => {
                let reason = process.reason.as_ref().or(process.last_exit.as_ref());
                let flapping = process.restarts >= CRASH_LOOP
                    || now.since(since) >= 2 * (goal.timeout + self.min_healthy_time(instance));
                let reason =
                    failure_reason(process, goal.timeout, now).or(flapping.then(|| {
                        format!("does not stay healthy: {}", reason.map_or("", String::as_str))
                    }))?;
                Some(Move::Reject { slot, reason })
            }
            Stage::Settled | Stage::CreateFailed => None,
        }
    }

    /// Returns a `Halt` if any instance of the new version has failed, including one that was
    /// already serving.
    fn failure(&self) -> Option<Move> {
        let rejected = |slot| {
            self.moves.iter().find_map(|step| match step {
                Move::Reject { slot: which, reason } if *which == slot => Some(reason.clone()),
                _ => None,
            })
        };
        let on_trial = |new: &&Instance| {
            self.goal.is_trying()
                && new.current
                && !new.proven
                && self.goal.indices.contains(&new.slot.index)
        };
        self.instances.iter().filter(on_trial).find_map(|new| {
            let reason = match new.stage {
                Stage::Settled => failure_reason(&new.process, self.goal.timeout, self.now),
                _ => rejected(new.slot),
            };
            Some(Move::Halt { index: new.slot.index, reason: reason? })
        })
    }

    /// Starts instances at empty indices. If they come with a new version, they form its first
    /// batch. If a rollout is already in progress, they do not wait for its result.
    fn fill(&mut self, indices: &Indices) {
        let goal = self.goal;
        let empty = indices.iter().filter(|(_, copies)| copies.is_empty()).map(|(&index, _)| index);
        let empty: BTreeSet<u32> = empty.collect();
        if goal.is_trying() && !goal.is_under_way() && !empty.is_empty() {
            self.moves.push(Move::Batch { indices: empty.clone(), replaces: false });
        }
        let has_served = |new: &Instance| new.current && !new.proven && new.stage == Stage::Settled;
        let can_fall_back = goal.version_choice == VersionChoice::Trying { fallback: true };
        let falls_back =
            can_fall_back && goal.is_under_way() && !self.instances.iter().any(has_served);
        for index in empty {
            let is_fallback = (falls_back && !goal.batch.contains(&index))
                || (can_fall_back && goal.canaries.is_some());
            self.start(index, if is_fallback { Move::FallBack } else { Move::Start });
        }
    }

    /// Moves instances to the current version: first the current batch, then the next.
    fn replace(&mut self, indices: &Indices) {
        let goal = self.goal;
        let mut outdated: Vec<&Instance> = (indices.values())
            .filter_map(|copies| <[_; 1]>::try_from(&copies[..]).ok())
            .filter_map(|[old]| {
                (!old.current && !self.taken.contains(&old.slot.index)).then_some(old)
            })
            .collect();
        if let Some(canaries) = &goal.canaries {
            let due = outdated.iter().map(|old| old.slot.index).filter(|it| canaries.contains(it));
            return due.for_each(|index| self.start(index, Move::Start));
        }
        // A batch of added indices can be larger than the batch size. If they got the good version
        // while the rollout waited, they take their turn like any other.
        let resumes_batch = goal.batch_replaces || goal.version_choice == VersionChoice::Holding;
        let goes_back = |old: &Instance| match goal.version_choice {
            VersionChoice::Holding if goal.is_halted => {
                !old.is_healthy() || old.is_faulty || old.process.crashes > 0
            }
            // The rollout is only waiting, so one crash says nothing against its version.
            VersionChoice::Holding => {
                failure_reason(&old.process, goal.timeout, self.now).is_some()
            }
            _ => false,
        };
        let is_due = |old: &&&Instance| {
            (resumes_batch && goal.batch.contains(&old.slot.index)) || goes_back(old)
        };
        let mut due: BTreeSet<u32> =
            outdated.iter().filter(is_due).map(|old| old.slot.index).collect();
        let is_changing = |copies: &Vec<&Instance>| match copies[..] {
            // An instance that is unhealthy for unrelated reasons does not block the rollout.
            [only] if only.current => {
                !only.can_take_over()
                    && (only.is_in_flight()
                        || !only.proven
                        || goal.batch.contains(&only.slot.index))
            }
            [only] => self.taken.contains(&only.slot.index) && !goal.is_fallback(only),
            _ => true,
        };
        if (goal.version_choice != VersionChoice::Holding || goal.reverts)
            && goal.may_begin
            && due.is_empty()
            && !indices.values().any(is_changing)
        {
            // If the ports shift, an index waits until the instance using its new port has been
            // replaced.
            let evicts = |old: &Instance| {
                self.blocker(old.slot.index)
                    .is_some_and(|it| it.slot != old.slot && !self.taken.contains(&it.slot.index))
            };
            if !outdated.iter().all(|old| evicts(old)) {
                outdated.retain(|old| !evicts(old));
            }
            // Replace unhealthy instances first, since that costs no capacity.
            outdated.sort_by_key(|old| old.is_healthy());
            due.extend(outdated.iter().take(goal.batch_size).map(|old| old.slot.index));
            if !due.is_empty() && !goal.reverts {
                self.moves.push(Move::Batch { indices: due.clone(), replaces: true });
            }
        }
        for index in due {
            self.start(index, Move::Start);
        }
    }

    /// Returns the instance that must stop before one can start at `index`.
    fn blocker(&self, index: u32) -> Option<&Instance> {
        let port = self.goal.first_port.map(|first| u32::from(first) + index);
        self.instances.iter().find(|other| {
            (port.is_some() && other.port.map(u32::from) == port)
                || (self.goal.stop_first && other.slot.index == index)
        })
    }

    fn start(&mut self, index: u32, start: fn(u32) -> Move) {
        let blocker = self.blocker(index);
        let (touched, step) = blocker.map_or((index, start(index)), |blocker| {
            (blocker.slot.index, Move::Retire(blocker.slot))
        });
        if self.taken.insert(touched) {
            self.moves.push(step);
        }
    }

    fn verdict(&self, short: bool) -> Verdict {
        let mut verdict = if short { Verdict::Short } else { Verdict::Steady };
        for instance in self.instances.iter().rev() {
            match failure_reason(&instance.process, self.goal.timeout, self.now) {
                Some(reason) => verdict = Verdict::Unhealthy { index: instance.slot.index, reason },
                None if !instance.is_serving() => return Verdict::Working,
                None => {}
            }
        }
        let is_unfinished =
            !matches!(self.goal.version_choice, VersionChoice::Holding | VersionChoice::NoVersion)
                && self.instances.iter().any(|old| !old.current);
        let is_on_trial = self.instances.iter().any(|it| it.on_trial);
        let mut held = self.instances.iter().filter(|_| is_unfinished);
        match held.find_map(|it| Some((it.slot.index, it.rejection.as_ref()?))) {
            _ if !self.taken.is_empty() => Verdict::Working,
            Some((index, BalancerRejection { reason, lasting: true })) => {
                Verdict::Unhealthy { index, reason: format!("the rollout is blocked: {reason}") }
            }
            Some(_) => Verdict::Working,
            None if (is_unfinished || is_on_trial) && verdict == Verdict::Steady => {
                Verdict::Working
            }
            None => verdict,
        }
    }
}
