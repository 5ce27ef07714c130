//! Suspends this process as Ctrl-Z does, but only while it holds no lock that other processes wait
//! for.

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, killpg, raise, sigaction};
use parking_lot::{RwLock, RwLockReadGuard};

static AWAKE: RwLock<()> = RwLock::new(());

/// Defers suspension: [`suspend`] waits until the guard is dropped. Hold it around a lock that
/// other processes need.
pub fn defer() -> RwLockReadGuard<'static, ()> {
    AWAKE.read_recursive()
}

/// Suspends only this process, and returns once it is continued.
pub fn stop_alone() {
    let _nothing_held = AWAKE.write();
    let _ = raise(Signal::SIGSTOP);
}

/// Suspends the whole job, and returns once it is continued.
#[expect(unsafe_code, reason = "a signal's disposition can only be set that way")]
pub fn suspend() {
    let _nothing_held = AWAKE.write();
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: the default action runs none of our code.
    let handler = unsafe { sigaction(Signal::SIGTSTP, &default) };
    // Another thread may receive the group's signal, and late. Raising one for this thread too
    // makes sure that it gets no further; that one is discarded if the process has been stopped and
    // continued by then.
    let stop = SigSet::from(Signal::SIGTSTP);
    let _ = stop.thread_block();
    let _ = raise(Signal::SIGTSTP);
    let _ = killpg(nix::unistd::getpgrp(), Signal::SIGTSTP);
    let _ = stop.thread_unblock();
    // SAFETY: this restores the previous action.
    let _ = handler.map(|handler| unsafe { sigaction(Signal::SIGTSTP, &handler) });
}
