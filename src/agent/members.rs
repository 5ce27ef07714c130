//! Which instances of a service are to get traffic, wherever they run.
//!
//! Each agent vouches for its own. Those that nobody vouches for any more stay for as long as
//! they answer this agent.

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

use super::pass::Pass;
use crate::{
    model::{Address, Endpoints, Entry, Place, ProcessState, fields, seal},
    providers::{
        placement,
        process::{Check, check_from_afar},
        service::{self, Instance},
    },
};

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
    /// Until its first result, an endpoint is as `was` says.
    fn passes(
        &self,
        endpoint: SocketAddr,
        was: bool,
        url: impl FnOnce() -> Option<String>,
    ) -> bool {
        let start = || {
            let (passes, url, news) = (Arc::new(AtomicBool::new(was)), url(), self.news.clone());
            let result = passes.clone();
            let task = tokio::spawn(async move {
                loop {
                    let now = check_from_afar(endpoint, url.as_deref(), PROBE_TAKES).await;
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

    /// Ends those that nobody has asked about since the last call.
    pub fn forget_others(&self) {
        self.running.lock().retain(|_, probe| std::mem::take(&mut probe.wanted));
    }

    pub async fn changed(&self) {
        self.news.notified().await;
    }
}

/// That of its health check, unless it holds a secret, which this agent need not have.
fn url(entry: &Entry) -> Option<String> {
    let instance: Instance = fields::parse(&entry.inputs).ok()?;
    match instance.launch(0).probe?.check {
        Check::Http(url) if seal::split(&url).len() == 1 => Some(url),
        _ => None,
    }
}

/// A machine with no address has its instances on its own loopback.
pub fn is_out_of_reach(pass: &Pass, place: &Place) -> bool {
    !place.is_host() && !place.is_cluster() && !pass.here.serves(place)
}

/// An instance gets traffic from the end of its create to the start of its delete, while healthy.
pub fn of(pass: &Pass, service: &str) -> Endpoints {
    let Ok(service) = Address::new(service::KIND, service) else { return Endpoints::new() };
    let (state, mut members) = (pass.state, Endpoints::new());
    for entry in state.parts(&service).filter(|entry| !entry.group) {
        let place = entry.place();
        let is_unheard = placement::is_silent(state, &place);
        if let Some(fleet) = state.fleets.get(&entry.address) {
            let healthy = fleet.members.iter().filter(|it| it.state == ProcessState::Healthy);
            let is_unheard = is_unheard || fleet.error.is_some();
            let stays = |&at: &SocketAddr| !is_unheard || pass.probes.passes(at, true, || None);
            members.extend(healthy.filter_map(|member| member.endpoint).filter(stays));
        } else if entry.step.is_some()
            || !entry.problems.is_empty()
            || is_out_of_reach(pass, &place)
        {
        } else if let Some(kept) = pass.processes.get(entry) {
            members.extend(
                kept.listen.filter(|_| kept.supervisor.report().state == ProcessState::Healthy),
            );
        } else {
            let was = state
                .processes
                .get(&entry.id())
                .is_some_and(|it| it.state == ProcessState::Healthy);
            let is = |&at: &SocketAddr| {
                if is_unheard { pass.probes.passes(at, was, || url(entry)) } else { was }
            };
            members.extend(service::endpoint_of(entry).filter(is));
        }
    }
    members
}
