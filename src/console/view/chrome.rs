//! The lines above and below the panes.

use ratatui::text::Line;
use unicode_width::UnicodeWidthStr;

use super::{row::Row, theme};
use crate::{
    console::{
        Opening,
        commands::COMMANDS,
        state::{Console, Dialog},
    },
    model::text,
    ops::{self, Tone},
    providers::{balancer, service},
};

pub fn header_height(console: &Console) -> u16 {
    1 + u16::from(console.opening == Opening::Demo)
}

pub fn header(console: &Console, width: usize) -> Vec<Line<'static>> {
    let store = &console.store;
    let (tone, agent) = match &store.agent {
        Some(_) => (Tone::Faint, "agent up"),
        None if ops::wants_agent(&console.kinds, store) => (Tone::Warning, "agent down"),
        None => (Tone::Faint, "no agent needed"),
    };
    let place = if width >= 100 {
        format!(" · embedded · rev {} · ", store.revision)
    } else {
        " · ".to_owned()
    };
    let name =
        text::shorten(&store.name.clone().unwrap_or_else(|| console.folder.name()), width / 4);
    let title = Row::new(width)
        .styled(theme::brand(), " trueup ")
        .gap(1)
        .styled(theme::strong(Tone::Plain), name);
    let title = title.text(Tone::Faint, place).text(tone, agent);
    // The gravest counts are the last to be dropped for want of room.
    let mut counts: Vec<_> = console
        .tally
        .iter()
        .map(|(&(tone, word), count)| (tone, format!("  {count} {word}")))
        .collect();
    while !counts.is_empty()
        && counts.iter().map(|(_, count)| count.len()).sum::<usize>() + 2 > title.left()
    {
        counts.remove(0);
    }
    let tally =
        counts.into_iter().fold(Row::new(width), |row, (tone, count)| row.text(tone, count));
    let mut lines = vec![title.flush_right(tally.gap(1)).line()];
    if console.opening == Opening::Demo {
        lines.push(demo_line(console, width));
    }
    lines
}

/// What an operator needs in order to poke at the demo from another terminal.
fn demo_line(console: &Console, width: usize) -> Line<'static> {
    let mut row = Row::new(width)
        .text(Tone::Faint, " cd ")
        .text(Tone::Plain, console.folder.root().to_string_lossy());
    let urls = console.store.entries_of(balancer::KIND).filter_map(|entry| balancer::url(entry));
    let curls = urls.map(|url| ("curl", url.trim_start_matches("http://")));
    for (command, arguments) in curls.chain([("./trueup", "scale web 5")]) {
        if command.len() + arguments.len() + 4 <= row.left() {
            row = row.text(Tone::Faint, format!("   {command} ")).text(Tone::Plain, arguments);
        }
    }
    row.line()
}

pub fn footer(console: &Console, width: usize) -> Vec<Line<'static>> {
    vec![notice(console, Row::new(width).gap(1)).line(), hints(console, width)]
}

fn notice(console: &Console, row: Row) -> Row {
    if let Some(error) = &console.store_error {
        return row.text(Tone::Bad, format!("this view is stale: {error}"));
    }
    let staged = console.staged.keys().filter_map(|address| {
        let record = console.store.records.get(address)?;
        Some(format!(
            "{address} {} → {}",
            service::count(&record.spec),
            console.staged_count(record)?
        ))
    });
    match (text::listed(staged), &console.notice) {
        (staged, notice) if !staged.is_empty() => {
            let aside = notice.as_ref().filter(|notice| notice.tone != Tone::Good);
            let row = row.styled(theme::staged(), format!("staged: {staged}")).gap(3);
            aside.into_iter().fold(row, |row, notice| row.text(notice.tone, &notice.text))
        }
        (_, Some(notice)) => row.text(notice.tone, &notice.text),
        _ => row,
    }
}

fn hints(console: &Console, width: usize) -> Line<'static> {
    let mut hints: Vec<(&str, &str)> = match console.dialogs.front() {
        Some(Dialog::Count { .. }) => vec![("Enter", "commit"), ("Esc", "cancel")],
        Some(Dialog::Text { question: Some(_), .. }) => {
            vec![("y", "yes"), ("Esc", "no"), ("j/k", "scroll")]
        }
        Some(_) => vec![("Esc", "close"), ("j/k", "scroll")],
        None => COMMANDS
            .iter()
            .filter_map(|command| Some((command.label, (command.hint)(console)?)))
            .collect(),
    };
    // Help and quit, the last two, always stay.
    while hints.len() > 2
        && hints.iter().map(|(key, word)| key.width() + word.width() + 3).sum::<usize>() > width
    {
        hints.remove(hints.len() - 3);
    }
    let hint = |row: Row, (key, word): (&str, &str)| {
        row.gap(1).styled(theme::key(), key).gap(1).text(Tone::Faint, word).gap(1)
    };
    hints.into_iter().fold(Row::new(width), hint).line()
}
