//! Makes signals reach the program that a shell command runs. A container ends with its first
//! command, so a shell that died of the stop signal would have its program killed without warning.

use std::path::Path;

use crate::{
    os::{launch::Program, process::is_shell},
    runtime::command::SHELL,
};

/// Makes Docker's init process signal the whole process group.
const SIGNAL_GROUP: &str = "TINI_KILL_PROCESS_GROUP";
/// A shell runs a trap only after its foreground command has exited.
const TRAPS: &str = "trap : HUP USR1 USR2; trap 'wait; exit 143' TERM INT QUIT; ";
/// The usual commands that `exec` cannot run.
const BUILT_IN: [&str; 14] = [
    "!", ".", ":", "cd", "command", "eval", "exit", "export", "read", "set", "source", "time",
    "ulimit", "wait",
];

/// Changes a command that was given as text, or that will be rewritten to hide a secret. One that
/// has `exec` or `trap` handles signals itself.
pub fn pass_signals_on(program: &mut Program, has_secret: bool) {
    let [shell, option, text] = &mut program.argv[..] else { return };
    let is_ours = *shell == SHELL[0] || (is_shell(Path::new(shell)) && has_secret);
    let mut words = text.split(|c: char| c.is_whitespace() || ";&|(".contains(c));
    if !is_ours || *option != SHELL[1] || words.any(|word| ["exec", "trap"].contains(&word)) {
        return;
    }
    let first = text.split_whitespace().next().unwrap_or_default();
    if text.trim().contains([';', '&', '|', '(', '\n'])
        || first.contains('=')
        || BUILT_IN.contains(&first)
    {
        text.insert_str(0, TRAPS);
        program.env.insert(SIGNAL_GROUP.to_owned(), "1".to_owned());
    } else {
        *text = format!("exec {}", text.trim_start());
    }
}
