//! The `plan` operation: computes the records that an apply would store, and the resulting steps.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;

use super::{preview::Preview, reads, traffic, volumes};
use crate::{
    engine::{self, Limits, Plan, PlanError, Progress, RunPolicy, consult},
    kinds::{Checked, Kinds, resource, service, var},
    manifest::{Live, Manifest},
    model::{Address, Author, Hash, Id, Record, StoredObservation, Verb, secret_ref, text},
    ops::{
        query::{history, overrides},
        stack::{
            Stack,
            error::{Error, Result},
            guard, lookup,
        },
        write::{
            batch::{self, Committed},
            edit, environments,
            images::Images,
            launch_check,
            providers::{self, Installer},
            records,
            secrets::SecretRecorder,
            staging::Staged,
        },
    },
    os::{self, clock},
    runtime::spec,
    schema::Problem,
    secrets::{self, keys::KEY_MISSING},
    store::{State, Stored},
};

/// The operator's arguments to a plan or an apply.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Intent {
    pub names: Vec<String>,
    pub vars: Vec<Setting>,
    /// Whether to discard values set live.
    pub reset: bool,
}

/// A `NAME=VALUE` argument that sets a variable.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    name: String,
    value: String,
}

impl std::str::FromStr for Setting {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) = text.split_once('=').ok_or("write NAME=VALUE, such as release=v2")?;
        Ok(Self { name: name.to_owned(), value: value.to_owned() })
    }
}

impl Intent {
    pub fn gives(&self, var: &Address) -> bool {
        self.vars.iter().any(|setting| setting.name == var.name())
    }

    /// Describes the arguments, such as `web, release=v2`.
    pub fn subject(&self) -> String {
        let vars = self.vars.iter().map(|Setting { name, value }| format!("{name}={value}"));
        text::listed(self.names.iter().cloned().chain(vars.map(|it| text::shorten(&it, 60))))
    }
}

pub struct Proposal<'a> {
    pub staged: Staged,
    /// The resources that the plan read and found changed or missing.
    pub edited: Vec<(Address, StoredObservation)>,
    /// The stack's new name, if it changes.
    pub name: Option<String>,
    pub recorder: SecretRecorder<'a>,
    /// The part of the old state that the changes are written against.
    pub before: State,
    /// The state with the changes applied.
    pub state: State,
    pub scope: BTreeSet<Address>,
    /// The records that the manifest no longer has but that this apply does not delete.
    pub dropped: Vec<Address>,
    pub plan: Plan,
    pub preview: Preview,
}

/// Returns what `apply` would do, without writing anything.
pub async fn plan(stack: &Stack, intent: &Intent, limits: Limits) -> Result<Preview> {
    let (images, _providers) = (Images::new(stack), stack.kinds.pool.enter());
    let proposal = propose(stack, intent, &images, Some((limits, None))).await;
    images.close().await;
    Ok(proposal?.preview)
}

/// How providers are asked for their plans, and where their downloads are reported.
pub type Asking<'a> = (Limits, Option<&'a Progress>);

