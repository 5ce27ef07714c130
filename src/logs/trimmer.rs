//! The agent's task that indexes and trims the logs of its processes. It needs no store, and sleeps
//! while nothing is logged.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{LIMIT, file::Log};
use crate::os::{self, Folder, file_notify::Listener};

/// The minimum interval between two passes. Lines of different logs that are written within it may
/// be merged out of order.
const PAUSE: Duration = Duration::from_millis(40);
const PAUSE_PER_LOG: Duration = Duration::from_micros(50);

pub struct LogTrimmer {
    shared: Arc<Shared>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Shared {
    /// The size limit of each log. Only these logs are trimmed, so none is trimmed to the wrong
    /// limit.
    limits: Mutex<BTreeMap<PathBuf, u64>>,
    changed: Notify,
    leaving: CancellationToken,
    finished: CancellationToken,
}

/// Each log's limit, length and modification time when it was last processed.
type Seen = BTreeMap<PathBuf, (u64, u64, Option<SystemTime>)>;

impl LogTrimmer {
    pub fn start(folder: &Folder) -> Self {
        let shared = Arc::<Shared>::default();
        let task = tokio::spawn(keep(shared.clone(), Listener::new(&folder.logs())));
        let trimmer = Self { shared, _task: AbortOnDropHandle::new(task) };
        trimmer.limit(&folder.agent_log(), LIMIT);
        trimmer
    }

    pub fn limit(&self, log: &Path, limit: u64) {
        let _ = Log::at(log).set_limit(limit);
        self.shared.limits.lock().insert(log.to_owned(), limit);
        self.shared.changed.notify_one();
    }

    /// Runs a final pass, to index what a process wrote just before it was stopped.
    pub async fn finish(&self) {
        self.shared.leaving.cancel();
        self.shared.finished.cancelled().await;
    }
}

async fn keep(shared: Arc<Shared>, writes: Listener) {
    let mut seen = Seen::new();
    loop {
        tokio::select! {
            () = writes.notified() => {}
            () = shared.changed.notified() => {}
            () = shared.leaving.cancelled() => {}
        }
        let is_last = shared.leaving.is_cancelled();
        let limits = shared.limits.lock().clone();
        let pause = PAUSE + PAUSE_PER_LOG * u32::try_from(limits.len()).unwrap_or(u32::MAX);
        seen = os::blocking(move || index_and_trim_changed(limits, seen)).await;
        if is_last {
            return shared.finished.cancel();
        }
        shared.leaving.run_until_cancelled(sleep(pause)).await;
    }
}

fn index_and_trim_changed(limits: BTreeMap<PathBuf, u64>, mut seen: Seen) -> Seen {
    for (path, limit) in limits {
        let Ok(meta) = fs::metadata(&path) else { continue };
        let now = (limit, meta.len(), meta.modified().ok());
        // Errors are not logged, because writing to a log would trigger another pass.
        if seen.get(&path) != Some(&now) && Log::at(&path).index_and_trim(limit).is_ok() {
            seen.insert(path, now);
        }
    }
    seen
}
