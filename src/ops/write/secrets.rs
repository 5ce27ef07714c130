//! Fingerprints the secrets that records reference, and checks them before anything changes.

use std::collections::BTreeSet;

use super::launch_check;
use crate::{
    engine::{self, Plan, Providers, resolve},
    kinds::{Checked, service},
    manifest::Manifest,
    model::{Action, Fields, Record, Revision, secret_ref::SecretRef, text::root_cause},
    ops::stack::{
        Stack,
        error::{Error, Result},
        key_exchange,
        secrets::secrets_of,
    },
    secrets::{self, Reader, Used, Vault, source::Provided},
    store::{Compare, State, Txn, keys},
};

/// How many past values of each secret can still be recognised.
pub const REMEMBERED: usize = 8;

pub fn save_error(what: &str, error: &std::io::Error) -> Error {
    Error::Failed(format!("cannot save {what} in the state folder: {}", root_cause(error)))
}

/// Handles the secrets for an operation that writes records.
pub struct SecretRecorder<'a> {
    stack: &'a Stack,
    pub vault: Vault,
    /// Set if the store names no key, or one that this folder lacks: the revision at which that was
    /// read.
    replaces_key: Option<Revision>,
    /// Whether the store names a key that this folder lacks, so that every secret counts as
    /// changed.
    pub lacks_key: bool,
    stored: Used,
}

impl<'a> SecretRecorder<'a> {
    /// Loads the secrets that the stack has used, plus those in `more`.
    pub async fn open(stack: &'a Stack, more: impl IntoIterator<Item = &String>) -> Result<Self> {
        let (mut recorder, state) =
            Self::without_source(stack, more.into_iter().cloned().collect()).await?;
        let provided = stack.provided(state.secret_source.as_ref(), recorder.vault.used()).await;
        recorder.vault = recorder.vault.with_provided(provided);
        Ok(recorder)
    }

    /// Like [`Self::open`], with the manifest's secrets and its `[secrets]` as they are now.
    pub async fn for_manifest(stack: &'a Stack, manifest: &Manifest) -> Result<Self> {
        let (mut recorder, _) =
            Self::without_source(stack, manifest.secrets().cloned().collect()).await?;
        if let Some(settings) = &manifest.secret_settings {
            let source = settings.source(&stack.folder).map_err(Error::Invalid)?;
            recorder.vault =
                recorder.vault.with_provided(Some(Provided::fresh(&stack.folder, &source).await));
        }
        Ok(recorder)
    }

    async fn without_source(stack: &'a Stack, more: Vec<String>) -> Result<(Self, State)> {
        let state = secrets_of(stack).await?;
        let (mut keys, stored) = (stack.keys(&state).await, state.used_secrets());
        let (lacks_key, replaces_key) =
            (keys.is_missing(), keys.current().is_none().then_some(state.revision));
        if replaces_key.is_some() {
            // The key that format 1 kept in the store and in exports is only used to recognise old
            // values.
            let own =
                keys.all().last().filter(|&it| Some(it) != state.secret_key.as_ref()).cloned();
            let key =
                secrets::keys::given(&stack.folder).or(own).map_or_else(secrets::keys::fresh, Ok);
            let key = key.map_err(|error| {
                Error::Failed(format!("cannot generate a key: {}", root_cause(&error)))
            })?;
            // A plan that is made again, as after its confirmation, must encrypt the same way.
            stack.received_keys.lock().push(key.clone());
            keys = keys.with([key.clone()]).using(Some(&secrets::keys::id_of(&key)));
        }
        let used = more.into_iter().map(|name| (name, Vec::new())).chain(stored.clone()).collect();
        let vault = Vault::open(&stack.folder, Reader::Command, keys, used);
        Ok((Self { stack, vault, replaces_key, lacks_key, stored }, state))
    }

    pub fn fingerprint(&self, record: &Record, name: &str) -> Result<String, String> {
        let in_agent = self.stack.kinds.is_read_by_agent(record);
        self.vault.fingerprint(name, if in_agent { Reader::Agent } else { Reader::Command })
    }

