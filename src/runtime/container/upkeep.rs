//! The agent's background work for containers: keeps the network and its forwarder up, and removes
//! what is left over. For a stack that has never had a container, it does nothing.

use std::time::Duration;

use tokio::{sync::watch, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use super::{
    cleanup,
    engine::{self, Engine, RETRY_PAUSE},
    forwarder, network,
};
use crate::{
    os::Folder,
    runtime::{failure::Failure, neighbours::Neighbours},
};

const INTERVAL: Duration = Duration::from_secs(5);
/// How long an exiting agent waits for the engine.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone, PartialEq)]
enum Wanted {
    /// The store has not been read yet.
    Unknown,
    NoContainers,
    Containers(Neighbours),
}

pub struct Upkeep {
    folder: Folder,
    wanted: watch::Sender<Wanted>,
    outage: watch::Receiver<Option<String>>,
    _task: AbortOnDropHandle<()>,
}

impl Upkeep {
    pub fn start(folder: &Folder) -> Self {
        let (wanted, changes) = watch::channel(Wanted::Unknown);
        let (report, outage) = watch::channel(None);
        let task = AbortOnDropHandle::new(tokio::spawn(run(folder.clone(), changes, report)));
        Self { folder: folder.clone(), wanted, outage, _task: task }
    }

    /// Returns why the engine did not answer when it was last asked.
    pub fn outage(&self) -> Option<String> {
        self.outage.borrow().clone()
    }

    pub fn set_neighbours(&self, neighbours: Option<Neighbours>) {
        let wanted = neighbours.map_or(Wanted::NoContainers, Wanted::Containers);
        if *self.wanted.borrow() == wanted {
            return;
        }
        let neighbours = if let Wanted::Containers(it) = &wanted { Some(it) } else { None };
        // After a failure, the next round tries again.
        if neighbours.iter().all(|it| engine::register(&self.folder, &it.stack).is_ok())
            && forwarder::set_neighbours(&self.folder, neighbours).is_ok()
        {
            self.wanted.send_replace(wanted);
        }
    }

    pub async fn finish(&self) {
        if *self.wanted.borrow() == Wanted::NoContainers {
            let _ = timeout(EXIT_TIMEOUT, cleanup::finish(&self.folder)).await;
        }
    }
}

async fn run(
    folder: Folder,
    mut changes: watch::Receiver<Wanted>,
    outage: watch::Sender<Option<String>>,
) {
    loop {
        let wanted = changes.borrow_and_update().clone();
        let is_done = match wanted {
            Wanted::Containers(_) => {
                let kept_up = async {
                    let engine = Engine::open(&folder)?;
                    engine.ping().await?;
                    let network = network::ensure(&engine).await;
                    cleanup::sweep(&engine).await.and(network)
                };
                outage.send_replace(match kept_up.await {
                    Err(Failure::Unknown(why)) => Some(why),
                    _ => None,
                });
                false
            }
            Wanted::NoContainers => cleanup::finish(&folder).await == Ok(true),
            Wanted::Unknown => true,
        };
        let usual = if outage.borrow().is_some() { 2 * RETRY_PAUSE } else { INTERVAL };
        let pause = if is_done { Duration::MAX } else { usual };
        if let Ok(Err(_)) = timeout(pause, changes.changed()).await {
            return;
        }
    }
}