/// Without `asking`, no provider is configured, and the steps of its resources are not certain.
pub async fn propose<'a>(
    stack: &'a Stack,
    intent: &Intent,
    images: &Images<'_>,
    asking: Option<Asking<'_>>,
) -> Result<Proposal<'a>> {
    let (folder, kinds) = (stack.folder.clone(), stack.kinds.clone());
    let manifest = os::blocking(move || Manifest::load(&folder, &kinds).map_err(Error::from));
    let (mut manifest, mut state) = tokio::try_join!(manifest, stack.load())?;
    let kinds = &*stack.kinds;
    stack.refuse_if_other_stack_in(&state, Some(&manifest))?;
    let live = Live { reset: intent.reset, vars: given_vars(&manifest, &intent.vars)? };
    let mut scope = scope_of(&manifest, &state, &intent.names)?;

    let recorder = SecretRecorder::for_manifest(stack, &manifest).await?;
    let installer =
        Installer { progress: asking.and_then(|it| it.1), ..Installer::new(&stack.folder, kinds) };
    let pinned = installer.check(&mut manifest, &scope).await?;
    providers::encrypt_literals(&mut manifest, &pinned, &recorder.vault.keys)?;
    if !intent.names.is_empty() {
        scope.extend(former_names(&manifest, &state, &scope));
    }
    scope.extend(live.vars.keys().cloned());
    state.key_id.take_if(|_| recorder.lacks_key);
    let (actor, at) = (stack.actor.clone(), clock::now());
    let fingerprint = |record: &Record, name: &str| recorder.fingerprint(record, name);
    let mut changes = manifest.propose(
        kinds,
        &state,
        (&scope, &live),
        (&actor, &stack.here, at),
        &recorder.vault.keys,
        fingerprint,
    )?;
    for (address, _) in changes.iter().filter(|(_, after)| after.is_none()) {
        guard::refuse_if_protected(&state.records[address])?;
    }
    let author = Author { operation: Id(0), verb: Verb::Apply, actor, at };
    let name =
        manifest.name.clone().or_else(|| state.name.clone()).unwrap_or_else(|| stack.folder.name());
    images.resolve_for_apply((&name, &state), &mut changes, (&author, intent.reset)).await?;
    let staged = Staged::new(kinds, (&state, state.revision), changes, &author);
    edit::refuse(staged.problems.clone())?;
    batch::refuse_if_oversized(&*stack.store, &staged.changes)?;
    refuse_if_split(&staged, &scope)?;
    environments::check(stack, &state, &staged.changes).await?;
    let name = Some(name).filter(|name| state.name.as_ref() != Some(name));

    if let Some((new, old)) = name.as_ref().zip(state.name.as_ref())
        && stack.here.shared
        && staged.changes.values().any(Option::is_none)
    {
        return Err(Error::Invalid(format!(
            "{} holds the stack `{old}`, and this manifest, for `{new}`, would delete some of its records; to rename the stack, apply the new name by itself first",
            stack.location
        )));
    }

    let before = records::overlay(&mut state, &staged.changes, &Committed::default());
    let mut edited = reads::check_files(stack, &recorder.vault, &mut state, &scope).await?;
    let plan =
        reads::plan_over_edits(stack, &mut state, (&scope, RunPolicy::Retry), &mut edited).await?;
    let plan = match asking {
        Some((limits, _)) => {
            let answered =
                engine::answer_questions(plan, (&state, &scope), kinds, (&recorder.vault, limits));
            answered.await.map_err(|error| located(stack, &manifest, error))?
        }
        None => plan,
    };
    let dropped =
        state.records.keys().filter(|at| !manifest.specs.contains_key(at)).cloned().collect();
    recorder.check_deletes(&state, &plan)?;
    let mut warnings = warnings(stack, &recorder, &plan, (&before, &state), &scope).await?;
    if recorder.lacks_key
        && before
            .records
            .values()
            .any(|it| !it.secrets.is_empty() || it.extra.contains_key(spec::ENV_FILE_DIGEST))
    {
        warnings
            .push(format!("every secret and env_file counts as changed, because {KEY_MISSING}"));
    }
    let steps = Preview::with_changes(&plan, (&before, &state), &staged.changes);
    let in_scope = scope.iter().filter_map(|address| state.records.get(address));
    let preview = Preview {
        hash: hash(&steps, &staged, &state),
        warnings,
        vars: overrides::variables(&state),
        overrides: overrides::overrides(kinds, in_scope),
        overridden: overrides::overridden(kinds, &before, &state),
        last_apply: state.last_apply.clone(),
        last_rollback: history::rollback_in_effect(&state),
        ..steps
    };
    Ok(Proposal { staged, edited, name, recorder, before, state, scope, dropped, plan, preview })
}

/// Points the mistakes that a provider has found at the manifest's lines.
fn located(stack: &Stack, manifest: &Manifest, error: PlanError) -> Error {
    let PlanError::Invalid(mistakes) = error else { return error.into() };
    let found =
        mistakes.into_iter().map(|it| (it.address, Problem { path: it.path, message: it.message }));
    manifest.errors(&stack.folder, &stack.kinds, found.collect()).into()
}

/// Makes the checks that need the whole plan, and returns their warnings.
async fn warnings(
    stack: &Stack,
    recorder: &SecretRecorder<'_>,
    plan: &Plan,
    (before, state): (&State, &State),
    scope: &BTreeSet<Address>,
) -> Result<Vec<String>> {
    let mut warnings = unsafe_settings(&stack.kinds, state, scope);
    let in_scope = || scope.iter().filter_map(|at| Some(&state.records.get(at)?.value));
    warnings.extend(recorder.check_urls(state, in_scope())?);
    warnings.extend(launch_check::check(stack, state, in_scope())?);
    launch_check::check_limits(stack, in_scope()).await?;
    let deleted = state.task_runs.iter().filter(|(task, _)| !state.records.contains_key(task));
    warnings.extend(deleted.filter_map(|(task, runs)| {
        Some(format!("deleting {task} stops its run {}", runs.running().next()?.number))
    }));
    warnings.extend(launch_check::old_releases(stack, scope));
    warnings.extend(traffic::warnings(plan, (before, state), scope));
    warnings.extend(volumes::warnings(before, state));
    // No agent need run that could hand the key on, and a CI runner's folder is soon gone.
    let has_own_key = !state.has_key() && secrets::keys::given(&stack.folder).is_none();
    if stack.here.shared && has_own_key && state.records_of(resource::KIND).next().is_some() {
        warnings.push("resources are encrypted with a new key that only this folder has; back up what `trueup state key` prints, and give it to others as TRUEUP_KEY".to_owned());
    }
    warnings.extend(consult::warnings(&plan.answers));
    Ok(warnings)
}

