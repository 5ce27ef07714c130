//! Finds the resources that a new record takes over from one that is being removed.

use std::collections::{BTreeMap, BTreeSet};

use super::{PlanError, Planner};
use crate::{
    engine::{
        decide, identity,
        planned_step::Step,
        provider::{Editor, Providers},
    },
    model::{Address, Fields, Hash, Record, StepStatus},
    store::State,
};

/// The addresses whose record was deleted, keyed by kind and resource identity.
pub(super) type Outgoing<'a> = BTreeMap<(String, String), Vec<&'a Address>>;

/// A resource's provider, type and name.
pub(super) type GivenName = (Address, String, String);

pub(super) fn given_name(editor: &dyn Editor, inputs: &Fields) -> Option<GivenName> {
    let planner = editor.planner()?;
    Some((planner.access(inputs)?, planner.type_name(inputs), planner.given_name(inputs)?))
}

fn identity_key(editor: &dyn Editor, inputs: &Fields) -> String {
    identity::of(editor, inputs)
        .unwrap_or_else(|| Hash::of_fields(&identity::defining_inputs(editor, inputs)).to_string())
}

pub(super) fn outgoing<'a>(
    state: &State,
    providers: &dyn Providers,
    scope: &'a BTreeSet<Address>,
) -> Outgoing<'a> {
    let mut found = Outgoing::new();
    for address in scope.iter().filter(|address| !state.records.contains_key(address)) {
        if let Some(editor) = providers.provider(address.kind()).editor()
            && !editor.gives_access()
            && let Some(newest) = state.entry(address).filter(|newest| !newest.external)
            && state.copies(address).count()
                == 1 + usize::from(newest.status() == Some(StepStatus::Updating))
        {
            found
                .entry((address.kind().to_owned(), identity_key(editor, &newest.inputs)))
                .or_default()
                .push(address);
        }
    }
    found
}

impl Planner<'_> {
    /// Refuses to create a resource with the name of one that is deleted afterwards. Some providers
    /// take over what exists instead of failing.
    pub(super) fn refuse_namesakes(&self) -> Result<(), PlanError> {
        for &old in self.outgoing.values().flatten().filter(|_| !self.new_names.is_empty()) {
            let own = self.providers.provider(old.kind()).editor().zip(self.state.entry(old));
            let name = own.and_then(|(editor, entry)| given_name(editor, &entry.inputs));
            if let Some(&new) = name.and_then(|it| self.new_names.get(&it)) {
                return Err(PlanError::SameName { new: new.clone(), old: old.clone() });
            }
        }
        Ok(())
    }

    /// Turns a create into a rename if an address that is being removed has a matching resource.
    pub(super) fn find_former(
        &mut self,
        editor: &dyn Editor,
        record: &Record,
        step: &mut Step,
        inputs: &Fields,
    ) -> Result<(), PlanError> {
        let alike =
            self.outgoing.get_mut(&(step.address.kind().to_owned(), identity_key(editor, inputs)));
        let Some(alike) = alike else { return Ok(()) };
        // Equal inputs do not make two of a provider's resources the same, as with two passwords.
        if let Some(planner) = editor.planner() {
            let is_other = |at: &&Address| {
                let (id, old) = (planner.import_id(inputs), self.state.entry(at));
                id.is_some()
                    && old.is_none_or(|old| {
                        planner.import_id(&old.inputs) != id && planner.id(&old.outputs) != id
                    })
            };
            if !alike.is_empty() && alike.iter().all(is_other) {
                return Ok(());
            } else if alike.len() != 1 {
                return Err(PlanError::UnclearRename(step.address.clone()));
            }
        }
        let former = alike.pop().and_then(|at| self.state.entry(at));
        let Some(former) = former.filter(|it| !decide::moves(editor, self.state, it, record))
        else {
            return Ok(());
        };
        step.rename = Some(former.address.clone());
        step.repairs = decide::repairs(self.state, former);
        step.certain &= former.step.is_none();
        Ok(())
    }
}
