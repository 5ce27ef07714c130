//! The secrets that records name: their fingerprints, and making sure of them before anything changes.

use std::collections::BTreeSet;

use super::{Error, Result, Stack};
use crate::{
    engine::{self, Plan, Providers},
    model::{Action, Address, Record, text::root_cause},
    providers::Checked,
    secrets::{self, Reader, Used, Vault},
    store::{Range, State, Txn, keys},
};

/// Of each secret, this many values stay recognisable.
const REMEMBERED: usize = 8;

impl Stack {
    /// The secrets as they are now.
    pub(super) async fn vault(&self, reader: Reader) -> Result<Vault> {
        Ok(Sealer::reading_as(reader, self, []).await?.vault)
    }
}

/// For an operation that writes records.
pub struct Sealer<'a> {
    stack: &'a Stack,
    pub vault: Vault,
    /// Where the store has none yet.
    fresh_key: Option<String>,
    stored: Used,
}

impl<'a> Sealer<'a> {
    /// Knows the secrets that the stack has used, and `more`.
    pub async fn open(stack: &'a Stack, more: impl IntoIterator<Item = &String>) -> Result<Self> {
        Self::reading_as(Reader::Command, stack, more).await
    }

    async fn reading_as(
        reader: Reader,
        stack: &'a Stack,
        more: impl IntoIterator<Item = &String>,
    ) -> Result<Self> {
        let more: Vec<_> = more.into_iter().cloned().collect();
        let ranges = [Range::Key(keys::SECRET_KEY.to_owned()), Range::prefix(keys::SECRETS)];
        let state = State::load(&*stack.store, &ranges).await?;
        let stored = state.used_secrets();
        let fresh_key = (state.secret_key.is_none().then(secrets::fresh_key).transpose())
            .map_err(|error| Error::Failed(format!("cannot make a key: {}", root_cause(&error))))?;
        let key = state.secret_key.or(fresh_key.clone()).unwrap_or_default();
        let used = more.into_iter().map(|name| (name, Vec::new())).chain(stored.clone()).collect();
        let vault = Vault::open(&stack.folder, reader, &key, used);
        Ok(Self { stack, vault, fresh_key, stored })
    }

    pub fn fingerprint(&self, address: &Address, name: &str) -> Result<String, String> {
        let in_agent = self.stack.kinds.is_delegated(address);
        self.vault.fingerprint(name, if in_agent { Reader::Agent } else { Reader::Command })
    }

    /// Stores what is needed to recognise these secrets later.
    pub fn note<'b>(&self, txn: &mut Txn, names: impl IntoIterator<Item = &'b String>) {
        let names: BTreeSet<_> = names.into_iter().collect();
        if let Some(key) = self.fresh_key.as_ref().filter(|_| !names.is_empty()) {
            txn.expect(keys::SECRET_KEY.to_owned(), None).put(keys::SECRET_KEY.to_owned(), key);
        }
        for name in names {
            let known = self.stored.get(name).map_or(&[][..], Vec::as_slice);
            if let Ok(now) = self.vault.fingerprint(name, Reader::Command)
                && !known.contains(&now)
            {
                let kept: Vec<_> = [&now].into_iter().chain(known).take(REMEMBERED).collect();
                txn.put(keys::secret(name), &kept);
            }
        }
    }

    /// Refuses a plan whose deletes would lack a secret, which no record may name any more.
    pub fn check_deletes(&self, state: &State, plan: &Plan) -> Result<()> {
        let deletes = plan
            .steps
            .iter()
            .filter(|step| !step.delegated && (step.removes() || step.action == Action::Replace));
        for entry in deletes.flat_map(|step| state.copies(&step.address)).filter(|e| !e.external) {
            let address = &entry.address;
            let provider = self.stack.kinds.provider(address.kind());
            engine::revealed_inputs(provider, &self.vault, &entry.inputs, true).map_err(|cause| {
                Error::Invalid(format!(
                    "{address} cannot be deleted: {cause}, or let go of it with `trueup state forget {address}`"
                ))
            })?;
        }
        Ok(())
    }
}

/// Makes sure of the record's secrets. One that it had keeps its fingerprint: only an apply rotates.
pub async fn seal(
    stack: &Stack,
    checked: &Checked,
    record: &mut Record,
    txn: &mut Txn,
) -> Result<()> {
    record.secrets.retain(|name, _| checked.secrets.contains_key(name));
    if checked.secrets.is_empty() {
        return Ok(());
    }
    let sealer = Sealer::open(stack, checked.secrets.keys()).await?;
    for name in checked.secrets.keys() {
        let fingerprint = (sealer.fingerprint(&record.address, name))
            .map_err(|cause| Error::Invalid(format!("{}: {cause}", record.address)))?;
        record.secrets.entry(name.clone()).or_insert(fingerprint);
    }
    sealer.note(txn, record.secrets.keys());
    Ok(())
}
