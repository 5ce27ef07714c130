//! The `validate` operation: checks the manifest with no store, secrets or network.

use std::collections::BTreeSet;

use crate::{
    kinds::{Kinds, provider},
    manifest::{Manifest, ManifestErrors, secrets::Settings},
    model::Address,
    ops::{
        stack::error::{Error, Result},
        write::{environments, providers::Installer},
    },
    os::{self, Folder},
};

pub struct Validated {
    pub records: Vec<Address>,
    pub warnings: Vec<String>,
}

pub async fn validate(folder: &Folder) -> Result<Validated> {
    let own = folder.clone();
    let (mut manifest, kinds) = os::blocking(move || load(&own)).await?;
    let all: BTreeSet<_> = manifest.specs.keys().cloned().collect();
    let installer = Installer { is_offline: true, ..Installer::new(folder, &kinds) };
    let pinned = installer.check(&mut manifest, &all).await?;
    let unchecked = all.iter().filter(|it| it.kind() == provider::KIND && !pinned.contains_key(it));
    let warnings = unchecked
        .map(|it| format!("the schema of {it} is not cached, so no attribute was checked; `trueup plan` checks them"))
        .collect();
    Ok(Validated { records: all.into_iter().collect(), warnings })
}

fn load(folder: &Folder) -> Result<(Manifest, Kinds)> {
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
    Ok((manifest, kinds))
}
