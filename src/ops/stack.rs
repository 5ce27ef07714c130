//! One stack, as one process holds it.

use std::{collections::BTreeSet, path::PathBuf, sync::Arc, time::Duration};

use tokio::time::timeout;

use super::{
    Error, Result,
    state::{Export, HIGHEST_COUNT},
    summon::{Summoner, wants_agent},
};
use crate::{
    manifest::Manifest,
    model::{Address, Revision, text::root_cause},
    os::{self, Folder, clock},
    providers::{Kind, Kinds},
    store::{Blank, Mirror, Range, Shared, Sqlite, State, StoreError, keys},
};

const AGENT_TAKES: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Stack {
    pub folder: Folder,
    pub store: Shared,
    pub kinds: Arc<Kinds>,
    pub actor: String,
    pub(super) summoner: Arc<Summoner>,
}

impl Stack {
    /// Where nothing was ever applied, the stack is empty and nothing is made on disk.
    pub async fn open(folder: &Folder) -> Result<Self> {
        if Sqlite::exists_in(&folder.state()) {
            Self::create(folder).await
        } else {
            Ok(Self::over(folder, Arc::new(Blank)))
        }
    }

    /// Makes the state folder and the store where there are none.
    pub async fn create(folder: &Folder) -> Result<Self> {
        let state = folder.state();
        folder.prepare().map_err(|error| {
            Error::Failed(format!("cannot use {}: {}", state.display(), root_cause(&error)))
        })?;
        Ok(Self::over(folder, Arc::new(Sqlite::open(&state).await?)))
    }

    /// Like [`Self::create`], for an import. A damaged store is first moved to a folder among the
    /// backups, which is returned. A new store's revisions go on from the export's.
    pub async fn create_for(folder: &Folder, export: &Export) -> Result<(Self, Option<PathBuf>)> {
        let reached = export.highest_revision().min(Revision(HIGHEST_COUNT));
        if !Sqlite::exists_in(&folder.state()) && folder.prepare().is_ok() {
            Sqlite::start_at(&folder.state(), reached)?;
        }
        let sound = async {
            let stack = Self::create(folder).await?;
            super::state::export(&stack).await?;
            match stack.store.damage().await?.pop() {
                Some(damage) => Err(StoreError::Damaged(damage).into()),
                None => Ok(stack),
            }
        };
        match sound.await {
            Err(Error::Store(StoreError::Damaged(_) | StoreError::Unreadable { .. })) => {}
            other => return Ok((other?, None)),
        }
        let declared =
            Manifest::load(folder, &Kinds::new(folder)).ok().and_then(|manifest| manifest.name);
        super::state::refuse_if_foreign(declared.as_deref(), export.name.as_deref())?;
        let aside = folder.backups().join(format!("{}-damaged", clock::file_stamp()));
        let before = Sqlite::set_aside(&folder.state(), &aside)?;
        Sqlite::start_at(&folder.state(), before.max(reached))?;
        Ok((Self::create(folder).await?, Some(aside)))
    }

    pub fn over(folder: &Folder, store: Shared) -> Self {
        let kinds = Arc::new(Kinds::new(folder));
        Self {
            folder: folder.clone(),
            store,
            kinds,
            actor: os::user::actor(),
            summoner: Arc::default(),
        }
    }

    /// Everything but other operations' progress.
    pub async fn load(&self) -> Result<State> {
        let mut ranges = keys::everything();
        ranges.retain(|range| !range.contains(keys::OPERATIONS));
        Ok(State::load(&*self.store, &ranges).await?)
    }

    /// Just enough of the store to plan `scope`, less its drift, which nobody asked to have repaired.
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
        let key = Range::Key(keys::SECRET_KEY.to_owned());
        let ranges: Vec<_> = all.iter().flat_map(keys::about).chain([key]).collect();
        let mut state = State::load(&*self.store, &ranges).await?;
        state.forget_drift();
        Ok(state)
    }

    pub(super) fn kind_of(&self, address: &Address) -> Result<&dyn Kind> {
        let unknown = || {
            Error::Invalid(format!("this trueup does not know the kind of {address}; upgrade it"))
        };
        self.kinds.get(address.kind()).ok_or_else(unknown)
    }

    /// Starts the agent where one is wanted and none is running, and gives it a moment to say so.
    pub(super) async fn see_to_agent(&self) -> Result<(), String> {
        if matches!(self.store.get(keys::AGENT).await, Ok(Some(_))) {
            return Ok(());
        }
        let mut ranges = keys::of_kinds(self.kinds.delegated());
        ranges.extend(keys::under(&[keys::AGENT, keys::CONVERGENCE, keys::REQUESTS]));
        let mut mirror = Mirror::open(&*self.store, &ranges).await.map_err(|e| e.to_string())?;
        let is_missed = |state: &State| state.agent.is_none() && wants_agent(&self.kinds, state);
        if is_missed(&mirror.state) {
            self.summon_agent().await?;
            let up = async { while is_missed(&mirror.state) && mirror.advance().await.is_ok() {} };
            let _ = timeout(AGENT_TAKES, up).await;
        }
        Ok(())
    }

    /// Starts the agent, unless one is running.
    pub async fn summon_agent(&self) -> Result<(), String> {
        let (summoner, folder) = (self.summoner.clone(), self.folder.clone());
        os::blocking(move || summoner.summon(&folder)).await
    }
}
