//! Refuses to treat a script that is renamed and changed in one apply as two resources.
//!
//! Nothing identifies the resource that a script's commands manage. If the old and new records mean
//! the same resource, deleting the old one destroys the new one's. Only a `read` command can tell.

use futures_util::future::join_all;

use crate::{
    engine::{Providers, resolve},
    kinds::script,
    model::{Action, Entry, Observation, Record},
    ops::{
        plan::proposal::Proposal,
        run::Run,
        stack::error::{Error, Result},
    },
    store::Stored,
};

pub async fn refuse_if_changed_too(run: &Run<'_>, proposal: &Proposal<'_>) -> Result<()> {
    let Proposal { plan, state, dropped, recorder, .. } = proposal;
    let scripts = || plan.steps.iter().filter(|step| step.address.kind() == script::KIND);
    let leaving = scripts().filter(|step| step.removes()).map(|step| &step.address);
    let leaving = leaving.chain(dropped.iter().filter(|it| it.kind() == script::KIND));
    let leaving = leaving.filter_map(|address| state.entry(address));
    let leaving: Vec<_> = leaving.filter(|old| !old.is_kept_on_delete()).collect();
    let Some(first) = leaving.first() else { return Ok(()) };

    let provider = run.stack.kinds.provider(script::KIND);
    let is_made_alike = |old: &&&Stored<Entry>, other: &Entry| {
        ["inputs", "create"].iter().all(|&field| old.inputs.get(field) == other.inputs.get(field))
            && old.places() == other.places()
    };
    // A rename in two steps: the new record has adopted the resource that the old one created.
    let staying =
        state.entries_of(script::KIND).filter(|it| state.records.contains_key(&it.address));
    for successor in staying.filter(|it| !it.found.is_empty()) {
        if let Some(Entry { address: old, .. }) =
            leaving.iter().find(|old| is_made_alike(old, successor)).map(|old| &old.value)
        {
            return Err(Error::Invalid(format!(
                "{} uses the resource that {old} created, and deleting {old} would destroy its data; run `trueup state forget {old}` to leave it in place",
                successor.address
            )));
        }
    }
    let look = async |record: &Record| {
        let inputs = resolve::inputs(provider, record, state).ok();
        let inputs = inputs.filter(|it| {
            provider.editor().is_some_and(|editor| editor.can_read_before_create(it))
        })?;
        let new =
            Entry { home: record.home.clone(), ..Entry::new(record.address.clone(), 1, inputs) };
        Some(run.context(&recorder.vault).read(Some(record), &new, state).await)
    };
    let made = scripts().filter(|step| step.action == Action::Create && step.rename.is_none());
    let made: Vec<_> = made.filter_map(|step| state.records.get(&step.address)).collect();
    let looks = join_all(made.iter().map(|record| look(record))).await;
    for (new, seen) in made.into_iter().zip(looks) {
        let alike = leaving.iter().find(|old| {
            let spec = proposal.before.records.get(&old.address).map_or(&old.inputs, |it| &it.spec);
            ["create", "delete"]
                .into_iter()
                .any(|field| spec[field] == new.spec[field] && spec[field] != "true")
        });
        let cannot_look = !provider.editor().is_some_and(|it| it.can_read_before_create(&new.spec));
        let old = match seen {
            Some(Observation::Absent) => None,
            Some(Observation::Present { .. }) => alike.or(Some(first)),
            _ if cannot_look => alike.or(leaving.iter().find(|old| old.inputs["delete"] != "true")),
            _ => alike,
        };
        if let Some(Entry { address: old, .. }) = old.map(|old| &old.value) {
            return Err(Error::Invalid(format!(
                "{} may be {old} under a new name, and deleting {old} would then destroy its data. To rename it, first apply the new name with no other change. If they are separate resources, run `trueup delete {old}` first",
                new.address
            )));
        }
    }
    Ok(())
}
