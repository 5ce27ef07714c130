//! The `run` command. It execs the given command, which inherits the terminal and signals and sets
//! the exit code.

use std::{ffi::OsString, io::ErrorKind, os::unix::process::CommandExt};

use super::{exit::Exit, options::Options, output};
use crate::{
    model::text::root_cause,
    ops::{self, Result},
    render::Severity,
};

pub async fn run(options: &Options, name: &str, argv: &[OsString]) -> Result<Exit> {
    let mut command = ops::one_off(&options.stack().await?, name, argv).await?;
    let error = command.exec();
    let program = command.get_program().to_string_lossy();
    output::stderr_line(
        Severity::Bad,
        &format!("error: cannot run {program}: {}", root_cause(&error)),
    );
    Ok(if error.kind() == ErrorKind::NotFound { Exit::NotFound } else { Exit::NotRunnable })
}
