//! Shares out the open files that the balancer may have, so that it never runs out of them.
//!
//! Each client takes one, and each request in flight another. Clients get only so many that requests
//! still have theirs. Whoever finds none free waits in line, and has the oldest idle client closed.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout},
};

/// For the listeners, the control socket and the runtime.
const RESERVED: u64 = 32;
/// A client that has been silent for less may be about to send.
const IDLE_AFTER: Duration = Duration::from_millis(500);
const EVICT_EVERY: Duration = Duration::from_millis(250);
/// For which `status` goes on telling of a shortage.
const WARN_FOR: Duration = Duration::from_secs(30);

pub type Permit = Option<OwnedSemaphorePermit>;

pub struct Capacity {
    limit: u64,
    files: Arc<Semaphore>,
    clients: Arc<Semaphore>,
    /// Idle clients wait on it, the oldest first.
    eviction: Notify,
    has_queue: AtomicBool,
    last_shortage: Mutex<Option<Instant>>,
}

impl Capacity {
    pub fn new(limit: u64) -> Self {
        let files = usize::try_from(limit.saturating_sub(RESERVED).clamp(2, 1 << 24)).unwrap_or(2);
        Self {
            limit,
            files: Semaphore::new(files).into(),
            clients: Semaphore::new(files - files.div_ceil(8)).into(),
            eviction: Notify::new(),
            has_queue: false.into(),
            last_shortage: Mutex::default(),
        }
    }

    async fn take(&self, from: &Arc<Semaphore>) -> Permit {
        if let Ok(permit) = from.clone().try_acquire_owned() {
            return Some(permit);
        }
        let mut turn = pin!(from.clone().acquire_owned());
        loop {
            let last = self.last_shortage.lock().replace(Instant::now());
            if last.is_none_or(|last| last.elapsed() > WARN_FOR) {
                tracing::warn!("{}", self.shortage());
            }
            self.eviction.notify_one();
            if let Ok(permit) = timeout(EVICT_EVERY, &mut turn).await {
                return permit.ok();
            }
        }
    }

    /// Returns once there is room for a client that has just been accepted.
    pub async fn admit(&self) -> [Permit; 2] {
        self.has_queue.store(self.is_full(), Relaxed);
        let permits = [self.take(&self.clients).await, self.take(&self.files).await];
        self.has_queue.store(false, Relaxed);
        permits
    }

    pub async fn for_request(&self) -> Permit {
        self.take(&self.files).await
    }

    /// Returns when a client that is idle from now on has to make room.
    pub async fn evicted(&self) {
        sleep(IDLE_AFTER).await;
        self.eviction.notified().await;
    }

    /// Whether clients wait to be let in, so that others should leave after their reply.
    pub fn has_queue(&self) -> bool {
        self.has_queue.load(Relaxed)
    }

    /// The files that idle connections to instances may take.
    pub fn free(&self) -> usize {
        self.files.available_permits()
    }

    fn is_full(&self) -> bool {
        self.clients.available_permits() == 0 || self.free() == 0
    }

    pub fn warning(&self) -> Option<String> {
        let is_recent = self.last_shortage.lock().is_some_and(|at| at.elapsed() < WARN_FOR);
        (is_recent || self.is_full()).then(|| self.shortage())
    }

    fn shortage(&self) -> String {
        format!(
            "at its limit of {} open files, so clients wait and idle ones are closed; raise the agent's with `ulimit -n` or LimitNOFILE=, and restart both",
            self.limit
        )
    }
}
