//! Describes an interrupted step from the stored state, without reading the resource.

use crate::{
    engine::{self, Editor, Providers, ReadCapability, identity, resolve},
    kinds::Kinds,
    model::{Action, Address, Entry, InFlight},
    store::State,
};

/// A step whose owner died.
#[derive(Clone, Debug, PartialEq)]
pub struct Interruption {
    pub step: InFlight,
    pub action: Action,
    /// Set if no read can determine the step's outcome: the reason, and the output that the
    /// operator must supply for a create.
    pub unreadable: Option<(&'static str, Option<&'static str>)>,
}

impl Interruption {
    pub fn at(kinds: &Kinds, state: &State, address: &Address) -> Option<Self> {
        let (editor, entry) = interrupted_entry(kinds, state, state.in_flight(address)?)?;
        let unreadable = match editor.read_capability(&entry) {
            ReadCapability::None { why, needs } => {
                engine::decision_needed(editor, &entry).and(Some((why, needs)))
            }
            _ => None,
        };
        let step = entry.step?;
        Some(Self { action: kinds.named(address, step.status.action()), step, unreadable })
    }
}

/// Returns an interrupted entry's editor, and the entry as that editor would read it.
fn interrupted_entry<'a>(
    kinds: &'a Kinds,
    state: &State,
    entry: &Entry,
) -> Option<(&'a dyn Editor, Entry)> {
    let provider = kinds.provider(entry.address.kind());
    let editor = provider.editor().filter(|_| state.is_interrupted(entry))?;
    let record = state.records.get(&entry.address);
    let wanted = record.and_then(|record| resolve::inputs(provider, record, state).ok());
    Some((editor, identity::with_access_fields(editor, entry, wanted.as_ref())))
}

/// Returns instructions for the operator if only they can resolve the entry's step.
pub fn decision_needed(kinds: &Kinds, state: &State, entry: &Entry) -> Option<String> {
    let (editor, entry) = interrupted_entry(kinds, state, entry)?;
    engine::decision_needed(editor, &entry)
}

/// Describes any process that an interrupted step on this address left running.
pub fn leftover_process(kinds: &Kinds, state: &State, address: &Address) -> Option<String> {
    let (editor, entry) = interrupted_entry(kinds, state, state.in_flight(address)?)?;
    editor.leftover_process(&entry)
}
