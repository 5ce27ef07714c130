//! Prepares the store for an import, which also has to work when the old store is damaged.

use std::path::PathBuf;

use super::{
    check::HIGHEST_COUNT,
    document::{Export, export},
    import::{refuse_if_other_environment, refuse_if_other_name},
};
use crate::{
    kinds::Kinds,
    manifest::Manifest,
    model::Revision,
    ops::stack::{
        Stack,
        error::{Error, Result},
        source::Source,
    },
    os::clock,
    store::{Sqlite, StoreError},
};

/// Opens or creates the stack that an export is imported into. A damaged store is first moved to a
/// backup folder, whose path is returned. A new store's revisions continue from the export's.
pub async fn open_for_import(source: &Source, saved: &Export) -> Result<(Stack, Option<PathBuf>)> {
    let folder = &source.folder;
    if source.locate()?.is_shared() {
        return Ok((Stack::create(source).await?, None));
    }
    let reached = saved.highest_revision().min(Revision(HIGHEST_COUNT));
    if !Sqlite::exists_in(&folder.state()) && folder.prepare().is_ok() {
        Sqlite::start_at(&folder.state(), reached)?;
    }
    let sound = async {
        let stack = Stack::embedded(folder).await?;
        export(&stack).await?;
        match stack.store.damage().await?.pop() {
            Some(damage) => Err(StoreError::Damaged(damage).into()),
            None => Ok(stack),
        }
    };
    match sound.await {
        Err(Error::Store(StoreError::Damaged(_) | StoreError::Unreadable { .. })) => {}
        other => return Ok((other?, None)),
    }
    let declared =
        Manifest::load(folder, &Kinds::new(folder)).ok().and_then(|manifest| manifest.name);
    refuse_if_other_name(declared.as_deref(), saved.name.as_deref())?;
    refuse_if_other_environment(folder, saved)?;
    let aside = folder.backups().join(format!("{}-damaged", clock::file_stamp()));
    let before = Sqlite::set_aside(&folder.state(), &aside)?;
    Sqlite::start_at(&folder.state(), before.max(reached))?;
    Ok((Stack::embedded(folder).await?, Some(aside)))
}
