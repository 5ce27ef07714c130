//! Child processes that have not been reaped yet.

use std::{io, os::unix::process::ExitStatusExt, process::ExitStatus};

use rustix::process::{self as sys, Pid, Signal, WaitOptions};

/// A child process. Its pid cannot be reused until it has been reaped. It keeps running when this
/// is dropped.
pub struct Child(u32);

impl From<std::process::Child> for Child {
    fn from(child: std::process::Child) -> Self {
        Self(child.id())
    }
}

impl Child {
    pub(super) fn with_id(pid: u32) -> Self {
        Self(pid)
    }

    pub fn id(&self) -> u32 {
        self.0
    }

    fn pid(&self) -> Option<Pid> {
        Pid::from_raw(self.0.cast_signed())
    }

    pub(super) fn kill(&self) {
        self.pid().into_iter().for_each(|pid| _ = sys::kill_process(pid, Signal::KILL));
    }

    /// Kills the process group that the child leads.
    pub fn kill_group(&self) {
        self.pid().into_iter().for_each(|pid| _ = sys::kill_process_group(pid, Signal::KILL));
    }

    pub fn wait(self) -> io::Result<ExitStatus> {
        let pid = self.pid().ok_or(io::ErrorKind::NotFound)?;
        let ended = rustix::io::retry_on_intr(|| sys::waitpid(Some(pid), WaitOptions::empty()))?;
        Ok(ExitStatus::from_raw(ended.ok_or(io::ErrorKind::NotFound)?.1.as_raw()))
    }
}

/// A child whose whole process group is killed on drop.
pub struct Owned(Option<Child>);

impl Owned {
    pub fn new(child: impl Into<Child>) -> Self {
        Self(Some(child.into()))
    }

    /// Kills the rest of the child's group, and returns the child's exit status.
    pub fn finish(&mut self) -> io::Result<ExitStatus> {
        let child = self.0.take().ok_or(io::ErrorKind::NotFound)?;
        child.kill_group();
        child.wait()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Some(child) = self.0.take() {
            child.kill_group();
            // Reap on another thread, so that a child stuck in the kernel does not block the
            // caller.
            let _ = std::thread::Builder::new().spawn(move || child.wait());
        }
    }
}
