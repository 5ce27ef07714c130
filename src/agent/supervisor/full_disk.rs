//! Detects whether a full disk is the likely cause of a crash.

use std::{env, path::PathBuf, sync::Arc};

use super::Shared;
use crate::{
    logs::Log,
    os::{self, launch::Program},
};

/// The number of bytes searched at the end of the log.
const LAST_OUTPUT: u64 = 4 << 10;
/// What C, Go, Node and others print for the two errors, in lower case.
const ERRORS: [&str; 4] = ["no space left on device", "enospc", "disk quota exceeded", "edquot"];

/// Returns the current end offset of the process's log.
pub fn log_end(shared: &Shared) -> u64 {
    Log::at(&shared.folder.log(&shared.id.address)).extent().map_or(0, |extent| extent.end)
}

/// Returns a message if a disk is or was full. `start` is the log's end offset before this run. The
/// output is searched too: the full disk may be unknown to trueup, or have space again because the
/// program deleted its file.
pub async fn cause(shared: &Arc<Shared>, program: &Program, start: u64) -> Option<String> {
    let (shared, folder) = (shared.clone(), &shared.folder);
    let temporary = program.env.get("TMPDIR").map_or_else(env::temp_dir, PathBuf::from);
    let used = [os::paths::tidy(&folder.root().join(&program.dir)), folder.state(), temporary];
    os::blocking(move || {
        if let Some(path) = used.iter().find(|path| os::disk::is_full(path)) {
            return Some(format!("the disk is full at {}", path.display()));
        }
        shared.log_writer.flush();
        let (log, end) = (Log::at(&shared.folder.log(&shared.id.address)), log_end(&shared));
        let (_, output) = log.read(start.max(end.saturating_sub(LAST_OUTPUT)), end).ok()?;
        let output = String::from_utf8_lossy(&output).to_lowercase();
        // Node also reports ENOSPC when it runs out of inotify watches.
        let says_so = ERRORS.iter().any(|it| output.contains(it)) && !output.contains("watcher");
        says_so.then(|| "its output says that a disk is full".to_owned())
    })
    .await
}
