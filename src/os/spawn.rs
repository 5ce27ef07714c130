//! Spawns a process that waits for its parent's go-ahead before it execs its program.
//!
//! Parent and child take turns over a socket:
//!
//! 1. The child leaves the session, closes all other descriptors, and reports that it is ready.
//! 2. The parent records the child, and sends it its mark. If the parent dies, the child exits.
//! 3. The child execs, which closes the socket, or reports why it could not and exits.
//!
//! The parent has other threads, which may hold locks at the fork. So everything that the child
//! needs is prepared beforehand, and it never allocates, locks or panics.

#![expect(unsafe_code, reason = "the standard library cannot pause a child before its exec")]

use std::{
    ffi::{CString, c_char},
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd},
        unix::net::UnixStream,
    },
    ptr,
};

use nix::{
    libc,
    sys::signal::{SigSet, SigmaskHow},
};
use rustix::{
    io::Errno,
    process as sys, stdio,
    thread::{CapabilitySet, configure_capability_in_ambient_set},
};

use super::{account::Credentials, child::Child, current_process, process, process_scan, signals};
use crate::model::ProcessId;

/// Everything that the child needs for its exec.
pub(super) struct Image {
    /// The paths to try for the program, each containing a slash.
    pub paths: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub dir: CString,
    /// Stdin, stdout and stderr.
    pub streams: [OwnedFd; 3],
    pub user: Option<Credentials>,
    /// The soft limit on open files, unless `open_files` sets both limits.
    pub file_limit: Option<u64>,
    pub open_files: Option<u64>,
    pub may_use_low_ports: bool,
}

/// The stage at which starting the program failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Enter,
    Become,
    Limit,
    Run,
}

const STAGES: [Stage; 4] = [Stage::Enter, Stage::Become, Stage::Limit, Stage::Run];

struct ChildArgs<'a> {
    image: &'a Image,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    socket: RawFd,
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect()
}

/// Spawns the child, and returns once the program is running. The program only runs after `admit`
/// has returned the launch that it belongs to. `explain` turns a failure in the child into a
/// message.
pub(super) fn spawn(
    image: &Image,
    admit: impl FnOnce(&ProcessId) -> io::Result<ProcessId>,
    explain: impl FnOnce(Stage, io::Error) -> String,
) -> io::Result<(Child, ProcessId)> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let (argv, env) = (pointers(&image.argv), pointers(&image.env));
    let prepared = ChildArgs { image, argv, env, socket: theirs.as_raw_fd() };
    // None of the parent's signal handlers may run in the child.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: the child makes only async-signal-safe calls before it execs or exits.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        prepared.wait_and_exec();
        // SAFETY: unlike `exit`, this runs none of the parent's exit handlers.
        unsafe { libc::_exit(libc::EXIT_FAILURE) };
    }
    let child = u32::try_from(pid).map(Child::with_id).map_err(|_| io::Error::last_os_error());
    mask.thread_set_mask().unwrap_or_default();
    let child = child?;
    drop(theirs);
    let released = (|| {
        ours.read_exact(&mut [0])?;
        let id = process::identify(child.id())?;
        ours.write_all(&process_scan::mark_of(&admit(&id)?).to_ne_bytes())?;
        let mut failure = Vec::new();
        ours.read_to_end(&mut failure)?;
        let [stage, errno] = failure[..] else { return Ok(id) };
        let error = io::Error::from_raw_os_error(errno.into());
        Err(io::Error::other(explain(STAGES[usize::from(stage)], error)))
    })();
    match released {
        Ok(id) => Ok((child, id)),
        Err(error) => {
            child.kill();
            let _ = child.wait();
            Err(error)
        }
    }
}

impl ChildArgs<'_> {
    /// Runs in the child. Returns only if the program could not be started.
    fn wait_and_exec(&self) -> Option<usize> {
        let [input, output, errors] = &self.image.streams;
        stdio::dup2_stdin(input).and(stdio::dup2_stdout(output)).ok()?;
        stdio::dup2_stderr(errors).ok()?;
        // SAFETY: the child has its own descriptor table, and uses no other descriptor from here
        // on.
        let socket = unsafe {
            close_fds::close_open_fds(3, &[self.socket]);
            BorrowedFd::borrow_raw(self.socket)
        };
        current_process::detach();
        let mut mark = [0; 8];
        rustix::io::write(socket, &[0]).ok()?;
        rustix::io::read(socket, &mut mark).ok().filter(|&length| length == size_of::<u64>())?;
        process_scan::mark_self(u64::from_ne_bytes(mark));
        let (stage, errno) = self.exec();
        let errno = u8::try_from(errno.raw_os_error()).unwrap_or(u8::MAX);
        rustix::io::write(socket, &[stage as u8, errno]).ok()
    }

    fn exec(&self) -> (Stage, Errno) {
        let Image { paths, dir, user, file_limit, open_files, .. } = self.image;
        if file_limit.is_some() {
            current_process::set_file_limit(*file_limit);
        }
        let both = sys::Rlimit { current: *open_files, maximum: *open_files };
        if let Some(Err(errno)) = open_files.map(|_| sys::setrlimit(sys::Resource::Nofile, both)) {
            return (Stage::Limit, errno);
        }
        if let Err(errno) = sys::chdir(dir.as_c_str()) {
            return (Stage::Enter, errno);
        }
        if let Some(Err(errno)) = user.as_ref().map(Credentials::assume) {
            return (Stage::Become, errno);
        }
        if !self.image.may_use_low_ports {
            let _ = configure_capability_in_ambient_set(CapabilitySet::NET_BIND_SERVICE, false);
        }
        signals::reset_all();
        let mut found = Errno::NOENT;
        for path in paths {
            // SAFETY: both lists end with a null pointer. With a slash in the path, `execvpe` does
            // no search and does not allocate.
            unsafe { libc::execvpe(path.as_ptr(), self.argv.as_ptr(), self.env.as_ptr()) };
            match Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(found) {
                Errno::ACCESS => found = Errno::ACCESS,
                Errno::NOENT | Errno::NOTDIR | Errno::STALE | Errno::NODEV if paths.len() > 1 => {}
                other => return (Stage::Run, other),
            }
        }
        (Stage::Run, found)
    }
}
