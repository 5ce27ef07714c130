//! The `state import` operation: replaces the records and the snapshot with an export.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use super::{
    check,
    document::{self, Export},
    relocation,
};
use crate::{
    engine::{
        Providers, graph, identity,
        verify::{self, Flaw},
    },
    kinds::Kinds,
    manifest::Manifest,
    model::{Address, Entry, EntryId, Record, StepStatus, text},
    ops::{
        commands::upgrade,
        query::history::ChangeWithVerdict,
        run::{Run, summary::Summary},
        stack::{
            error::{Error, Result},
            start_agent::own_agent,
        },
        write::{
            batch::{self, Changes, Part},
            records,
        },
    },
    os::{
        self, Folder, clock, files,
        retry::{RetryPolicy, retry_on_conflict},
    },
    runtime::process::launch_file,
    secrets::keys::KEY_MISSING,
    store::{Compare, Item, State, Txn, keys},
};

type Entries = BTreeMap<EntryId, Entry>;

fn refuse(flaws: &[Flaw]) -> Result<()> {
    if flaws.is_empty() {
        return Ok(());
    }
    let count = text::counted(flaws.len(), "fault");
    let lines: Vec<_> = flaws.iter().map(Flaw::to_string).collect();
    Err(Error::Invalid(format!(
        "the export has {count}; nothing was changed\n{}",
        lines.join("\n")
    )))
}

/// Parses and verifies the export in `text`.
pub fn checked(kinds: &Kinds, text: &str) -> Result<Export> {
    let export = Export::parse(text)?;
    refuse(&check::of_export(kinds, &export).faults).map(|()| export)
}

pub async fn import(run: &Run<'_>, export: &Export) -> Result<Summary> {
    let stack = run.stack;
    refuse_if_other_environment(&stack.folder, export)?;
    let backup = stack.folder.backups().join(format!("{}.json", clock::file_stamp()));
    // If the stack is moving in from another store, the export describes what runs here, whatever
    // this store remembers from earlier.
    let is_moving_in = stack.other_store_in_use(false).await?.is_some();
    let other_machine_warning = relocation::other_machine_warning(stack, export)?;

    run.store().raise_format().await?;
    let mut attempts = retry_on_conflict(RetryPolicy { tries: 8, ..RetryPolicy::STORE });
    while attempts.next().await {
        let listing = run.store().list(&document::ranges()).await?;
        let state = State { revision: listing.revision, ..State::of(&listing.items)? };
        let declared = || Manifest::load(&stack.folder, &stack.kinds).ok()?.name;
        refuse_if_other_name(
            state.name.clone().or_else(declared).as_deref(),
            export.name.as_deref(),
        )?;
        refuse_if_busy(&state)?;
        let mut summary = Summary {
            warnings: other_machine_warning.iter().cloned().collect(),
            ..Summary::default()
        };
        let running = match &state.importing {
            Some(running) => running.clone(),
            None if is_moving_in => BTreeSet::new(),
            None => state.entries.keys().map(|id| id.address.root()).collect(),
        };
        let running: BTreeSet<_> =
            running.into_iter().filter(|at| stack.kinds.is_delegated(at)).collect();
        let mut entries = snapshot(&stack.kinds, (&state, &running), export, &mut summary.warnings);
        let mut records = imported_records(&stack.kinds, export);
        relocation::rehome(stack, &mut records, &mut entries, &running);
        let (all_records, all_entries): (Vec<_>, Vec<_>) =
            (records.values().collect(), entries.values().collect());
        refuse(&check::flaws(&stack.kinds, &all_records, &all_entries))?;

        let changes = record_changes(&state, &records);
        batch::refuse_if_oversized(run.store(), &changes)?;
        let mut batch = records::write(&state, &changes, &run.author());
        batch.if_split.put(keys::IMPORTING.to_owned(), &running);
        let txn = &mut batch.txn;
        for section in [keys::RECORDS, keys::ENTRIES, keys::CLAIMS, keys::CHANGES] {
            txn.require(Compare::NoneNewer(section.to_owned(), state.revision));
        }
        // The compares above do not detect removed keys.
        for (id, entry) in &state.entries {
            txn.expect(keys::entry(id), Some(entry.revision));
        }
        summary.touched = write_snapshot(&mut batch.parts, &state, &entries);
        // These writes are independent, so they can be split across commits anywhere.
        let mut rest = Txn::default();
        write_observations(&mut rest, &state, export);
        write_index(&mut rest, &listing.items, verify::index(&all_records, &all_entries));
        write_metadata(&mut rest, &state, export);
        for id in state.processes.keys().filter(|_| is_moving_in) {
            rest.remove(keys::process(id));
        }
        rest.remove(keys::IMPORTING.to_owned());
        let alone = |write| Txn { compares: Vec::new(), writes: vec![write] }.into();
        batch.parts.extend(rest.writes.into_iter().map(alone));

        let kept = !state.roots().is_empty();
        if kept {
            write_backup(backup.clone(), Export::of(&state, &listing.items)?).await?;
        }
        if run.commit(batch).await?.is_none() {
            continue;
        }
        run.announce();
        upgrade::migrate(run).await.map_err(Error::after_commit)?;
        if stack.fetch_keys().await?.is_missing() && export.needs_key() {
            summary.warnings.push(format!(
                "every secret and env_file counts as changed, because {KEY_MISSING}"
            ));
        }
        for entry in state.entries.values().filter(|entry| entry.step.is_some()) {
            if let Some(editor) = stack.kinds.provider(entry.address.kind()).editor() {
                editor.abandon(entry).await;
            }
        }
        // Only an agent can stop the processes that the new state does not know about.
        if !launch_file::all(&stack.folder).is_empty() {
            stack.location.take_over(&stack.folder)?;
            // An agent that is running for another store must be replaced.
            let is_another = is_moving_in || own_agent(&state, &stack.here).is_none();
            summary.warnings.extend(stack.launch_agent(is_another).await.err());
        }
        let counts = [(records.len(), "record"), (entries.len(), "resource")];
        summary.message = counts.map(|(count, noun)| text::counted(count, noun)).join(" and ");
        if kept {
            let shown = backup.strip_prefix(stack.folder.root()).unwrap_or(&backup);
            summary.message =
                format!("{}; the previous state is saved in {}", summary.message, shown.display());
            summary.backup = Some(backup.to_string_lossy().into_owned());
        }
        return Ok(summary);
    }
    Err(Error::Conflict("the stack is busy: others keep writing to it".to_owned()))
}

