//! Merges several logs in the order in which their lines were written.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, VecDeque},
    io,
    ops::ControlFlow,
    path::Path,
};

use super::cursor::{Cursor, Line};
use crate::os::files;

/// The maximum number of bytes read from one log per round when following, so that a noisy log
/// cannot starve the others.
const MAX_BYTES_PER_ROUND: u64 = 1 << 20;

/// A merged reader of several logs, each identified by a `K`.
pub struct Merge<K> {
    cursors: BTreeMap<K, Cursor>,
    /// How many of the last lines the first round returns. `None` after the first round.
    tail: Option<usize>,
    following: bool,
}

impl<K: Clone + Ord> Merge<K> {
    pub fn new(tail: Option<usize>, following: bool) -> Self {
        Self { cursors: BTreeMap::new(), tail, following }
    }

    /// Adds a log, unless one with this name has already been added.
    pub fn add(&mut self, name: &K, path: &Path) -> io::Result<()> {
        if !self.cursors.contains_key(name) {
            let opened = unless_removed(Cursor::open(path, self.tail).map(Some))?;
            self.cursors.extend(opened.map(|cursor| (name.clone(), cursor)));
        }
        Ok(())
    }

    /// Checks the logs for new output. Returns whether there is more than one round can read.
    pub fn poll(&mut self) -> io::Result<bool> {
        let mut looks = self
            .cursors
            .values_mut()
            .map(|cursor| unless_removed(cursor.poll(MAX_BYTES_PER_ROUND)));
        looks.try_fold(false, |any, behind| Ok(any | behind?))
    }

    /// Passes to `give` the unread lines that the logs contained at the last poll.
    pub fn round(
        &mut self,
        mut give: impl FnMut(&K, Line) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        let Some(tail) = self.tail.take() else { return self.in_order(give) };
        let mut last = VecDeque::new();
        let _ = self.in_order(|name, line| {
            last.push_back((name.clone(), line));
            last.drain(..last.len().saturating_sub(tail));
            ControlFlow::Continue(())
        })?;
        Ok(last.into_iter().try_for_each(|(name, line)| give(&name, line)))
    }

    fn in_order(
        &mut self,
        mut give: impl FnMut(&K, Line) -> ControlFlow<()>,
    ) -> io::Result<ControlFlow<()>> {
        let mut sources: Vec<_> = self.cursors.iter_mut().map(|(k, c)| (k, c, None)).collect();
        let mut earliest = BinaryHeap::new();
        let mut due: Vec<usize> = (0..sources.len()).collect();
        loop {
            for at in due.drain(..) {
                let (_, cursor, next) = &mut sources[at];
                *next = unless_removed(cursor.next(self.following))?;
                earliest.extend(next.as_ref().map(|line| Reverse((line.at, at))));
            }
            let Some(Reverse((_, at))) = earliest.pop() else {
                return Ok(ControlFlow::Continue(()));
            };
            let (name, _, next) = &mut sources[at];
            if next.take().is_some_and(|line| give(name, line).is_break()) {
                return Ok(ControlFlow::Break(()));
            }
            due.push(at);
        }
    }
}

/// Treats a removed log as empty.
fn unless_removed<T: Default>(result: io::Result<T>) -> io::Result<T> {
    result.or_else(|error| if files::is_missing(&error) { Ok(T::default()) } else { Err(error) })
}
