//! The recent CPU and memory use of services and instances, for the sparklines.

use std::collections::{BTreeMap, VecDeque};

use crate::{
    model::Timestamp,
    monitor::{FINE_STEP, Figures, Subject},
    os::usage::Usage,
};

/// How many steps a sparkline shows at most.
pub const KEPT: u32 = 30;

#[derive(Default)]
pub struct Gauges {
    /// One value for each step, oldest first, and the time of the last.
    series: BTreeMap<Subject, (VecDeque<Usage>, Timestamp)>,
    latest: Timestamp,
}

impl Gauges {
    /// Adds the figures of this time. They replace earlier ones of the same step.
    pub fn add(&mut self, at: Timestamp, figures: &Figures) {
        self.latest = at;
        for (subject, usage) in
            figures.0.iter().filter_map(|(subject, it)| Some((subject, it.usage?)))
        {
            let (series, last) = self.series.entry(subject.clone()).or_default();
            if std::mem::replace(last, at).floor(FINE_STEP) == at.floor(FINE_STEP) {
                series.pop_back();
            }
            series.push_back(usage);
            series.drain(..series.len().saturating_sub(KEPT as usize));
        }
        self.series.retain(|_, (_, last)| at.since(*last) < FINE_STEP * KEPT);
    }

    /// Returns the series, unless the latest figures have none for this subject.
    pub fn of(&self, subject: &Subject) -> Option<&VecDeque<Usage>> {
        self.series.get(subject).filter(|(_, last)| *last == self.latest).map(|(series, _)| series)
    }

    pub fn is_empty(&self) -> bool {
        self.series.is_empty()
    }
}

impl FromIterator<(Timestamp, Figures)> for Gauges {
    fn from_iter<I: IntoIterator<Item = (Timestamp, Figures)>>(steps: I) -> Self {
        let mut gauges = Self::default();
        steps.into_iter().for_each(|(at, figures)| gauges.add(at, &figures));
        gauges
    }
}
