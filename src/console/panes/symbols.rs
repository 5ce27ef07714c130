//! Status symbols and sparklines, using characters that any monospace font has. Every colour comes
//! with a symbol, so colour is never required.

use std::collections::VecDeque;

use super::row::Row;
use crate::{
    console::state::Console,
    model::{Address, ProcessState, Timestamp, traffic::float},
    monitor::Subject,
    ops::InstanceView,
    os::usage::Usage,
    render::{self, Severity},
};

/// The full block is omitted, so that sparklines in adjacent rows never touch.
const BARS: [char; 7] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇'];
/// The minimum scale of a CPU sparkline, in percent, so that noise does not look like load.
const BUSY: f64 = 20.0;
/// The minimum scale of a memory sparkline, in KiB, for the same reason.
const GROWTH: f64 = 16384.0;
/// The widths of the figures next to the sparklines.
pub const CPU_FIGURE: usize = 5;
pub const MEMORY_FIGURE: usize = 6;

pub fn spinner(now: Timestamp) -> char {
    const FRAMES: [char; 4] = ['◐', '◓', '◑', '◒'];
    FRAMES[usize::from((now.0 / 160).to_le_bytes()[0]) % FRAMES.len()]
}

/// Returns an instance's identifier: `pid 7`, or its name in the cluster.
pub fn handle(instance: &InstanceView) -> String {
    let label = if instance.pid.is_some() { "pid " } else { "" };
    instance.handle.as_ref().map(|handle| format!("{label}{handle}")).unwrap_or_default()
}

pub fn process(state: ProcessState) -> char {
    match state {
        ProcessState::Healthy => '●',
        ProcessState::Starting => '◐',
        ProcessState::Draining | ProcessState::Stopping => '◌',
        ProcessState::Unhealthy | ProcessState::Crashed => '✗',
        ProcessState::Stopped => '○',
        ProcessState::Unknown => '?',
    }
}

/// Whether the verdict blames this instance for what users suffer from. During a rollout its index
/// has two instances, and only the one whose figures are worse is meant.
pub fn is_failing(console: &Console, service: &Address, instance: &InstanceView) -> bool {
    let address = service.with_part(instance.index);
    let badness = |generation| {
        let sample = console.sample(&Subject::copy(&address, generation));
        (sample.is_some_and(|sample| sample.errors() > 0), generation)
    };
    let copies = console.store.copies(&address).map(|copy| copy.generation);
    console.is_blamed(&address)
        && copies.map(badness).max().is_none_or(|worst| worst.1 == instance.generation)
}

/// Returns an instance's colour and symbol. One that passes its health check may still be failing.
pub fn look(console: &Console, service: &Address, instance: &InstanceView) -> (Severity, char) {
    match instance.state {
        ProcessState::Healthy if is_failing(console, service, instance) => (Severity::Bad, '✗'),
        ProcessState::Healthy if instance.keeps_crashing(console.time()) => {
            (Severity::Warning, '●')
        }
        state => (render::process_severity(state), process(state)),
    }
}

/// Returns the word for an instance's state, which takes its traffic into account.
pub fn state_word(console: &Console, service: &Address, instance: &InstanceView) -> &'static str {
    if instance.state != ProcessState::Healthy || !is_failing(console, service, instance) {
        return instance.state.name();
    }
    let sample = console.sample(&instance.subject(service));
    if sample.is_some_and(|it| it.requests() > 0 && it.errors() == 0) { "slow" } else { "failing" }
}

/// Appends the symbols of a service's instances.
pub fn instances<'a>(
    row: Row,
    console: &Console,
    service: &Address,
    all: impl Iterator<Item = &'a InstanceView>,
) -> Row {
    all.map(|instance| look(console, service, instance))
        .fold(row, |row, (severity, sign)| row.text(severity, sign.to_string()))
}

/// Formats a size in at most five characters.
pub fn kibibytes(size: f64) -> String {
    match size / 1024.0 {
        small if small < 9.95 => format!("{small:.1}M"),
        mebibytes if mebibytes < 999.5 => format!("{mebibytes:.0}M"),
        large if large < 100_000.0 => format!("{:.1}G", large / 1024.0),
        huge => format!("{:.0}G", huge / 1024.0),
    }
}

/// Appends a sparkline with the newest value on the right. A flat one is dimmed.
fn sparkline(
    row: Row,
    severity: Severity,
    values: &[f64],
    (low, span): (f64, f64),
    width: usize,
) -> Row {
    let bar = |value: &f64| {
        let reached =
            (1..7_u8).filter(|&step| (value - low) * 6.0 >= (f64::from(step) - 0.5) * span);
        BARS[reached.count()]
    };
    let line: String = values.iter().map(bar).collect();
    row.text(
        if line.chars().all(|it| it == BARS[0]) { Severity::Faint } else { severity },
        format!("{line:>width$}"),
    )
}

fn latest(series: &VecDeque<Usage>, count: usize, value: impl Fn(&Usage) -> f64) -> Vec<f64> {
    series.iter().skip(series.len().saturating_sub(count)).map(value).collect()
}

pub fn cpu(row: Row, series: &VecDeque<Usage>, width: usize) -> Row {
    let values = latest(series, width, |usage| usage.cpu_percent);
    let now = series.back().map_or(0.0, |usage| usage.cpu_percent);
    let range = (0.0, values.iter().copied().fold(BUSY, f64::max));
    let figure = if now < 999.5 { format!("{now:.0}%") } else { format!("{:.0}×", now / 100.0) };
    sparkline(row, Severity::Busy, &values, range, width).number(
        Severity::Plain,
        figure,
        CPU_FIGURE,
    )
}

/// Appends the memory gauge. Its scale starts at the lowest value shown, so that growth is visible.
pub fn memory(row: Row, series: &VecDeque<Usage>, width: usize) -> Row {
    let size = |usage: &Usage| float(usage.memory_bytes >> 10);
    let values = latest(series, width, size);
    let (low, high) =
        values.iter().fold((f64::MAX, 1.0_f64), |(low, high), &it| (low.min(it), high.max(it)));
    let figure = kibibytes(series.back().map_or(0.0, size));
    let range = (low, (high - low).max(high / 4.0).max(GROWTH));
    sparkline(row, Severity::Good, &values, range, width).number(
        Severity::Plain,
        figure,
        MEMORY_FIGURE,
    )
}
