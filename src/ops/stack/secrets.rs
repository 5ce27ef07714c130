//! Reads a stack's secrets and keys.

use super::{Stack, error::Result, key_exchange};
use crate::{
    model::SecretSource,
    secrets::{Keys, Reader, Used, Vault, source::Provided},
    store::{State, keys},
};

impl Stack {
    /// Returns the current secrets.
    pub async fn vault(&self, reader: Reader) -> Result<Vault> {
        let state = secrets_of(self).await?;
        let used = state.used_secrets();
        let provided = self.provided(state.secret_source.as_ref(), &used).await;
        Ok(Vault::open(&self.folder, reader, self.keys(&state).await, used).with_provided(provided))
    }

    /// Returns the applied values of the manifest's `[secrets]`, if it has that table.
    pub async fn provided(&self, source: Option<&SecretSource>, used: &Used) -> Option<Provided> {
        Some(Provided::applied(&self.folder, source?, used).await)
    }

    /// Returns all the keys that this folder has, fetching the one that the store names if it is
    /// missing.
    pub async fn keys(&self, state: &State) -> Keys {
        let held = || {
            let keys = Keys::default()
                .with(state.secret_key.clone())
                .with(Keys::read(&self.folder).all().to_vec());
            keys.with(self.received_keys.lock().clone()).using(state.key_id.as_deref())
        };
        if let Some(id) = state.key_id.as_ref().filter(|_| held().is_missing()) {
            let received = key_exchange::ask(self, id).await;
            let _ = Keys::default().with(received.clone()).save(&self.folder);
            self.received_keys.lock().extend(received);
        }
        held()
    }

    /// Asks an agent for the stack's key if this folder lacks it.
    pub async fn fetch_keys(&self) -> Result<Keys> {
        let state =
            State::load(&*self.store, &keys::under(&[keys::KEY_ID, keys::SECRET_KEY])).await?;
        Ok(self.keys(&state).await)
    }
}

pub async fn secrets_of(stack: &Stack) -> Result<State> {
    Ok(State::load(
        &*stack.store,
        &keys::under(&[keys::KEY_ID, keys::SECRET_KEY, keys::SECRETS, keys::SECRET_SOURCE]),
    )
    .await?)
}
