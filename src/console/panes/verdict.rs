//! The top line: whether users are served, and if not, why and since when.

use unicode_width::UnicodeWidthStr;

use super::row::{Row, wrap_within};
use crate::{
    console::{settings::Role, state::Console},
    model::text,
    render::Severity,
};

/// Below this width, a cause always gets two lines, so that the panes stay put while its figures
/// change.
const NARROW: usize = 120;

/// Returns the badges before the message.
fn badges(console: &Console) -> Vec<(Role, String)> {
    let (verdict, time) = (console.verdict(), console.time());
    let past = console.shown_past().map(|_| {
        let day = if console.now.since(time).as_secs() >= 12 * 3600 {
            time.to_string()
        } else {
            time.time_of_day()
        };
        let ago = text::age(console.now.since(time));
        (Role::Badge(Severity::Busy), format!(" {ago} ago, {day} UTC "))
    });
    past.into_iter()
        .chain([(Role::Badge(verdict.severity()), format!(" {} ", verdict.heading(time)))])
        .collect()
}

fn message(console: &Console) -> String {
    let verdict = console.verdict();
    let more = verdict.causes.len().checked_sub(1).filter(|&more| more > 0);
    let more = more.map(|more| format!(" (+{more} more)")).unwrap_or_default();
    format!("· {}{more}", verdict.message)
}

pub fn height(console: &Console) -> u16 {
    let (verdict, width) = (console.verdict(), usize::from(console.size.width));
    if console.listing.total() == 0 && console.rewind.is_none() {
        return 0;
    }
    let length = badges(console).iter().map(|(_, text)| text.width()).sum::<usize>()
        + message(console).width();
    let is_long = length + 1 >= width || (width < NARROW && verdict.affects_users());
    1 + u16::from(is_long && console.size.height >= 12)
}

pub fn rows(console: &Console, width: usize) -> Vec<Row> {
    let verdict = console.verdict();
    let badge = |row: Row, (role, text)| row.text(role, text);
    let first = badges(console).into_iter().fold(Row::new(width), badge).gap(1);
    let role = match verdict.worst() {
        Some(_) => Role::Strong(verdict.severity()),
        None if verdict.last_incident.is_some() => Severity::Warning.into(),
        None => Severity::Plain.into(),
    };
    let message = message(console);
    let mut lines = wrap_within(&message, first.left(), height(console).max(1).into()).into_iter();
    let first = first.text(role, lines.next().unwrap_or_default());
    [first].into_iter().chain(lines.map(|line| Row::new(width).gap(1).text(role, line))).collect()
}
