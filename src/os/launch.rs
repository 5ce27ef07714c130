//! Starts a process that outlives its parent, and that cannot run before it has been recorded.

use std::{
    collections::BTreeMap,
    ffi::{CString, OsStr, OsString},
    fs::File,
    io,
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, fs::FileExt},
    },
    path::{Path, PathBuf},
    process::Command,
};

use serde::{Deserialize, Serialize};

use super::{
    ENVIRONMENT_VARIABLE, Folder,
    account::Account,
    child::Child,
    current_process,
    limits::ResourceLimits,
    log_file, pipe,
    spawn::{self, Image, Stage},
};
use crate::model::{
    ProcessId,
    text::{root_cause, size},
};

/// The running binary, even after its file has been replaced.
pub const SELF: &str = "/proc/self/exe";

const NULL: &str = "/dev/null";
/// The search path for a program that has no `PATH`.
const DEFAULT_PATH: &str = "/bin:/usr/bin";

/// The only variables that a launched program inherits from the process that launches it.
pub const INHERITED: [&str; 8] =
    ["PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "TZ", "TMPDIR"];

/// Unless this is set, Python buffers several KiB of what it prints to a pipe.
pub const UNBUFFERED: (&str, &str) = ("PYTHONUNBUFFERED", "1");

/// Linux's limit on the length of one argument or variable, including its NUL.
const MAX_ARG_BYTES: usize = 128 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<String>,
    /// The working directory, relative to the folder in which the program is launched.
    pub dir: PathBuf,
    pub env: BTreeMap<String, String>,
    /// The user to run as, in the form that [`Account::find`] takes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// The launch that this process belongs to and is stopped with. `None` makes it a launch of its
    /// own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part_of: Option<ProcessId>,
    /// A start sets only `open_files`. The rest needs an [`Enforcer`](super::limits::Enforcer).
    #[serde(default, skip_serializing_if = "ResourceLimits::is_unset")]
    pub limits: ResourceLimits,
    /// Whether it keeps the capability to listen on ports below 1024, if its parent has that. Others
    /// lose it, because their user could not inspect or debug them otherwise.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub may_use_low_ports: bool,
}

impl Program {
    /// Creates a program that runs in the launch folder, with no extra variables.
    pub fn new(argv: Vec<String>) -> Self {
        let (env, user, part_of, limits) = Default::default();
        Self { argv, dir: ".".into(), env, user, part_of, limits, may_use_low_ports: false }
    }

    /// Creates a program that runs this binary with a subcommand.
    pub fn trueup(arguments: &[&str]) -> Self {
        Self::new([SELF].iter().chain(arguments).map(|&word| word.to_owned()).collect())
    }

    /// Builds an interactive command that runs `name` with this program's folder, variables and
    /// user.
    pub fn beside(&self, folder: &Folder, name: &OsStr) -> Result<Command, String> {
        let mut command = Command::new(name);
        let kept = INHERITED.iter().chain(&["TERM", "COLORTERM", "SHELL"]);
        command.env_clear().envs(kept.filter_map(|name| Some((name, std::env::var_os(name)?))));
        command.envs(folder.environment().map(|name| (ENVIRONMENT_VARIABLE, name)));
        if let Some(user) = &self.user {
            Account::find(user)?.apply_to(&mut command);
        }
        command.envs(&self.env).current_dir(folder.root().join(&self.dir));
        Ok(command)
    }

    /// Like [`Self::beside`], for the program itself.
    pub fn interactive(&self, folder: &Folder) -> Result<Command, String> {
        let mut command = self.beside(folder, self.name().as_ref())?;
        command.args(self.argv.iter().skip(1));
        Ok(command)
    }

    /// Returns the value that the program would inherit for a variable that is not in `env`.
    pub fn inherited(&self, name: &str) -> Option<String> {
        let account = self.user.as_ref().and_then(|user| Account::find(user).ok());
        let own = account.iter().flat_map(Account::variables).find(|(own, _)| *own == name);
        let callers = || std::env::var(name).ok().filter(|_| INHERITED.contains(&name));
        own.map(|(_, value)| value).or_else(callers)
    }

    /// Returns an explanation if Linux would refuse to start the program with "Argument list too
    /// long".
    pub fn check_size(&self) -> Result<(), String> {
        let words = self.argv.iter().map(|word| (None, word.len() + 1));
        let variables = self.env.iter().map(|(name, it)| (Some(name), name.len() + it.len() + 2));
        let mut total = 0;
        for (name, length) in words.chain(variables) {
            if length > MAX_ARG_BYTES {
                let (what, length) = (name.map_or("command", String::as_str), size(length as u64));
                let whole = if name.is_some() { "environment" } else { "command" };
                return Err(format!(
                    "the {whole} is too large: {what:.100} takes {length}, and Linux allows 128 KiB for one value"
                ));
            }
            total += (length + size_of::<usize>()) as u64;
        }
        // A quarter of the stack limit, within these bounds. See execve(2).
        let stack = rustix::process::getrlimit(rustix::process::Resource::Stack).current;
        let most = (stack.unwrap_or(u64::MAX) / 4).clamp(128 << 10, 6 << 20);
        if total > most {
            let [total, most] = [total, most].map(size);
            return Err(format!(
                "the environment is too large: it takes {total} with the command, and this machine allows {most}"
            ));
        }
        Ok(())
    }

    fn name(&self) -> &str {
        self.argv.first().map_or("", String::as_str)
    }

