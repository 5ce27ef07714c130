//! Prepares the specs of providers and their resources before they are stored: pins each provider,
//! checks the specs against its schema, and encrypts the sensitive values that are written out.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::{Value, json};

use super::edit;
use crate::{
    drivers::tofu::{
        config,
        install::lock::{Checksum, Lock},
        pool::Installed,
        schema::{Block, Position},
    },
    engine::{Progress, resolve::DIGEST},
    kinds::{
        self, Checked, Kinds,
        provider::{self, CONFIG, ORIGIN_FIELDS, Spec},
        resource::{
            self,
            spec::{self, IGNORE_CHANGES, INPUTS, TYPE},
        },
    },
    manifest::Manifest,
    model::{
        Action, Address, Fields, PINNED, Record, StepState, fields, secret_ref, template, text,
    },
    ops::stack::{
        Stack,
        error::{Error, Result},
    },
    os::Folder,
    schema::Problem,
    secrets::{Keys, keys::KEY_MISSING},
    store::{self, keys},
};

/// Gets the providers of one project.
#[derive(Clone, Copy)]
pub struct Installer<'a> {
    pub folder: &'a Folder,
    pub kinds: &'a Kinds,
    pub progress: Option<&'a Progress>,
    /// Whether to use only the cache: no network, no provider's process and no new lock file.
    pub is_offline: bool,
}

pub type Providers = BTreeMap<Address, Arc<Installed>>;

impl<'a> Installer<'a> {
    pub fn new(folder: &'a Folder, kinds: &'a Kinds) -> Self {
        Self { folder, kinds, progress: None, is_offline: false }
    }

    /// Returns the provider with this spec, which gets its pin. `None` only if offline.
    pub async fn pin(
        &self,
        address: &Address,
        spec: &mut Fields,
    ) -> Result<Option<Arc<Installed>>> {
        let pinned = Box::pin(self.try_pin(address, spec)).await;
        self.progress.iter().for_each(|progress| progress.forget(address));
        pinned.map_err(|why| Error::Failed(format!("{address}: {why}")))
    }

    async fn installed(&self, spec: &Fields) -> Result<Option<Arc<Installed>>, String> {
        let (pool, origin) = (&self.kinds.pool, fields::parse::<Spec>(spec)?.origin()?);
        if self.is_offline {
            pool.cached(&origin).await
        } else {
            pool.installed(&origin).await.map(Some)
        }
    }

    async fn try_pin(
        &self,
        address: &Address,
        spec: &mut Fields,
    ) -> Result<Option<Arc<Installed>>, String> {
        let given: Spec = fields::parse(spec)?;
        if given.path.is_some() {
            let Some(installed) = self.installed(spec).await? else { return Ok(None) };
            let checksum = Checksum::Program(installed.program.checksum.clone());
            spec.insert(PINNED.to_owned(), json!({ "checksums": [checksum] }));
            return Ok(Some(installed));
        }
        let (remote, wanted) = given.remote()?;
        let locked = Lock::read(self.folder)?.find(&remote.source, &wanted).cloned();
        let is_download = !remote.is_at_hand(self.folder, locked.as_ref());
        if is_download && self.is_offline {
            return Ok(None);
        }
        let progress = self.progress.filter(|_| is_download);
        if let Some(progress) = progress {
            progress.start(address, Action::Pull);
        }
        let pin = match &locked {
            Some(pin) => pin.clone(),
            None => remote.pin_newest(self.folder, &wanted).await?,
        };
        spec.insert(PINNED.to_owned(), json!(pin));
        let installed = self.installed(spec).await?;
        if locked.is_none() && !self.is_offline {
            Lock::add(self.folder, &remote.source, &pin)?;
        }
        if let Some(progress) = progress {
            let note = format!("{} {}", remote.source.name(), pin.version);
            progress.finish(address, Action::Pull, StepState::Done, Some(note));
        }
        Ok(installed)
    }

    /// Pins the manifest's providers in `scope`, and checks them and their resources.
    pub async fn check(
        &self,
        manifest: &mut Manifest,
        scope: &BTreeSet<Address>,
    ) -> Result<Providers> {
        let (mut providers, mut problems) = (Providers::new(), Vec::new());
        for (address, checked) in &mut manifest.specs {
            if address.kind() != provider::KIND || !scope.contains(address) {
                continue;
            }
            if checked.spec["path"]
                .as_str()
                .is_some_and(|it| !self.folder.root().join(it).is_file())
            {
                problems.push((address.clone(), Problem::at("path", "there is no such file")));
            } else if let Some(installed) = self.pin(address, &mut checked.spec).await? {
                providers.insert(address.clone(), installed);
            }
        }
        if !providers.is_empty() {
            for (address, checked) in manifest.specs.iter().filter(|(at, _)| scope.contains(at)) {
                let own = provider_for(address, &checked.spec).and_then(|it| providers.get(&it));
                let own = own.map(|it| check(address, &checked.spec, it)).unwrap_or_default();
                let read = unknown_outputs(checked, &manifest.specs, &providers);
                problems.extend(own.into_iter().chain(read).map(|it| (address.clone(), it)));
            }
        }
        if problems.is_empty() {
            Ok(providers)
        } else {
            Err(manifest.errors(self.folder, self.kinds, problems).into())
        }
    }
}

fn provider_for(address: &Address, spec: &Fields) -> Option<Address> {
    match address.kind() {
        provider::KIND => Some(address.clone()),
        resource::KIND => spec::provider_of(spec),
        _ => None,
    }
}

