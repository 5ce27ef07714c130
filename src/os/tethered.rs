//! A child that ends when this process does, however that happens, and so do its own children.
//!
//! A shell leads the child's process group and reads a pipe that only this process holds open. When
//! the pipe closes, the shell kills the group.

use std::{
    fs,
    io::{self, PipeWriter},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use super::child::{Child, Owned};

/// The shell gets the folder to remove as its argument.
const WATCH: &str = r#"trap '' HUP INT TERM; read -r _; rm -rf -- "$1"; kill -KILL 0"#;

pub struct Tether {
    leader: Owned,
    group: i32,
    children: Vec<Child>,
    folder: PathBuf,
    _pipe: PipeWriter,
}

impl Tether {
    pub fn new() -> io::Result<Self> {
        let mut private = tempfile::Builder::new();
        private.prefix("trueup-").permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
        let (folder, (reader, writer)) = (private.tempdir()?, io::pipe()?);
        let shell = Command::new("/bin/sh")
            .args(["-c", WATCH, "trueup-watcher"])
            .arg(folder.path())
            .stdin(reader)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        let group = shell.id().cast_signed();
        let (leader, folder) = (Owned::new(shell), folder.keep());
        Ok(Self { leader, group, children: Vec::new(), folder, _pipe: writer })
    }

    /// Returns a private temporary folder, which is removed when the children end.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn spawn(&mut self, command: &mut Command) -> io::Result<()> {
        self.children.push(command.process_group(self.group).spawn()?.into());
        Ok(())
    }
}

impl Drop for Tether {
    fn drop(&mut self) {
        let _ = self.leader.finish();
        for child in self.children.drain(..) {
            // It may have left the group.
            child.kill();
            let _ = child.wait();
        }
        let _ = fs::remove_dir_all(&self.folder);
    }
}
