//! `init --from terraform.tfstate`: writes the manifest, and stores its records as applied. The
//! providers run only to read the state. They are not configured, so they contact nothing.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    sync::Arc,
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use serde_json::{Value as Json, json};
use tokio_util::sync::CancellationToken;

use super::{Written, write_with_secrets};
use crate::{
    drivers::tofu::{
        install::{
            self, Origin, Remote,
            lock::{Checksum, Lock, Pin},
            source::{Constraint, DEFAULT_HOST, Source},
        },
        plugin::Plugin,
        pool::Installed,
        value::Value,
    },
    engine::{Journal, Limits, Providers, graph, resolve, within},
    kinds::{
        Kinds, provider,
        resource::{
            shown::Shown,
            stored::{Stored, TAINTED_PROBLEM},
        },
    },
    manifest::convert::terraform::{
        Resource, Writer, inputs,
        sources::{Locked, Sources},
        state::{self, Instance, ProviderName},
    },
    model::{Address, Entry, Fields, Verb, secret_ref},
    ops::{
        commands::{apply, upgrade},
        plan::proposal::{Intent, propose},
        run::{Run, operator::Unattended, summary::Summary},
        stack::{
            Stack,
            error::{Error, Result},
            source::Source as StackSource,
        },
        write::images::Images,
    },
    os::Folder,
    secrets::{Vault, dotenv},
    store::{self, Txn},
};

const CALL_TIMEOUT: Duration = Duration::from_mins(2);
const CONCURRENT_CALLS: usize = 32;

pub async fn convert(folder: &Folder, file: &Path) -> Result<Written> {
    let origin = file.strip_prefix(folder.root()).unwrap_or(file).to_string_lossy();
    let (mut instances, mut notes) =
        state::read(file).map_err(|why| Error::Invalid(format!("{origin}: {why}")))?;
    let source = StackSource::new(folder.clone(), None);
    if !Stack::open(&source).await?.load().await?.roots().is_empty() {
        return Err(Error::Invalid(
            "this folder has a stack already; convert the state in another folder".to_owned(),
        ));
    }
    let sources =
        Sources::read([file.parent().unwrap_or(folder.root()), folder.root()], &mut notes);
    let mut writer = Writer::new(&origin, dotenv::read(folder).map_err(Error::Invalid)?);
    writer.notes = notes;
    let (kinds, mut taken, mut resources) = (Kinds::new(folder), BTreeSet::new(), BTreeMap::new());
    for name in instances.values().map(|it| it.provider.clone()).collect::<BTreeSet<_>>() {
        let failed = |why| Error::Failed(format!("{}: {why}", name.source));
        let address =
            Address::unused(provider::KIND, &state::plain_name(&name.local()), &mut taken);
        let address = address.map_err(|error| failed(error.to_string()))?;
        let (spec, installed) = install(folder, &kinds, &name, &sources).await.map_err(failed)?;
        writer.provider(&address, &spec, (&name, &installed.catalog.config.block), &sources);
        let plugin = kinds.pool.unconfigured(&installed).await.map_err(failed)?;
        let mut own = instances.extract_if(.., |_, it| it.provider == name).peekable();
        while own.peek().is_some() {
            let one = async |(at, instance): (Address, Instance)| {
                let read =
                    within(CALL_TIMEOUT, read((&address, &installed, &plugin), instance, &sources))
                        .await;
                (at, read.flatten())
            };
            for (at, read) in join_all(own.by_ref().take(CONCURRENT_CALLS).map(one)).await {
                let (resource, refusal) = read.map_err(|why| failed(format!("{at}: {why}")))?;
                match refusal {
                    Some(_) if resource.instance.is_data_source => {
                        writer.note(&resource.instance.block, "is left out, because the state does not say what it looks up");
                        continue;
                    }
                    // The provider's own message may quote a secret.
                    Some(_) => writer.note(&at, "its provider refuses these inputs; `trueup refresh` or the next change says why"),
                    None => {}
                }
                resources.insert(at, resource);
            }
        }
    }
    writer.resources(&resources, &sources);
    write_with_secrets(folder, &writer.text, writer.secrets(), "the Terraform state")?;
    // With no state, an apply of the manifest would create everything again.
    let records = store(&source, &resources)
        .await
        .inspect_err(|_| drop(fs::remove_file(folder.manifest())))?;
    Ok(Written { records, notes: writer.notes, has_state: true, ..Written::default() })
}

/// Pins the version that wrote the state, as far as that is known. Returns the provider's spec.
async fn install(
    folder: &Folder,
    kinds: &Kinds,
    name: &ProviderName,
    sources: &Sources,
) -> Result<(Json, Arc<Installed>), String> {
    let (source, locked): (Source, _) = (name.source.parse()?, sources.locked(&name.source));
    let exact: Constraint =
        locked.as_ref().map(|it| it.version.parse()).transpose()?.unwrap_or_default();
    let remote = Remote { source: source.clone(), mirror: None };
    let pin = match Lock::read(folder)?.find(&source, &exact) {
        Some(pin) => pin.clone(),
        None => pin(folder, &remote, &exact, (sources, locked.as_ref())).await?,
    };
    let allows_pin =
        |text: &String| text.parse::<Constraint>().is_ok_and(|it| it.allows(&pin.version));
    let compatible = format!("~> {}.{}", pin.version.major, pin.version.minor);
    let version =
        locked.and_then(|it| it.constraints).into_iter().chain([compatible]).find(allows_pin);
    let spec = json!({
        "source": if source.host == DEFAULT_HOST { source.name() } else { source.to_string() },
        "version": version.unwrap_or_else(|| pin.version.to_string()),
    });
    Ok((spec, kinds.pool.installed(&Origin::Pinned(remote, pin)).await?))
}

