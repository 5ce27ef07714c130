//! Records events, and folds repeats into one row with a count.

use std::time::Duration;

use rusqlite::{OptionalExtension, Result};

use super::{Archive, decode, encode, millis};
use crate::monitor::{Event, EventFilter};

/// An event counts as a repeat if the same happened less than this long ago.
const REPEAT_WITHIN: Duration = Duration::from_mins(5);

impl Archive {
    pub(super) fn write_event(&self, event: &Event) -> Result<()> {
        let identity = format!("{} {} {}", event.address, event.kind.name(), event.summary());
        let mut take = self
            .db
            .prepare_cached("DELETE FROM events WHERE identity = ? AND at >= ? RETURNING value")?;
        let earlier: Option<String> = take
            .query_row((&identity, millis(event.at - REPEAT_WITHIN)), |row| row.get(0))
            .optional()?;
        let folded = match earlier.as_deref().map(decode::<Event>).transpose()? {
            Some(Event { count, since, .. }) => {
                Event { count: count + event.count, since, ..event.clone() }
            }
            None => event.clone(),
        };
        let mut put = self.db.prepare_cached("INSERT INTO events VALUES (?, ?, ?)")?;
        put.execute((millis(event.at), identity, encode(&folded))).map(drop)
    }

    /// Returns the matching events, oldest first.
    pub fn events(&self, filter: &EventFilter) -> Result<Vec<Event>> {
        let mut select = self
            .db
            .prepare("SELECT value FROM events WHERE at >= ? ORDER BY at DESC, rowid DESC")?;
        let rows =
            select.query_map([millis(filter.since)], |row| decode(&row.get::<_, String>(0)?))?;
        let matching = rows.filter(|event| event.as_ref().map_or(true, |it| filter.accepts(it)));
        let mut events: Vec<_> =
            matching.take(filter.limit.unwrap_or(usize::MAX)).collect::<Result<_>>()?;
        events.reverse();
        Ok(events)
    }
}
