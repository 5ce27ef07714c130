//! The `validate` operation: checks the manifest with no store, secrets or network.

use crate::{
    kinds::Kinds,
    manifest::{Manifest, ManifestErrors, secrets::Settings},
    model::Address,
    ops::{
        stack::error::{Error, Result},
        write::environments,
    },
    os::Folder,
};

/// Returns the addresses of the manifest's records.
pub fn validate(folder: &Folder) -> Result<Vec<Address>> {
    let kinds = Kinds::new(folder);
    let manifest = Manifest::load(folder, &kinds)?;
    Settings::load(folder)?
        .iter()
        .try_for_each(|it| it.check_own(folder))
        .map_err(Error::Invalid)?;
    let unsafe_settings = manifest.specs.iter().filter_map(|(address, checked)| {
        Some((address.clone(), kinds.get(address.kind())?.unsafe_setting(&checked.spec)?))
    });
    let problems =
        unsafe_settings.chain(environments::declared_conflicts(folder, &kinds, &manifest));
    let errors: Vec<_> = problems.map(|(address, it)| manifest.error(&address, it)).collect();
    if !errors.is_empty() {
        return Err(ManifestErrors(errors).into());
    }
    Ok(manifest.specs.into_keys().collect())
}
