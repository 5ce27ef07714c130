//! The command line.

use std::{ffi::OsString, net::SocketAddr, path::PathBuf};

use clap::{ArgGroup, Args, Parser, Subcommand};
use serde_json::Value;

use super::{init::Init, logs::Logs};
use crate::{
    console::ThemeName,
    demo::Sample,
    model::{Address, Place, Revision, Span, place::HOST},
    ops::{Assignment, Count, Guard, HASH_PREFIX, Intent, Setting, state::output},
};

pub const EXIT_CODES: &str = "\
Exit codes:
  0  done
  1  a step, a read or a target failed
  2  bad input, or a question with no terminal and no --yes; nothing was changed
  3  conflict: the record is not what was expected; nothing was changed
  4  --check found differences, or something degraded
  5  an interrupted step needs a decision; see `trueup state resolve --help`
  6  the store's reply was lost: the write may have happened";

/// Declare what should run and exist, scale it from the keyboard, and watch it converge.
///
/// With no command, trueup opens the console on the stack in this folder.
#[derive(Parser)]
#[command(name = "trueup", version, after_help = EXIT_CODES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub options: Options,
    #[command(flatten)]
    pub console: Console,
}

#[derive(Args, Clone, Copy, Default, PartialEq)]
#[command(next_help_heading = "Options of the console")]
pub struct Console {
    /// Look, and change nothing
    #[arg(long)]
    pub read_only: bool,
    /// Its colours [default: the settings', or else neutral]
    #[arg(long, value_name = "NAME")]
    pub theme: Option<ThemeName>,
    /// Let the mouse select and scroll
    #[arg(long)]
    pub mouse: bool,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Options of every command")]
pub struct Options {
    /// The project's folder [default: the nearest with a trueup.toml, from here upwards]
    #[arg(short = 'C', value_name = "DIR", global = true)]
    pub folder: Option<PathBuf>,
    /// etcd://HOST:PORT,…/PREFIX, etcds:// for TLS, or `embedded` [default: the manifest's `store`]
    #[arg(long, value_name = "URL", global = true)]
    pub store: Option<String>,
    /// Print JSON: one document, or for operations one event per line
    #[arg(long, global = true)]
    pub json: bool,
    /// Answer yes to every question
    #[arg(short, long, global = true)]
    pub yes: bool,
    /// With --yes, also agree to deletes: of records that the manifest has lost, and of things that are made anew
    #[arg(long, global = true)]
    pub prune: bool,
    /// How many steps or reads run at once [default: 32, or 256 writes of the project's files]
    #[arg(long, value_name = "N", global = true, value_parser = clap::value_parser!(u16).range(1..=4096))]
    pub parallel: Option<u16>,
    /// The longest that one step, read or target may take, as 500ms or 2m
    #[arg(long, value_name = "DURATION", global = true, value_parser = timeout)]
    pub timeout: Option<Span>,
}

fn timeout(text: &str) -> Result<Span, String> {
    Some(text.parse::<Span>()?)
        .filter(|span| !span.0.is_zero())
        .ok_or_else(|| "it must be more than zero".to_owned())
}

#[derive(Args)]
pub struct Expectation {
    /// Exit 3 and change nothing unless the record is at this revision
    #[arg(long, value_name = "R")]
    if_revision: Option<u64>,
    /// Exit 3 and change nothing unless the record has this hash
    #[arg(long, value_name = "H")]
    if_hash: Option<String>,
}

impl From<Expectation> for Guard {
    fn from(expected: Expectation) -> Self {
        Self { revision: expected.if_revision.map(Revision), hash: expected.if_hash }
    }
}

#[derive(Args)]
pub struct Scope {
    /// Only these records, as service.web or just web [default: all]
    #[arg(value_name = "ADDRESS")]
    pub names: Vec<String>,
}

#[derive(Args)]
pub struct Wanted {
    #[command(flatten)]
    scope: Scope,
    /// Give a variable of [vars] a value, which is remembered
    #[arg(long = "var", value_name = "NAME=VALUE")]
    vars: Vec<Setting>,
    /// Drop the values that were set live; variables stay
    #[arg(long)]
    reset: bool,
}

impl From<Wanted> for Intent {
    fn from(Wanted { scope, vars, reset }: Wanted) -> Self {
        Self { names: scope.names, vars, reset }
    }
}

fn host(name: &str) -> Result<Place, String> {
    let address = Address::new(HOST, name.strip_prefix("host.").unwrap_or(name));
    Place::at(&address.map_err(|error| error.to_string())?)
        .ok_or_else(|| "it is no host".to_owned())
}

fn plan_hash(text: &str) -> Result<String, String> {
    let is_hash =
        (HASH_PREFIX..=64).contains(&text.len()) && text.bytes().all(|b| b.is_ascii_hexdigit());
    let wrong = || {
        format!(
            "give the hash that `trueup plan` has printed, or at least {HASH_PREFIX} digits of it"
        )
    };
    is_hash.then(|| text.to_owned()).ok_or_else(wrong)
}

#[derive(Subcommand)]
pub enum Command {
    /// Open the console on a real sample stack; quitting removes all of it
    Demo(Console),
    /// Write a first manifest, or convert a Procfile, a process-compose.yaml or a cluster
    Init(Init),
    /// Show what apply would do, and the values set live; write nothing
    Plan {
        #[command(flatten)]
        wanted: Wanted,
        /// Exit 4 if there is anything to do
        #[arg(long)]
        check: bool,
    },
    /// Store the manifest as records, then make them real; asks first
    Apply {
        #[command(flatten)]
        wanted: Wanted,
        /// Do not ask; exit 3 and change nothing unless the plan has this hash
        #[arg(long, value_name = "HASH", value_parser = plan_hash)]
        if_plan: Option<String>,
    },
    /// Show one record, or list all
    Get {
        /// As service.web, or just web
        address: Option<String>,
    },
    /// Change how many instances a service has
    Scale {
        /// A service
        name: String,
        /// N, +N or -N
        #[arg(allow_negative_numbers = true)]
        count: Count,
        #[command(flatten)]
        expected: Expectation,
    },
    /// Change some fields of a record; the others stay
    Set {
        /// As service.web, or just web
        address: String,
        /// Dotted names reach into tables, as env.MODE=prod
        #[arg(value_name = "FIELD=VALUE", required_unless_present = "unset")]
        assignments: Vec<Assignment>,
        /// Remove a field
        #[arg(long, value_name = "FIELD", value_parser = Assignment::unset)]
        unset: Vec<Assignment>,
        #[command(flatten)]
        expected: Expectation,
    },
    /// Start a stopped service, at the count that it had, or bring a host back
    Start {
        /// A service or a host
        name: String,
        #[command(flatten)]
        expected: Expectation,
    },
    /// Drain and stop the instances of a service, or those on a host; the record stays
    Stop {
        /// A service or a host
        name: String,
        #[command(flatten)]
        expected: Expectation,
    },
    /// Replace a service's instances as a rollout does, or one of them
    Restart {
        /// A service, or one instance as web[2]
        name: String,
        #[command(flatten)]
        expected: Expectation,
    },
    /// Run a command in the folder, with the variables and as the user of a service or a task
    Run {
        /// A service or a task
        name: String,
        /// It runs as it is, with no shell, and its exit code is trueup's
        #[arg(last = true, required = true, value_name = "COMMAND")]
        command: Vec<OsString>,
    },
    /// Remove one record and what it made; asks first
    Delete {
        /// As service.web, or just web
        address: String,
        #[command(flatten)]
        expected: Expectation,
    },
    /// Remove every record and what they made; asks first
    Destroy,
    /// Read the real things, and record what has drifted
    Refresh {
        #[command(flatten)]
        scope: Scope,
        /// Write nothing, and exit 4 if anything has drifted
        #[arg(long)]
        check: bool,
    },
    /// Read the real things, then make them match the records
    Reconcile {
        #[command(flatten)]
        scope: Scope,
        /// Write nothing, and exit 4 if there is anything to do
        #[arg(long)]
        check: bool,
    },
    /// Show variables, services, tasks, routes, steps in flight and values set live
    Status {
        /// Exit 4 if anything is degraded
        #[arg(long)]
        check: bool,
    },
    /// Show what instances and tasks have written, merged
    Logs(Logs),
    /// Show who changed what, when, and what came of it
    History {
        /// Only this record
        address: Option<String>,
        /// Show the newest N only [default: 30; with --json, all]
        #[arg(long, short = 'n', value_name = "N")]
        limit: Option<usize>,
    },
    /// Give a record an older spec as a new revision, or take back a whole deploy
    Rollback {
        /// A deleted one is brought back
        #[arg(required_unless_present = "operation")]
        address: Option<String>,
        /// Take back every record and variable of one operation: an id from `history`, or `last`
        #[arg(long, value_name = "ID", conflicts_with_all = ["address", "to", "if_revision", "if_hash"])]
        operation: Option<String>,
        /// A revision from `history` [default: the last spec before the present one]
        #[arg(long, value_name = "REVISION")]
        to: Option<u64>,
        #[command(flatten)]
        expected: Expectation,
    },
    /// Export, import, verify or correct the stored state
    #[command(subcommand)]
    State(StateCommand),
    /// Run the agent in the foreground; it stays when idle
    Agent {
        /// Run what the manifest places on [host.NAME]; the folder remembers it
        #[arg(long, value_name = "NAME", value_parser = host)]
        host: Option<Place>,
        /// Replace an agent that is running; no service notices
        #[arg(long)]
        take_over: bool,
        #[arg(long, hide = true)]
        until_idle: bool,
    },
    /// Print a systemd unit that keeps this folder's agent running
    Unit,
    /// Print the script by which a shell completes trueup's commands and flags
    Completions {
        /// The shell that is to read it
        shell: clap_complete::Shell,
    },
    /// Print the man page
    Man,
    /// Print a JSON Schema of the manifest, for editors
    Schema,
    #[command(hide = true)]
    Proxy {
        #[arg(long)]
        listen: SocketAddr,
        #[arg(long)]
        control: PathBuf,
    },
    #[command(hide = true, subcommand)]
    Sample(Sample),
    #[command(hide = true)]
    DemoKeeper,
    #[command(hide = true)]
    LogWriter,
}

impl Command {
    /// Whether what it prints is all that it is for.
    pub fn only_tells(&self) -> bool {
        matches!(
            self,
            Self::Plan { .. }
                | Self::Refresh { check: true, .. }
                | Self::Reconcile { check: true, .. }
                | Self::Get { .. }
                | Self::Status { .. }
                | Self::Logs(_)
                | Self::History { .. }
                | Self::State(
                    StateCommand::Export | StateCommand::Key | StateCommand::Verify { .. }
                )
                | Self::Unit
                | Self::Completions { .. }
                | Self::Man
                | Self::Schema
        )
    }
}

#[derive(Subcommand)]
pub enum StateCommand {
    /// Print the whole state as JSON; it holds no secret's value
    Export,
    /// Print the stack's key, which no export holds, as `TRUEUP_KEY` takes it
    Key,
    /// Replace the state with an export, after checking it and keeping a copy of the old one
    Import {
        /// An export, or `-` for standard input
        file: PathBuf,
    },
    /// List every fault of the state, or of an export; exit 1 if there is any
    Verify {
        /// An export [default: the store]
        file: Option<PathBuf>,
    },
    /// Say what became of an interrupted step, where no read can tell
    #[command(group(ArgGroup::new("finding").required(true).args(["exists", "absent"])))]
    Resolve {
        /// As `status` names it
        address: String,
        /// The real thing is there: adopt it, or take its update or delete again. Of a task: it is done
        #[arg(long)]
        exists: bool,
        /// The real thing is not there. Of a task: it has yet to run
        #[arg(long)]
        absent: bool,
        /// An output that its create would have given, as id=17
        #[arg(long = "output", value_name = "NAME=VALUE", value_parser = output, conflicts_with = "absent")]
        outputs: Vec<(String, Value)>,
    },
    /// Let go of a resource and its record, or of a host that is lost, and leave the real thing as it is
    Forget {
        /// A file, document, script, route, host or cluster
        address: String,
        /// Only of an old copy, whose delete keeps failing after a replacement
        #[arg(long)]
        old: bool,
    },
}
