//! The projects that are measured, and the commands that run in them.

use std::{fmt::Write, fs, process::Command};

use crate::{
    harness::{BINARY, Project, servers},
    meter::{self, Cost},
};

/// Returns a project with a short, plain path, unlike a test's: the peers' sockets need one.
pub fn folder() -> Project {
    let mut project = Project::empty();
    project.root = project.outer().join("bench/stack");
    fs::create_dir_all(&project.root).unwrap();
    project
}

pub fn project(manifest: &str) -> Project {
    let project = folder();
    project.write("trueup.toml", manifest);
    project
}

pub fn applied(manifest: &str) -> Project {
    let project = project(manifest);
    trueup(&project, "apply --yes");
    meter::sync_disk();
    project
}

/// Returns the name, path and content of each file that the tools are to create.
pub fn files(count: usize) -> impl Iterator<Item = [String; 3]> {
    (0..count).map(|at| {
        [format!("f{at:06}"), format!("out/f{at:06}.conf"), format!("id = {at}\nworkers = 4\n")]
    })
}

pub fn manifest_of_files(count: usize) -> String {
    files(count).fold(String::new(), |mut text, [name, path, content]| {
        let _ = writeln!(text, "[file.{name}]\npath = {path:?}\ncontent = {content:?}\n");
        text
    })
}

/// Builds a command whose arguments are `line` split at whitespace.
pub fn command(project: &Project, program: &str, line: &str) -> Command {
    let mut command = Command::new(servers::program(program));
    command.args(line.split_whitespace()).current_dir(&project.root).env("HOME", &project.root);
    command
}

pub fn trueup(project: &Project, line: &str) -> Cost {
    meter::cost(&command(project, BINARY, line))
}

/// Formats a count with thousands separators: `10,000`.
pub fn with_commas(count: usize) -> String {
    match count {
        0..1000 => count.to_string(),
        _ => format!("{},{:03}", with_commas(count / 1000), count % 1000),
    }
}
