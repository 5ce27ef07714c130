//! A helper process that creates the demo's folder and later deletes it. It cleans up when its
//! standard input closes, which happens however the demo exits, even on SIGKILL.

use std::{
    fs,
    io::{self, Write},
    path::PathBuf,
    process::Stdio,
};

use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::{
    agent,
    os::{self, Folder, current_process, launch, signals},
};

pub struct Cleanup(Child);

impl Cleanup {
    pub async fn start() -> io::Result<(Self, Folder)> {
        let mut command = Command::new(launch::SELF);
        command.arg0("trueup").arg("demo-cleanup");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut line = String::new();
        BufReader::new(child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?)
            .read_line(&mut line)
            .await?;
        let path: PathBuf =
            serde_json::from_str(&line).map_err(|_| io::Error::other("could not be created"))?;
        Ok((Self(child), Folder::at(&path)?))
    }

    pub async fn clean_up(mut self) -> io::Result<()> {
        drop(self.0.stdin.take());
        if self.0.wait().await?.success() {
            Ok(())
        } else {
            Err(io::Error::other("could not be removed"))
        }
    }
}

/// Runs the helper process. It only ever removes the folder that it created.
pub async fn keep() -> io::Result<()> {
    current_process::detach();
    let stop = signals::stop_requests(false)?;
    let temporary = tempfile::Builder::new().prefix("trueup-demo-").rand_bytes(4).tempdir()?;
    let folder = Folder::at(temporary.path())?;
    folder.prepare()?;
    writeln!(io::stdout(), "{}", serde_json::to_string(folder.root())?)?;
    stop.run_until_cancelled(os::blocking(|| io::copy(&mut io::stdin(), &mut io::sink()))).await;

    if folder.state().exists() {
        let _no_agent = agent::kill_all(&folder).await?;
        // Retry, because a command still running in the folder may add a file during the removal.
        (0..10)
            .find_map(|_| fs::remove_dir_all(folder.root()).ok())
            .ok_or(io::ErrorKind::DirectoryNotEmpty)?;
    }
    Ok(())
}
