//! Runs other programs: a shell with an instance's environment, one-off commands and user-defined
//! commands. Also suspends the console.

use std::{
    env,
    ffi::{OsStr, OsString},
    io::{self, Read},
    os::unix::process::CommandExt,
    process::{Command, ExitStatus, Stdio},
    sync::Arc,
    time::Duration,
};

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::{Context, cannot_run};
use crate::{
    console::{
        message::Message,
        state::{THEN_WAIT, UserCommand},
        terminal,
    },
    model::{Address, Span, text},
    ops::{self, Error, OneOff, Result, Stack},
    os::{self, child::Owned},
    render::Severity,
};

/// The timeout for a command whose output is shown in a dialog.
const TIMEOUT: Duration = Duration::from_mins(1);
const MAX_OUTPUT: u64 = 1 << 20;

impl UserCommand {
    fn command(&self, context: &Context) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", &self.script, &self.name]).args(&self.words);
        command.envs(self.variables.iter().cloned()).current_dir(context.folder().root());
        command.envs(context.folder().environment().map(|it| (os::ENVIRONMENT_VARIABLE, it)));
        command
    }
}

fn exit_notice(what: &str, status: ExitStatus) -> Message {
    if status.success() {
        Message::Notice(Severity::Good, format!("{what} finished"))
    } else {
        Message::Notice(Severity::Bad, format!("{what} failed ({status})"))
    }
}

pub async fn run_interactive(
    context: Arc<Context>,
    command: UserCommand,
) -> Result<Option<Message>> {
    os::blocking(move || {
        let status = context.run_on_terminal(&command.name, &mut command.command(&context), "")?;
        Ok(Some(exit_notice(&command.name, status)))
    })
    .await
}

/// Runs a command in the background and shows its output. Its whole process group is killed when it
/// is cancelled, it times out or the console closes.
pub async fn run_in_background(
    context: Arc<Context>,
    command: UserCommand,
    cancel: CancellationToken,
) -> Result<Option<Message>> {
    let start = || {
        let (output, input) = io::pipe()?;
        let mut process = command.command(&context);
        process.process_group(0).stdin(Stdio::null()).stdout(input.try_clone()?).stderr(input);
        let child = process.spawn()?;
        let process = os::process::Process::find(&os::process::identify(child.id())?)?;
        Ok((Owned::new(child), process, output))
    };
    let failed = |error| cannot_run(&command.name, &error);
    let (mut child, process, mut output) = start().map_err(failed)?;
    let reading = tokio::task::spawn_blocking(move || {
        let mut bytes = Vec::new();
        let _ = output.by_ref().take(MAX_OUTPUT).read_to_end(&mut bytes);
        let _ = io::copy(&mut output, &mut io::sink());
        bytes
    });
    let mut in_time = true;
    if let Some(process) = process {
        in_time = timeout(TIMEOUT, cancel.run_until_cancelled(process.ended())).await.is_ok();
    }
    let status = child.finish().map_err(failed)?;
    // A daemon started by the command may keep the pipe open.
    let bytes = timeout(Duration::from_secs(1), reading)
        .await
        .ok()
        .and_then(Result::ok)
        .unwrap_or_default();
    let shown = |line| (Severity::Plain, text::without_colours(line).replace('\t', "    "));
    let mut lines: Vec<_> = String::from_utf8_lossy(&bytes).lines().map(shown).collect();
    if !in_time {
        lines.push((Severity::Bad, format!("timed out after {} and was killed", Span(TIMEOUT))));
    } else if cancel.is_cancelled() {
        return Ok(Some(Message::Notice(
            Severity::Warning,
            format!("{} was cancelled", command.name),
        )));
    } else if lines.is_empty() {
        return Ok(Some(exit_notice(&command.name, status)));
    } else if !status.success() {
        lines.push((Severity::Bad, format!("the command failed ({status})")));
    }
    Ok(Some(Message::Show(command.name, lines)))
}

/// Builds a command that runs trueup itself on the console's stack.
fn trueup<T: AsRef<OsStr>>(stack: &Stack, arguments: impl IntoIterator<Item = T>) -> Command {
    let mut command = Command::new(os::launch::SELF);
    command.arg("-C").arg(stack.folder.link().unwrap_or(stack.folder.root())).args(arguments);
    command.env(os::ENVIRONMENT_VARIABLE, stack.folder.environment().unwrap_or_default());
    command.envs(stack.location.variables());
    command
}

pub async fn shell(context: Arc<Context>, instance: Address) -> Result<Option<Message>> {
    let stack = context.connection.stack().await?;
    let shell = env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into());
    let mut command = match ops::shell(&stack, &instance, &shell).await {
        Err(Error::Missing(_)) if stack.here.shared => trueup(
            &stack,
            ["run", instance.as_str(), "--", "/bin/sh", "-c", "exec \"${SHELL:-/bin/sh}\""],
        ),
        command => command?,
    };
    os::blocking(move || {
        let greeting = format!(
            "This shell has the folder and environment of {instance}. Type `exit` to return to the console.\n"
        );
        context.run_on_terminal(&shell.to_string_lossy(), &mut command, &greeting)?;
        Ok(None)
    })
    .await
}

pub async fn one_off(
    context: Arc<Context>,
    name: String,
    argv: Vec<String>,
) -> Result<Option<Message>> {
    let line = shell_words::join(&argv);
    let wrapper = ["/bin/sh", "-c", THEN_WAIT, "run"].map(OsString::from).into_iter();
    let argv: Vec<_> = wrapper.chain(argv.into_iter().map(OsString::from)).collect();
    let stack = context.connection.stack().await?;
    let mut command = match ops::one_off(&stack, &name, &argv).await? {
        OneOff::Here(command) => *command,
        OneOff::On(..) => {
            trueup(&stack, ["run", &name, "--"].map(OsString::from).iter().chain(&argv))
        }
    };
    os::blocking(move || {
        let greeting = format!("{name}$ {}\n", text::printable(&line));
        Ok(Some(exit_notice(&line, context.run_on_terminal(&line, &mut command, &greeting)?)))
    })
    .await
}

pub async fn suspend(context: Arc<Context>) -> Result<Option<Message>> {
    os::blocking(move || context.screen.suspend())
        .await
        .map_err(|error| terminal::failed(&error))?;
    Ok(None)
}
