//! Pane 6: charts of traffic, errors, latency, CPU and memory, with deploys and crashes marked.

use std::time::Duration;

use super::{
    page::{Page, Scroll},
    row::Row,
    size_of, symbols,
};
use crate::{
    console::{
        settings::Role,
        state::{Console, Pane},
    },
    kinds::{route, var},
    model::{Address, text, traffic::float},
    monitor::{Chart, EventKind, Sample},
    render::{self, Severity, traffic},
};

/// The width of a chart's name, and of the figure after it.
const NAME: usize = 7;
const FIGURE: usize = 8;
const BLOCKS: [char; 9] = [' ', '▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The columns between two times on the axis.
const TICKS_EVERY: usize = 12;

struct Series {
    name: &'static str,
    value: fn(&Sample) -> Option<f64>,
    show: fn(f64) -> String,
    /// The least that the full height stands for, so that noise does not look like load.
    least: f64,
    severity: Severity,
}

const SERIES: [Series; 5] = [
    Series {
        name: "req/s",
        value: |sample| sample.counts.as_ref().map(|_| sample.rps),
        show: traffic::rate,
        least: 1.0,
        severity: Severity::Busy,
    },
    Series {
        name: "errors",
        value: |sample| sample.counts.as_ref()?.error_rate(),
        show: traffic::share,
        least: 0.1,
        severity: Severity::Bad,
    },
    Series {
        name: "p95",
        value: |sample| sample.traffic()?.p95_ms,
        show: traffic::latency,
        least: 50.0,
        severity: Severity::Busy,
    },
    Series {
        name: "cpu",
        value: |sample| Some(sample.usage?.cpu_percent),
        show: |percent| format!("{percent:.0}%"),
        least: 20.0,
        severity: Severity::Faint,
    },
    Series {
        name: "memory",
        value: |sample| Some(float(sample.usage?.memory_bytes) / 1024.0),
        show: symbols::kibibytes,
        least: 1.0,
        severity: Severity::Faint,
    },
];

/// Returns the number of columns in a chart. While the pane is hidden, it is that of a whole line.
pub fn columns(console: &Console) -> u32 {
    let width = Some(size_of(console, Pane::Timeline).0).filter(|&width| width > 0);
    let width = width.unwrap_or(usize::from(console.size.width.saturating_sub(2)));
    width.saturating_sub(NAME + FIGURE).clamp(1, 400).try_into().unwrap_or(1)
}

pub fn remarks(console: &Console) -> Vec<(Role, String)> {
    let chart = console.wanted_chart(columns(console));
    let subject = chart.subject.as_ref().map_or("whole stack", Address::as_str).to_owned();
    let is_partial =
        console.timeline.chart.value.as_ref().is_some_and(|(_, it)| it.missing.is_some());
    let partial =
        is_partial.then(|| (Severity::Warning.into(), "some figures are missing".to_owned()));
    let span = (Severity::Faint.into(), text::age(chart.step * chart.columns));
    [(Role::Strong(Severity::Plain), subject)].into_iter().chain(partial).chain([span]).collect()
}

type Cell = (Role, char);

/// Appends the cells, and marks the chosen column.
fn draw(mut row: Row, mut cells: Vec<Cell>, cursor: Option<usize>) -> Row {
    if let Some(cell) = cursor.and_then(|at| cells.get_mut(at)) {
        *cell = (Role::Staged, if [' ', '·'].contains(&cell.1) { '│' } else { cell.1 });
    }
    for run in cells.chunk_by(|a, b| a.0 == b.0) {
        row = row.text(run[0].0, run.iter().map(|cell| cell.1).collect::<String>());
    }
    row
}

/// Writes the text into the cells from `at` on, if they and their neighbours are free.
fn write(cells: &mut [Cell], at: usize, role: Role, text: &str) -> bool {
    let end = at + text.chars().count();
    let is_free = end <= cells.len()
        && cells[at.saturating_sub(1)..cells.len().min(end + 1)].iter().all(|it| it.1 == ' ');
    if is_free {
        cells[at..].iter_mut().zip(text.chars()).for_each(|(cell, c)| *cell = (role, c));
    }
    is_free
}

pub fn page(console: &Console, size: (usize, usize)) -> Page {
    let wanted = console.wanted_chart(columns(console));
    let is_alike = |it: &Chart| {
        (&it.subject, it.step, it.columns) == (&wanted.subject, wanted.step, wanted.columns)
    };
    let read = console.timeline.chart.value.as_ref().filter(|(chart, _)| is_alike(chart));
    let (chart, samples) = read.map_or((&wanted, &[][..]), |(chart, it)| (chart, &it.value));
    let last = chart.columns as usize - 1;
    let cursor = console
        .rewind
        .as_ref()
        .and_then(|it| chart.column_of(it.at).or((it.at > chart.from).then_some(last)));
    // Spare lines go to the charts in turn.
    let lines = size.1.saturating_sub(2).max(SERIES.len());
    Page::of(size, Scroll::Line(0), |page| {
        for (at, series) in SERIES.iter().enumerate() {
            let height = (lines + SERIES.len() - 1 - at) / SERIES.len();
            let values: Vec<_> = samples.iter().map(series.value).collect();
            series.fill(page, &values, height, cursor);
        }
        page.line(|row| draw(row.gap(NAME + FIGURE), marks(console, chart, samples), cursor));
        page.line(|row| draw(row.gap(NAME + FIGURE), axis(console, chart, cursor), None));
    })
}

impl Series {
    /// Draws one chart. The figure beside it is that of the chosen or the last column, and a chart
    /// of several lines also has its peak. A column without a figure is a dot, not a zero.
    fn fill(&self, page: &mut Page, values: &[Option<f64>], height: usize, cursor: Option<usize>) {
        let peak = values.iter().flatten().copied().fold(0.0, f64::max);
        let eighths = |value: f64| {
            let reached =
                |&step: &u64| value * float(8 * height as u64) > peak.max(self.least) * float(step);
            // The top eighth stays empty, so that two charts never touch.
            (0..8 * height as u64 - 1).filter(reached).count()
        };
        let eighths: Vec<_> = values.iter().map(|value| value.map(eighths)).collect();
        let current = cursor.map_or(values.last(), |at| values.get(at)).copied().flatten();
        for line in (0..height).rev() {
            let cell = |eighths: &Option<usize>| match eighths {
                None | Some(0) if line > 0 => (self.severity.into(), ' '),
                None => (Role::Border { focused: false }, '·'),
                Some(0) => (Role::Border { focused: false }, '▁'),
                Some(eighths) => {
                    (self.severity.into(), BLOCKS[eighths.saturating_sub(8 * line).min(8)])
                }
            };
            page.line(|row| {
                let row = match line {
                    0 => {
                        let figure = current.map_or(traffic::UNKNOWN.to_owned(), self.show);
                        row.cell(Severity::Plain, self.name, NAME).number(
                            Role::Strong(Severity::Plain),
                            figure,
                            FIGURE,
                        )
                    }
                    _ if line + 1 == height && peak > 0.0 => row.number(
                        Severity::Faint,
                        format!("peak {}", (self.show)(peak)),
                        NAME + FIGURE,
                    ),
                    _ => row.gap(NAME + FIGURE),
                };
                draw(row, eighths.iter().map(cell).collect(), cursor)
            });
        }
    }
}

/// Returns the line that marks deploys and crashes. A deploy is named where there is room.
fn marks(console: &Console, chart: &Chart, samples: &[Sample]) -> Vec<Cell> {
    let mut cells = vec![(Severity::Plain.into(), ' '); chart.columns as usize];
    let style = |kind| {
        let (severity, sign) = render::event_style(kind);
        (Role::Strong(severity), sign)
    };
    for (cell, _) in cells.iter_mut().zip(samples).filter(|(_, sample)| sample.crashes > 0) {
        *cell = style(EventKind::Crash);
    }
    let record =
        chart.subject.as_ref().and_then(|subject| console.store.records.get(&subject.root()));
    let service = record.map(|it| route::service_of(it).unwrap_or_else(|| it.address.clone()));
    let changes =
        console.timeline.changes.value.iter().flatten().filter(|it| it.kind == EventKind::Deploy);
    let own = changes.filter(|it| {
        service.as_ref().map_or(it.address.kind() != var::KIND, |own| it.address == *own)
    });
    let last = cells.len() - 1;
    let is_newer = |at| {
        (at > chart.from && at < chart.from + chart.step * (chart.columns + 2)).then_some(last)
    };
    let deploys: Vec<_> =
        own.filter_map(|it| Some((chart.column_of(it.at).or(is_newer(it.at))?, it))).collect();
    for &(at, _) in &deploys {
        cells[at] = style(EventKind::Deploy);
    }
    for (at, deploy) in deploys.into_iter().rev() {
        let (verb, what) =
            (deploy.message.split(' ').next().unwrap_or_default(), deploy.message.split_once(": "));
        let what = what.map(|(_, what)| what.trim_start_matches("var.").replace('"', ""));
        // Each cell holds one character, so only plain text is written.
        let what = what.filter(|it| it.chars().all(|c| c.is_ascii_graphic() || " →".contains(c)));
        let mut names = what.map(|it| text::shorten(&it, 24)).into_iter().chain([verb.to_owned()]);
        let before = |name: &str| at.checked_sub(name.chars().count() + 1);
        let _ = names.any(|name| {
            [Some(at + 2), before(&name)]
                .into_iter()
                .flatten()
                .any(|at| write(&mut cells, at, Severity::Busy.into(), &name))
        });
    }
    cells
}

/// Returns the line of times: how long ago, and the chosen time.
fn axis(console: &Console, chart: &Chart, cursor: Option<usize>) -> Vec<Cell> {
    let mut cells = vec![(Severity::Plain.into(), ' '); chart.columns as usize];
    if let Some((at, rewind)) = cursor.zip(console.rewind.as_ref()) {
        let time = rewind.at.time_of_day();
        let at = at.saturating_sub(time.len() / 2).min(cells.len().saturating_sub(time.len()));
        write(&mut cells, at, Role::Staged, &time);
    }
    let end = chart.span_of(chart.columns - 1).end;
    let behind = console.recorded_until().since(end);
    for back in (0..chart.columns).step_by(TICKS_EVERY) {
        let ago = behind + chart.step * back;
        let label =
            if ago == Duration::ZERO { "now".to_owned() } else { format!("-{}", text::age(ago)) };
        if let Some(at) = ((chart.columns - back) as usize).checked_sub(label.len()) {
            write(&mut cells, at, Severity::Faint.into(), &label);
        }
    }
    cells
}
