//! Snapshots of each screen and dialog at 80×24 and 250×60, and tests of the colours that snapshots
//! omit.

use ratatui::{
    layout::Size,
    style::{Color, Modifier},
};
use serde_json::json;
use unicode_width::UnicodeWidthStr;

use super::shop::*;
use crate::{
    console::{
        message::Message,
        state::{ConnectionState, Console},
        view,
    },
    engine::Step,
    kinds::service,
    model::*,
    ops::{Preview, Question},
};

/// Replays the scene at each size, because some keys choose the layout from the available space.
fn both_sizes(name: &str, start: fn() -> Console, play: impl Fn(&mut Console)) {
    at_sizes([(80, 24), (250, 60)], name, start, play);
}

pub fn at_sizes(
    sizes: [(u16, u16); 2],
    name: &str,
    start: fn() -> Console,
    play: impl Fn(&mut Console),
) {
    let shown = sizes.map(|(width, height)| {
        let mut console = start();
        console.size = Size::new(width, height);
        play(&mut console);
        screen(&mut console, width, height)
    });
    insta::with_settings!({ prepend_module_to_snapshot => false, omit_expression => true }, {
        insta::assert_snapshot!(name, shown.join("\n"));
    });
}

fn scenes(all: &[(&str, &str)]) {
    for (name, keys) in all {
        both_sizes(name, shop, |console| drop(press(console, keys)));
    }
}

#[test]
fn the_panes() {
    scenes(&[
        ("overview", ""),
        ("staged", " j ++"),
        ("tree", "TI"),
        ("crashed", "jij"),
        ("drift", "jjjd"),
        ("steps", "2j"),
        ("problems", "!z"),
        ("filter", "/wk"),
        ("no_match", "/zzz\r"),
    ]);
    both_sizes("gone", shop, |console| remove(console, "service.web"));
    both_sizes("read_only", || shop_with("read_only = true"), |console| drop(press(console, "+")));
}

#[test]
fn the_dialogs() {
    scenes(&[
        ("help", "?"),
        ("palette", ":re"),
        ("palette_fields", ":set web "),
        ("count", "s1"),
        ("scale_to_zero", "---\r"),
        ("stop", "*S"),
        ("restart", "ijR"),
        ("interrupted", "G\r"),
        ("forget", "G\rf"),
        ("cancel", "x"),
        ("operation", "2j\r"),
        ("targets", "3\r"),
        ("record", ":get\r"),
        ("messages", "tm"),
        ("quit", "rq"),
        ("suspend", "r\x1a"),
    ]);
}

#[test]
fn an_operation_s_question() {
    both_sizes("rollback", shop, |console| {
        press(console, "u");
        let edit = Difference {
            field: "command".into(),
            from: Some("./web".into()),
            to: Some("./old".into()),
        };
        let steps = vec![Step::of_record(&at("service.web"), Action::Update, vec![edit])];
        let preview = Preview { steps, ..Preview::default() };
        let prompt = "Roll service.web back to revision 7?".to_owned();
        console.update(Message::Asked(last_job(console), Box::new(Question { prompt, preview })));
    });
}

#[test]
fn the_conflicts() {
    both_sizes("conflict_of_counts", shop, |console| {
        press(console, "+\r");
        collide(console, &web(2));
    });
    both_sizes("conflict_of_texts", shop, |console| {
        let text = |a, f| json!({"command": format!("a = {a}\nb\nc\nd\nf = {f}\n")});
        commit(console, |txn| applied(txn, "service.web", &text(1, 6), &[]));
        let opened = press(console, "e");
        save(console, opened, "", Ok(fields::of(&text(1, 66))));
        collide(console, &text(11, 6));
    });
    both_sizes("conflict_of_edits", shop, |console| {
        let opened = press(console, "e");
        let mine = fields::overlaid(
            &fields::of(&web(4)),
            fields::of(&json!({"command": "./web --fast", "dir": "v2"})),
        );
        save(console, opened, "", Ok(mine));
        let theirs = fields::overlaid(
            &fields::of(&web(5)),
            fields::of(&json!({"command": "./web --safe", "port": 9200})),
        );
        collide(console, &theirs.into());
        press(console, "m");
    });
}