/// Calls `then` with the field that the provider's schema describes, and that schema.
fn with_schema<T>(
    address: &Address,
    spec: &Fields,
    installed: &Installed,
    then: impl FnOnce(&str, &Block) -> T,
) -> Result<T, String> {
    if address.kind() == provider::KIND {
        return Ok(then(CONFIG, &installed.catalog.config.block));
    }
    Ok(then(
        INPUTS,
        &installed.catalog.schema(spec::type_of(spec), kinds::is_external(spec))?.block,
    ))
}

fn check(address: &Address, spec: &Fields, installed: &Installed) -> Vec<Problem> {
    let checked = with_schema(address, spec, installed, |field, block| {
        let convert = if field == CONFIG { config::convert_for_provider } else { config::convert };
        let converted =
            convert(block, (field, &spec[field]), &|_, text| template::is_template(text));
        let settable = || {
            block
                .attributes
                .iter()
                .filter(|(_, it)| it.is_settable())
                .map(|(name, _)| name.as_str())
        };
        let ignored = spec::ignored(spec).filter_map(|it| it.split('.').next());
        let wrong = ignored.filter(|name| !settable().any(|it| it == *name)).map(|name| {
            let hint = text::suggestion(name, &settable().collect::<Vec<_>>());
            Problem::at(
                IGNORE_CHANGES,
                format!("`{name}` is not an attribute that can be set{hint}"),
            )
        });
        converted.err().into_iter().flatten().chain(wrong).collect()
    });
    checked.unwrap_or_else(|why| {
        vec![Problem::at(TYPE, format!("provider.{} {why}", fields::show(&spec[spec::PROVIDER])))]
    })
}

/// Returns the references to attributes that a resource's type does not have.
fn unknown_outputs<'a>(
    checked: &'a Checked,
    specs: &'a BTreeMap<Address, Checked>,
    providers: &'a Providers,
) -> impl Iterator<Item = Problem> + 'a {
    checked.mentions.iter().filter(|it| it.address.kind() == resource::KIND).filter_map(|mention| {
        let (output, theirs) = (
            mention.output.as_deref().filter(|&it| it != DIGEST)?,
            &specs.get(&mention.address)?.spec,
        );
        let hint = with_schema(
            &mention.address,
            theirs,
            providers.get(&spec::provider_of(theirs)?)?,
            |_, block| {
                let names = || block.attributes.keys().map(String::as_str).collect::<Vec<_>>();
                (!block.attributes.contains_key(output)).then(|| text::suggestion(output, &names()))
            },
        );
        let message = format!("{} has no attribute `{output}`{}", mention.address, hint.ok()??);
        Some(Problem { path: mention.path.clone(), message })
    })
}

/// Encrypts the sensitive values that the manifest's specs have written out.
pub fn encrypt_literals(manifest: &mut Manifest, providers: &Providers, keys: &Keys) -> Result<()> {
    for (address, Checked { spec, .. }) in
        manifest.specs.iter_mut().filter(|_| !providers.is_empty())
    {
        if let Some(installed) = provider_for(address, spec).and_then(|it| providers.get(&it)) {
            encrypt(address, spec, installed, keys)?;
        }
    }
    Ok(())
}

fn encrypt(address: &Address, spec: &mut Fields, installed: &Installed, keys: &Keys) -> Result<()> {
    let sealed = with_schema(address, spec, installed, |field, block| {
        let mut value = spec[field].clone();
        encrypt_at(field, Position::top(block), &mut value, keys)
            .map(|()| (field.to_owned(), value))
    });
    let Ok(sealed) = sealed else { return Ok(()) };
    let (field, value) = sealed.ok_or_else(|| {
        Error::Invalid(format!("cannot encrypt a sensitive value of {address}: {KEY_MISSING}"))
    })?;
    if spec[&*field] != value {
        spec.insert(field, value);
    }
    Ok(())
}

fn encrypt_at(name: &str, at: Position, value: &mut Value, keys: &Keys) -> Option<()> {
    match value {
        Value::Object(all) => {
            all.iter_mut().try_for_each(|(key, it)| encrypt_at(key, at.member(key), it, keys))
        }
        Value::Array(items) => {
            items.iter_mut().try_for_each(|it| encrypt_at(name, at.item(), it, keys))
        }
        Value::String(_) | Value::Number(_) if at.is_secret => {
            let written = fields::show(value);
            let is_literal = template::references(&written).is_ok_and(|it| it.is_empty());
            if is_literal && !written.is_empty() && secret_ref::split(&written).len() == 1 {
                *value = keys.encrypted_input(name, &written.replace("$${{", "${{"))?.into();
            }
            Some(())
        }
        _ => Some(()),
    }
}

/// Does the same for a spec that an operator has edited live.
pub async fn prepare_edit(stack: &Stack, before: &Record, after: &mut Fields) -> Result<()> {
    let address = &before.address;
    let Some(provider) = provider_for(address, after) else { return Ok(()) };
    let spec = if provider != *address {
        let stored = store::read::<Record>(&*stack.store, &keys::record(&provider)).await?;
        let Some(stored) = stored else { return Ok(()) };
        stored.value.spec
    } else if ORIGIN_FIELDS.iter().any(|&it| before.spec[it] != after[it])
        || !after.contains_key(PINNED)
    {
        Installer::new(&stack.folder, &stack.kinds).pin(address, after).await?;
        after.clone()
    } else {
        after.clone()
    };
    let installing =
        async { stack.kinds.pool.installed(&fields::parse::<Spec>(&spec)?.origin()?).await };
    let installed = installing.await.map_err(|why| Error::Failed(format!("{provider}: {why}")))?;
    edit::refuse(check(address, after, &installed).into_iter().map(|it| (address.clone(), it)))?;
    encrypt(address, after, &installed, &stack.fetch_keys().await?)
}