    /// Stores what is needed to recognise these records' secrets later, and saves their values in
    /// the state folder.
    pub async fn note(&self, txn: &mut Txn, records: &[&Record]) -> Result<()> {
        let (Stack { folder, store, .. }, mut names) = (self.stack, BTreeSet::new());
        let saved = folder.prepare().and_then(|()| self.vault.keys.save(folder));
        saved.map_err(|error| save_error("the stack's key", &error))?;
        for record in records {
            for (name, fingerprint) in record.secrets.iter().filter(|(name, _)| names.insert(*name))
            {
                self.vault
                    .remember(&SecretRef::new(name, fingerprint))
                    .map_err(|it| save_error("a secret", &it))?;
            }
            if let Some(file) = service::env_file(record).filter(|it| it.digest.is_some()) {
                // A file that cannot be read here is on another machine.
                let _ = file.content(folder);
            }
        }
        if let Some((since, key)) = self.replaces_key.zip(self.vault.keys.current()) {
            store.raise_format().await?;
            txn.require(Compare::NoneNewer(keys::KEY_ID.to_owned(), since));
            txn.put(keys::KEY_ID.to_owned(), &secrets::keys::id_of(key));
        }
        key_exchange::offer(self.stack, &self.vault.keys).await;
        for name in names {
            let known = self.stored.get(name).map_or(&[][..], Vec::as_slice);
            if let Ok(now) = self.vault.fingerprint(name, Reader::Command)
                && known.first() != Some(&now)
            {
                let earlier = known.iter().filter(|&it| *it != now);
                let kept: Vec<_> = [&now].into_iter().chain(earlier).take(REMEMBERED).collect();
                txn.put(keys::secret(name), &kept);
            }
        }
        Ok(())
    }

    /// Refuses a secret that would break the URL that contains it. If the record is already applied
    /// that way, returns a warning instead.
    pub fn check_urls<'b>(
        &self,
        state: &State,
        records: impl Iterator<Item = &'b Record>,
    ) -> Result<Vec<String>> {
        let mut warnings = Vec::new();
        for record in records.filter(|it| !it.secrets.is_empty() || !it.dependencies.is_empty()) {
            let (address, provider) =
                (&record.address, self.stack.kinds.provider(record.address.kind()));
            let inputs =
                resolve::predicted(provider, record, state, &resolve::Predictions::new()).inputs;
            let check = |applied: &Fields| {
                self.vault
                    .check_urls(&inputs, applied, |field| provider.syntax(field))
                    .map_err(|why| format!("{address}.{why}"))
            };
            if let Err(warning) = check(&Fields::new()) {
                check(&state.entry(address).map(|it| it.inputs.clone()).unwrap_or_default())
                    .map_err(Error::Invalid)?;
                warnings.push(warning);
            }
        }
        Ok(warnings)
    }

    /// Refuses a plan whose deletes need a missing secret. No record may reference that secret any
    /// more.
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
                    "{address} cannot be deleted: {cause}, or stop managing it with `trueup state forget {address}`"
                ))
            })?;
        }
        Ok(())
    }
}

/// Checks and fingerprints the record's secrets. Existing ones keep their fingerprints, because
/// only an apply rotates them. With `reads_files`, the record also picks up the current content of
/// its `env_file`.
pub async fn record_secrets(
    stack: &Stack,
    checked: &Checked,
    record: &mut Record,
    reads_files: bool,
    txn: &mut Txn,
) -> Result<()> {
    record.secrets.retain(|name, _| checked.secrets.contains_key(name));
    let (address, recorder) =
        (record.address.clone(), SecretRecorder::open(stack, checked.secrets.keys()).await?);
    for name in checked.secrets.keys() {
        let fingerprint = recorder
            .fingerprint(record, name)
            .map_err(|cause| Error::Invalid(format!("{address}: {cause}")))?;
        record.secrets.entry(name.clone()).or_insert(fingerprint);
    }
    if reads_files {
        let gathered = stack.kinds.read_extra_inputs(record, &stack.here, &recorder.vault.keys);
        gathered.or_else(|problem| super::edit::refuse([(address.clone(), problem)]))?;
    }
    if record.secrets.is_empty() && !record.spec.contains_key("env_file") {
        return Ok(());
    }
    let around = stack.load_around(&(&record.dependencies | &[address].into())).await?;
    recorder.check_urls(&around, [&*record].into_iter())?;
    launch_check::check(stack, &around, reads_files.then_some(&*record).into_iter())?;
    recorder.note(txn, &[record]).await
}
