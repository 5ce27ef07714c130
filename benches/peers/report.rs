//! Prints measurements and their medians, and whether each target is met.

use std::{fmt, fs, process::ExitCode, time::Duration};

use crate::harness::BINARY;

#[derive(Clone, Copy)]
pub enum Unit {
    Seconds,
    Bytes,
    /// A fraction of one core's time.
    Core,
    PerSecond,
    Times,
    Count,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        const MIB: f64 = 1024.0 * 1024.0;
        match self {
            Self::Seconds if value < 1.0 => format!("{:.1} ms", value * 1e3),
            Self::Seconds => format!("{value:.2} s"),
            Self::Bytes if value < MIB => format!("{:.0} KiB", value / 1024.0),
            Self::Bytes => format!("{:.1} MiB", value / MIB),
            Self::Core => format!("{:.3}% of a core", value * 100.0),
            Self::PerSecond => format!("{value:.0}/s"),
            Self::Times => format!("{value:.2}x"),
            Self::Count => format!("{value:.0}"),
        }
    }
}

pub struct Samples {
    unit: Unit,
    sorted: Vec<f64>,
}

impl Samples {
    pub fn new(unit: Unit, values: impl IntoIterator<Item = f64>) -> Self {
        let mut sorted: Vec<_> = values.into_iter().collect();
        assert!(!sorted.is_empty(), "nothing was measured");
        sorted.sort_by(f64::total_cmp);
        Self { unit, sorted }
    }

    pub fn median(&self) -> f64 {
        let last = self.sorted.len() - 1;
        f64::midpoint(self.sorted[last / 2], self.sorted[last.div_ceil(2)])
    }

    /// Returns the nearest-rank percentile.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.sorted[(self.sorted.len() * percent).div_ceil(100) - 1]
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [median, least, most] =
            [self.median(), self.sorted[0], self.percentile(100)].map(|it| self.unit.show(it));
        match self.sorted.len() {
            1 => write!(f, "{median} (once)"),
            count => write!(f, "{median} ({least} to {most}, of {count})"),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

#[derive(Default)]
pub struct Report {
    met: usize,
    missed: Vec<String>,
}

pub fn heading(title: &str) {
    println!("\n{title}");
}

pub fn figure(label: &str, value: impl fmt::Display) {
    println!("  {label:<44} {value}");
}

impl Report {
    pub fn begin() -> Self {
        let field = |path: &str, name: &str| {
            let text = fs::read_to_string(path).unwrap_or_default();
            let line = text.lines().find(|line| line.starts_with(name)).unwrap_or_default();
            line.rsplit(':').next().unwrap_or_default().trim().to_owned()
        };
        println!(
            "{BINARY}\n{} cores of {}, {} of memory, Linux {}, working in {}",
            std::thread::available_parallelism().unwrap(),
            field("/proc/cpuinfo", "model name"),
            field("/proc/meminfo", "MemTotal"),
            field("/proc/sys/kernel/osrelease", ""),
            std::env::temp_dir().display(),
        );
        println!("Each figure is a median, with its range and the number of samples.");
        Self::default()
    }

    pub fn check(&mut self, label: &str, unit: Unit, value: f64, bound: Bound) {
        let (holds, words, limit) = match bound {
            Bound::AtLeast(limit) => (value >= limit, "at least", limit),
            Bound::AtMost(limit) => (value <= limit, "at most", limit),
        };
        let told = format!("{label}: {}, for {words} {}", unit.show(value), unit.show(limit));
        println!("  {:<6} {told}", if holds { "met" } else { "MISSED" });
        if holds { self.met += 1 } else { self.missed.push(told) }
    }

    /// Checks the ratio of the medians of `over` and `under` against `bound`.
    pub fn ratio(&mut self, label: &str, [over, under]: [&Samples; 2], bound: Bound) {
        self.check(label, Unit::Times, over.median() / under.median(), bound);
    }

    pub fn end(self, took: Duration) -> ExitCode {
        let took = humantime::format_duration(Duration::from_secs(took.as_secs()));
        println!("\n{} targets met and {} missed, in {took}", self.met, self.missed.len());
        for miss in &self.missed {
            println!("  MISSED {miss}");
        }
        if self.missed.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
    }
}
