//! File driver, for nginx and similar servers: writes members as lines of a file, then runs the
//! check and reload commands.

mod line_format;
mod pending_write;

use std::{collections::BTreeSet, path::PathBuf};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use self::line_format::{check_line, check_one_line};
use self::{line_format::LineFormat, pending_write::PendingWrite};
use super::{
    BalancerDriver, BalancerError, Pool, PoolChange, Pools,
    config_file::{load, locate, on_own_thread},
    driver::Result,
};
use crate::{
    model::{Address, Endpoints, Span, text},
    os::{
        Folder,
        launch::Program,
        run_command::{self, run_command},
    },
    runtime::command::CommandLine,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub path: String,
    pub line: String,
    pub empty: Option<String>,
    pub check: Option<CommandLine>,
    pub reload: Option<CommandLine>,
    pub drain_wait: Option<Span>,
}

pub struct MembersFile {
    pub folder: Folder,
    pub address: Address,
    pub spec: Spec,
    /// Earlier specs that wrote to the same file, and the members that they may have written.
    pub earlier: (Vec<Spec>, Endpoints),
}

fn read(folder: &Folder, spec: &Spec, pool: &str) -> Result<Pool> {
    Ok(LineFormat::new(spec, pool)
        .pool(&load(&locate(folder, &spec.path, pool))?.unwrap_or_default()))
}

impl MembersFile {
    async fn path(&self, pool: &str) -> Result<PathBuf> {
        let (folder, pattern, pool) =
            (self.folder.clone(), self.spec.path.clone(), pool.to_owned());
        on_own_thread(move || Ok(locate(&folder, &pattern, &pool))).await
    }

    /// Runs the command, if there is one. The error describes how it failed.
    async fn run(&self, command: Option<&CommandLine>) -> std::result::Result<(), String> {
        let Some(command) = command else { return Ok(()) };
        let program = Program::new(command.argv());
        // The caller has the deadline, and stops the command by dropping this future.
        let ran = run_command(&self.folder, &self.address, program, String::new(), None);
        let ran = ran.await.map_err(|error| format!("failed: {}", text::root_cause(&error)))?;
        if ran.exit.code() == Some(0) {
            return Ok(());
        }
        let output_text = if ran.errors.trim().is_empty() { &ran.output } else { &ran.errors };
        let last: Vec<_> =
            output_text.trim().lines().rev().take(2).map(|it| text::shorten(it, 200)).collect();
        let output_text: String = last.iter().rev().flat_map(|line| [": ", line]).collect();
        Err(format!("{}{output_text}", ran.exit))
    }

    async fn write_and_check(&self, pool: &str, change: PoolChange) -> Result<Pool> {
        run_command::kill_orphans(&self.folder, &self.address).await;
        if let Some(pid) = run_command::running(&self.folder, &self.address) {
            return Err(format!(
                "an earlier check or reload is still running as process {pid} and cannot be killed"
            )
            .into());
        }
        let (folder, form) = (self.folder.clone(), LineFormat::new(&self.spec, pool));
        let path = self.path(pool).await?;
        let (earlier, owned) = self.earlier.clone();
        let earlier: Vec<_> = earlier.iter().map(|spec| LineFormat::new(spec, pool)).collect();
        let (trial, pool) = on_own_thread(move || {
            let trial = PendingWrite::prepare(&folder, path)?;
            let text = trial
                .begin(|text| form.edited(&form.converted(text, &earlier, &owned), &change))?;
            Result::Ok((trial, form.pool(&text)))
        })
        .await?;

        let checked = self.run(self.spec.check.as_ref()).await;

        let passed = checked.is_ok();
        on_own_thread(move || trial.end(passed)).await?;
        checked.map_err(|how| format!("kept the old file because the check {how}"))?;
        Ok(pool)
    }

    /// Runs the reload command. The checked file is kept even if this fails, so a server that is
    /// down can start with it.
    async fn reload(&self) -> std::result::Result<(), String> {
        self.run(self.spec.reload.as_ref()).await.map_err(|how| format!("the reload {how}"))
    }
}

#[async_trait]
impl BalancerDriver for MembersFile {
    async fn ping(&self) -> Result<()> {
        Ok(())
    }

    async fn read(&self, pool: &str) -> Result<Pool> {
        let (folder, spec, pool) = (self.folder.clone(), self.spec.clone(), pool.to_owned());
        on_own_thread(move || read(&folder, &spec, &pool)).await
    }

    async fn read_all(&self, pools: &BTreeSet<String>) -> Result<Pools> {
        let (folder, spec, pools) = (self.folder.clone(), self.spec.clone(), pools.clone());
        on_own_thread(move || {
            Ok(pools.iter().map(|it| (it.clone(), read(&folder, &spec, it))).collect())
        })
        .await
    }

    async fn change(&self, pool: &str, change: PoolChange) -> Result<Pool> {
        let pool = self.write_and_check(pool, change).await?;
        self.reload().await?;
        Ok(pool)
    }

    /// A failed reload most likely means that the server is down. That must not block deleting a
    /// route, so it is reported as `Absent`.
    async fn release(&self, pool: &str, members: &Endpoints) -> Result<()> {
        if self.read(pool).await?.serving.is_disjoint(members) {
            return Ok(());
        }
        self.write_and_check(pool, PoolChange::draining(members)).await?;
        self.reload().await.map_err(BalancerError::Absent)
    }

    async fn drain(&self, _: &str, _: &Endpoints) -> Result<Endpoints> {
        Ok(Endpoints::new())
    }
}
