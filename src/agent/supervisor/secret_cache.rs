//! The agent's secret cache, read from `.env` and the stack's `[secrets]`. Every value used is saved,
//! so that an instance restarts with the value that it was applied with until the next apply.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    model::{
        Fields, Revision, SecretSource,
        secret_ref::{self, SecretRef},
    },
    os::Folder,
    secrets::{Keys, Reader, Used, Vault, source::Provided},
    store::State,
};

/// A source that has failed is read again in the first round after this long.
const RETRY_AFTER: Duration = Duration::from_secs(30);

pub struct SecretCache {
    folder: Folder,
    held: Arc<Mutex<Held>>,
}

#[derive(Default)]
struct Held {
    key_id: Option<String>,
    /// The key that a format 1 store contains.
    stored_key: Option<String>,
    /// The secrets whose values are saved in the state folder.
    saved: BTreeSet<SecretRef>,
    used: Used,
    vault: Arc<Vault>,
    source: Option<SecretSource>,
    provided: Option<Provided>,
    /// The newest request to the agent when the source was last read.
    asked: Revision,
    /// When the source last failed to be read.
    failed_at: Option<Instant>,
    /// The task that reads the source, until it has finished.
    loading: Option<AbortOnDropHandle<()>>,
}

impl SecretCache {
    pub fn new(folder: Folder) -> Self {
        Self { folder, held: Arc::default() }
    }

    /// Takes in the store's state. After a change, a request or a failure, it reads the source again in the
    /// background, and then notifies `wake`.
    pub fn follow(&self, state: &State, wake: &Arc<Notify>) {
        let mut held = self.held.lock();
        (held.key_id, held.stored_key) = (state.key_id.clone(), state.secret_key.clone());
        let (used, source) = (state.used_secrets(), &state.secret_source);
        let asked = state.requests.values().map(|it| it.revision).max().unwrap_or_default();
        let is_changed = held.used != used || held.source != *source;
        let is_due =
            asked > held.asked || held.failed_at.is_some_and(|at| at.elapsed() > RETRY_AFTER);
        if !is_changed && (!is_due || held.loading.is_some()) {
            return;
        }
        (held.used, held.source, held.asked) = (used.clone(), source.clone(), asked);
        held.failed_at = None;
        held.provided = held.provided.take().filter(|_| source.is_some());
        let (folder, shared, wake) = (self.folder.clone(), self.held.clone(), wake.clone());
        held.loading = source.clone().map(|source| {
            AbortOnDropHandle::new(tokio::spawn(async move {
                let provided = Provided::applied(&folder, &source, &used).await;
                let mut held = shared.lock();
                held.failed_at = provided.error.as_ref().map(|_| Instant::now());
                (held.provided, held.loading) = (Some(provided), None);
                wake.notify_one();
            }))
        });
    }

    /// Whether a secret that is missing now may be there in a moment.
    pub fn is_loading(&self) -> bool {
        self.held.lock().loading.is_some()
    }

    /// Returns the vault, first rereading `.env` if the fields reference a secret whose value is
    /// not cached.
    pub fn vault_for(&self, sealed: &Fields) -> Arc<Vault> {
        let mut held = self.held.lock();
        let secret_refs = secret_ref::all_in(sealed);
        if !secret_refs.iter().all(|secret| held.vault.knows(secret)) {
            // The store may not have been read yet.
            let mut used = held.used.clone();
            for secret in secret_refs.iter().filter(|it| it.encrypted.is_none()) {
                used.entry(secret.name.clone()).or_default();
            }
            let keys = Keys::read(&self.folder)
                .with(held.stored_key.clone())
                .using(held.key_id.as_deref());
            let fresh = Vault::open(&self.folder, Reader::Agent, keys, used)
                .with_provided(held.provided.clone());
            held.vault = Arc::new(fresh.with_values_from(&held.vault).with_applied_values(sealed));
        }
        for secret in secret_refs {
            // A full disk must not keep an instance from starting.
            if !held.saved.contains(&secret)
                && held.vault.knows(&secret)
                && held.vault.remember(&secret).is_ok()
            {
                held.saved.insert(secret);
            }
        }
        held.vault.clone()
    }
}
