//! The `unit` operation: generates the systemd unit that runs this folder's agent.

use std::{os::unix::fs::MetadataExt, process::Command};

use crate::{
    model::text::{is_terminal_control, root_cause},
    ops::stack::error::{Error, Result},
    os::{Folder, account, cgroup},
};

const TEMPLATE: &str = include_str!("../../../assets/trueup.service");
/// The first version of systemd that can restart an agent whose instances have limits.
const FIRST_WITH_SUBGROUPS: u32 = 254;

pub fn unit(folder: &Folder) -> Result<String> {
    let failed = |error| Error::Failed(root_cause(&error));
    // Run as the state's owner. The state is private, so an agent run by another user would lock
    // the owner out.
    let home = [folder.state(), folder.root().into()].into_iter().find(|path| path.exists());
    let owner = home.unwrap_or_default().metadata().map_err(failed)?.uid();
    let binary = std::env::current_exe().map_err(failed)?;
    let path = format!("PATH={}", std::env::var("PATH").unwrap_or_default());
    let (root, binary) =
        (plain(folder.link().unwrap_or(folder.root()).to_str())?, plain(binary.to_str())?);
    let subgroup = if systemd_version() >= Some(FIRST_WITH_SUBGROUPS) {
        format!("DelegateSubgroup={}", cgroup::AGENT)
    } else {
        format!("ExecStopPost={} release-cgroup", quoted(&binary))
    };
    let places = [
        ("{subgroup}", subgroup),
        ("{folder}", root.replace('\\', "/")),
        ("{quoted_folder}", quoted(&root)),
        ("{environment}", folder.environment().map(|it| format!(" -e {it}")).unwrap_or_default()),
        ("{user}", account::name_of(owner)),
        ("{binary}", quoted(&binary)),
        ("{path}", quoted(&plain(Some(&path))?)),
    ];
    let fill = |line: &str| {
        let line =
            places.iter().fold(line.to_owned(), |line, (place, value)| line.replace(place, value));
        // systemd expands variables only in a command's arguments, so escape `$` only there.
        line.split_once(" -C ").map_or(line.clone(), |(command, folder)| {
            format!("{command} -C {}", folder.replace('$', "$$"))
        }) + "\n"
    };
    Ok(TEMPLATE.lines().filter(|line| !line.contains("{places}")).map(fill).collect())
}

fn systemd_version() -> Option<u32> {
    let output = Command::new("systemctl").arg("--version").output().ok()?;
    String::from_utf8_lossy(&output.stdout).split_whitespace().nth(1)?.parse().ok()
}

/// Validates a path and escapes systemd's `%` specifiers in it.
fn plain(text: Option<&str>) -> Result<String> {
    let text = text.filter(|text| !text.contains(is_terminal_control)).ok_or_else(|| {
        Error::Invalid("a unit cannot name a path with control characters or invalid UTF-8".into())
    })?;
    Ok(text.replace('%', "%%"))
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}
