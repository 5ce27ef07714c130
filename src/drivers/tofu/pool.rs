//! The providers that run. Each is started for its first call, serves all calls of the operations
//! in progress, and is killed when the last of those ends.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{
    sync::{OnceCell, watch},
    time::{Instant, timeout, timeout_at},
};

use super::{
    catalog::Catalog,
    install::{self, Origin, Program},
    plugin::{CallError, Launch, Plugin},
    value::Value,
};
use crate::{model::Span, os::Folder};

const START_TIMEOUT: Duration = Duration::from_mins(2);
/// How long a call may continue past its deadline, so that the provider can be asked to stop.
pub const GRACE: Duration = Duration::from_secs(10);
/// After this many crashes or hangs in one operation, the rest of a provider's calls fail at once.
const MAX_STARTS: usize = 3;

pub struct Pool {
    folder: Folder,
    operations: AtomicUsize,
    installed: Once<Origin, Arc<Installed>>,
    /// By program and configuration.
    slots: Mutex<BTreeMap<(Launch, Value), SharedSlot>>,
}

/// Results that are computed once for each key, errors too.
type Once<K, V> = Mutex<BTreeMap<K, Arc<OnceCell<Result<V, String>>>>>;

type SharedSlot = Arc<tokio::sync::Mutex<Slot>>;

/// A provider's program, with its types.
pub struct Installed {
    pub program: Program,
    pub catalog: Catalog,
}

#[derive(Default)]
struct Slot {
    current: Option<Result<Arc<Running>, StartError>>,
    starts: usize,
}

#[derive(Clone)]
pub enum StartError {
    /// The provider's own validation of its configuration has failed.
    Invalid(CallError),
    Failed(String),
}

/// Keeps the providers running until it is dropped.
pub struct InUse(Arc<Pool>);

impl Drop for InUse {
    fn drop(&mut self) {
        if self.0.operations.fetch_sub(1, Relaxed) == 1 {
            self.0.installed.lock().clear();
            drop(std::mem::take(&mut *self.0.slots.lock()));
        }
    }
}

fn too_slow() -> String {
    format!("the provider did not start within {}", Span(START_TIMEOUT))
}

impl Pool {
    pub fn new(folder: &Folder) -> Arc<Self> {
        let (operations, installed, slots) = Default::default();
        Arc::new(Self { folder: folder.clone(), operations, installed, slots })
    }

    pub fn enter(self: &Arc<Self>) -> InUse {
        self.operations.fetch_add(1, Relaxed);
        InUse(self.clone())
    }

    fn launch(&self, program: &Program, env: BTreeMap<String, String>) -> Launch {
        Launch { program: program.path.clone(), dir: self.folder.root().to_owned(), env }
    }

    /// Returns the provider, which is downloaded first if need be.
    pub async fn installed(&self, origin: &Origin) -> Result<Arc<Installed>, String> {
        let once = self.installed.lock().entry(origin.clone()).or_default().clone();
        let load = async || {
            let program = Box::pin(install::program(&self.folder, origin)).await?;
            let launch = self.launch(&program, BTreeMap::new());
            let catalog = timeout(START_TIMEOUT, Box::pin(Catalog::load(&program, &launch))).await;
            Ok(Arc::new(Installed { catalog: catalog.map_err(|_| too_slow())??, program }))
        };
        once.get_or_init(load).await.clone()
    }

    /// Like [`Self::installed`], but runs nothing. `None` if the provider's schema is not cached.
    pub async fn cached(&self, origin: &Origin) -> Result<Option<Arc<Installed>>, String> {
        let program = Box::pin(install::program(&self.folder, origin)).await?;
        Ok(Catalog::cached(&program).await.map(|catalog| Arc::new(Installed { program, catalog })))
    }

    /// Starts a process of its own that is not configured, and so contacts nothing.
    pub async fn unconfigured(&self, installed: &Installed) -> Result<Plugin, String> {
        let launch = self.launch(&installed.program, BTreeMap::new());
        timeout(START_TIMEOUT, start(installed, &launch)).await.map_err(|_| too_slow())?
    }

