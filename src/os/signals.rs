//! Requests to end, from the keyboard, the terminal or another process.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// As a shell reports a command that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

/// Cancelled by the first SIGINT, SIGTERM or SIGHUP. With `impatient`, a second one ends the
/// process on the spot.
pub fn stop_requests(impatient: bool) -> io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let (mut signals, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                if impatient && stop.is_cancelled() {
                    std::process::exit(INTERRUPTED);
                }
                stop.cancel();
            }
        });
    }
    Ok(stop)
}