/// Refuses an export of a stack with another name. If nothing was ever applied and the manifest has
/// no name, any stack is accepted.
pub fn refuse_if_other_name(ours: Option<&str>, theirs: Option<&str>) -> Result<()> {
    match ours {
        Some(name) if ours != theirs => Err(Error::Invalid(format!(
            "this is the state of another stack: it {}, and this one is `{name}`; to import it, give the manifest the same `name`",
            theirs.map_or("has no name".to_owned(), |theirs| format!("is named `{theirs}`"))
        ))),
        _ => Ok(()),
    }
}

pub fn refuse_if_other_environment(folder: &Folder, export: &Export) -> Result<()> {
    let (ours, theirs) = (folder.environment(), export.environment.as_deref());
    if ours == theirs {
        return Ok(());
    }
    let [ours, theirs] = [ours, theirs].map(text::environment);
    Err(Error::Invalid(format!(
        "this is the state of {theirs}, and importing it would give its resources to {ours}; if the stack is moving for good, change `environment` in the export"
    )))
}

fn refuse_if_busy(state: &State) -> Result<()> {
    let running =
        state.operations.values().filter(|op| op.ending.is_none() && op.verb.takes_steps());
    let operations = running.map(|op| format!("{} is running {}", op.actor, op.verb.name()));
    let steps = state.claims.iter().map(|(at, owner)| format!("{} is changing {at}", owner.actor));
    match operations.chain(steps).next() {
        Some(who) => Err(Error::Conflict(format!("the stack is busy: {who}"))),
        None => Ok(()),
    }
}

fn imported_records(kinds: &Kinds, export: &Export) -> BTreeMap<Address, Record> {
    let mut serials = BTreeMap::new();
    for ChangeWithVerdict { change, .. } in
        export.history.iter().filter(|it| !it.change.is_autoscaled())
    {
        let last = serials.entry(&change.address).or_insert(0);
        *last = change.serial.max(*last);
    }
    let imported = |record: &Record| {
        let checked = kinds.get(record.address.kind()).map(|kind| kind.check_record(record));
        Record {
            dependencies: checked.map_or_else(|| record.dependencies.clone(), |c| c.dependencies()),
            serial: serials.get(&record.address).copied().unwrap_or(0),
            ..record.clone()
        }
    };
    export.records.iter().map(|e| (e.record.address.clone(), imported(&e.record))).collect()
}