/// Takes the provider from where Terraform has installed it, or else fetches it, and locks it.
async fn pin(
    folder: &Folder,
    remote: &Remote,
    wanted: &Constraint,
    (sources, locked): (&Sources, Option<&Locked>),
) -> Result<Pin, String> {
    let archives = locked.iter().flat_map(|it| &it.archives);
    let archives: BTreeSet<_> =
        archives.filter_map(|it| Checksum::try_from(format!("zip:{it}")).ok()).collect();
    let installed = sources.folder.join(".terraform/providers");
    let mut pin = match install::take_over(&installed, &remote.source, wanted).await {
        Some(pin) => pin,
        None => remote.pin_newest(folder, wanted).await?,
    };
    let has_archives = pin.checksums.iter().any(|it| matches!(it, Checksum::Archive(_)));
    if has_archives && !archives.is_empty() && archives.is_disjoint(&pin.checksums) {
        return Err(
            "its checksum is not the one in .terraform.lock.hcl, so it was not run".to_owned()
        );
    }
    pin.checksums.extend(archives);
    Lock::add(folder, &remote.source, &pin).map(|()| pin)
}

/// Returns the resource with its inputs, and why its provider refuses those, if it does.
async fn read(
    (provider, installed, plugin): (&Address, &Installed, &Plugin),
    instance: Instance,
    sources: &Sources,
) -> Result<(Resource, Option<String>), String> {
    let schema = installed
        .catalog
        .schema(&instance.kind, instance.is_data_source)
        .map_err(|why| format!("the provider {why}"))?;
    let client = plugin.of(&instance.kind, &schema);
    let value = if instance.is_data_source {
        let mut known = instance.attributes.clone();
        known
            .as_object_mut()
            .into_iter()
            .for_each(|all| all.retain(|name, _| schema.block.attributes.contains_key(name)));
        Value::from_json(&known, &schema.of).unwrap_or_else(|| schema.block.empty())
    } else if instance.schema_version > schema.version {
        return Err("a newer version of the provider has written the state".to_owned());
    } else {
        client
            .upgrade(instance.schema_version, instance.attributes.to_string().into())
            .await
            .map_err(|it| it.to_string())?
    };
    let written = sources.resource(&instance.block).map(|it| &it.written);
    let (inputs, refusal) = inputs::choose(&client, &value, written, instance.is_data_source).await;
    Ok((
        Resource { instance, provider: provider.clone(), schema: schema.clone(), value, inputs },
        refusal,
    ))
}

/// Stores the manifest's records together with their entries, and returns their addresses.
async fn store(
    source: &StackSource,
    resources: &BTreeMap<Address, Resource>,
) -> Result<Vec<Address>> {
    let stack = Stack::create(source).await?;
    let run = Run::open(
        &stack,
        Verb::Import,
        Limits::default(),
        Arc::new(Unattended),
        CancellationToken::new(),
    )
    .await?;
    let work = async {
        upgrade::upgrade(&run).await?;
        let images = Images::new(&stack);
        let proposal = propose(&stack, &Intent::default(), &images, None).await;
        images.close().await;
        let proposal = proposal?;
        let (mut batch, mut state) =
            (apply::batch(&run, &proposal, true).await?, proposal.state.clone());
        for address in graph::order(proposal.state.needs()).unwrap_or_default() {
            let entry =
                entry(&stack, &state, address, resources.get(address), &proposal.recorder.vault);
            let entry = entry.map_err(|why| Error::Failed(format!("{address}: {why}")))?;
            let mut txn = Txn::default();
            // Its dependencies are written by the same change, so no edge can be checked.
            Journal::amend(
                &mut txn,
                &store::State { revision: state.revision, ..store::State::default() },
                &entry,
            );
            batch.parts.push(txn.into());
            state
                .entries
                .insert(entry.id(), store::Stored { revision: state.revision, value: entry });
        }
        run.commit(batch)
            .await?
            .ok_or_else(|| Error::Conflict("someone else has written to the stack".to_owned()))?;
        run.announce();
        Ok(Summary { imported: resources.len(), touched: state.roots(), ..Summary::default() })
    };
    let summary = run.run_to_end(work.boxed()).await?;
    let _ = stack.remember_as_own().await;
    Ok(summary.touched.into_iter().collect())
}

fn entry(
    stack: &Stack,
    state: &store::State,
    address: &Address,
    resource: Option<&Resource>,
    vault: &Vault,
) -> Result<Entry, String> {
    let record = &state.records[address].value;
    let mut entry = Entry {
        dependencies: record.dependencies.clone(),
        applied: Some(record.stamp()),
        external: record.is_external(),
        ..Entry::new(
            address.clone(),
            1,
            resolve::inputs(stack.kinds.provider(address.kind()), record, state)?,
        )
    };
    let Some(Resource { instance, schema, value, .. }) = resource else { return Ok(entry) };
    let mask = vault.mask(secret_ref::all_in(&entry.inputs));
    entry.outputs = Shown::new(&mask, &schema.block, value, &Fields::new())?.outputs();
    if !entry.external {
        // As no program is named, the first read upgrades the state and compares it with the inputs.
        let stored = Stored {
            written_by: String::new(),
            schema_version: instance.schema_version,
            attributes: instance.attributes.clone(),
            private: instance.private.clone(),
        };
        entry.private = stored.encrypted(&vault.keys, instance.is_tainted)?;
        entry.problems.extend(instance.is_tainted.then(|| TAINTED_PROBLEM.to_owned()));
    }
    Ok(entry)
}
