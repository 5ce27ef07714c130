//! `trueup demo`: runs the console on an ordinary manifest, in a temporary folder that is deleted
//! on exit.

mod cleanup;
mod sample;
mod visitors;

use std::{env, fs, io, os::unix::fs::symlink};

use tokio_util::sync::CancellationToken;

use self::cleanup::Cleanup;
pub use self::{
    cleanup::keep,
    sample::{Sample, serve},
};
use crate::{
    console::{self, Opening, Settings},
    engine::Limits,
    model::text::root_cause,
    ops::{Error, Result, Source},
    os::Folder,
};

const MANIFEST: &str = include_str!("../../assets/demo.toml");

pub async fn run(limits: Limits, settings: Settings, stop: &CancellationToken) -> Result<()> {
    let failed = |error| Error::Failed(format!("demo folder: {}", root_cause(&error)));
    let (keeper, folder) = Cleanup::start().await.map_err(failed)?;
    let shown = async {
        write_demo_files(&folder).map_err(failed)?;
        console::run(&Source::embedded(folder.clone()), limits, settings, Opening::Demo, stop).await
    };
    let shown = shown.await;
    keeper.clean_up().await.map_err(failed).and(shown)
}

fn write_demo_files(folder: &Folder) -> io::Result<()> {
    fs::write(folder.manifest(), MANIFEST)?;
    symlink(env::current_exe()?, folder.root().join("trueup"))
}