/// Returns the records to write or delete. An unchanged record keeps its revision.
fn record_changes(state: &State, records: &BTreeMap<Address, Record>) -> Changes {
    let differs = |(address, new): &(&Address, &Record)| {
        let old = state.records.get(*address);
        old.is_none_or(|old| old.value != Record { serial: old.serial, ..(*new).clone() })
    };
    let put = records.iter().filter(differs).map(|(at, new)| (at.clone(), Some(new.clone())));
    let gone = state.records.keys().filter(|address| !records.contains_key(address));
    put.chain(gone.map(|address| (address.clone(), None))).collect()
}

/// Returns the entries after the import. A step in flight in the export is kept only if repeating
/// it would create a duplicate resource or run a task twice.
fn snapshot(
    kinds: &Kinds,
    (state, running): (&State, &BTreeSet<Address>),
    export: &Export,
    warnings: &mut Vec<String>,
) -> Entries {
    // Keep this store's entries for these: they are the agent's only link to its processes and pool
    // members.
    let is_running = |address: &Address| running.contains(&address.root());
    let running = state.entries.values().filter(|entry| is_running(&entry.address));
    let mut entries: Entries = running.map(|entry| (entry.id(), entry.value.clone())).collect();
    for mut entry in export.resources.iter().map(document::Resource::entry) {
        let address = &entry.address;
        let editor = kinds.provider(address.kind()).editor();
        let stays = editor.is_some_and(|it| identity::of(it, &entry.inputs).is_none())
            && entry.status() != Some(StepStatus::Reading);
        match entry.step.take_if(|_| !stays).map(|step| step.status) {
None => warnings.extend(entry.status().map(|status| format!(
    "{address} was `{}`; that step stays interrupted, and `trueup status` says what to do", status.action().ongoing()
))),
            Some(StepStatus::Deleting) => warnings.push(format!(
                "{address} was `deleting`; that step is cleared and the entry is kept. Run `trueup refresh` to check whether it still exists"
            )),
            Some(status) => {
                warnings.push(format!(
                    "{address} was `{}`; that new entry is dropped, and whatever the step did is not recorded",
                    status.action().ongoing()
                ));
                continue;
            }
        }
        if !is_running(address) {
            entries.insert(entry.id(), entry);
        }
    }
    let present: BTreeSet<_> = entries.keys().map(|id| id.address.clone()).collect();
    for entry in entries.values_mut() {
        entry.dependencies.retain(|need| present.contains(need));
    }
    let is_kept = |old: &Entry| {
        let copies = entries.range(EntryId { generation: 0, ..old.id() }..).map(|(_, new)| new);
        copies.take_while(|new| new.address == old.address).any(|new| new.owns == old.owns)
    };
    let lost =
        state.entries.values().filter(|old| old.step.is_none() && !old.external && !is_kept(old));
    let lost: Vec<_> = lost
        .map(|old| {
            old.owns
                .as_ref()
                .map_or(old.address.to_string(), |thing| format!("{thing} ({})", old.address))
        })
        .collect();
    if !lost.is_empty() {
        warnings.push(format!(
            "the export does not have {}, which trueup no longer manages",
            text::listed(lost)
        ));
    }
    entries
}

/// Writes each entry with its index keys: kept entries after their dependencies, then removed
/// entries in the opposite order. Returns the records whose entries change.
fn write_snapshot(parts: &mut Vec<Part>, state: &State, entries: &Entries) -> BTreeSet<Address> {
    let is_new = |new: &&Entry| state.entries.get(&new.id()).is_none_or(|old| old.value != **new);
    let old = state.entries.values().map(|old| &old.value);
    let put = in_order(entries.values()).into_iter().filter(is_new).map(|entry| (entry, true));
    let gone = in_order(old).into_iter().rev().filter(|old| !entries.contains_key(&old.id()));
    let mut touched = BTreeSet::new();
    for (entry, stays) in put.chain(gone.map(|entry| (entry, false))) {
        let mut txn = Txn::default();
        if stays {
            for (key, value) in verify::index(&[], &[entry]) {
                txn.put(key, &value);
            }
            txn.put(keys::entry(&entry.id()), entry);
        } else {
            txn.remove(keys::entry(&entry.id()));
        }
        parts.push(txn.into());
        touched.insert(entry.address.root());
    }
    touched
}

