//! A new process that waits for its parent's word before it turns into its program.
//!
//! As with `posix_spawn`, the child borrows the parent's memory until its exec, so a start costs
//! the same however large the parent is. Unlike there, the parent gets a turn in between. The two
//! take turns over a socket, and only one of them runs at a time:
//!
//! 1. The child leaves the session, closes all that is not its own, and says that it is ready.
//! 2. The parent does what it has to, and sends the child's mark. If it dies, the child exits.
//! 3. The child execs, which closes the socket, or says why it could not and exits.
//!
//! Other threads of the parent run on. So all that the child needs is made beforehand, and it
//! neither allocates, locks nor panics.

#![expect(unsafe_code, reason = "the standard library cannot pause a child before its exec")]

use std::{
    ffi::{CString, c_char, c_int, c_void},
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
use rustix::{io::Errno, process as sys, stdio};

use super::{account::Credentials, census, child::Child, myself, process, signals};
use crate::model::ProcessId;

/// In words. The C library also puts a copy of the arguments there, to run a script with no `#!`.
const STACK: usize = 8 << 10;

/// All that the child is to be.
pub(super) struct Image {
    /// Where the program may be, each with a slash in it.
    pub paths: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    pub dir: CString,
    /// Input, output and errors.
    pub streams: [OwnedFd; 3],
    pub user: Option<Credentials>,
    pub file_limit: Option<u64>,
}

/// What could not be done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Enter,
    Become,
    Run,
}

const STAGES: [Stage; 3] = [Stage::Enter, Stage::Become, Stage::Run];

struct Kit<'a> {
    image: &'a Image,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    socket: RawFd,
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).chain([ptr::null()]).collect()
}

/// Returns once the program runs. It does not unless `admit` has named the launch among whose
/// processes it counts. `explain` puts the child's own failure into words.
pub(super) fn pass(
    image: &Image,
    admit: impl FnOnce(&ProcessId) -> io::Result<ProcessId>,
    explain: impl FnOnce(Stage, io::Error) -> String,
) -> io::Result<(Child, ProcessId)> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let (argv, env) = (pointers(&image.argv), pointers(&image.env));
    let kit = Kit { image, argv, env, socket: theirs.as_raw_fd() };
    let mut stack = Vec::<usize>::with_capacity(STACK + kit.argv.len());
    // No handler of the parent's may run in the child, or in this thread, whose `errno` it shares.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let unblock = || mask.thread_set_mask().unwrap_or_default();
    // SAFETY: `kit` and `stack` outlive the child's use of them: this returns only after the socket
    // has closed, which the kernel does after it has taken this memory away from the child, or
    // after the child has been reaped. A panic ends the process.
    let child = unsafe { clone(&kit, &mut stack) }.inspect_err(|_| unblock())?;
    drop(theirs);
    let released = (|| {
        ours.read_exact(&mut [0])?;
        let id = process::identify(child.id())?;
        ours.write_all(&census::mark_of(&admit(&id)?).to_ne_bytes())?;
        let mut complaint = Vec::new();
        ours.read_to_end(&mut complaint)?;
        let [stage, errno] = complaint[..] else { return Ok(id) };
        let error = io::Error::from_raw_os_error(errno.into());
        Err(io::Error::other(explain(STAGES[usize::from(stage)], error)))
    })();
    unblock();
    match released {
        Ok(id) => Ok((child, id)),
        Err(error) => {
            child.kill();
            let _ = child.wait();
            Err(error)
        }
    }
}

/// # Safety
/// Both have to stay as they are until the child has exec'd or ended.
unsafe fn clone(kit: &Kit, stack: &mut Vec<usize>) -> io::Result<Child> {
    extern "C" fn enter(kit: *mut c_void) -> c_int {
        // SAFETY: it is the pointer that was given to `clone`.
        unsafe { &*kit.cast::<Kit>() }.wait_and_exec();
        libc::EXIT_FAILURE
    }
    // Another user's process gets a copy of the memory, and never the memory itself.
    let flags = libc::SIGCHLD | if kit.image.user.is_none() { libc::CLONE_VM } else { 0 };
    let top = stack.spare_capacity_mut().as_mut_ptr_range().end.map_addr(|end| end & !15);
    // SAFETY: the stack is aligned and unused, and the caller vouches for the rest.
    let pid =
        unsafe { libc::clone(enter, top.cast(), flags, ptr::from_ref(kit).cast_mut().cast()) };
    u32::try_from(pid).map(Child::with_id).map_err(|_| io::Error::last_os_error())
}

impl Kit<'_> {
    /// The child's whole life. It returns only where the program does not run.
    fn wait_and_exec(&self) -> Option<usize> {
        let [input, output, errors] = &self.image.streams;
        stdio::dup2_stdin(input).and(stdio::dup2_stdout(output)).ok()?;
        stdio::dup2_stderr(errors).ok()?;
        // SAFETY: the child has its own table of descriptors, and uses no other from here on.
        let socket = unsafe {
            close_fds::close_open_fds(3, &[self.socket]);
            BorrowedFd::borrow_raw(self.socket)
        };
        myself::detach();
        let mut mark = [0; 8];
        rustix::io::write(socket, &[0]).ok()?;
        rustix::io::read(socket, &mut mark).ok().filter(|&length| length == size_of::<u64>())?;
        census::mark_self(u64::from_ne_bytes(mark));
        let (stage, errno) = self.exec();
        let errno = u8::try_from(errno.raw_os_error()).unwrap_or(u8::MAX);
        rustix::io::write(socket, &[stage as u8, errno]).ok()
    }

    fn exec(&self) -> (Stage, Errno) {
        let Image { paths, dir, user, file_limit, .. } = self.image;
        if file_limit.is_some() {
            myself::set_file_limit(*file_limit);
        }
        if let Err(errno) = sys::chdir(dir.as_c_str()) {
            return (Stage::Enter, errno);
        }
        if let Some(Err(errno)) = user.as_ref().map(Credentials::assume) {
            return (Stage::Become, errno);
        }
        signals::reset_all();
        let mut found = Errno::NOENT;
        for path in paths {
            // SAFETY: both lists end with a null pointer. With a slash in the path, it looks for
            // nothing and allocates nothing.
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
