//! Tests of the record list: its contents, its order, and which row a key acts on.

use crossterm::event::{KeyModifiers, MouseButton, MouseEvent, MouseEventKind};
use serde_json::json;

use super::shop::*;
use crate::{
    console::{message::Message, state::Tab},
    kinds::service,
    model::{Entry, Record, fields},
    ops::{Condition, Edit, Guard, Request},
    store::{Txn, keys},
};

fn after(keys: &str) -> String {
    let mut console = shop();
    press(&mut console, keys);
    listed(&console).join(" ").replace("service.", "")
}

#[test]
fn the_filter_is_fuzzy_and_knows_kinds_and_states() {
    assert_eq!(after("/wkr"), "worker");
    assert_eq!(after("/kind:file,route"), "route.shop file.config");
    assert_eq!(after("/s:sync k:serv"), "web");
    assert_eq!((after("/wr"), after("/'wr")), ("worker".into(), String::new()));
    assert_eq!(after("/drift"), "file.config");
    assert_eq!(after("/!service !k:script"), "route.shop file.config");
    assert_eq!(after("/wkr\x1b"), after(""));
    assert_eq!(after(":services\r"), "web worker");
}

#[test]
fn sorting_the_problems_filter_and_the_tree_list_the_right_rows() {
    assert_eq!(after("o"), "script.bucket file.config route.shop web worker");
    assert_eq!(after("oo"), "script.bucket worker file.config web route.shop");
    assert_eq!(after("O"), "script.bucket file.config route.shop worker web");
    assert_eq!(after("!"), "worker file.config script.bucket");
    assert_eq!(after("Ti"), "worker file.config web web[0] web[1] web[2] route.shop script.bucket");
}

#[test]
fn a_key_acts_on_the_selected_address_when_rows_are_added_or_deleted() {
    let mut console = shop();
    commit(&mut console, |txn| applied(txn, "service.api", &json!({"instances": 1}), &[]));
    assert_eq!(requests(&mut console, "oO+\r"), [count("service.web", 3, 4)]);
    remove(&mut console, "service.web");
    assert_eq!(press(&mut console, "+\rDSyRye$"), []);
    assert_eq!(notice(&console), "service.web no longer exists; select another row");
}

#[test]
fn a_confirmation_keeps_its_target_while_the_rows_change() {
    let mut console = shop();
    press(&mut console, "S");
    remove(&mut console, "service.web");
    let [Request::Change { name, .. }] = &requests(&mut console, "y")[..] else {
        panic!("no change")
    };
    assert_eq!(name, "service.web");
}

#[test]
fn a_fixed_problem_stays_listed_while_it_is_selected() {
    let mut console = shop();
    press(&mut console, "!j");
    commit(&mut console, |txn| _ = txn.remove(keys::stored_observation(&at("file.config"))));
    assert_eq!(listed(&console), ["service.worker", "file.config", "script.bucket"]);
    press(&mut console, "j");
    assert_eq!(listed(&console), ["service.worker", "script.bucket"]);
    assert_eq!(console.listing.selected(), Some(&at("script.bucket")));
}

#[test]
fn a_record_is_pending_once_an_output_it_refers_to_changes() {
    let mut console = shop();
    let port = |number: u16| {
        let entry = Entry {
            outputs: service::outputs(service::endpoint(number)),
            ..shop().store.entry(&at("service.web")).unwrap().value.clone()
        };
        move |txn: &mut Txn| _ = txn.put(keys::entry(&entry.id()), &entry)
    };
    commit(&mut console, |txn| {
        applied(
            txn,
            "file.port",
            &json!({"path": "p", "content": "is ${{ service.web.port }}"}),
            &["service.web"],
        );
        let hash = Record::hash_of(&fields::of(
            &json!({"path": "p", "content": "is ${{ service.web.port }}"}),
        ));
        let inputs = fields::of(&json!({"path": "p", "content": "is 1"}));
        let entry = Entry { applied: Some(hash), ..Entry::new(at("file.port"), 1, inputs) };
        txn.put(keys::entry(&entry.id()), &entry);
    });
    for (number, condition) in [(1, Condition::InSync), (2, Condition::Pending)] {
        commit(&mut console, port(number));
        assert_eq!(console.listing.condition(&at("file.port")), Some(&condition));
    }
}

#[test]
fn marked_rows_share_one_operation_that_skips_deleted_records() {
    let mut console = shop();
    press(&mut console, "/!serv\r*\x1b");
    assert!(console.marks.is_empty());
    press(&mut console, "*");
    remove(&mut console, "route.shop");
    let names = vec!["file.config".to_owned(), "script.bucket".to_owned()];
    let delete = Request::Delete { names: names.clone(), guard: Guard::default() };
    assert_eq!(requests(&mut console, "rrrD"), [Request::Refresh { names, check: false }, delete]);
}

#[test]
fn a_key_does_nothing_when_all_marked_rows_are_deleted() {
    let mut console = shop();
    press(&mut console, "j k");
    remove(&mut console, "service.worker");
    assert_eq!(requests(&mut console, "+\rDrcSy"), []);
}

#[test]
fn an_instance_can_be_restarted_but_not_deleted() {
    let mut console = shop();
    let [Request::Change { edit, .. }] = &requests(&mut console, "ijjDRy")[..] else {
        panic!("not one change")
    };
    assert_eq!(*edit, Edit::Restart(Some(1)));
}

#[test]
fn a_click_selects_the_row_or_the_tab_under_it() {
    let mut console = shop();
    for word in ["file.config", "History"] {
        let screen = screen(&mut console, 160, 44);
        let (row, before) = (0..)
            .zip(screen.lines())
            .find_map(|(row, line)| {
                Some((row, line.split_once(word)?.0))
                    .filter(|(_, before)| word == "History" || before.chars().count() < 9)
            })
            .unwrap();
        let (kind, column) =
            (MouseEventKind::Down(MouseButton::Left), before.chars().count().try_into().unwrap());
        console.update(Message::Mouse(MouseEvent {
            kind,
            column,
            row,
            modifiers: KeyModifiers::NONE,
        }));
    }
    assert_eq!((console.listing.selected(), console.tab), (Some(&at("file.config")), Tab::History));
}