/// Sorts entries so that each record's come after those of its dependencies, and a part after its
/// parent.
fn in_order<'a>(entries: impl Iterator<Item = &'a Entry>) -> Vec<&'a Entry> {
    let (mut entries, mut needs) = (entries.collect::<Vec<_>>(), BTreeMap::<_, BTreeSet<_>>::new());
    for entry in &entries {
        needs.entry(entry.address.root()).or_default().extend(entry.dependencies.iter().cloned());
    }
    let ranks: BTreeMap<_, _> =
        graph::order(&needs).unwrap_or_default().into_iter().zip(0..).collect();
    entries.sort_by_cached_key(|entry| ranks.get(&entry.address.root()).copied());
    entries
}

fn write_observations(txn: &mut Txn, state: &State, export: &Export) {
    for address in state.observations.keys() {
        txn.remove(keys::stored_observation(address));
    }
    for (address, stored_observation) in &export.observations {
        txn.put(keys::stored_observation(address), stored_observation);
    }
}

fn write_index(txn: &mut Txn, items: &[Item], mut wanted: BTreeMap<String, serde_json::Value>) {
    for item in items.iter().filter(|item| keys::is_index(&item.key)) {
        let stored = item.decode().ok().map(|stored| stored.value);
        match wanted.get(&item.key) {
            None => drop(txn.remove(item.key.clone())),
            Some(value) if Some(value) == stored.as_ref() => drop(wanted.remove(&item.key)),
            Some(_) => {}
        }
    }
    for (key, value) in wanted {
        txn.put(key, &value);
    }
}

/// Writes the name, the key id, the last deploy and rollback, and the history of addresses that
/// have none here.
fn write_metadata(txn: &mut Txn, state: &State, export: &Export) {
    if let Some(name) = &export.name {
        txn.put(keys::NAME.to_owned(), name);
    }
    if let Some(environment) = &export.environment {
        txn.put(keys::ENVIRONMENT.to_owned(), environment);
    }
    // A format 1 export is imported as format 1, and the store is then migrated.
    for (key, value) in
        [(keys::KEY_ID, &export.secrets.key_id), (keys::SECRET_KEY, &export.secrets.key)]
    {
        match value {
            Some(value) => txn.put(key.to_owned(), value),
            None => txn.remove(key.to_owned()),
        };
    }
    if let Some(source) = &export.secrets.source {
        txn.put(keys::SECRET_SOURCE.to_owned(), source);
    }
    // This store knows better which due times have been run.
    for (task, runs) in export.task_runs.iter().filter(|(at, _)| !state.task_runs.contains_key(at))
    {
        txn.put(keys::task_runs(task), runs);
    }
    if let Some(mark) = export.mark {
        txn.put(keys::MARK.to_owned(), &mark);
    }
    for (key, author) in
        [(keys::LAST_APPLY, &export.last_apply), (keys::LAST_ROLLBACK, &export.last_rollback)]
    {
        match author {
            Some(author) => txn.put(key.to_owned(), author),
            None => txn.remove(key.to_owned()),
        };
    }
    let named = export.records.iter().flat_map(|exported| &exported.record.secrets);
    let named = named.map(|(name, fingerprint)| (name.clone(), vec![fingerprint.clone()]));
    for (name, fingerprints) in
        named.chain(export.secrets.names.clone()).collect::<BTreeMap<_, _>>()
    {
        txn.put(keys::secret(&name), &fingerprints);
    }
    let recorded: BTreeSet<_> = export.records.iter().map(|e| &e.record.address).collect();
    let is_new = |at: &Address| !state.records.contains_key(at) && !state.deleted.contains_key(at);
    for ChangeWithVerdict { change, verdict } in
        export.history.iter().filter(|j| is_new(&j.change.address))
    {
        let key = |section| keys::of_change(section, change);
        txn.put(key(keys::CHANGES), change);
        if let Some(verdict) = verdict {
            txn.put(key(keys::VERDICTS), verdict);
        }
        if !recorded.contains(&change.address) && !change.is_autoscaled() {
            txn.put(keys::deleted_record(&change.address), &change.serial);
        }
    }
    for event in &export.operations {
        txn.put(keys::operation_event(event.author.operation), event);
    }
}

async fn write_backup(path: PathBuf, replaced: Export) -> Result<()> {
    let write = move || {
        files::write_durably(&path, replaced.text().as_bytes(), Some(0o600)).map_err(|error| {
            Error::Failed(format!(
                "cannot back up the state to {}: {}; nothing was changed",
                path.display(),
                text::root_cause(&error)
            ))
        })
    };
    os::blocking(write).await
}
