//! Measures the CPU and memory use of this machine's instances and built-in balancers.

use std::time::Duration;

use tokio::time::Instant;

use super::{Monitor, TICK};
use crate::{
    model::ProcessId,
    monitor::{FINE_STEP, Figures, Sample, Subject},
    os::usage::Meter,
};

/// While a reader is watching, the interval is one second, and one more for every this many
/// processes. Otherwise it is one recorded step for each of those seconds, up to [`LONGEST`].
const PROCESSES_IN_A_SECOND: usize = 40;
const LONGEST: Duration = Duration::from_secs(30);

fn running(monitor: &Monitor) -> (Vec<Subject>, Vec<ProcessId>) {
    let state = &monitor.seen.lock().state;
    let running = state.processes.iter().filter_map(|(id, report)| {
        state.entries.get(id).filter(|entry| monitor.stack.here.serves(&entry.place()))?;
        let generation = if id.address.part().is_some() { id.generation } else { 0 };
        Some((Subject::copy(&id.address, generation), report.process.clone()?))
    });
    running.unzip()
}

pub async fn measure(monitor: &Monitor) {
    let mut meter = Meter::default();
    loop {
        let (subjects, leaders) = running(monitor);
        meter.set_targets(&leaders).await;
        let seconds = u32::try_from(1 + leaders.len() / PROCESSES_IN_A_SECOND).unwrap_or(u32::MAX);
        let (shortest, usual) = (TICK * seconds, (FINE_STEP * seconds).min(LONGEST));
        // Rounds to the nearest tick. The first two can be too close for a CPU reading.
        let began = Instant::now() - TICK / 2;
        while began.elapsed() < usual {
            monitor.tick.notified().await;
            let seen = monitor.seen.lock();
            let is_wanted =
                seen.asked.is_some_and(|at| at.elapsed() < FINE_STEP) || seen.usage.0.is_empty();
            if is_wanted && began.elapsed() >= shortest {
                break;
            }
        }
        let (read, seen, mut figures) =
            (meter.read(), &mut *monitor.seen.lock(), Figures::default());
        seen.topology(&monitor.stack);
        for (subject, leader) in subjects.into_iter().zip(leaders) {
            if let Some(&usage) = read.get(&leader.pid) {
                seen.add_to_all(
                    &mut figures,
                    subject,
                    &Sample { usage: Some(usage), ..Sample::default() },
                );
            }
        }
        seen.usage = figures;
    }
}
