//! Autoscaling decisions: a pure function from a service's recent load to its next count.
//!
//! The load is the whole service's, so it does not depend on the count. The count goes up if the
//! load has been above what the instances can take for a few readings, and down to what the peak of
//! a long time needs. Between those two lies a margin, so noise changes nothing.

#[cfg(test)]
mod tests;

use std::{collections::VecDeque, time::Duration};

use crate::{
    kinds::service::autoscale::Autoscale,
    model::{Span, Timestamp},
};

/// The pause between two readings.
pub const INTERVAL: Duration = Duration::from_secs(2);
/// How many readings in a row must be too high, and by what factor.
const HIGH_READINGS: usize = 3;
const TOLERANCE: f64 = 1.1;
/// One step up at most doubles the count, or adds this many.
const LEAST_STEP_LIMIT: u32 = 4;
/// The least time between two steps down, unless `down_after` is shorter.
const BETWEEN_STEPS_DOWN: Duration = Duration::from_secs(30);
/// Readings that are further apart than this say nothing about the time in between.
const LONGEST_GAP: Duration = Duration::from_secs(15);

/// The readings since the figure was last missing.
#[derive(Default)]
pub struct Readings {
    /// The latest few, oldest first.
    latest: VecDeque<(Timestamp, f64)>,
    /// Each reading that is higher than all later ones, oldest first.
    peaks: VecDeque<(Timestamp, f64)>,
    since: Timestamp,
    /// The count, and when it was first seen.
    count: Option<(u32, Timestamp)>,
}

#[derive(Debug, PartialEq)]
pub struct Decision {
    pub count: u32,
    pub reason: String,
}

impl Readings {
    /// Adds a reading, which is `None` if the figure is missing. It is kept for `down_after`.
    pub fn add(&mut self, at: Timestamp, load: Option<f64>, down_after: Duration) {
        let is_continued = self.latest.back().is_some_and(|last| at.since(last.0) <= LONGEST_GAP);
        if load.is_none() || !is_continued {
            *self = Self { since: at, count: self.count, ..Self::default() };
        }
        let Some(load) = load else { return };
        self.latest.push_back((at, load));
        self.latest.drain(..self.latest.len().saturating_sub(HIGH_READINGS));
        self.peaks.retain(|&(then, peak)| peak > load && at.since(then) <= down_after);
        self.peaks.push_back((at, load));
    }

    /// Notes the service's count. A decision uses only what was read after it changed.
    pub fn set_count(&mut self, count: u32, now: Timestamp) {
        self.count = self.count.filter(|it| it.0 == count).or(Some((count, now)));
    }

    /// Returns the count that the service should have, if it differs from the one that it has.
    pub fn decide(&self, settings: &Autoscale, now: Timestamp) -> Option<Decision> {
        let (Autoscale { figure, target, down_after, bounds }, (count, changed)) =
            (settings, self.count?);
        let &(newest, _) = self.latest.back().filter(|it| now.since(it.0) <= LONGEST_GAP)?;
        let target = f64::from(*target);
        let needed = |load: f64| {
            bounds.clone().find(|&it| f64::from(it) * target >= load).unwrap_or(*bounds.end())
        };
        let fresh = self.latest.iter().filter(|(at, _)| *at > changed).map(|&(_, load)| load);
        if fresh.clone().count() == HIGH_READINGS {
            let load = fresh.fold(f64::INFINITY, f64::min);
            let is_high = load > TOLERANCE * target * f64::from(count) || count < *bounds.start();
            let wanted = needed(load).min(count + count.max(LEAST_STEP_LIMIT)).max(*bounds.start());
            if is_high && wanted > count {
                let reason =
                    format!("{}; the target is {target} for each instance", figure.show(load));
                return Some(Decision { count: wanted, reason });
            }
        }
        let &(_, peak) = self.peaks.front()?;
        let has_waited = newest.since(self.since) >= *down_after
            && newest.since(changed) >= BETWEEN_STEPS_DOWN.min(*down_after);
        (has_waited && needed(peak) < count).then(|| Decision {
            count: needed(peak),
            reason: format!(
                "at most {} for {}; the target is {target} for each instance",
                figure.show(peak),
                Span(*down_after)
            ),
        })
    }
}
