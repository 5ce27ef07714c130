//! Budgets the balancer's file descriptors so that it never runs out.
//!
//! Each client uses one, and each in-flight request another. Clients are capped so that some remain
//! for requests. If none is free, the caller queues and the client that has been idle or
//! stalled for longest is disconnected.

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

/// Descriptors reserved for the listeners and the control socket, and for each thread's runtime.
const RESERVED: (u64, u64) = (24, 4);
/// The most descriptors that are used, whatever the limit. This bounds the balancer's memory.
const MOST: u64 = 1 << 17;
/// A client that has been idle for less than this may be about to send, so it is not evicted.
pub const IDLE_AFTER: Duration = Duration::from_millis(500);
const EVICT_EVERY: Duration = Duration::from_millis(250);
/// How long `status` keeps reporting a shortage.
const WARN_FOR: Duration = Duration::from_secs(30);

pub type Permit = Option<OwnedSemaphorePermit>;

pub struct Capacity {
    limit: u64,
    files: Arc<Semaphore>,
    clients: Arc<Semaphore>,
    /// Idle clients wait on this, and are woken oldest first.
    eviction: Notify,
    has_queue: AtomicBool,
    last_shortage: Mutex<Option<Instant>>,
}

impl Capacity {
    pub fn new(limit: u64, threads: usize) -> Self {
        let (limit, reserved) = (limit.min(MOST), RESERVED.0 + RESERVED.1 * threads as u64);
        let files = usize::try_from(limit.saturating_sub(reserved).max(2)).unwrap_or(2);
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

    /// Waits until there is capacity for a newly accepted client.
    pub async fn admit(&self) -> [Permit; 2] {
        self.has_queue.store(self.is_full(), Relaxed);
        let permits = [self.take(&self.clients).await, self.take(&self.files).await];
        self.has_queue.store(false, Relaxed);
        permits
    }

    pub fn for_request_now(&self) -> Permit {
        self.files.clone().try_acquire_owned().ok()
    }

    pub async fn for_request(&self) -> Permit {
        self.take(&self.files).await
    }

    /// Completes when the calling client, idle from now on, must disconnect to free capacity.
    pub async fn evicted(&self) {
        sleep(IDLE_AFTER).await;
        self.evicted_now().await;
    }

    /// Waits for a client that may be slow on purpose. Returns `None` if it must disconnect first.
    pub async fn unless_evicted<T>(&self, wait: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            done = wait => Some(done),
            () = self.evicted() => None,
        }
    }

    /// Like [`Self::evicted`], for a client that has been idle for [`IDLE_AFTER`] already.
    pub async fn evicted_now(&self) {
        self.eviction.notified().await;
    }

    /// Returns whether new clients are queued, in which case others should be disconnected after
    /// their reply.
    pub fn has_queue(&self) -> bool {
        self.has_queue.load(Relaxed)
    }

    /// Returns how many descriptors are available for idle connections to instances.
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
        let remedy = if self.limit < MOST {
            "raise the agent's limit with `ulimit -n` or LimitNOFILE=, then restart the agent and the balancer"
        } else {
            "add another balancer"
        };
        format!(
            "reached its limit of {} open files, so clients wait and idle ones are closed; {remedy}",
            self.limit
        )
    }
}
