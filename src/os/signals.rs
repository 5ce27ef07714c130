//! Handles requests to stop, from the keyboard, the terminal or another process.

use std::io;

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// The exit status that a shell reports for a command stopped by Ctrl-C.
pub const INTERRUPTED: i32 = 130;

/// Makes a write beyond the file size limit fail, as on a full disk, instead of killing the
/// process.
pub fn survive_size_limit() -> io::Result<()> {
    signal(SignalKind::from_raw(rustix::process::Signal::XFSZ.as_raw())).map(drop)
}

/// Returns a token that is cancelled by the first SIGINT, SIGTERM or SIGHUP. With `exit_on_second`,
/// a second one exits the process immediately.
pub fn stop_requests(exit_on_second: bool) -> io::Result<CancellationToken> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()] {
        let (mut signals, stop) = (signal(kind)?, stop.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                if exit_on_second && stop.is_cancelled() {
                    std::process::exit(INTERRUPTED);
                }
                stop.cancel();
            }
        });
    }
    Ok(stop)
}

/// Resets all signals to their defaults. An ignored or blocked signal would stay so across an exec,
/// as SIGQUIT does after `&` in a script.
#[expect(unsafe_code, reason = "a signal's disposition can only be set that way")]
pub(super) fn reset_all() {
    use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
    for each in Signal::iterator() {
        // Ignoring the signal first discards a pending one that was meant for the parent.
        for disposition in [SigHandler::SigIgn, SigHandler::SigDfl] {
            // SAFETY: neither disposition runs any of our code.
            let _ = unsafe { signal(each, disposition) };
        }
    }
    let _ = SigSet::empty().thread_set_mask();
}