    /// Returns the provider's process for this configuration. A failure to start it is final for
    /// the operation, unless [`Self::forget_failures`] is called.
    pub async fn running(
        &self,
        installed: &Installed,
        env: BTreeMap<String, String>,
        config: Value,
    ) -> Result<Arc<Running>, StartError> {
        let key = (self.launch(&installed.program, env), config);
        let slot = self.slots.lock().entry(key.clone()).or_default().clone();
        let mut slot = slot.lock().await;
        let is_usable = |it: &Arc<Running>| !it.plugin.has_exited() && !it.has_hung.load(Relaxed);
        if let Some(current) = slot.current.clone().filter(|it| it.as_ref().map_or(true, is_usable))
        {
            return current;
        }
        if slot.starts == MAX_STARTS {
            let why =
                format!("the provider has crashed or hung {MAX_STARTS} times in this operation");
            return slot.current.insert(Err(StartError::Failed(why))).clone();
        }
        // This counts even if the caller gives up first.
        slot.starts += 1;
        let started = timeout(START_TIMEOUT, Box::pin(configured(installed, &key.0, &key.1))).await;
        slot.current.insert(started.unwrap_or_else(|_| Err(StartError::Failed(too_slow())))).clone()
    }

    /// Lets providers that could not be configured try again, as when their server has been started
    /// since.
    pub fn forget_failures(&self) {
        let has_failed = |slot: &Slot| matches!(slot.current, Some(Err(_)));
        self.slots.lock().retain(|_, slot| !slot.try_lock().is_ok_and(|it| has_failed(&it)));
    }
}

async fn start(installed: &Installed, launch: &Launch) -> Result<Plugin, String> {
    let plugin = Plugin::start(launch).await?;
    if installed.catalog.needs_schema_call() {
        plugin.schemas().await.map_err(|it| it.to_string())?;
    }
    Ok(plugin)
}

async fn configured(
    installed: &Installed,
    launch: &Launch,
    config: &Value,
) -> Result<Arc<Running>, StartError> {
    let plugin = start(installed, launch).await.map_err(StartError::Failed)?;
    plugin.validate_config(config).await.map_err(StartError::Invalid)?;
    plugin.configure(config).await.map_err(|it| StartError::Failed(it.to_string()))?;
    Ok(Arc::new(Running { plugin, has_hung: false.into(), on_time: watch::Sender::new(0) }))
}

/// A configured provider.
pub struct Running {
    pub plugin: Plugin,
    /// Set once a call has passed its deadline. Later calls get a new process.
    has_hung: AtomicBool,
    /// How many calls are running and have not passed their deadline.
    on_time: watch::Sender<usize>,
}

pub enum Timed<T> {
    InTime(T),
    /// The call ended after its deadline, perhaps because the provider was asked to stop.
    Late(T),
    Never,
}

struct OnTime<'a>(&'a watch::Sender<usize>);

impl Drop for OnTime<'_> {
    fn drop(&mut self) {
        self.0.send_modify(|count| *count -= 1);
    }
}

impl Running {
    /// Runs calls that change nothing. Returns `None` at the deadline.
    pub async fn reading<T>(&self, deadline: Instant, calls: impl Future<Output = T>) -> Option<T> {
        self.on_time.send_modify(|count| *count += 1);
        let _counted = OnTime(&self.on_time);
        let done = timeout_at(deadline, calls).await.ok();
        self.has_hung.fetch_or(done.is_none(), Relaxed);
        done
    }

    /// Runs a change. At the deadline the provider is asked to stop, so that it reports what it has
    /// done so far. That stops all of its calls, so it waits until no other can still be in time.
    pub async fn changing<T>(
        &self,
        deadline: Instant,
        change: impl Future<Output = T>,
    ) -> Timed<T> {
        let mut change = std::pin::pin!(change);
        if let Some(done) = self.reading(deadline, &mut change).await {
            return Timed::InTime(done);
        }
        let stop = async {
            drop(self.on_time.subscribe().wait_for(|&count| count == 0).await);
            self.plugin.stop().await;
            std::future::pending().await
        };
        let late = async {
            tokio::select! {
                done = change => done,
                never = stop => never,
            }
        };
        timeout_at(deadline + GRACE / 2, late).await.map_or(Timed::Never, Timed::Late)
    }
}
