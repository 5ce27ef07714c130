//! The `secret` commands.

use std::io::{IsTerminal, Read, stdin};

use serde_json::json;

use super::{exit::Exit, options::Options, output};
use crate::{
    model::text,
    ops::{Error, Result, secret},
    render::Severity,
};

#[derive(clap::Subcommand)]
pub enum SecretCommand {
    /// Add or change a secret; its value comes from standard input or a prompt
    Set {
        /// The name, as in ${{ secret.NAME }}
        name: String,
    },
    /// List the secrets' names and where each comes from, without their values
    List,
    /// Remove a secret from the encrypted file
    Remove {
        /// The secret's name
        name: String,
    },
    /// Print this machine's public key, for `recipients`; makes a key if there is none
    Key,
    /// Encrypt the file again, after a change of `recipients`
    Rekey,
}

pub async fn dispatch(command: SecretCommand, options: &Options) -> Result<Exit> {
    let folder = &options.source()?.folder;
    let prefix = output::environment_prefix();
    let (edited, what) = match command {
        SecretCommand::List => {
            let all = secret::list(folder).await?;
            if options.json {
                output::json(&all);
            } else {
                let rows = all.into_iter().map(|it| (Severity::Plain, vec![it.name, it.source]));
                output::table(&["SECRET", "FROM"], rows.collect());
            }
            return Ok(Exit::Done);
        }
        SecretCommand::Key => {
            let (key, warning) = secret::key(folder)?;
            warn(warning.as_slice());
            if options.json {
                output::json(&json!({ "key": key }));
            } else {
                output::page(&(key + "\n"));
            }
            return Ok(Exit::Done);
        }
        SecretCommand::Set { name } => {
            let value = || value(&format!("{prefix}Value of {name}: "));
            (secret::set(folder, &name, value)?, format!("set {name} in"))
        }
        SecretCommand::Remove { name } => {
            (secret::remove(folder, &name)?, format!("removed {name} from"))
        }
        SecretCommand::Rekey => (secret::rekey(folder)?, "wrote".to_owned()),
    };
    let secret::Edited { file, recipients, warnings } = edited;
    warn(&warnings);
    if options.json {
        output::json(&json!({ "file": file, "recipients": recipients, "warnings": warnings }));
    } else {
        let (keys, program) = (text::counted(recipients, "key"), output::program());
        output::line(
            Severity::Plain,
            &format!("{prefix}{what} {file}, for {keys}; `{program} apply` deploys it"),
        );
    }
    Ok(Exit::Done)
}

fn warn(warnings: &[String]) {
    for warning in warnings {
        output::message(Severity::Warning, &format!("warning: {warning}"));
    }
}

/// Reads a value. The line end that `echo` adds is no part of it.
fn value(prompt: &str) -> Result<String> {
    let read = if stdin().is_terminal() {
        rpassword::prompt_password(prompt)
    } else {
        let mut value = String::new();
        stdin().take(secret::LARGEST).read_to_string(&mut value).map(|_| value)
    };
    let value = read.map_err(|error| {
        Error::Invalid(format!("cannot read the value: {}", text::root_cause(&error)))
    })?;
    let line = value.strip_suffix('\n').map(|it| it.strip_suffix('\r').unwrap_or(it));
    // A text of several lines, such as a private key, keeps its last line end.
    Ok(line.filter(|it| !it.contains('\n')).unwrap_or(&value).to_owned())
}
