//! The agent's secrets, from `.env` alone. It remembers each value that it has seen, so that an
//! instance restarts with the one that it was applied with until an apply says otherwise.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{
    model::{Fields, seal},
    os::Folder,
    secrets::{Reader, Used, Vault},
    store::State,
};

pub struct Keyring {
    folder: Folder,
    held: Mutex<Held>,
}

#[derive(Default)]
struct Held {
    key: String,
    used: Used,
    vault: Arc<Vault>,
}

impl Keyring {
    pub fn new(folder: Folder) -> Self {
        Self { folder, held: Mutex::default() }
    }

    pub fn follow(&self, state: &State) {
        let mut held = self.held.lock();
        held.key = state.secret_key.clone().unwrap_or_default();
        held.used = state.used_secrets();
    }

    /// Reads `.env` again where `sealed` holds a seal whose value has not been seen.
    pub fn vault_for(&self, sealed: &Fields) -> Arc<Vault> {
        let mut held = self.held.lock();
        let seals = seal::all_in(sealed);
        if !seals.iter().all(|seal| held.vault.knows(seal)) {
            // The store may not have been heard from yet.
            for seal in seals {
                held.used.entry(seal.name).or_default();
            }
            let fresh = Vault::open(&self.folder, Reader::Agent, &held.key, held.used.clone());
            held.vault = Arc::new(fresh.succeeding(&held.vault));
        }
        held.vault.clone()
    }
}
