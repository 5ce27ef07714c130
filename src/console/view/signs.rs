//! Signs that any monospace font has. Each stands beside a colour, so that none is needed.

use std::collections::VecDeque;

use super::row::Row;
use crate::{
    model::{ProcessState, Timestamp, text},
    ops::Tone,
    os::usage::Usage,
};

/// None is full, so that the sparklines of two rows never touch.
const BARS: [char; 7] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇'];
/// Less CPU than this, in percent, never fills a sparkline, so that noise does not look like load.
const BUSY: f64 = 20.0;
/// The same for growth in memory, in KiB.
const GROWTH: f64 = 16384.0;
/// The columns of the figures beside a gauge.
pub const CPU_FIGURE: usize = 6;
pub const MEMORY_FIGURE: usize = 11;

pub fn spinner(now: Timestamp) -> char {
    const FRAMES: [char; 4] = ['◐', '◓', '◑', '◒'];
    FRAMES[usize::from((now.0 / 160).to_le_bytes()[0]) % FRAMES.len()]
}

pub fn process(state: ProcessState) -> char {
    match state {
        ProcessState::Healthy => '●',
        ProcessState::Starting => '◐',
        ProcessState::Draining | ProcessState::Stopping => '◌',
        ProcessState::Unhealthy | ProcessState::Crashed => '✗',
        ProcessState::Stopped => '○',
    }
}

/// The newest is at the right.
fn sparkline(values: &[f64], low: f64, span: f64, width: usize) -> String {
    let bar = |value: &f64| {
        let reached =
            (1..7_u8).filter(|&step| (value - low) * 6.0 >= (f64::from(step) - 0.5) * span);
        BARS[reached.count()]
    };
    format!("{:>width$}", values.iter().map(bar).collect::<String>())
}

fn latest(series: &VecDeque<Usage>, count: usize, value: impl Fn(&Usage) -> f64) -> Vec<f64> {
    series.iter().skip(series.len().saturating_sub(count)).map(value).collect()
}

pub fn cpu(row: Row, series: &VecDeque<Usage>, width: usize) -> Row {
    let values = latest(series, width, |usage| usage.cpu_percent);
    let now = series.back().map_or(0.0, |usage| usage.cpu_percent);
    let line = sparkline(&values, 0.0, values.iter().copied().fold(BUSY, f64::max), width);
    row.text(Tone::Busy, line).number(Tone::Plain, format!("{now:.0}%"), CPU_FIGURE)
}

/// From the least that it has had, since growth is what there is to see.
pub fn memory(row: Row, series: &VecDeque<Usage>, width: usize) -> Row {
    let kibibytes =
        |usage: &Usage| f64::from(u32::try_from(usage.memory_bytes >> 10).unwrap_or(u32::MAX));
    let values = latest(series, width, kibibytes);
    let (low, high) =
        values.iter().fold((f64::MAX, 1.0_f64), |(low, high), &it| (low.min(it), high.max(it)));
    let now = text::size(series.back().map_or(0, |usage| usage.memory_bytes));
    let line = sparkline(&values, low, (high - low).max(high / 4.0).max(GROWTH), width);
    row.text(Tone::Good, line).number(Tone::Plain, now, MEMORY_FIGURE)
}
