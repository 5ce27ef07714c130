//! When an agent is needed, and starting one.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    model::{Phase, text::root_cause},
    os::{
        Folder,
        launch::{self, Program},
        lock,
    },
    providers::Kinds,
    store::State,
};

/// Agents in a row that may end in an error before the caller is told.
const PATIENCE: u32 = 3;

/// Whether there is anything to keep running, or any record or request that is not yet answered.
pub fn wants_agent(kinds: &Kinds, state: &State) -> bool {
    kinds.delegated().any(|kind| {
        let is_done = |address| {
            state
                .current_convergence(address)
                .is_some_and(|report| matches!(report.phase, Phase::Settled | Phase::Failed))
        };
        state
            .entries_of(kind)
            .any(|entry| !entry.group || !state.records.contains_key(&entry.address))
            || state.records_of(kind).any(|record| !is_done(&record.value.address))
    })
}

#[derive(Default)]
pub struct Summoner(Arc<Mutex<Summoned>>);

#[derive(Default)]
struct Summoned {
    /// An agent that this process started is alive, if perhaps not yet at work.
    alive: bool,
    failures: u32,
}

impl Summoner {
    pub fn summon(&self, folder: &Folder) -> Result<(), String> {
        let failed = |error| format!("cannot start the agent: {}", root_cause(&error));
        let mut summoned = self.0.lock();
        if summoned.alive || lock::is_held(&folder.agent_lock()).map_err(failed)? {
            return Ok(());
        }
        if summoned.failures >= PATIENCE {
            summoned.failures = 0;
            return Err(format!("the agent keeps failing; see {}", folder.agent_log().display()));
        }
        let program = Program::trueup(&["agent", "--until-idle", "-C", "."]);
        let (mut child, _) =
            launch::start(&program, folder.root(), &folder.agent_log(), |_| Ok(()))
                .map_err(failed)?;
        let shared = self.0.clone();
        let reap = move || {
            let failed =
                child.wait().is_ok_and(|status| status.code().is_some_and(|code| code != 0));
            let mut summoned = shared.lock();
            *summoned =
                Summoned { alive: false, failures: if failed { summoned.failures + 1 } else { 0 } };
        };
        std::thread::Builder::new().spawn(reap).map_err(failed)?;
        summoned.alive = true;
        Ok(())
    }
}