/// Returns warnings for unsafe settings in records that were stored before such settings were
/// refused.
fn unsafe_settings(kinds: &Kinds, state: &State, scope: &BTreeSet<Address>) -> Vec<String> {
    let of = |address: &Address| {
        let problem =
            kinds.get(address.kind())?.unsafe_setting(&state.records.get(address)?.spec)?;
        Some(format!("{}: {}", problem.subject(address), problem.message))
    };
    scope.iter().filter_map(of).collect()
}

fn scope_of(manifest: &Manifest, state: &State, names: &[String]) -> Result<BTreeSet<Address>> {
    let known = state.roots().into_iter().chain(manifest.specs.keys().cloned()).collect();
    let needs = |address: &Address| {
        manifest.specs.get(address).map(Checked::dependencies).unwrap_or_default()
    };
    Ok(engine::graph::closure(lookup::pick_all(names, known)?, needs))
}

fn given_vars(manifest: &Manifest, given: &[Setting]) -> Result<BTreeMap<Address, String>> {
    let declared = || manifest.specs.iter().filter(|(address, _)| address.kind() == var::KIND);
    let mut vars = BTreeMap::new();
    for Setting { name, value } in given {
        let Some((address, own)) = declared().find(|(address, _)| address.name() == name) else {
            let names: Vec<_> = declared().map(|(address, _)| address.name()).collect();
            let hint = text::suggestion(name, &names);
            return Err(Error::Invalid(format!("the manifest's [vars] has no `{name}`{hint}")));
        };
        let problem = var::checked(value.as_str().into()).err();
        let wrong = match (problem, vars.insert(address.clone(), value.clone())) {
            (Some(problem), _) => problem,
            (_, Some(other)) if other != *value => "is given two values".to_owned(),
            // An empty value nearly always comes from an unset shell variable.
            _ if value.is_empty() && !var::value(&own.spec).is_empty() => {
                format!("is empty; if that is intended, run `trueup set {address} {}=`", var::VALUE)
            }
            _ => continue,
        };
        return Err(Error::Invalid(format!("--var {name} {wrong}")));
    }
    Ok(vars)
}

/// Refuses to change a variable that records outside `scope` use, because the agent would roll
/// those out with nobody watching.
fn refuse_if_split(staged: &Staged, scope: &BTreeSet<Address>) -> Result<()> {
    let outside: Vec<_> = staged.changes.keys().filter(|at| !scope.contains(at)).collect();
    if outside.is_empty() {
        return Ok(());
    }
    let vars = staged.changes.keys().filter(|address| address.kind() == var::KIND);
    Err(Error::Invalid(format!(
        "this would change {}, and therefore {}; name those too, or apply everything",
        text::listed(vars),
        text::listed(outside)
    )))
}

/// Hashes the steps and the resulting records, since a step shows only what differs. A concurrent
/// change of a count does not change the hash.
fn hash(steps: &Preview, staged: &Staged, state: &State) -> Hash {
    let stepped = steps.steps.iter().map(|step| &step.address);
    let addresses: BTreeSet<_> = stepped.chain(staged.changes.keys()).collect();
    let essence = |record: &Stored<Record>| {
        // Until the first apply has stored a key, fingerprints differ from one plan to the next.
        let secrets = (&record.secrets, &record.extra[spec::ENV_FILE_DIGEST]);
        let secrets = Some(secrets)
            .filter(|(names, digest)| state.has_key() && !(names.is_empty() && digest.is_null()));
        let is_stopped = service::is_stopped(&record.spec);
        // So do encrypted values.
        if !state.has_key() && !secret_ref::all_in(&record.spec).is_empty() {
            return json!([
                record.address,
                secret_ref::bare_value(&record.spec.clone().into()),
                record.vars
            ]);
        }
        json!([record.address, record.hash, is_stopped, record.manifest, record.vars, secrets])
    };
    let records = addresses.into_iter().filter_map(|at| state.records.get(at)).map(essence);
    let mut bytes = steps.hash.as_str().as_bytes().to_vec();
    records.for_each(|record| drop(serde_json::to_writer(&mut bytes, &record)));
    Hash::of_bytes(&bytes)
}

/// Returns the records that the manifest has renamed to an address in `scope`. If one were left
/// out, deleting it later would delete the resource that the new record now owns.
fn former_names(manifest: &Manifest, state: &State, scope: &BTreeSet<Address>) -> Vec<Address> {
    let new = scope.iter().filter(|address| !state.records.contains_key(address));
    let new: Vec<_> = new.filter_map(|address| manifest.specs.get_key_value(address)).collect();
    let is_renamed = |old: &&Stored<Record>| {
        !manifest.specs.contains_key(&old.address)
            && new
                .iter()
                .any(|(at, new)| at.kind() == old.address.kind() && new.written() == old.written())
    };
    state.records.values().filter(is_renamed).map(|old| old.address.clone()).collect()
}
