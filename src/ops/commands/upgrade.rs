//! Upgrades from an earlier trueup: replaces its agent and migrates its store to this format.

use std::time::Duration;

use tokio::time::timeout;

use crate::{
    engine::Journal,
    model::{Verb, text},
    ops::{
        run::Run,
        stack::{
            Stack,
            error::{Error, Result},
        },
        write::{migration, secrets::SecretRecorder},
    },
    store::{Mirror, State, Txn, keys},
};

const AGENT_START_TIMEOUT: Duration = Duration::from_secs(15);

fn has_earlier_agent(stack: &Stack, state: &State) -> bool {
    let own = stack.here.machine.as_ref().and_then(|it| state.presences.get(it.address()));
    let format = own.map(|it| it.format).or(state.agent.as_ref().map(|it| it.format));
    format.is_some_and(|format| format < keys::FORMAT)
}

/// Upgrades the agent and store if needed, before an operation that changes something. No instance
/// is restarted.
pub async fn upgrade(run: &Run<'_>) -> Result<()> {
    let stack = run.stack;
    let ranges = keys::under(&[keys::AGENT, keys::PRESENCES, keys::NAME, keys::KEY_ID]);
    let mut mirror = Mirror::open(run.store(), &ranges).await?;
    if has_earlier_agent(stack, &mirror.state) {
        stack.launch_agent(true).await.map_err(Error::Failed)?;
        let replaced = async {
            while has_earlier_agent(stack, &mirror.state) && mirror.advance().await.is_ok() {}
        };
        let _ = timeout(AGENT_START_TIMEOUT, replaced).await;
    }
    let state = mirror.state;
    let earlier = state.presences.iter().filter(|(_, it)| it.format < keys::FORMAT);
    let earlier = text::listed(earlier.map(|(place, _)| place));
    match run.author().verb {
        _ if state.key_id.is_some() => Ok(()),
        Verb::Scale | Verb::Start | Verb::Stop if !earlier.is_empty() => Ok(()),
        _ if !earlier.is_empty() => Err(Error::Invalid(format!(
            "the agent on {earlier} runs an older trueup; install this version there and restart the agent, which restarts no instance"
        ))),
        _ if state.name.is_some() => migrate(run).await,
        _ => Ok(()),
    }
}

/// Migrates the store in one commit. The key moves from the store to the state folder, guessable
/// digests are keyed, and readable secrets are encrypted.
pub async fn migrate(run: &Run<'_>) -> Result<()> {
    let stack = run.stack;
    stack.store.raise_format().await?;
    loop {
        let state = stack.load().await?;
        if state.key_id.is_some() || state.name.is_none() {
            return Ok(());
        }
        let recorder = SecretRecorder::open(stack, []).await?;
        let migrated = migration::from_format_1(&stack.kinds, &recorder.vault, &state);
        let mut txn = Txn::default();
        recorder.note(&mut txn, &[]).await?;
        txn.remove(keys::SECRET_KEY.to_owned());
        for (address, record) in
            migrated.records.iter().filter(|(at, it)| state.records[at] != **it)
        {
            txn.expect(keys::record(address), Some(record.revision))
                .put(keys::record(address), &record.value);
        }
        for entry in migrated.entries.values().filter(|it| state.entries[&it.id()] != **it) {
            Journal::amend(&mut txn, &state, entry);
        }
        for address in
            state.observations.keys().filter(|at| !migrated.observations.contains_key(at))
        {
            txn.remove(keys::stored_observation(address));
        }
        if run.session.commit(txn).await?.revision().is_some() {
            return Ok(());
        }
    }
}
