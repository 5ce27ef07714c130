//! Tests of scaling and editing, from key press to write, including conflicts with other people's
//! changes.

use serde_json::json;

use super::shop::*;
use crate::{
    console::{message::Message, state::Effect},
    model::{Id, Operation, Verb, fields},
    ops::{Draft, Edit, Error, Request, Summary},
};

#[test]
fn a_staged_count_is_one_write_on_enter_and_none_before() {
    let mut console = shop();
    assert_eq!(requests(&mut console, "+\x1b\r"), []);
    assert_eq!(requests(&mut console, "++++-+"), [], "the bound is 5");
    assert_eq!(requests(&mut console, "\r\r"), [count("service.web", 3, 5)]);
}

#[test]
fn marked_services_are_each_scaled_from_their_own_count() {
    let mut console = shop();
    let wanted = [count("service.web", 3, 5), count("service.worker", 1, 4)];
    assert_eq!(requests(&mut console, "*+++\r"), wanted);
}

#[test]
fn a_count_builds_on_one_that_has_only_just_been_sent() {
    let mut console = shop();
    assert_eq!(
        requests(&mut console, "+\r+\r"),
        [count("service.web", 3, 4), count("service.web", 4, 5)]
    );
}

#[test]
fn destructive_commands_ask_for_confirmation_and_default_to_cancel() {
    for keys in ["---\r", "s0\r", ":scale web -3\r", "S", "R", ":stop web\r", ":forget config\r"] {
        let mut console = shop();
        assert_eq!(requests(&mut console, &format!("{keys}\r")), [], "{keys}");
        assert_eq!(requests(&mut console, &format!("{keys}y")).len(), 1, "{keys}");
        assert_eq!(requests(&mut shop(), &format!("{keys}\t\r")).len(), 1, "{keys}");
    }
}

#[test]
fn a_scale_request_includes_the_count_the_operator_first_saw() {
    for (begin, end) in [("s", "5\r"), ("+", "+\r")] {
        let mut console = shop();
        press(&mut console, begin);
        commit(&mut console, |txn| applied(txn, "service.web", &web(1), &[]));
        assert_eq!(requests(&mut console, end), [count("service.web", 3, 5)]);
    }
}

#[test]
fn an_invalid_count_keeps_the_dialog_open_with_the_error() {
    for (typed, why) in [("1.5", "a whole number"), ("9", "from 0 to 5"), ("-4", "from 0 to 5")] {
        let mut console = shop();
        assert_eq!(requests(&mut console, &format!("s{typed}\r")), []);
        assert!(screen(&mut console, 80, 24).contains(why), "{typed}");
        assert_eq!(requests(&mut console, "+1\r"), [count("service.web", 3, 4)]);
    }
}

#[test]
fn pasting_a_count_clears_the_previous_error() {
    let mut console = shop();
    press(&mut console, "s1.5\r");
    console.update(Message::Paste("4".into()));
    assert!(!screen(&mut console, 80, 24).contains("a whole number"));
    assert_eq!(requests(&mut console, "\r"), [count("service.web", 3, 4)]);
}

fn merge(base: &serde_json::Value, mine: &serde_json::Value) -> Request {
    change("service.web", Edit::Merge(Draft { base: fields::of(base), mine: fields::of(mine) }))
}

#[test]
fn a_conflict_writes_only_what_is_chosen() {
    let choose = |keys| {
        let mut console = shop();
        press(&mut console, "++\r");
        collide(&mut console, &web(2));
        requests(&mut console, keys)
    };
    assert_eq!(choose("\r\rym"), [merge(&web(2), &web(5))]);
    assert_eq!(choose("b"), [merge(&web(2), &web(4))]);
    assert_eq!((choose("t"), choose("\x1bm")), (vec![], vec![]));
}

/// Returns the text that the editor opens with, and the errors shown above it.
fn reopened(effects: &[Effect]) -> (&str, Vec<&str>) {
    let [Effect::Edit(editing)] = effects else { panic!("no editor opens: {effects:?}") };
    (&editing.text, editing.errors.iter().map(|(_, why)| why.as_str()).collect())
}