    fn image(&self, folder: &Folder, streams: Streams) -> io::Result<Image> {
        let Streams { input, stdout, stderr } = streams;
        self.limits.check_open_files().map_err(io::Error::other)?;
        let is_passed_on = |(name, _): &(OsString, OsString)| {
            matches!(input, Input::Text(_)) || INHERITED.iter().any(|inherited| name == inherited)
        };
        let mut env: BTreeMap<_, _> = std::env::vars_os().filter(is_passed_on).collect();
        env.entry(UNBUFFERED.0.into()).or_insert(UNBUFFERED.1.into());
        // A program that calls trueup must reach its own environment.
        env.remove(OsStr::new(ENVIRONMENT_VARIABLE));
        env.extend(folder.environment().map(|name| (ENVIRONMENT_VARIABLE.into(), name.into())));
        let mut user = None;
        if let Some(name) = &self.user {
            let account = Account::find(name).map_err(io::Error::other)?;
            env.extend(account.variables().map(|(name, value)| (name.into(), value.into())));
            let refused = |error| io::Error::other(self.explain(Stage::Become, &error));
            user = account.credentials(&stdout).map_err(refused)?;
        }
        env.extend(self.env.iter().map(|(name, value)| (name.into(), value.into())));
        let text = |parts: &[&[u8]]| {
            CString::new(parts.concat())
                .map_err(|error| io::Error::other(self.explain(Stage::Run, &error.into())))
        };
        let name = self.name();
        let search = env.get(OsStr::new("PATH")).map_or(DEFAULT_PATH.as_ref(), OsString::as_os_str);
        let paths: Vec<PathBuf> = if name.is_empty() || name.contains('/') {
            vec![name.into()]
        } else {
            let in_folder = |it: PathBuf| if it == *"" { Path::new(".") } else { &it }.join(name);
            std::env::split_paths(search).map(in_folder).collect()
        };
        let path = |path: &PathBuf| text(&[path.as_os_str().as_bytes()]);
        let shown = [if name == SELF { "trueup" } else { name }];
        let argv = shown.into_iter().chain(self.argv.iter().skip(1).map(String::as_str));
        let env = env.iter().map(|(name, value)| text(&[name.as_bytes(), b"=", value.as_bytes()]));
        let stdin = match input {
            Input::Empty => File::open(NULL),
            Input::Endless => pipe::endless(),
            Input::Text(text) => in_memory(&text),
        }?;
        Ok(Image {
            paths: paths.iter().map(path).collect::<Result<_, _>>()?,
            argv: argv.map(|word| text(&[word.as_bytes()])).collect::<Result<_, _>>()?,
            env: env.collect::<Result<_, _>>()?,
            dir: path(&folder.root().join(&self.dir))?,
            streams: [stdin.into(), stdout, stderr],
            user,
            file_limit: current_process::first_file_limit(),
            open_files: self.limits.open_files,
            may_use_low_ports: self.may_use_low_ports,
        })
    }

    fn explain(&self, stage: Stage, error: &io::Error) -> String {
        let what = match stage {
            Stage::Enter => format!("enter {}", self.dir.display()),
            Stage::Become => {
                format!("switch to user `{}`", self.user.as_deref().unwrap_or_default())
            }
            Stage::Limit => {
                format!("set open_files to {}", self.limits.open_files.unwrap_or_default())
            }
            Stage::Run => format!("run {}", self.name()),
        };
        format!("cannot {what}: {}", root_cause(error))
    }
}

/// A program's standard input.
pub enum Input {
    Empty,
    /// Never reaches end of file. Used for services, because tools in watch mode quit when their
    /// input ends.
    Endless,
    /// The given text. Such a program runs on behalf of its caller, so it also inherits the
    /// caller's whole environment.
    Text(String),
}

pub struct Streams {
    pub input: Input,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
}

impl Streams {
    /// Returns streams with no input, and with stdout and stderr both going to `file`.
    pub fn into_file(file: File) -> io::Result<Self> {
        Ok(Self { input: Input::Empty, stdout: file.try_clone()?.into(), stderr: file.into() })
    }

    pub fn silent() -> io::Result<Self> {
        Self::into_file(File::options().write(true).open(NULL)?)
    }
}

/// Starts `program` in a session of its own, with its output appended to `log`.
/// It runs only after `record` has succeeded. This blocks for about a millisecond.
pub fn start(
    program: &Program,
    folder: &Folder,
    log: &Path,
    record: impl FnOnce(&ProcessId) -> io::Result<()>,
) -> io::Result<(Child, ProcessId)> {
    start_with(program, folder, Streams::into_file(log_file::open(log)?)?, record)
}

pub fn start_with(
    program: &Program,
    folder: &Folder,
    streams: Streams,
    record: impl FnOnce(&ProcessId) -> io::Result<()>,
) -> io::Result<(Child, ProcessId)> {
    let admit =
        |id: &ProcessId| record(id).map(|()| program.part_of.as_ref().unwrap_or(id).clone());
    spawn::spawn(&program.image(folder, streams)?, admit, |stage, it| program.explain(stage, &it))
}

/// Returns an in-memory file with this content. Unlike a pipe, it is complete even if the parent
/// dies, and it touches no disk.
fn in_memory(content: &str) -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create("input", rustix::fs::MemfdFlags::CLOEXEC)?);
    file.write_all_at(content.as_bytes(), 0)?;
    Ok(file)
}
