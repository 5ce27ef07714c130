//! Requests to end, from the keyboard, the terminal or another process.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// As a shell reports a command that Ctrl-C ended.
const INTERRUPTED: i32 = 130;

/// Makes a write beyond the limit on a file's size an error, like one to a full disk, and not the
/// end of the process.
pub fn survive_size_limit() -> io::Result<()> {
    signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw())).map(drop)
}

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

/// A signal that is ignored or blocked stays so across an exec, as SIGQUIT does after `&` in a script.
#[expect(unsafe_code, reason = "a signal's disposition can only be set that way")]
pub(super) fn reset_all() {
    use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
    for each in Signal::iterator() {
        // Ignoring it first discards one that is pending, and that was meant for the parent.
        for disposition in [SigHandler::SigIgn, SigHandler::SigDfl] {
            // SAFETY: neither runs any code of ours.
            let _ = unsafe { signal(each, disposition) };
        }
    }
    let _ = SigSet::empty().thread_set_mask();
}
