//! Stopping this process as Ctrl-Z does, at a moment when it holds nothing that others wait for.

use nix::sys::signal::{SigSet, Signal, killpg, raise};
use parking_lot::{RwLock, RwLockReadGuard};

static AWAKE: RwLock<()> = RwLock::new(());

/// Held around a lock that other processes need. [`suspend`] waits until it is dropped.
pub fn put_off() -> RwLockReadGuard<'static, ()> {
    AWAKE.read_recursive()
}

/// Stops the whole job, and returns once it is continued.
pub fn suspend() {
    let _nothing_held = AWAKE.write();
    // Another thread may take the group's signal, and late. This thread's own makes sure that it
    // gets no further, and is discarded if the process has been stopped and continued by then.
    let stop = SigSet::from(Signal::SIGTSTP);
    let _ = stop.thread_block();
    let _ = raise(Signal::SIGTSTP);
    let _ = killpg(nix::unistd::getpgrp(), Signal::SIGTSTP);
    let _ = stop.thread_unblock();
}