#[test]
fn the_logs_and_the_history() {
    let written = |number| match number % 3 {
        0 => format!("\x1b[32mINFO\x1b[m 注文 {number}"),
        1 => format!("\x1b[31mERROR\x1b[m\tslow: {}", "SELECT * FROM orders; ".repeat(6)),
        _ => "a bell \x07 and a wipe \x1b[2J".to_owned(),
    };
    for (name, keys) in [("logs", ""), ("logs_searched", "wt/error\rn")] {
        both_sizes(name, shop, |console| {
            press(console, "l");
            log(console, (0..80).map(written));
            press(console, keys);
        });
    }
    for (name, keys) in [("history", "j"), ("change", "\r")] {
        both_sizes(name, shop, |console| {
            press(console, "H");
            history(console);
            press(console, keys);
        });
    }
}

#[test]
fn a_check_fills_in_the_matrix_as_each_target_responds() {
    both_sizes("check", shop, |console| {
        press(console, "3C");
        let ports = |ports: &[u16]| ports.iter().copied().map(service::endpoint).collect();
        let answer = TargetReport {
            check: true,
            serving: ports(&[9100, 9101, 9177]),
            create: ports(&[9102]),
            destroy: ports(&[9177]),
            ..TargetReport::empty(at("route.shop[edge-b]"), NOW)
        };
        let check = Operation::new(Id(7), Verb::Check, String::new(), "ops@box".into(), ago(100));
        console.update(Message::Progress(
            last_job(console),
            Box::new(Operation { targets: vec![answer], ..check }),
        ));
    });
}

#[test]
fn empty_screens_say_what_to_do_next() {
    let broken = || ConnectionState::Broken {
        cause: "the store failed: disk I/O error".into(),
        since: ago(12_000),
    };
    let bindings = [
        ("loading", ConnectionState::Opening),
        ("no_manifest", ConnectionState::NoManifest),
        ("empty", ConnectionState::NoStore),
        ("failed", broken()),
    ];
    for (name, link) in bindings {
        both_sizes(
            name,
            || opened(""),
            |console| drop(console.update(Message::Connection(link.clone()))),
        );
    }
    both_sizes("disconnected", shop, |console| drop(console.update(Message::Connection(broken()))));
}

#[test]
fn states_and_differences_have_their_colours() {
    let mut console = shop_with("theme = 'terminal'");
    press(&mut console, "jjj");
    let colours =
        ["in sync", "drifted", "reading", "undecided"].map(|word| cell_of(&mut console, word).fg);
    // The header comes first. Its count is not green beside a verdict of trouble, and nothing is red
    // while users are served.
    assert_eq!(colours, [Color::DarkGray, Color::Yellow, Color::Cyan, Color::Yellow]);
    assert!(cell_of(&mut console, "debug").modifier.contains(Modifier::UNDERLINED));
    assert!(!cell_of(&mut console, "log = ").modifier.contains(Modifier::UNDERLINED));
}

#[test]
fn without_colours_no_cell_has_one_not_even_from_a_log() {
    let mut console = shop_with("theme = 'none'");
    console.size = Size::new(250, 60);
    press(&mut console, "+l");
    log(&mut console, ["\x1b[31;44mred".to_owned()]);
    assert!(screen(&mut console, 250, 60).contains("red"));
    assert!(
        view::draw(&console)
            .cells
            .content
            .iter()
            .all(|it| (it.fg, it.bg) == (Color::Reset, Color::Reset))
    );
}

#[test]
fn a_dialog_s_border_stays_aligned_over_wide_characters() {
    for width in 100..104 {
        let mut console = shop();
        press(&mut console, "l");
        log(&mut console, (0..40).map(|_| "語".repeat(80)));
        press(&mut console, "S");
        let screen = screen(&mut console, width, 24);
        let question = screen.lines().find(|line| line.contains("Stop service.web?")).unwrap();
        let top = screen.lines().find(|line| line.contains('╭')).unwrap();
        let column = |line: &str, sign| line.split_once(sign).unwrap().0.width();
        assert_eq!(column(question, '│'), column(top, '╭'));
    }
}
