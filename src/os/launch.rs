//! Starting a process that outlives its parent, and that cannot run before it has been recorded.
//!
//! The child starts as this binary, in [`gate`], and waits for its order on a socket. The parent
//! records the child's identity and only then sends the order, upon which the child becomes the
//! real program under the same pid. If the parent dies first, the socket closes and the child exits.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    ffi::OsStr,
    fs::File,
    io::{self, Read, Write},
    net::Shutdown,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{fs::FileExt, net::UnixStream, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, ExitCode, ExitStatus, Stdio},
};

use serde::{Deserialize, Serialize};

use super::{account::Account, census, files, process, signals};
use crate::model::{ProcessId, text::root_cause};

/// The first argument by which this binary knows that it is to be a gate.
pub const GATE: &str = "launch-gate";

/// This very binary, even after its file has been replaced.
pub const SELF: &str = "/proc/self/exe";

/// All that a launched program takes from the environment of whoever happened to launch it.
const INHERITED: [&str; 8] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ", "TMPDIR"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    /// Relative to the folder in which it is launched.
    pub dir: PathBuf,
    pub env: BTreeMap<String, String>,
    /// As [`Account::find`] takes it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The launch among whose processes it counts, and with which it ends. Else it is its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part_of: Option<ProcessId>,
}

impl Program {
    /// In the folder in which it is launched, and with nothing added.
    pub fn new(argv: Vec<String>) -> Self {
        Self { argv, dir: ".".into(), env: BTreeMap::new(), user: None, part_of: None }
    }

    /// This binary, with a subcommand.
    pub fn trueup(arguments: &[&str]) -> Self {
        Self::new([SELF].iter().chain(arguments).map(|&word| word.to_owned()).collect())
    }

    /// Another program in this one's folder, with its variables and as its user, for a terminal.
    pub fn beside(&self, folder: &Path, name: &OsStr) -> Result<Command, String> {
        let mut command = Command::new(name);
        let kept = INHERITED.iter().chain(&["TERM", "COLORTERM", "SHELL"]);
        command.env_clear().envs(kept.filter_map(|name| Some((name, std::env::var_os(name)?))));
        if let Some(user) = &self.user {
            Account::find(user)?.apply_to(&mut command);
        }
        command.envs(&self.env).current_dir(folder.join(&self.dir));
        Ok(command)
    }

    /// Turns this process into the program, and returns only to say why it could not.
    fn become_it(&self, input: Option<&str>) -> Result<Infallible, String> {
        let name = self.argv.first().map_or("", String::as_str);
        let failed = |error: io::Error| format!("cannot run {name}: {}", root_cause(&error));
        std::env::set_current_dir(&self.dir).map_err(|error| {
            format!("cannot enter {}: {}", self.dir.display(), root_cause(&error))
        })?;
        let mut command = Command::new(name);
        if name == SELF {
            command.arg0("trueup");
        }
        if let Some(input) = input {
            command.stdin(in_memory(input).map_err(failed)?);
        } else {
            let inherited =
                INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
            command.stdin(Stdio::null()).env_clear().envs(inherited);
        }
        if let Some(user) = &self.user {
            let account = Account::find(user)?;
            command.envs(account.variables());
            (account.assume())
                .map_err(|error| format!("cannot become `{user}`: {}", root_cause(&error)))?;
        }
        Err(failed(command.args(self.argv.iter().skip(1)).envs(&self.env).exec()))
    }
}

#[derive(Serialize, Deserialize)]
struct Order {
    program: Program,
    input: Option<String>,
    file_limit: Option<u64>,
}

pub struct Streams {
    /// All of its standard input. A program that is given one works for whoever starts it, and
    /// also gets the whole of their environment.
    pub input: Option<String>,
    pub stdout: Stdio,
    pub stderr: Stdio,
}

/// Starts `program` in a session of its own, with its output appended to `log`.
/// It runs only after `record` has succeeded. This blocks for a few milliseconds.
pub fn start(
    program: &Program,
    folder: &Path,
    log: &Path,
    record: impl FnOnce(&ProcessId) -> io::Result<()>,
) -> io::Result<(Child, ProcessId)> {
    let log = files::open_log(log)?;
    let streams = Streams { input: None, stdout: log.try_clone()?.into(), stderr: log.into() };
    start_with(program, folder, streams, record)
}

pub fn start_with(
    program: &Program,
    folder: &Path,
    Streams { input, stdout, stderr }: Streams,
    record: impl FnOnce(&ProcessId) -> io::Result<()>,
) -> io::Result<(Child, ProcessId)> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let mut child = Command::new(SELF)
        .arg0("trueup")
        .arg(GATE)
        .current_dir(folder)
        .stdin(OwnedFd::from(theirs))
        .stdout(stdout)
        .stderr(stderr)
        .spawn()?;
    let released = (|| {
        let id = process::identify(child.id())?;
        record(&id)?;
        let order =
            Order { program: program.clone(), input, file_limit: process::first_file_limit() };
        ours.write_all(&serde_json::to_vec(&order)?)?;
        ours.shutdown(Shutdown::Write)?;
        // The gate's end closes on exec, so silence means that the program runs.
        let mut complaint = String::new();
        ours.read_to_string(&mut complaint)?;
        if complaint.is_empty() { Ok(id) } else { Err(io::Error::other(complaint)) }
    })();
    match released {
        Ok(id) => Ok((child, id)),
        Err(error) => {
            let _ = child.kill();
            let _ = child.wait();
            Err(error)
        }
    }
}

/// A launched child that takes its whole group with it when it is given up.
pub struct Owned(Option<Child>);

impl Owned {
    pub fn new(child: Child) -> Self {
        Self(Some(child))
    }

    /// Kills what is left of its group, and says how it ended.
    pub fn finish(&mut self) -> io::Result<ExitStatus> {
        let mut child = self.0.take().ok_or(io::ErrorKind::NotFound)?;
        process::kill_group_of_child(child.id());
        child.wait()
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        if let Some(mut child) = self.0.take() {
            process::kill_group_of_child(child.id());
            // One that hangs in the kernel must not hold up whoever gave up on it.
            let _ = std::thread::Builder::new().spawn(move || child.wait());
        }
    }
}

/// The child's side of [`start`]. Returns only where the program did not start.
pub fn gate() -> ExitCode {
    let Ok(mut parent) = io::stdin().as_fd().try_clone_to_owned().map(File::from) else {
        return ExitCode::FAILURE;
    };
    let mut order = Vec::new();
    let _ = parent.read_to_end(&mut order);
    let Ok(Order { program, input, file_limit }) = serde_json::from_slice(&order) else {
        return ExitCode::FAILURE;
    };
    detach();
    let _ = census::mark_self(program.part_of.clone());
    signals::reset_all();
    close_fds::set_fds_cloexec(3, &[]);
    if file_limit.is_some() {
        process::set_file_limit(file_limit);
    }
    let Err(complaint) = program.become_it(input.as_deref());
    let _ = parent.write_all(complaint.as_bytes());
    ExitCode::FAILURE
}

/// Unlike a pipe, it is whole whenever the parent dies, and it touches no disk.
fn in_memory(content: &str) -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create("input", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all_at(content.as_bytes(), 0)?;
    Ok(file)
}

/// Leaves the terminal's session, so that neither Ctrl-C nor a hang-up reaches this process.
pub fn detach() {
    let _ = rustix::process::setsid();
}
