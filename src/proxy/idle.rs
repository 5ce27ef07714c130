//! A pool of idle HTTP/1 connections to instances.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    thread::{self, ThreadId},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::stream::Stream;

/// The maximum number of idle connections per instance.
const MAX_IDLE: usize = 256;
/// Shorter than the keep-alive timeout of common servers (gunicorn's is 2 s), so a request rarely
/// races with their close.
pub const IDLE_FOR: Duration = Duration::from_millis(1500);

struct Kept {
    stream: Stream,
    since: Instant,
    /// The thread that waits for the connection's events.
    thread: ThreadId,
}

/// Idle connections by instance, with the most recently used last.
#[derive(Default)]
pub struct Idle(Mutex<BTreeMap<SocketAddr, VecDeque<Kept>>>);

thread_local! {
    static THREAD: ThreadId = thread::current().id();
}

impl Idle {
    /// Takes one of this thread's connections, or else another's. An instance that serves one
    /// connection at a time would not accept a new one.
    pub fn take(&self, instance: SocketAddr, now: Instant) -> Option<Stream> {
        let here = THREAD.with(|it| *it);
        loop {
            let Kept { mut stream, since, thread } = {
                let mut all = self.0.lock();
                let own = all.get_mut(&instance)?;
                let at = own.iter().rposition(|it| it.thread == here);
                own.remove(at.unwrap_or(own.len().checked_sub(1)?))?
            };
            if now < since + IDLE_FOR && stream.is_open_and_idle() {
                return if thread == here { Some(stream) } else { stream.move_here() };
            }
        }
    }

    pub fn keep(&self, instance: SocketAddr, stream: Stream) {
        let kept = Kept { stream, since: Instant::now(), thread: THREAD.with(|it| *it) };
        let mut all = self.0.lock();
        let own = all.entry(instance).or_default();
        if own.len() < MAX_IDLE {
            own.push_back(kept);
        }
    }

    /// Closes the idle connections to an instance, because some servers do not exit while one is
    /// open.
    pub fn close_to(&self, instance: SocketAddr) {
        self.0.lock().remove(&instance);
    }

    pub fn keep_at_most(&self, most: usize) {
        let mut all = self.0.lock();
        if all.len().saturating_mul(MAX_IDLE) <= most {
            return;
        }
        let mut excess = all.values().map(VecDeque::len).sum::<usize>().saturating_sub(most);
        for own in all.values_mut() {
            excess -= own.drain(..excess.min(own.len())).count();
        }
    }

    pub fn close_expired(&self) {
        self.0.lock().retain(|_, own| {
            own.retain(|kept| kept.since.elapsed() < IDLE_FOR);
            !own.is_empty()
        });
    }
}
