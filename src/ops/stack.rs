//! One stack, as one process holds it.

use std::sync::Arc;

use super::{Error, Result, summon::Summoner};
use crate::{
    model::text::root_cause,
    os::{self, Folder},
    providers::Kinds,
    store::{Blank, Shared, Sqlite, State, keys},
};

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

    /// Starts the agent, unless one is running.
    pub async fn summon_agent(&self) -> Result<(), String> {
        let (summoner, folder) = (self.summoner.clone(), self.folder.clone());
        os::blocking(move || summoner.summon(&folder)).await
    }
}
