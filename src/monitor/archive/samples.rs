//! Records figures in fine steps for an hour, and in coarse steps for a week.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use rusqlite::Result;
use serde::{Deserialize, Serialize};

use super::{Archive, decode, encode, millis, timestamp};
use crate::{
    model::{Address, Timestamp},
    monitor::{Figures, Sample, Subject},
};

pub const FINE_STEP: Duration = Duration::from_secs(5);
pub(super) const FINE_FOR: Duration = Duration::from_hours(1);
const COARSE_STEP: Duration = Duration::from_mins(10);
/// The note with the time up to which fine steps have been combined into coarse ones.
const ROLLED_UP: &str = "rolled up";

/// A request for one subject's figures over time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chart {
    /// `None` for the whole stack.
    pub subject: Option<Address>,
    pub from: Timestamp,
    /// The time that each column covers.
    pub step: Duration,
    pub columns: u32,
}

impl Chart {
    pub fn span_of(&self, column: u32) -> Range<Timestamp> {
        self.from + self.step * column..self.from + self.step * (column + 1)
    }

    /// Returns the column that contains this time.
    pub fn column_of(&self, at: Timestamp) -> Option<usize> {
        let column = at.since(self.from).as_millis().checked_div(self.step.as_millis())?;
        (at >= self.from && column < self.columns.into()).then(|| column.try_into().ok())?
    }
}

/// Returns the start of each step that overlaps the span.
fn starts(span: Range<Timestamp>, step: Duration) -> impl Iterator<Item = Timestamp> {
    let all = std::iter::successors(Some(span.start.floor(step)), move |&at| Some(at + step));
    all.take_while(move |&at| at < span.end && span.start < span.end)
}

impl Archive {
    fn put(&self, table: &str, at: Timestamp, figures: &Figures) -> Result<()> {
        let mut put = self.db.prepare_cached(&format!("REPLACE INTO {table} VALUES (?, ?, ?)"))?;
        (figures.0.iter()).try_for_each(|(subject, it)| {
            put.execute((millis(at), &subject.0, encode(it))).map(drop)
        })
    }

    pub(super) fn write_step(&self, at: Timestamp, figures: &Figures) -> Result<()> {
        self.put("fine", at, figures)
    }

    fn rolled_up(&self) -> Result<Timestamp> {
        Ok(self.note(ROLLED_UP)?.unwrap_or_default())
    }

    /// Combines the fine steps of each coarse step that was over at `now`. Only whole records are
    /// kept, and not their instances. Returns whether a coarse step has begun since the last call.
    pub(super) fn roll_up(&self, now: Timestamp) -> Result<bool> {
        let (done, end) = (self.rolled_up()?, now.floor(COARSE_STEP));
        if done == end {
            return Ok(false);
        }
        // One subject is in memory at a time.
        let mut select = self.db.prepare(
            "SELECT at - at % ?1, subject, json_group_array(json(value)) FROM fine
             WHERE at >= ?2 AND at < ?3 AND instr(subject, '[') = 0 GROUP BY 1, 2",
        )?;
        let mut rows = select.query([Timestamp(0) + COARSE_STEP, done, end].map(millis))?;
        while let Some(row) = rows.next()? {
            let sample = Sample::over_time(&decode::<Vec<Sample>>(&row.get::<_, String>(2)?)?);
            let figures = Figures([(Subject(row.get(1)?), sample)].into());
            self.put("coarse", timestamp(row.get(0)?), &figures)?;
        }
        self.set_note(ROLLED_UP, &end).map(|()| true)
    }

    fn figures_in(
        &self,
        table: &str,
        span: Range<Timestamp>,
    ) -> Result<BTreeMap<Timestamp, Figures>> {
        let select = format!("SELECT at, subject, value FROM {table} WHERE at >= ? AND at < ?");
        let (mut select, mut steps) = (self.db.prepare(&select)?, BTreeMap::<_, Figures>::new());
        let mut rows = select.query([span.start, span.end].map(millis))?;
        while let Some(row) = rows.next()? {
            let step = steps.entry(timestamp(row.get(0)?)).or_default();
            step.0.insert(Subject(row.get(1)?), decode(&row.get::<_, String>(2)?)?);
        }
        Ok(steps)
    }

    /// Returns the last `count` fine steps that were over at `until`, by their start.
    pub fn steps(&self, until: Timestamp, count: u32) -> Result<BTreeMap<Timestamp, Figures>> {
        let end = until.floor(FINE_STEP);
        self.figures_in("fine", end - FINE_STEP * count..end)
    }

    /// Returns the figures as they were at this time, or `None` if no agent was recording.
    pub(super) fn figures_at(&self, at: Timestamp) -> Result<Option<Figures>> {
        let steps = if at >= self.fine_from()? {
            // The later step is the one that contains the time. It may not be recorded yet.
            self.steps(at + FINE_STEP, 2)?
        } else {
            self.figures_in("coarse", at.floor(COARSE_STEP)..at + Duration::from_millis(1))?
        };
        Ok((!steps.is_empty()).then(|| Figures::over_time(steps.values())))
    }

    /// Returns the time from which on the fine steps are kept. Before it there are only coarse ones.
    fn fine_from(&self) -> Result<Timestamp> {
        Ok(self.kept_from("fine")?.unwrap_or_default())
    }

    /// Returns a subject's sample in one step. The copies of an instance are added up.
    fn sample(&self, table: &str, at: Timestamp, name: &str) -> Result<Option<Sample>> {
        let mut select = self.db.prepare_cached(&format!(
            "SELECT value FROM {table} WHERE at = ?1 AND subject > ?2 || '#' AND subject < ?2 || '$'"
        ))?;
        let mut sum = None::<Sample>;
        for json in select.query_map((millis(at), name), |row| row.get::<_, String>(0))? {
            sum.get_or_insert_default().add(&decode(&json?)?);
        }
        Ok(sum)
    }

    /// Returns the sample of each column. It is empty where nothing was recorded.
    pub fn chart(&self, chart: &Chart, now: Timestamp) -> Result<Vec<Sample>> {
        let (name, fine_from) =
            (chart.subject.as_ref().map_or("", Address::as_str), self.fine_from()?);
        let column = |column| {
            let Range { start, end } = chart.span_of(column);

            let (table, step) =
                if start < fine_from { ("coarse", COARSE_STEP) } else { ("fine", FINE_STEP) };
            let samples = starts(start..end.min(now), step).map(|at| self.sample(table, at, name));
            Ok(Sample::over_time(samples.collect::<Result<Vec<_>>>()?.iter().flatten()))
        };
        (0..chart.columns).map(column).collect()
    }
}
