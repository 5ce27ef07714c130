//! The threads that serve connections. Each has a runtime of its own, so that a request and its
//! connection to an instance never wake another thread.

use std::{
    io,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Duration,
};

use tokio::runtime::{Builder, Handle};

/// More threads than this would mostly wait for each other's locks.
const MAX_THREADS: usize = 8;
/// The most threads that read files for each of them, and how long an idle one stays.
const FILE_THREADS: (usize, Duration) = (16, Duration::from_secs(3));

pub struct Workers {
    all: Vec<Handle>,
    turn: AtomicUsize,
}

impl Workers {
    pub fn start() -> io::Result<Self> {
        let count = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        let start = |_| {
            let runtime = Builder::new_current_thread()
                .max_blocking_threads(FILE_THREADS.0)
                .thread_keep_alive(FILE_THREADS.1)
                .enable_all()
                .build()?;
            let handle = runtime.handle().clone();
            std::thread::Builder::new()
                .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
            Ok(handle)
        };
        Ok(Self { all: (0..count).map(start).collect::<io::Result<_>>()?, turn: 0.into() })
    }

    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.all[self.turn.fetch_add(1, Relaxed) % self.all.len()].spawn(task);
    }
}
