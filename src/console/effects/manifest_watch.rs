//! Reads the manifest whenever it may have been edited.

use std::{
    convert::Infallible,
    time::{Duration, UNIX_EPOCH},
};

use tokio::time::{Instant, sleep};

use super::Context;
use crate::{
    console::{message::Message, state::ManifestFile},
    manifest::Manifest,
    model::Timestamp,
    ops::Stack,
    os,
};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// A small manifest is also read this often, because a `source` file of it may have changed.
const REREAD_AFTER: Duration = Duration::from_secs(30);
/// A larger manifest is read only when it is newer than the last apply.
const SMALL_BYTES: u64 = 128 << 10;

pub async fn watch(context: &Context, stack: &Stack, last_apply: Option<Timestamp>) -> Infallible {
    let (mut seen, mut read_at) = (None, Instant::now());
    loop {
        let meta = stack.folder.manifest().metadata().ok();
        let edited =
            |meta: &std::fs::Metadata| meta.modified().ok()?.duration_since(UNIX_EPOCH).ok();
        let now = meta.and_then(|meta| Some((Timestamp(0) + edited(&meta)?, meta.len())));
        let is_due = match now {
            Some((_, ..=SMALL_BYTES)) => now != seen || read_at.elapsed() > REREAD_AFTER,
            Some((edited, _)) => now != seen && (seen.is_some() || Some(edited) > last_apply),
            None => now != seen,
        };
        if is_due {
            let (folder, kinds) = (stack.folder.clone(), stack.kinds.clone());
            let manifest = match os::blocking(move || Manifest::load(&folder, &kinds)).await {
                _ if now.is_none() => ManifestFile::Unread,
                Ok(Manifest { specs, .. }) => {
                    ManifestFile::read(specs.into_iter().map(|(at, it)| (at, it.spec)).collect())
                }
                Err(_) => ManifestFile::Invalid,
            };
            context.send(Message::Manifest(manifest)).await;
            read_at = Instant::now();
        }
        seen = now;
        sleep(POLL_INTERVAL).await;
    }
}
