//! Probes remote instances whose health no other agent reports any more.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::runtime::process::{HttpCheck, check_remote};

const PROBE_EVERY: Duration = Duration::from_secs(1);
const PROBE_TAKES: Duration = Duration::from_secs(2);

struct Probe {
    passes: Arc<AtomicBool>,
    _task: AbortOnDropHandle<()>,
    wanted: bool,
}

#[derive(Default)]
pub struct Probes {
    running: Mutex<BTreeMap<SocketAddr, Probe>>,
    news: Arc<Notify>,
}

impl Probes {
    /// Returns whether the endpoint is healthy, starting a probe if needed. Returns `was` until the
    /// first result.
    pub fn passes(
        &self,
        endpoint: SocketAddr,
        was: bool,
        http: impl FnOnce() -> Option<HttpCheck>,
    ) -> bool {
        let start = || {
            let (passes, http, news) = (Arc::new(AtomicBool::new(was)), http(), self.news.clone());
            let result = passes.clone();
            let task = tokio::spawn(async move {
                loop {
                    let now = check_remote(endpoint, http.as_ref(), PROBE_TAKES).await;
                    if result.swap(now, Relaxed) != now {
                        news.notify_one();
                    }
                    sleep(PROBE_EVERY).await;
                }
            });
            Probe { passes, _task: AbortOnDropHandle::new(task), wanted: true }
        };
        let mut running = self.running.lock();
        let probe = running.entry(endpoint).or_insert_with(start);
        probe.wanted = true;
        probe.passes.load(Relaxed)
    }

    pub fn unmark(&self) {
        self.running.lock().values_mut().for_each(|probe| probe.wanted = false);
    }

    /// Stops the probes that have not been used since [`Self::unmark`].
    pub fn forget_others(&self) {
        self.running.lock().retain(|_, probe| probe.wanted);
    }

    pub async fn changed(&self) {
        self.news.notified().await;
    }
}
