//! A pool of idle keep-alive connections to instances.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::stream::Stream;

/// The maximum number of idle connections per instance.
const MAX_IDLE: usize = 256;
/// Shorter than the keep-alive timeout of common servers (gunicorn's is 2 s), so a request rarely
/// races with their close.
const IDLE_FOR: Duration = Duration::from_millis(1500);

/// Idle connections by instance, with the most recently used last.
#[derive(Default)]
pub struct Idle(Mutex<BTreeMap<SocketAddr, VecDeque<(Stream, Instant)>>>);

impl Idle {
    pub fn take(&self, instance: SocketAddr) -> Option<Stream> {
        let mut all = self.0.lock();
        let own = all.get_mut(&instance)?;
        std::iter::from_fn(|| own.pop_back())
            .find(|(stream, since)| since.elapsed() < IDLE_FOR && stream.is_open_and_idle())
            .map(|(stream, _)| stream)
    }

    pub fn keep(&self, instance: SocketAddr, stream: Stream) {
        let mut all = self.0.lock();
        let own = all.entry(instance).or_default();
        if own.len() < MAX_IDLE {
            own.push_back((stream, Instant::now()));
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

    /// Closes expired connections periodically. Never returns.
    pub async fn close_expired(&self) {
        loop {
            sleep(IDLE_FOR).await;
            self.0.lock().retain(|_, own| {
                own.retain(|(_, since)| since.elapsed() < IDLE_FOR);
                !own.is_empty()
            });
        }
    }
}
