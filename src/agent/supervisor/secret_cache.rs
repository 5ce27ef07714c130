//! The agent's secret cache, read only from `.env`. Every value used is saved, so that an instance
//! restarts with the value that it was applied with until the next apply changes it.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;

use crate::{
    model::{
        Fields,
        secret_ref::{self, SecretRef},
    },
    os::Folder,
    secrets::{Keys, Reader, Used, Vault},
    store::State,
};

pub struct SecretCache {
    folder: Folder,
    held: Mutex<Held>,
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
}

impl SecretCache {
    pub fn new(folder: Folder) -> Self {
        Self { folder, held: Mutex::default() }
    }

    pub fn follow(&self, state: &State) {
        let mut held = self.held.lock();
        (held.key_id, held.stored_key) = (state.key_id.clone(), state.secret_key.clone());
        held.used = state.used_secrets();
    }

    /// Returns the vault, first rereading `.env` if the fields reference a secret whose value is
    /// not cached.
    pub fn vault_for(&self, sealed: &Fields) -> Arc<Vault> {
        let mut held = self.held.lock();
        let secret_refs = secret_ref::all_in(sealed);
        if !secret_refs.iter().all(|secret| held.vault.knows(secret)) {
            // The store may not have been read yet.
            for secret in secret_refs.iter().filter(|it| it.encrypted.is_none()) {
                held.used.entry(secret.name.clone()).or_default();
            }
            let keys = Keys::read(&self.folder)
                .with(held.stored_key.clone())
                .using(held.key_id.as_deref());
            let fresh = Vault::open(&self.folder, Reader::Agent, keys, held.used.clone());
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