#[test]
fn an_invalid_edit_reopens_with_its_error_and_all_that_was_typed() {
    let mut console = shop();
    let opened = press(&mut console, "eDy");
    assert!(reopened(&opened).0.contains("instances = 3"));
    let opened = save(&mut console, opened, "typed", Err("wrong"));
    assert_eq!(reopened(&opened), ("typed", vec!["wrong"]));
    let sent = save(&mut console, opened, "mended", Ok(fields::of(&web(4))));
    assert_eq!(requests_in(sent), [merge(&web(3), &web(4))]);

    let refused = Err(Error::Invalid("its port is taken".into()));
    let opened = console.update(Message::Finished(last_job(&console), Box::new(refused)));
    assert_eq!(reopened(&opened), ("mended", vec!["its port is taken"]));

    // Saving a rejected edit unchanged must not trap the operator in the editor.
    assert_eq!(save(&mut console, opened, "mended", Err("wrong")), []);
    assert!(notice(&console).contains("is kept"));
    assert_eq!(reopened(&press(&mut console, "e")).0, "mended");
}

#[test]
fn a_stored_edit_drops_its_draft_and_the_next_edit_starts_from_the_record() {
    let mut console = shop();
    let opened = press(&mut console, "e");
    save(&mut console, opened, "first", Ok(fields::of(&web(4))));
    let (first, stored) = (
        last_job(&console),
        Operation::new(Id(8), Verb::Set, "service.web".into(), String::new(), NOW),
    );
    assert_eq!(
        console.update(Message::Progress(first, Box::new(stored))),
        [Effect::DropDraft("draft".into())]
    );
    commit(&mut console, |txn| applied(txn, "service.web", &web(4), &[]));

    let opened = press(&mut console, "e");
    assert_eq!(console.update(Message::Finished(first, Box::new(Ok(Summary::default())))), []);
    let sent = save(&mut console, opened, "undone", Ok(fields::of(&web(3))));
    assert_eq!(requests_in(sent), [merge(&web(4), &web(3))]);
}

#[test]
fn a_conflict_that_comes_while_keys_are_pressed_waits_for_a_pause() {
    let mut console = shop();
    press(&mut console, "++\rj");
    collide(&mut console, &web(2));
    assert_eq!(requests(&mut console, "T"), []);
    assert!(console.dialog().is_none());
    console.now = NOW + std::time::Duration::from_secs(1);
    console.update(Message::Tick);
    assert_eq!(requests(&mut console, "m"), [merge(&web(2), &web(5))]);
}

#[test]
fn conflicting_fields_are_resolved_one_by_one_and_the_rest_is_merged() {
    let mut console = shop();
    let spec = |count, command, more| {
        fields::overlaid(
            &fields::overlaid(&fields::of(&web(count)), fields::of(&json!({"command": command}))),
            fields::of(&more),
        )
    };
    let opened = press(&mut console, "e");
    save(&mut console, opened, "", Ok(spec(4, "mine", json!({"dir": "mine"}))));
    let theirs = spec(5, "theirs", json!({"user": "theirs"})).into();
    collide(&mut console, &theirs);
    let settled = spec(5, "mine", json!({"dir": "mine", "user": "theirs"})).into();
    assert_eq!(requests(&mut console, "tumt"), [merge(&theirs, &settled)]);
}

#[test]
fn a_rollback_targets_the_selected_change_and_checks_the_current_revision() {
    let mut console = shop();
    press(&mut console, "H");
    history(&mut console);
    let [Request::Rollback { name, to, guard }] = &requests(&mut console, "ju")[..] else {
        panic!("no rollback")
    };
    assert_eq!(
        (&**name, to.map(|it| it.0), guard.revision.map(|it| it.0)),
        ("service.web", Some(7), Some(1))
    );
}
