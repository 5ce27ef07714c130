//! Runs a command whose input and output this process relays, on pipes or on a terminal of its own.

use std::{
    io,
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::{Command, ExitStatus},
};

use rustix::{
    pty::{self, OpenptFlags},
    termios::{Winsize, tcsetwinsize},
};
use tokio::net::unix::pipe::{Receiver, Sender};

use super::{
    child::Owned,
    process::{self, Process, Reach, Signal, Stop},
    run_command::KILL_DELAY,
};

/// A terminal's columns and rows.
pub type Size = (u16, u16);

/// A running command. Dropping it kills its process group.
pub struct Relayed {
    child: Owned,
    process: Process,
    terminal: Option<OwnedFd>,
}

/// Our ends of the command's streams. On a terminal, its errors are part of its output.
pub struct Ends {
    pub input: Sender,
    pub output: Receiver,
    pub errors: Option<Receiver>,
}

impl Relayed {
    #[expect(unsafe_code, reason = "a child can take a controlling terminal only before its exec")]
    pub fn start(mut command: Command, size: Option<Size>) -> io::Result<(Self, Ends)> {
        let mut terminal = None;
        let ends = if size.is_some() {
            let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
            let ours = terminal.insert(pty::openpt(flags)?);
            pty::unlockpt(&*ours)?;
            let theirs = pty::ioctl_tiocgptpeer(&*ours, flags)?;
            rustix::io::ioctl_fionbio(&*ours, true)?;
            command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
            let take_terminal = || {
                rustix::process::setsid()?;
                Ok(rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?)
            };
            // SAFETY: both calls are plain system calls, which neither allocate nor lock.
            unsafe { command.pre_exec(take_terminal) };
            let input = Sender::from_owned_fd_unchecked(ours.try_clone()?)?;
            Ends {
                input,
                output: Receiver::from_owned_fd_unchecked(ours.try_clone()?)?,
                errors: None,
            }
        } else {
            let ((stdin, input), (output, stdout), (errors, stderr)) =
                (io::pipe()?, io::pipe()?, io::pipe()?);
            command.stdin(stdin).stdout(stdout).stderr(stderr).process_group(0);
            Ends {
                input: Sender::from_owned_fd(input.into())?,
                output: Receiver::from_owned_fd(output.into())?,
                errors: Some(Receiver::from_owned_fd(errors.into())?),
            }
        };
        terminal.iter().zip(size).for_each(|(terminal, size)| resize(terminal, size));
        let child = command.spawn()?;
        let (pid, child) = (child.id(), Owned::new(child));
        let process = Process::find(&process::identify(pid)?)?.ok_or(io::ErrorKind::NotFound)?;
        Ok((Self { child, process, terminal }, ends))
    }

    pub fn resize(&self, size: Size) {
        self.terminal.iter().for_each(|terminal| resize(terminal, size));
    }

    pub async fn ended(&self) {
        self.process.ended().await;
    }

    /// Stops the command if it still runs, as a closed terminal would, and returns its status.
    pub async fn finish(mut self) -> io::Result<ExitStatus> {
        if process::is_alive(&self.process.id) {
            let signal = if self.terminal.is_some() { Signal::HUP } else { Signal::TERM };
            let stop = Stop { signal, timeout: KILL_DELAY, is_urgent: true };
            process::stop_leftovers(&self.process.id, Reach::Tree, stop).await;
        }
        self.child.finish()
    }
}

fn resize(terminal: &OwnedFd, (columns, rows): Size) {
    let _ = tcsetwinsize(
        terminal,
        Winsize { ws_col: columns, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 },
    );
}
