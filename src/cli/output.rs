//! All command output goes through here. It has no colour when piped and never contains raw control
//! characters.

use std::{
    fmt::Write as _,
    io::{self, IsTerminal, Write, stderr, stdout},
    sync::OnceLock,
};

use crossterm::style::Stylize;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::{
    model::text::{self, is_terminal_control, printable, root_cause},
    render::Severity,
};

pub const NO_RECORDS: &str = "There are no records here; run `trueup apply` to apply the manifest.";

/// The first error from writing standard output. A broken pipe does not count, because the reader
/// chose to stop.
static FAILURE: OnceLock<String> = OnceLock::new();

pub fn failure() -> Option<&'static String> {
    FAILURE.get()
}

/// Records a write error in `FAILURE`. Returns whether the write succeeded.
fn record_result(written: io::Result<()>) -> bool {
    let Err(error) = written else { return true };
    if error.kind() != io::ErrorKind::BrokenPipe {
        FAILURE.get_or_init(|| root_cause(&error));
    }
    false
}

fn write(mut stream: impl Write + IsTerminal, severity: Severity, text: &str) -> io::Result<()> {
    let text = printable(text);
    let coloured =
        stream.is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    match severity {
        Severity::Faint if coloured => writeln!(stream, "{}", text.dim()),
        Severity::Good if coloured => writeln!(stream, "{}", text.dark_green()),
        Severity::Busy if coloured => writeln!(stream, "{}", text.dark_cyan()),
        Severity::Warning if coloured => writeln!(stream, "{}", text.dark_yellow()),
        Severity::Bad if coloured => writeln!(stream, "{}", text.dark_red()),
        _ => writeln!(stream, "{text}"),
    }
}

/// Prints one line on standard output.
pub fn line(severity: Severity, text: &str) {
    try_line(severity, text);
}

/// Like [`line`], and returns whether the write succeeded.
pub fn try_line(severity: Severity, text: &str) -> bool {
    record_result(write(stdout().lock(), severity, text))
}

pub fn gap(wanted: bool) {
    if wanted {
        line(Severity::Plain, "");
    }
}

/// Prints one line on standard error.
pub fn stderr_line(severity: Severity, text: &str) {
    let _ = write(stderr().lock(), severity, text);
}

pub fn json(document: &impl Serialize) {
    try_json(document);
}

/// Like [`json`], and returns whether the write succeeded.
pub fn try_json(document: &impl Serialize) -> bool {
    page(&safe_json(&(serde_json::to_string(document).unwrap_or_default() + "\n")))
}

/// Prints text that is already safe for a terminal. Returns `false` if the write failed and the
/// caller should stop.
pub fn page(text: &str) -> bool {
    let mut stdout = stdout().lock();
    record_result(stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()))
}

/// Escapes the terminal control characters that JSON encoding leaves unescaped.
pub fn safe_json(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if c > '~' && is_terminal_control(c) {
            let _ = write!(safe, "\\u{:04x}", u32::from(c));
        } else {
            safe.push(c);
        }
    }
    safe
}

/// Prints rows in aligned columns under a header.
pub fn table(header: &[&str], rows: Vec<(Severity, Vec<String>)>) {
    let header = (Severity::Faint, header.iter().map(|&title| title.to_owned()).collect());
    let rows: Vec<(Severity, Vec<String>)> = [header].into_iter().chain(rows).collect();
    let width = |column: usize| {
        rows.iter().filter_map(|(_, row)| row.get(column)).map(|cell| cell.width()).max()
    };
    let widths: Vec<usize> = (0..).map_while(width).collect();
    for (severity, row) in &rows {
        let padded = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| [cell, " ".repeat(width - cell.width() + 2).as_str()].concat());
        line(*severity, padded.collect::<String>().trim_end());
    }
}

static ENVIRONMENT: OnceLock<String> = OnceLock::new();

/// Names the environment in what is printed from now on.
pub fn set_environment(name: &str) {
    ENVIRONMENT.get_or_init(|| name.to_owned());
}

/// Returns `[staging] ` or the like, or nothing in the default environment.
pub fn environment_prefix() -> String {
    ENVIRONMENT.get().map(|name| format!("[{name}] ")).unwrap_or_default()
}

/// Returns the start of a command to suggest, so that it acts on the same environment.
pub fn program() -> String {
    ENVIRONMENT.get().map_or("trueup".to_owned(), |name| format!("trueup -e {name}"))
}

/// Adds the environment to the commands that one of trueup's own messages suggests.
pub fn advice(message: &str) -> String {
    text::with_environment_flag(message, ENVIRONMENT.get().map(String::as_str))
}

/// Prints an error, a warning or a hint on standard error.
pub fn message(severity: Severity, text: &str) {
    stderr_line(severity, &advice(text));
}
