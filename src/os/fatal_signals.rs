//! Restores the terminal when a signal is about to kill the process.

#![expect(unsafe_code, reason = "only a handler can act on a signal such as SIGSEGV")]

use std::{
    ffi::c_int,
    sync::{
        OnceLock,
        atomic::{AtomicBool, Ordering},
    },
};

use nix::libc;
use rustix::stdio;

use super::terminal::Modes;

/// Signals that are handled elsewhere, or that do not kill a process.
const UNHANDLED_SIGNALS: [c_int; 12] = [
    libc::SIGHUP,
    libc::SIGINT,
    libc::SIGTERM,
    libc::SIGPIPE,
    libc::SIGXFSZ,
    libc::SIGCHLD,
    libc::SIGCONT,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
    libc::SIGURG,
    libc::SIGWINCH,
];

struct Reset {
    is_due: &'static AtomicBool,
    escapes: Vec<u8>,
    modes: Modes,
}

static RESET: OnceLock<Reset> = OnceLock::new();

/// Installs handlers for fatal signals. While `is_due` is set, they write `escapes` and restore the
/// terminal's `modes` before the process dies.
pub fn reset_terminal_first(is_due: &'static AtomicBool, escapes: Vec<u8>, modes: Modes) {
    let _ = RESET.set(Reset { is_due, escapes, modes });
    for signal in (1..=libc::SIGRTMAX()).filter(|signal| !UNHANDLED_SIGNALS.contains(signal)) {
        // SAFETY: all zeros is a valid `sigaction`, and the handler only makes system calls. The
        // call fails harmlessly for signals that cannot be caught.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &raw mut action);
            if action.sa_sigaction != libc::SIG_IGN {
                action.sa_sigaction = reset_and_end as *const () as usize;
                action.sa_flags = libc::SA_RESETHAND | libc::SA_NODEFER | libc::SA_ONSTACK;
                libc::sigaction(signal, &raw const action, std::ptr::null_mut());
            }
        }
    }
}

extern "C" fn reset_and_end(signal: c_int) {
    if let Some(reset) = RESET.get().filter(|it| it.is_due.swap(false, Ordering::SeqCst)) {
        let _ = rustix::io::write(stdio::stdout(), &reset.escapes);
        reset.modes.put_back();
    }
    // SAFETY: `raise` is async-signal-safe. The signal's default action has been restored by now.
    unsafe { libc::raise(signal) };
}
