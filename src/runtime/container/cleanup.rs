//! Removes the folder's containers that nothing stands for any more: one whose create landed after
//! its entry was gone, or whose runner was killed.

use bollard::models::ContainerSummary;

use super::{engine::Engine, network, owner};
use crate::{
    model::{EntryId, ProcessId},
    os::{self, Folder},
    runtime::{failure::Failure, process::launch_file},
};

/// A launch file is written before its container is created, and removed after that is gone.
fn is_left_over(folder: &Folder, container: &ContainerSummary) -> Option<bool> {
    let labels = container.labels.as_ref()?;
    if let Some(runner) = labels.get(owner::RUNNER) {
        return Some(os::process::has_exited(&serde_json::from_str::<ProcessId>(runner).ok()?));
    }
    let (address, generation) = (labels.get(owner::ADDRESS)?, labels.get(owner::GENERATION)?);
    let id = EntryId { address: address.parse().ok()?, generation: generation.parse().ok()? };
    Some(launch_file::is_missing(folder, &id))
}

/// Returns how many containers the folder still has.
pub(super) async fn sweep(engine: &Engine) -> Result<usize, Failure> {
    let mut kept = 0;
    for container in engine.own_containers().await? {
        match container
            .id
            .as_ref()
            .filter(|_| is_left_over(&engine.folder, &container) == Some(true))
        {
            Some(id) => engine.remove(id).await?,
            None => kept += 1,
        }
    }
    Ok(kept)
}

/// For a stack that has no container in its records: removes its network, once the last container
/// is gone. Returns whether nothing but volumes is left.
pub async fn finish(folder: &Folder) -> Result<bool, Failure> {
    if !network::hosts_file(folder).exists() {
        return Ok(true);
    }
    let Some(engine) = Engine::if_used(folder)? else { return Ok(true) };
    if sweep(&engine).await? > 0 {
        return Ok(false);
    }
    network::remove(&engine).await.map(|()| true)
}
