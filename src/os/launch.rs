//! Starting a process that outlives its parent, and that cannot run before it has been recorded.
//!
//! The child starts as this binary, in [`gate`], and waits for its order on a socket. The parent
//! records the child's identity and only then sends the order, upon which the child becomes the
//! real program under the same pid. If the parent dies first, the socket closes and the child exits.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{self, Read, Write},
    net::Shutdown,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::{Child, Command, ExitCode, Stdio},
};

use serde::{Deserialize, Serialize};

use super::{files, process};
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
}

impl Program {
    /// This binary, with a subcommand.
    pub fn trueup(arguments: &[&str]) -> Self {
        let argv = [SELF].iter().chain(arguments).map(|&word| word.to_owned()).collect();
        Self { argv, dir: ".".into(), env: BTreeMap::new() }
    }

    /// The command that runs it, once its folder has been entered.
    pub fn command(&self) -> Command {
        let program = self.argv.first().map_or("", String::as_str);
        let mut command = Command::new(program);
        if program == SELF {
            command.arg0("trueup");
        }
        let inherited = INHERITED.iter().filter_map(|name| Some((name, std::env::var_os(name)?)));
        command.args(self.argv.iter().skip(1)).env_clear().envs(inherited).envs(&self.env);
        command.stdin(Stdio::null());
        command
    }
}

#[derive(Serialize, Deserialize)]
struct Order {
    program: Program,
    file_limit: Option<u64>,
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
    let (mut ours, theirs) = UnixStream::pair()?;
    let mut child = Command::new(SELF)
        .arg0("trueup")
        .arg(GATE)
        .current_dir(folder)
        .stdin(OwnedFd::from(theirs))
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()?;
    let released = (|| {
        let id = process::identify(child.id())?;
        record(&id)?;
        let order = Order { program: program.clone(), file_limit: process::first_file_limit() };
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

/// The child's side of [`start`]. Returns only where the program did not start.
pub fn gate() -> ExitCode {
    let Ok(mut parent) = io::stdin().as_fd().try_clone_to_owned().map(File::from) else {
        return ExitCode::FAILURE;
    };
    let mut order = Vec::new();
    let _ = parent.read_to_end(&mut order);
    let Ok(Order { program, file_limit }) = serde_json::from_slice(&order) else {
        return ExitCode::FAILURE;
    };
    detach();
    close_fds::set_fds_cloexec(3, &[]);
    if file_limit.is_some() {
        process::set_file_limit(file_limit);
    }
    let complaint = if let Err(error) = std::env::set_current_dir(&program.dir) {
        format!("cannot enter {}: {}", program.dir.display(), root_cause(&error))
    } else {
        let name = program.argv.first().map_or("", String::as_str);
        format!("cannot run {name}: {}", root_cause(&program.command().exec()))
    };
    let _ = parent.write_all(complaint.as_bytes());
    ExitCode::FAILURE
}

/// Leaves the terminal's session, so that neither Ctrl-C nor a hang-up reaches this process.
pub fn detach() {
    let _ = rustix::process::setsid();
}
