//! Records the store's items with the time for which each value held, and reads them back.

use std::time::Duration;

use rusqlite::Result;
use serde::{Deserialize, Serialize};

use super::{Archive, Batch, FINE_STEP, decode, encode, millis, timestamp};
use crate::{
    model::{Revision, Timestamp},
    monitor::{Cause, Figures},
    store::{self, Item, State},
};

/// The `until` of a value that still holds.
const CURRENT: i64 = i64::MAX;
/// The key under which the agent's causes are kept among the store's items.
const CAUSES: &str = "causes";

/// The stack at one time in the past.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Moment {
    /// The store's keys, each with its revision and value.
    pub items: Vec<(String, Revision, String)>,
    pub figures: Figures,
    /// `None` if no agent was running at that time.
    pub causes: Option<Vec<Cause>>,
    /// If that time is before all that is kept, the time at which the record starts.
    pub starts_at: Option<Timestamp>,
}

impl Moment {
    pub fn state(&self) -> store::Result<State> {
        let item = |(key, revision, value): &(String, Revision, String)| Item {
            key: key.clone(),
            revision: *revision,
            value: value.clone().into(),
        };
        let revision =
            self.items.iter().map(|(_, revision, _)| *revision).max().unwrap_or_default();
        Ok(State { revision, ..State::of(&self.items.iter().map(item).collect::<Vec<_>>())? })
    }
}

impl Archive {
    /// Ends the key's current value and begins the new one, unless that is the same revision.
    fn write_item(&self, key: &str, at: Timestamp, new: Option<(i64, &[u8])>) -> Result<()> {
        let mut end = self.db.prepare_cached(
            "UPDATE items SET until = ? WHERE until = ? AND key = ? AND revision IS NOT ?",
        )?;
        end.execute((millis(at), CURRENT, key, new.map(|(revision, _)| revision)))?;
        let Some((revision, value)) = new else { return Ok(()) };
        let mut begin = self.db.prepare_cached(
            "INSERT INTO items SELECT ?1, ?2, ?3, ?4, ?5
             WHERE NOT EXISTS (SELECT 1 FROM items WHERE until = ?3 AND key = ?1)",
        )?;
        begin.execute((key, millis(at), CURRENT, revision, value)).map(drop)
    }

    pub(super) fn write_state(&self, batch: &Batch, now: Timestamp) -> Result<()> {
        if batch.is_complete {
            let mut select = self.db.prepare("SELECT key FROM items WHERE until = ?")?;
            let keys = select.query_map([CURRENT], |row| row.get(0))?;
            for key in keys.collect::<Result<Vec<String>>>()? {
                if !batch.items.contains_key(&key) && key != CAUSES {
                    self.write_item(&key, now, None)?;
                }
            }
        }
        for (key, (at, item)) in &batch.items {
            self.write_item(
                key,
                *at,
                item.as_ref().map(|it| (it.revision.0.cast_signed(), &*it.value)),
            )?;
        }
        if let Some(since) = batch.unwatched_since {
            self.write_item(CAUSES, since, None)?;
        }
        match &batch.causes {
            Some(causes) => {
                self.write_item(CAUSES, now, Some((millis(now), encode(causes).as_bytes())))
            }
            None => Ok(()),
        }
    }

    pub fn moment(&self, at: Timestamp) -> Result<Moment> {
        let _snapshot = self.db.unchecked_transaction()?;
        let mut moment = Moment::default();
        let mut select = self.db.prepare(
            "SELECT key, revision, CAST(value AS TEXT), since FROM items WHERE until > ?1 AND since <= ?1",
        )?;
        let mut assessed = None;
        for row in select.query_map([millis(at)], |row| row.try_into())? {
            let (key, revision, value, since): (String, i64, String, i64) = row?;
            if key == CAUSES {
                assessed = Some((decode(&value)?, timestamp(since)));
            } else {
                moment.items.push((key, Revision(revision.cast_unsigned()), value));
            }
        }
        let kept_from = self.kept_from("items")?;
        if moment.items.is_empty() || Some(at) < kept_from {
            let first: Option<i64> =
                self.db.query_row("SELECT min(since) FROM items", [], |row| row.get(0))?;
            let starts_at = first.map(timestamp).max(first.and(kept_from));
            return Ok(Moment { starts_at, ..Moment::default() });
        }
        let figures = self.figures_at(at)?;
        // An agent that has just started has assessed the stack, but has not completed a step.
        let is_recent = |since| at.since(since) <= FINE_STEP + Duration::from_secs(1);
        let assessed = assessed.filter(|&(_, since)| figures.is_some() || is_recent(since));
        let (figures, causes) = (figures.unwrap_or_default(), assessed.map(|(causes, _)| causes));
        Ok(Moment { figures, causes, ..moment })
    }
}
