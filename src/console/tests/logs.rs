//! Tests of the log viewer.

use ratatui::style::Color;

use super::shop::*;
use crate::console::{
    message::Message,
    state::{Console, Effect},
};

fn with_lines(count: usize) -> Console {
    let mut console = shop();
    press(&mut console, "l");
    log(&mut console, (0..count).map(|number| format!("line {number}.")));
    console
}

fn shows(console: &mut Console, text: &str) -> bool {
    screen(console, 80, 24).contains(text)
}

#[test]
fn the_view_stays_where_it_was_scrolled_to_until_it_reaches_the_end() {
    let mut console = with_lines(100);
    press(&mut console, "k");
    log(&mut console, ["newer".to_owned()]);
    assert!(shows(&mut console, "line 98.") && !shows(&mut console, "line 99."));
    press(&mut console, "jj");
    log(&mut console, ["newest".to_owned()]);
    assert!(shows(&mut console, "newest"));
}

#[test]
fn a_search_goes_backwards_and_wraps_around() {
    let mut console = with_lines(100);
    for (keys, found) in
        [("/LINE", None), ("\x1b/7.\r", Some(97)), ("nn", Some(77)), ("NNN", Some(7))]
    {
        press(&mut console, keys);
        assert_eq!(console.logs.found, found);
    }
    assert!(shows(&mut console, "▸[1] line 7."));
}

#[test]
fn a_search_that_finds_nothing_leaves_the_view_where_it_was() {
    for keys in ["/line 1x\r", "/line 1\x1b"] {
        let mut console = with_lines(100);
        press(&mut console, keys);
        assert!(console.logs.is_following(), "{keys}");
    }
}

#[test]
fn every_part_of_a_line_taller_than_the_pane_can_be_read() {
    let mut console = with_lines(0);
    log(&mut console, [format!("head{}tail", "語".repeat(2000))]);
    assert!(shows(&mut console, "head"));
    press(&mut console, "w");
    assert!(shows(&mut console, "tail") && !shows(&mut console, "head"));
    press(&mut console, "g");
    assert!(shows(&mut console, "head"));
}

#[test]
fn a_flood_keeps_only_its_last_lines() {
    let mut console = with_lines(25_000);
    press(&mut console, "g");
    assert!(shows(&mut console, "line 15000."));
    assert_eq!(console.logs.numbers().len(), 10_000);
}

#[test]
fn a_paused_view_keeps_its_lines_during_a_flood_and_catches_up_afterwards() {
    let mut console = with_lines(100);
    press(&mut console, "f");
    log(&mut console, (0..25_000).map(|_| "flood".to_owned()));
    assert!(shows(&mut console, "line 99.") && shows(&mut console, "+ below"));
    assert!(matches!(press(&mut console, "f")[..], [Effect::FollowLogs(..)]));
}

#[test]
fn colours_are_kept_and_other_escapes_are_spelled_out() {
    let mut console = with_lines(0);
    log(
        &mut console,
        ["\x1b[38;5;208mamber\x1b[m plain", "\x1b[31m\x1b]0;title\x07"].map(str::to_owned),
    );
    assert_eq!(
        ["amber", "plain"].map(|word| cell_of(&mut console, word).fg),
        [Color::Indexed(208), Color::Reset]
    );
    assert!(shows(&mut console, r"\u{1b}]0;title\u{7}"));
}

/// Returns the number and the names of each log that these effects open.
fn followed(effects: Vec<Effect>) -> Vec<(u64, Vec<String>)> {
    let names = |effect| match effect {
        Effect::FollowLogs(number, query, _) => Some((number, query?.names)),
        _ => None,
    };
    effects.into_iter().filter_map(names).collect()
}

#[test]
fn a_named_log_opens_while_no_row_is_selected() {
    let mut console = shop();
    let effects = press(&mut console, "/zzz\r:logs agent\r");
    assert_eq!(console.listing.selected(), None);
    assert_eq!(followed(effects), [(1, vec!["agent".to_owned()])]);
}

#[test]
fn late_lines_of_another_log_are_dropped() {
    let mut console = with_lines(1);
    let before = console.logs.opened;
    assert_eq!(
        followed(press(&mut console, "i")),
        [(before + 1, vec!["service.web[0]".to_owned()])]
    );
    console.update(Message::Logs(before, Err("late".into())));
    assert_eq!((console.logs.numbers().len(), console.logs.outcome), (0, None));
}
