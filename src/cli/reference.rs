//! The `completions`, `man` and `schema` commands, generated from the argument and kind
//! definitions.

use std::io::{self, Write};

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::{
    Man,
    roff::{Inline, Roff, bold, roman},
};

use super::{
    args::{Cli, EXIT_CODES},
    examples,
};
use crate::{kinds::Kinds, manifest, os::Folder};

/// Returns all visible subcommands of the command at `path`, recursively, each with its path.
pub fn all_subcommands(command: &Command, path: &str) -> Vec<(String, Command)> {
    let with_subcommands = |below: &Command| {
        let path = examples::subcommand_path(path, below);
        [vec![(path.clone(), below.clone())], all_subcommands(below, &path)].concat()
    };
    shown(command).flat_map(with_subcommands).collect()
}

fn shown(command: &Command) -> impl Iterator<Item = &Command> {
    command.get_subcommands().filter(|below| !below.is_hide_set())
}

pub fn completions(shell: Shell) -> String {
    // Rebuild the command without hidden subcommands, which the generators would otherwise offer.
    let whole = Cli::command();
    let mut offered = (Command::new("trueup").version(env!("CARGO_PKG_VERSION")))
        .args(whole.get_arguments())
        .subcommands(shown(&whole));
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut offered, "trueup", &mut script);
    String::from_utf8_lossy(&script).into_owned()
}

pub fn schema(folder: &Folder) -> String {
    format!("{:#}\n", manifest::json_schema(&Kinds::new(folder)))
}

/// Renders a single man page with a section for each command.
pub fn man() -> io::Result<String> {
    let (whole, mut page) = (Cli::command(), Vec::new());
    let top = Man::new(whole.clone()).title("TRUEUP");
    top.render_title(&mut page)?;
    top.render_name_section(&mut page)?;
    Roff::new().control("SH", ["SYNOPSIS"]).text([usage(whole.clone())]).to_writer(&mut page)?;
    top.render_description_section(&mut page)?;
    top.render_options_section(&mut page)?;
    verbatim(&mut page, Some("EXAMPLES"), examples::of(""))?;
    Roff::new().control("SH", ["COMMANDS"]).to_writer(&mut page)?;
    for (path, command) in all_subcommands(&whole, "") {
        let name = format!("trueup {path}");
        let command = command.bin_name(&name).disable_help_flag(true);
        Roff::new().control("SS", [&*name]).text([usage(command.clone())]).to_writer(&mut page)?;
        let part = Man::new(command);
        let mut sections = Vec::new();
        part.render_description_section(&mut sections)?;
        part.render_options_section(&mut sections)?;
        for line in String::from_utf8_lossy(&sections).lines() {
            writeln!(page, "{}", if line.starts_with(".SH") { ".PP" } else { line })?;
        }
        let lines = examples::of(&path).into_iter().map(|line| format!("$ {line}"));
        verbatim(&mut page, None, lines.collect())?;
    }
    let codes = EXIT_CODES.lines().skip(1).map(|line| line.trim_start().to_owned());
    verbatim(&mut page, Some("EXIT STATUS"), codes.collect())?;
    Ok(String::from_utf8_lossy(&page).into_owned())
}

/// Returns the usage line. The synopsis from `clap_mangen` is not used because it omits the flags'
/// values.
fn usage(mut command: Command) -> Inline {
    bold(command.render_usage().to_string().trim_start_matches("Usage: "))
}

fn verbatim(page: &mut Vec<u8>, heading: Option<&str>, lines: Vec<String>) -> io::Result<()> {
    let mut roff = Roff::new();
    roff.control(if heading.is_some() { "SH" } else { "PP" }, heading).control("nf", []);
    for line in lines {
        roff.text([roman(line)]);
    }
    roff.control("fi", []).to_writer(page)
}
