//! Reads the manifest whenever it may have been edited.

use std::{
    convert::Infallible,
    time::{Duration, UNIX_EPOCH},
};

use tokio::time::{Instant, sleep};

use super::Context;
use crate::{
    console::{message::Message, state::ManifestFile},
    manifest::{Manifest, files},
    model::Timestamp,
    ops::Stack,
    os::{self, Folder},
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A small manifest is also read this often, because a `source` file of it may have changed.
const REREAD_AFTER: Duration = Duration::from_secs(30);
/// A larger manifest is read only when it is newer than the last apply.
const SMALL_BYTES: u64 = 128 << 10;

pub async fn watch(context: &Context, stack: &Stack, last_apply: Option<Timestamp>) -> Infallible {
    let (mut seen, mut read_at) = (None, Instant::now());
    loop {
        let now = last_edit(&stack.folder);
        let is_due = match now {
            Some((_, ..=SMALL_BYTES)) => now != seen || read_at.elapsed() > REREAD_AFTER,
            Some((edited, _)) => now != seen && (seen.is_some() || Some(edited) > last_apply),
            None => now != seen,
        };
        if is_due {
            let (folder, kinds) = (stack.folder.clone(), stack.kinds.clone());
            let manifest = match os::blocking(move || Manifest::load(&folder, &kinds)).await {
                _ if now.is_none() => ManifestFile::Unread,
                Ok(Manifest { specs, .. }) => ManifestFile::read(
                    specs.into_iter().map(|(at, it)| (at, it.written())).collect(),
                ),
                Err(_) => ManifestFile::Invalid,
            };
            context.send(Message::Manifest(manifest)).await;
            read_at = Instant::now();
        }
        seen = now;
        sleep(POLL_INTERVAL).await;
    }
}

/// Returns when one of the manifest's files was last edited, and their total size.
fn last_edit(folder: &Folder) -> Option<(Timestamp, u64)> {
    let of_file = |name: files::FileName| {
        let meta = folder.root().join(name.path).metadata().ok()?;
        Some((Timestamp(0) + meta.modified().ok()?.duration_since(UNIX_EPOCH).ok()?, meta.len()))
    };
    let names = files::names(folder).unwrap_or_else(|_| files::main_names(folder));
    names.into_iter().filter_map(of_file).reduce(|all, one| (all.0.max(one.0), all.1 + one.1))
}
