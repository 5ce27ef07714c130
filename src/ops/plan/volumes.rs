//! Tells where a change leaves a container's data behind, so that it starts with an empty volume.

use crate::{
    kinds::{placement, service},
    model::{Record, fields, text},
    runtime::container_spec::{Container, Mount, MountSource, ResolvedImage},
    store::State,
};

fn volumes(record: &Record) -> Vec<Mount> {
    let mut mounts =
        fields::parse::<Container>(&record.spec).unwrap_or_default().mounts().unwrap_or_default();
    mounts.retain(|it| !it.is_read_only && !matches!(it.source, MountSource::Path(_)));
    mounts
}

/// `before` has the records that the plan changes.
pub fn warnings(before: &State, after: &State) -> Vec<String> {
    let mut warnings = Vec::new();
    for old in before.records_of(service::KIND) {
        let (address, had, new) = (&old.address, volumes(old), after.records.get(&old.address));
        let has = new.map(|it| volumes(it)).unwrap_or_default();
        let is_resolved =
            new.is_none_or(|it| ResolvedImage::in_spec(&it.spec).is_none_or(|it| it.is_known()));
        let lost =
            had.iter().filter(|it| it.source == MountSource::PerInstance && !has.contains(it));
        let lost = text::listed(lost.map(|it| &it.target));
        if !lost.is_empty() && is_resolved {
            warnings.push(format!(
                "nothing will mount the data that {address} has in {lost}; it stays in the volumes whose names have `_{}.`, which `external` can mount",
                address.name()
            ));
        }
        let Some(new) = new.filter(|_| !had.is_empty()) else { continue };
        let (from, to) = (old.places(), new.places());
        let moves =
            |&index: &u32| placement::of_index(&from, index) != placement::of_index(&to, index);
        if (0..service::count(&old.spec).min(service::count(&new.spec))).any(|it| moves(&it)) {
            warnings.push(format!(
                "volumes do not move with {address}: an instance that goes to another machine starts without its data"
            ));
        }
    }
    warnings
}
