//! Runs a file's `check` on its new content, before that replaces the old.

use std::{path::Path, time::Duration};

use tokio::time::timeout_at;

use super::disk::FileWrite;
use crate::{
    engine::Call,
    model::{
        Address, Span,
        quoting::{Composer, Syntax},
        text::{root_cause, shorten},
    },
    os::{self, Folder, files, launch::Program, run_command},
    runtime::command::{self, CommandLine},
};

pub const PLACEHOLDER: &str = "{path}";
/// The check ends this long before the step's deadline, so that the step is known to have failed.
const MARGIN: Duration = Duration::from_millis(100);
/// How many lines of the check's output an error quotes.
const QUOTED_LINES: usize = 3;

fn with_path(check: &CommandLine, path: &Path) -> Result<CommandLine, String> {
    let path = path.to_string_lossy();
    match check {
        CommandLine::Words(words) => {
            Ok(CommandLine::Words(words.iter().map(|it| it.replace(PLACEHOLDER, &path)).collect()))
        }
        CommandLine::Shell(text) => {
            let mut composer = Composer::new(Syntax::Shell);
            for (at, piece) in text.split(PLACEHOLDER).enumerate() {
                if at > 0 {
                    composer.value(&path).map_err(|why| format!("check: the path {why}"))?;
                }
                composer.literal(piece);
            }
            Ok(CommandLine::Shell(composer.text))
        }
    }
}

pub async fn run(
    folder: &Folder,
    address: &Address,
    write: &FileWrite,
    call: &Call<'_>,
) -> Result<(), String> {
    let Some(check) = &write.file.check else { return Ok(()) };
    let copy = write.clone();
    let trial = os::blocking(move || copy.write_trial()).await?;
    let ran = async {
        let mut program = Program::new(with_path(check, &trial)?.argv());
        command::hide_secrets(&mut program, &call.mask);
        let running = run_command::run_command(folder, address, program, String::new(), None);
        let ended = timeout_at(call.deadline - MARGIN, running).await;
        let ended =
            ended.map_err(|_| format!("the check did not finish within {}", Span(call.limit)))?;
        ended.map_err(|error| format!("cannot run the check: {}", root_cause(&error)))
    };
    let ran = ran.await;
    let _ = files::remove_if_there(&trial);
    let ran = ran.map_err(|why| format!("{why}; {} is unchanged", write.name))?;
    if ran.exit.code() == Some(0) {
        return Ok(());
    }
    let output = call
        .mask
        .text(&format!("{}\n{}", ran.output, ran.errors))
        .replace(&*trial.to_string_lossy(), &write.name);
    let lines: Vec<_> = output
        .lines()
        .map(str::trim)
        .filter(|it| !it.is_empty())
        .map(|it| shorten(&call.mask.line(it), 160))
        .collect();
    let said = lines[lines.len().saturating_sub(QUOTED_LINES)..].join(" / ");
    let colon = if said.is_empty() { "" } else { ": " };
    Err(format!("{} is unchanged, because its check {}{colon}{said}", write.name, ran.exit))
}
