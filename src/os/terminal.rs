//! Waits on the terminal, and hands it to another program.

use std::{
    io::{self, stdin},
    os::{
        fd::AsFd,
        unix::process::{CommandExt, ExitStatusExt},
    },
    process::{Command, ExitStatus},
    time::Duration,
};

use nix::sys::signal::SigSet;
use parking_lot::Mutex;
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::{Errno, retry_on_intr},
    process::{Pid, Signal, WaitOptions, getpgrp, kill_process_group, waitpid},
    termios::{self, OptionalActions, QueueSelector, Termios, tcsetpgrp},
};

use super::suspend::suspend;

/// The program that runs in the terminal's foreground, until it is reaped.
static FOREGROUND: Mutex<Option<Pid>> = Mutex::new(None);

/// Waits for input. Returns false once the terminal has closed, or the other end of `until` is
/// closed.
pub fn await_input(until: &impl AsFd) -> bool {
    let input = stdin();
    let mut fds = [PollFd::new(&input, PollFlags::IN), PollFd::new(until, PollFlags::IN)];
    retry_on_intr(|| poll(&mut fds, None)).is_ok()
        && fds[0].revents() == PollFlags::IN
        && fds[1].revents().is_empty()
}

/// Waits until the terminal closes. Not every terminal sends a SIGHUP when it does.
pub fn await_hang_up() {
    let input = stdin();
    let _ = retry_on_intr(|| poll(&mut [PollFd::new(&input, PollFlags::empty())], None));
}

/// Discards typed or pasted input until none has arrived for `quiet`.
pub fn discard_input(quiet: Duration) {
    let (input, pause) = (stdin(), Timespec::try_from(quiet).unwrap_or_default());
    let is_more = || poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&pause)) == Ok(1);
    while termios::tcflush(&input, QueueSelector::IFlush).is_ok() && is_more() {}
}

pub fn is_in_background() -> bool {
    termios::tcgetpgrp(stdin()).is_ok_and(|group| group != getpgrp())
}

/// Suspends the job with `stop`, and returns once it is in the foreground again. If it is continued
/// in the background, as by `bg` or `kill`, it must not touch the terminal, which would stop it
/// again.
pub fn suspend_until_foreground(stop: fn()) {
    stop();
    while is_in_background() {
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// The terminal's modes, saved because a killed program does not restore them.
pub struct Modes(Termios);

impl Modes {
    pub fn now() -> io::Result<Self> {
        Ok(Self(termios::tcgetattr(stdin())?))
    }

    pub fn put_back(&self) {
        let _ = termios::tcsetattr(rustix::stdio::stdin(), OptionalActions::Now, &self.0);
    }
}

fn set_foreground(group: Pid) {
    // Block SIGTTOU, or the call would stop this process when made from the background.
    let stop = SigSet::from(nix::sys::signal::Signal::SIGTTOU);
    let _ = stop.thread_block();
    let _ = tcsetpgrp(stdin(), group);
    let _ = stop.thread_unblock();
}

/// Runs a program as a shell runs a foreground job. Ctrl-C reaches only that program, and Ctrl-Z
/// suspends either both processes or neither.
pub fn run_in_foreground(
    command: &mut Command,
    may_suspend: impl Fn() -> bool,
) -> io::Result<ExitStatus> {
    let guest = Pid::from_child(&command.process_group(0).spawn()?);
    *FOREGROUND.lock() = Some(guest);
    let ended = loop {
        set_foreground(guest);
        let _ = kill_process_group(guest, Signal::CONT);
        let status = match retry_on_intr(|| waitpid(Some(guest), WaitOptions::UNTRACED)) {
            Ok(Some((_, status))) => status,
            other => break Err(other.err().unwrap_or(Errno::CHILD).into()),
        };
        match status.stopping_signal().and_then(Signal::from_named_raw) {
            None => break Ok(ExitStatus::from_raw(status.as_raw())),
            // The program used the terminal before it was in the foreground.
            Some(Signal::TTIN | Signal::TTOU) => {}
            Some(_) if !may_suspend() => {}
            Some(_) => {
                set_foreground(getpgrp());
                suspend_until_foreground(suspend);
            }
        }
    };
    *FOREGROUND.lock() = None;
    set_foreground(getpgrp());
    ended
}

/// Sends SIGHUP to the foreground program, if there is one, and takes the terminal back.
pub fn hang_up_foreground() {
    if let Some(guest) = FOREGROUND.lock().take() {
        let _ = kill_process_group(guest, Signal::HUP).and(kill_process_group(guest, Signal::CONT));
        if termios::tcgetpgrp(stdin()) == Ok(guest) {
            set_foreground(getpgrp());
        }
    }
}

/// Whether the error means that the terminal has hung up.
pub fn is_gone(error: &io::Error) -> bool {
    rustix::io::Errno::from_io_error(error) == Some(rustix::io::Errno::IO)
}
