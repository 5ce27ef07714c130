//! A process's handle on one stack: its folder, store and kinds.

pub mod draft;
pub mod error;
pub mod guard;
pub mod key_exchange;
pub mod lookup;
pub mod ownership;
pub mod secrets;
pub mod source;
pub mod start_agent;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::timeout;

use self::{
    error::{Error, Result},
    source::{Location, Source},
    start_agent::AgentLauncher,
};
use crate::{
    kinds::{Kind, Kinds},
    model::{Address, Here, Place, text::root_cause},
    os::{self, Folder},
    runtime::process::launch_file,
    store::{
        Blank, Range, Shared, Sqlite, State,
        etcd::{Access, Etcd},
        keys,
    },
};

/// How long to wait for a shared store when checking which stack it holds.
const OWNERSHIP_CHECK_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Stack {
    pub folder: Folder,
    pub store: Shared,
    pub location: Location,
    pub here: Here,
    pub kinds: Arc<Kinds>,
    pub actor: String,
    pub launcher: Arc<AgentLauncher>,
    /// Keys that were received from an agent, or made for a first apply. A folder with no state of
    /// its own has nowhere else to keep them.
    pub received_keys: Arc<Mutex<Vec<String>>>,
}

impl Stack {
    /// Opens the stack. If nothing was ever applied, the stack is empty and nothing is created on
    /// disk.
    pub async fn open(source: &Source) -> Result<Self> {
        let folder = &source.folder;
        match source.locate()? {
            Location::Embedded if !Sqlite::exists_in(&folder.state()) => {
                Ok(Self::over(folder, Location::Embedded, Arc::new(Blank)))
            }
            Location::Embedded => Self::embedded(folder).await,
            Location::Etcd(access) => Self::shared(folder, access).await,
        }
    }

    /// Opens the stack, creating the state folder and the store if needed.
    pub async fn create(source: &Source) -> Result<Self> {
        let folder = &source.folder;
        let Location::Etcd(access) = source.locate()? else { return Self::embedded(folder).await };
        prepare(folder)?;
        source::name_machine(folder)?;
        Self::shared(folder, access).await
    }

    /// Like [`Self::create`], and makes the folder's agent serve `host`.
    pub async fn create_as(source: &Source, host: Option<&Place>) -> Result<Self> {
        let mut stack = Self::create(source).await?;
        stack.refuse_if_other_store(true).await?;
        host.into_iter().try_for_each(|host| source::name_host(&stack.folder, host))?;
        stack.here = source::here(&stack.folder, stack.here.shared);
        Ok(stack)
    }

    pub async fn embedded(folder: &Folder) -> Result<Self> {
        prepare(folder)?;
        Ok(Self::over(folder, Location::Embedded, Arc::new(Sqlite::open(&folder.state()).await?)))
    }

    async fn shared(folder: &Folder, access: Box<Access>) -> Result<Self> {
        let store = Etcd::open((*access).clone()).map_err(Error::Invalid)?;
        let stack = Self::over(folder, Location::Etcd(access), Arc::new(store));
        // Ignore an unreachable store: an agent can work without it, and every change repeats this
        // check.
        match timeout(OWNERSHIP_CHECK_TIMEOUT, stack.refuse_if_other_stack()).await {
            Ok(Err(refusal @ Error::Invalid(_))) => Err(refusal),
            _ => Ok(stack),
        }
    }

    fn over(folder: &Folder, location: Location, store: Shared) -> Self {
        let kinds = Arc::new(Kinds::sharing(folder, location.is_shared()));
        Self {
            here: source::here(folder, location.is_shared()),
            location,
            folder: folder.clone(),
            store,
            kinds,
            actor: os::user::actor(),
            launcher: Arc::default(),
            received_keys: Arc::default(),
        }
    }

    /// Loads the whole state except the progress of operations.
    pub async fn load(&self) -> Result<State> {
        let mut ranges = keys::everything();
        ranges.retain(|range| !range.contains(keys::OPERATIONS));
        Ok(State::load(&*self.store, &ranges).await?)
    }

    /// Loads just enough state to plan `scope`. Drift is dropped, because no repair was requested.
    pub async fn load_around(&self, scope: &BTreeSet<Address>) -> Result<State> {
        let (mut all, mut newest) = (scope.clone(), scope.clone());
        while !newest.is_empty() {
            let ranges: Vec<_> = newest.iter().map(|at| Range::Key(keys::record(at))).collect();
            let records = State::load(&*self.store, &ranges).await?.records.into_values();
            newest = records
                .flat_map(|it| it.value.dependencies)
                .filter(|at| all.insert(at.clone()))
                .collect();
        }
        let more = keys::under(&[keys::KEY_ID, keys::SECRET_KEY, keys::PRESENCES]);
        let ranges: Vec<_> = all.iter().flat_map(keys::about).chain(more).collect();
        let mut state = State::load(&*self.store, &ranges).await?;
        state.forget_drift();
        Ok(state)
    }

    pub fn kind_of(&self, address: &Address) -> Result<&dyn Kind> {
        let unknown = || {
            Error::Invalid(format!(
                "this trueup does not know the kind of {address}; upgrade trueup"
            ))
        };
        self.kinds.get(address.kind()).ok_or_else(unknown)
    }

    /// Returns the other store if the folder runs processes for one, since an agent for this store
    /// would treat them as strays and stop them. An etcd store that has entries for all of them
    /// counts as the same store under another name or, with `may_follow`, as the store that the
    /// stack has moved to.
    pub async fn other_store_in_use(&self, may_follow: bool) -> Result<Option<Location>> {
        let Some(other) = self.location.other_in(&self.folder) else { return Ok(None) };
        let running = launch_file::by_entry(&self.folder);
        let is_known = match (&self.location, &other) {
            _ if running.is_empty() => true,
            (Location::Etcd(own), Location::Etcd(old))
                if may_follow || own.prefix == old.prefix =>
            {
                let entries: Vec<_> =
                    running.iter().map(|(id, _)| Range::Key(keys::entry(id))).collect();
                self.store.list(&entries).await?.items.len() == entries.len()
            }
            _ => false,
        };
        Ok((!is_known).then_some(other))
    }

    pub async fn refuse_if_other_store(&self, may_follow: bool) -> Result<()> {
        self.other_store_in_use(may_follow)
            .await?
            .map_or(Ok(()), |other| Err(self.location.wrong_store_error(&other)))
    }

    /// Refuses to change a stack that is being moved from one store to another.
    pub async fn refuse_if_moving(&self, is_apply: bool) -> Result<()> {
        self.refuse_if_other_store(false).await?;
        if !self.here.shared {
            return Ok(());
        }
        let state = State::load(&*self.store, &keys::under(&[keys::NAME, keys::IMPORTING])).await?;
        if state.importing.is_some() {
            return Err(Error::Conflict(
                "an import is running or was interrupted; run `trueup state import` to finish it"
                    .into(),
            ));
        }
        // Applying from scratch would run each task and each script's create a second time.
        if is_apply && state.name.is_none() && Sqlite::exists_in(&self.folder.state()) {
            let left = Self::embedded(&self.folder).await?.load().await?;
            if !left.roots().is_empty() {
                return Err(self.location.wrong_store_error(&Location::Embedded));
            }
        }
        Ok(())
    }
}

fn prepare(folder: &Folder) -> Result<()> {
    folder.prepare().map_err(|error| {
        Error::Failed(format!("cannot use {}: {}", folder.state().display(), root_cause(&error)))
    })
}
