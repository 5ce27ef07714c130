//! The agent's secret cache, read only from `.env`. Every value used is saved, so that an instance
//! restarts with the value that it was applied with until the next apply changes it.

use std::{collections::BTreeSet, sync::Arc};

use parking_lot::Mutex;

use crate::{
    model::{
        Fields,
        secret_ref::{self, Seal},
    },
    os::Folder,
    secrets::{Keys, Reader, Used, Vault},
    store::State,
};

pub struct Keyring {
    folder: Folder,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    key_id: Option<String>,
    /// The key that a format 1 store contains.
    stored_key: Option<String>,
    /// The secrets whose values are saved in the state folder.
    kept: BTreeSet<Seal>,
    used: Used,
    vault: Arc<Vault>,
}

impl Keyring {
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
        let seals = secret_ref::all_in(sealed);
        if !seals.iter().all(|seal| held.vault.knows(seal)) {
            // The store may not have been read yet.
            for seal in seals.iter().filter(|it| it.encrypted.is_none()) {
                held.used.entry(seal.name.clone()).or_default();
            }
            let keys = Keys::read(&self.folder)
                .with(held.stored_key.clone())
                .using(held.key_id.as_deref());
            let fresh = Vault::open(&self.folder, Reader::Agent, keys, held.used.clone());
            held.vault = Arc::new(fresh.with_values_from(&held.vault).with_applied_values(sealed));
        }
        for seal in seals {
            // A full disk must not keep an instance from starting.
            if !held.kept.contains(&seal)
                && held.vault.knows(&seal)
                && held.vault.remember(&seal).is_ok()
            {
                held.kept.insert(seal);
            }
        }
        held.vault.clone()
    }
}
