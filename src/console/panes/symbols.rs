//! Status symbols and sparklines, using characters that any monospace font has. Every colour comes
//! with a symbol, so colour is never required.

use std::collections::VecDeque;

use super::row::Row;
use crate::{
    model::{ProcessState, Timestamp},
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

/// Appends an instance's symbol in the colour of its state.
pub fn instance(row: Row, instance: &InstanceView) -> Row {
    row.text(render::process_severity(instance.state), process(instance.state).to_string())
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
    let kibibytes =
        |usage: &Usage| f64::from(u32::try_from(usage.memory_bytes >> 10).unwrap_or(u32::MAX));
    let values = latest(series, width, kibibytes);
    let (low, high) =
        values.iter().fold((f64::MAX, 1.0_f64), |(low, high), &it| (low.min(it), high.max(it)));
    let figure = match series.back().map_or(0.0, kibibytes) / 1024.0 {
        small if small < 9.95 => format!("{small:.1}M"),
        mebibytes if mebibytes < 999.5 => format!("{mebibytes:.0}M"),
        large if large < 100_000.0 => format!("{:.1}G", large / 1024.0),
        huge => format!("{:.0}G", huge / 1024.0),
    };
    let range = (low, (high - low).max(high / 4.0).max(GROWTH));
    sparkline(row, Severity::Good, &values, range, width).number(
        Severity::Plain,
        figure,
        MEMORY_FIGURE,
    )
}
