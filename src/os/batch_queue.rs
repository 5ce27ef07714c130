//! Batches blocking work that is cheaper in bulk, with one queue for each folder.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Processes a batch, and returns one result per job, in order.
type Work<J, R> = fn(&Path, Vec<J>) -> Vec<R>;

type Waiting<J, R> = Vec<(J, oneshot::Sender<R>)>;

/// Per-folder job queues. A job is never delayed to fill a batch: a batch is whatever arrived while
/// the previous one ran. A folder whose disk hangs blocks no other.
pub struct BatchQueue<J, R> {
    work: Work<J, R>,
    /// The waiting jobs of each folder that currently has a worker.
    open: Arc<Mutex<BTreeMap<PathBuf, Waiting<J, R>>>>,
}

impl<J: Send + 'static, R: Send + 'static> BatchQueue<J, R> {
    pub fn new(work: Work<J, R>) -> Self {
        Self { work, open: Arc::default() }
    }

    /// Queues a job and waits for its result. A job that is dropped before its batch starts is not
    /// run.
    pub async fn run(&self, folder: &Path, job: J) -> R {
        let (sender, result) = oneshot::channel();
        let start = || {
            let (queue, folder) = (Self { open: self.open.clone(), ..*self }, folder.to_owned());
            tokio::task::spawn_blocking(move || queue.drain(&folder));
            Vec::new()
        };
        self.open.lock().entry(folder.to_owned()).or_insert_with(start).push((job, sender));
        match result.await {
            Ok(result) => result,
            // Only a runtime that is shutting down drops a worker, and it drops this task too.
            Err(_) => std::future::pending().await,
        }
    }

    fn drain(&self, folder: &Path) {
        while let Some(batch) = self.take(folder) {
            let wanted = batch.into_iter().filter(|(_, asker)| !asker.is_closed());
            let (jobs, askers): (Vec<_>, Vec<_>) = wanted.unzip();
            for (asker, result) in askers.into_iter().zip((self.work)(folder, jobs)) {
                let _ = asker.send(result);
            }
        }
    }

    /// Takes the next batch. Returns `None`, and removes the queue, if it is empty.
    fn take(&self, folder: &Path) -> Option<Waiting<J, R>> {
        let mut open = self.open.lock();
        let batch = std::mem::take(open.get_mut(folder)?);
        if batch.is_empty() {
            open.remove(folder);
            return None;
        }
        Some(batch)
    }
}

#[cfg(test)]
mod tests {
    use std::{pin::pin, sync::Barrier};

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn waiting_jobs_share_a_batch_and_block_no_other_folder() {
        // A job may block its batch, and returns the batch's size.
        let queue = BatchQueue::<Option<Arc<Barrier>>, usize>::new(|_, jobs| {
            for barrier in jobs.iter().flatten() {
                barrier.wait();
                barrier.wait();
            }
            vec![jobs.len(); jobs.len()]
        });
        let (slow, barrier) = (Path::new("slow"), Arc::new(Barrier::new(2)));
        let mut first = pin!(queue.run(slow, Some(barrier.clone())));
        assert_eq!(first.as_mut().now_or_never(), None);
        barrier.wait();

        let (mut second, mut third) = (pin!(queue.run(slow, None)), pin!(queue.run(slow, None)));
        let dropped = queue.run(slow, None).now_or_never();
        let waiting = [second.as_mut().now_or_never(), third.as_mut().now_or_never(), dropped];
        let other = queue.run(Path::new("other"), None).await;
        barrier.wait();
        assert_eq!((waiting, other), ([None; 3], 1));
        assert_eq!(tokio::join!(first, second, third), (1, 2, 2));
    }
}
