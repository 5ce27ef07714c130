//! Replaces a running process's log writer when it dies.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use tokio::time::sleep;

use super::Shared;
use crate::{
    model::text::root_cause,
    os::{self, process::Process},
    runtime::process::launch_file::{self, LaunchFile},
};

/// The pause between two writers, in case each dies immediately.
const PAUSE: Duration = Duration::from_millis(200);

pub async fn keep_written(shared: &Arc<Shared>) -> Infallible {
    let mut file = launch_file::read(&shared.folder, &shared.id);
    while let Some((current, output)) =
        file.clone().and_then(|it| it.output.clone().map(|output| (it, output)))
    {
        if let Ok(Some(writer)) = Process::find(&output.writer) {
            writer.ended().await;
        }
        let own = shared.clone();
        let replaced = os::blocking(move || {
            let output = own.log_writer.take_over(
                &current.process,
                &output,
                &own.folder.log(&own.id.address),
            )?;
            io::Result::Ok(LaunchFile { output, ..current })
        });
        match replaced.await {
            Ok(replaced) => {
                let _ = launch_file::write(&shared.folder, &shared.id, &replaced);
                file = Some(replaced);
            }
            Err(error) => tracing::warn!(
                "{}: cannot start a log writer: {}",
                shared.id.address,
                root_cause(&error)
            ),
        }
        sleep(PAUSE).await;
    }
    std::future::pending().await
}
