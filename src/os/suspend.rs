//! Stopping this process as Ctrl-Z does, at a moment when it holds nothing that others wait for.

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, killpg, raise, sigaction};
use parking_lot::{RwLock, RwLockReadGuard};

static AWAKE: RwLock<()> = RwLock::new(());

/// Held around a lock that other processes need. [`suspend`] waits until it is dropped.
pub fn put_off() -> RwLockReadGuard<'static, ()> {
    AWAKE.read_recursive()
}

/// Stops this process alone, and returns once it is continued.
pub fn stop_alone() {
    let _nothing_held = AWAKE.write();
    let _ = raise(Signal::SIGSTOP);
}

/// Stops the whole job, and returns once it is continued.
#[expect(unsafe_code, reason = "a signal's disposition can only be set that way")]
pub fn suspend() {
    let _nothing_held = AWAKE.write();
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: the default action runs no code of ours.
    let handler = unsafe { sigaction(Signal::SIGTSTP, &default) };
    // Another thread may take the group's signal, and late. This thread's own makes sure that it
    // gets no further, and is discarded if the process has been stopped and continued by then.
    let stop = SigSet::from(Signal::SIGTSTP);
    let _ = stop.thread_block();
    let _ = raise(Signal::SIGTSTP);
    let _ = killpg(nix::unistd::getpgrp(), Signal::SIGTSTP);
    let _ = stop.thread_unblock();
    // SAFETY: it is the action that was in place.
    let _ = handler.map(|handler| unsafe { sigaction(Signal::SIGTSTP, &handler) });
}
