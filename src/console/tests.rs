//! The console without a terminal: messages in, effects and frames out.

use std::sync::Arc;

use crossterm::event::{KeyCode, KeyEvent};
use ratatui::{Terminal, backend::TestBackend, buffer::Buffer, layout::Size, style::Color};
use serde_json::{Value, json};

use super::{Opening, commands::COMMANDS, effects::Effect, state::Console, update::Message, view};
use crate::{
    model::*,
    ops::{Count, Edit, Guard, Request},
    os::Folder,
    providers::{Kinds, service},
    store::{Item, State, Txn, Update, Write, keys},
};

const NOW: Timestamp = Timestamp(1_000_000);

fn at(address: &str) -> Address {
    address.parse().unwrap()
}

fn ago(millis: u64) -> Timestamp {
    Timestamp(NOW.0 - millis)
}

/// Passes the writes to the console as the store's next revision.
fn commit(console: &mut Console, txn: Txn) {
    let mut update =
        Update { revision: Revision(console.store.revision.0 + 1), ..Update::default() };
    for write in txn.writes {
        match write {
            Write::Put { key, value, .. } => {
                update.put.push(Item { key, value, revision: update.revision });
            }
            Write::Remove(key) => update.removed.push(key),
        }
    }
    console.update(Message::Store(Ok(update)));
    assert_eq!(console.store_error, None);
}

/// A record, and its entry as applied.
fn applied(txn: &mut Txn, address: &str, spec: &Value) {
    let (address, spec) = (at(address), fields::of(spec));
    let hash = Record::hash_of(&spec);
    let group = matches!(address.kind(), "service" | "route");
    let entry =
        Entry { applied: Some(hash), group, ..Entry::new(address.clone(), 1, spec.clone()) };
    let settled =
        Convergence { revision: Revision(1), phase: Phase::Settled, message: None, at_count: true };
    txn.put(keys::entry(&entry.id()), &entry).put(keys::convergence(&address), &settled);
    let record = Record {
        serial: 1,
        changed_by: "ops@box".to_owned(),
        changed_at: ago(90_000),
        ..Record::new(address, spec, [].into())
    };
    txn.put(keys::record(&record.address), &record);
}

/// Three instances behind two balancers that disagree, a drifted file, and a refresh under way.
fn shop() -> Console {
    let folder = Folder::at("/".as_ref()).unwrap();
    let mut console =
        Console::new(&folder, Arc::new(Kinds::new(&folder)), State::default(), Opening::Stack, NOW);
    let mut txn = Txn::default();
    txn.put(keys::NAME.into(), &"shop").put(keys::AGENT.into(), &AgentReport { pid: 1 });
    applied(
        &mut txn,
        "service.web",
        &json!({"command": "./web", "instances": 3, "max_instances": 5, "port": 9100}),
    );
    applied(&mut txn, "service.worker", &json!({"command": "./work", "instances": 0}));
    applied(&mut txn, "route.shop", &json!({"service": "web", "balancers": ["edge-a", "edge-b"]}));
    applied(&mut txn, "file.config", &json!({"path": "設定.conf", "content": "a\u{1b}[2J"}));
    for index in 0..3 {
        let entry = Entry::new(at("service.web").with_part(index), 1, Fields::new());
        let process =
            Some(ProcessId { boot: String::new(), pid: 500 + i32::from(index), started: 0 });
        let (state, port) = (ProcessState::Healthy, Some(9100_u16 + index));
        let report = ProcessReport { state, process, ..ProcessReport::starting(port, NOW) };
        txn.put(keys::entry(&entry.id()), &entry).put(keys::process(&entry.id()), &report);
    }
    for (address, ports) in [("route.shop[edge-a]", 9100..9103), ("route.shop[edge-b]", 9100..9102)]
    {
        let serving = ports.map(service::endpoint).collect();
        txn.put(
            keys::target(&at(address)),
            &TargetReport { serving, took_ms: 2, ..TargetReport::empty(at(address), ago(3000)) },
        );
    }
    let drift =
        vec![Difference { field: "content".into(), from: None, to: Some("by hand".into()) }];
    let observation = Observation::present(drift, Fields::new());
    let found = StepReport::running(at("file.config"), Action::Read, ago(1003)).ended(
        StepState::Noted,
        ago(1000),
        observation.finding(),
    );
    txn.put(
        keys::sighting(&at("file.config")),
        &Sighting { generation: 1, at: ago(1000), observation, earlier: None },
    );
    let refresh = Operation {
        stage: Some(Stage { started: ago(2000), total: 340, done: 212 }),
        active: vec![StepReport::running(at("service.web[2]"), Action::Read, ago(400))],
        recent: [found].into(),
        ..Operation::new(Id(1), Verb::Refresh, String::new(), "ops@box".into(), ago(2000))
    };
    txn.put(keys::operation(refresh.id), &refresh);
    commit(&mut console, txn);
    console
}

fn press(console: &mut Console, keys: &str) -> Vec<Request> {
    let code = |key| match key {
        '\r' => KeyCode::Enter,
        '\x1b' => KeyCode::Esc,
        other => KeyCode::Char(other),
    };
    let effects =
        keys.chars().flat_map(|key| console.update(Message::Key(KeyEvent::from(code(key)))));
    effects
        .filter_map(
            |effect| {
                if let Effect::Perform { request, .. } = effect { Some(request) } else { None }
            },
        )
        .collect()
}

fn draw(console: &mut Console, width: u16, height: u16) -> TestBackend {
    console.size = Size::new(width, height);
    let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
    terminal.draw(|frame| view::draw(frame, console)).unwrap();
    terminal.backend().clone()
}

fn scale(count: Count, revision: Option<u64>) -> Request {
    let guard = Guard { revision: revision.map(Revision), hash: None };
    Request::Change { name: "service.web".into(), edit: Edit::Scale(count), guard }
}

#[test]
fn the_panes_on_a_small_terminal() {
    let mut console = shop();
    press(&mut console, "+");
    insta::assert_snapshot!(draw(&mut console, 80, 24));
}

#[test]
fn the_panes_on_a_wide_terminal_with_drift_selected() {
    let mut console = shop();
    press(&mut console, "G");
    insta::assert_snapshot!(draw(&mut console, 132, 24));
}

#[test]
fn the_help_fits_a_small_terminal() {
    let mut console = shop();
    press(&mut console, "?");
    insta::assert_snapshot!(draw(&mut console, 80, 24));
}

/// The colour in which `word` first appears.
fn colour(buffer: &Buffer, word: &str) -> Color {
    let spells = |cells: &&[ratatui::buffer::Cell]| {
        cells.iter().map(ratatui::buffer::Cell::symbol).collect::<String>() == word
    };
    buffer.content.windows(word.len()).find(spells).unwrap()[0].fg
}

#[test]
fn states_have_their_colours_and_no_escape_reaches_the_screen() {
    let mut console = shop();
    press(&mut console, "G");
    let screen = draw(&mut console, 132, 24);
    assert_eq!(
        ["in sync", "drifted", "reading"].map(|word| colour(screen.buffer(), word)),
        [Color::Green, Color::Yellow, Color::Cyan]
    );
    assert!(screen.to_string().contains(r"a\u{1b}[2J"));
}

#[test]
fn a_staged_count_is_one_write_on_enter_and_none_before() {
    let mut console = shop();
    assert_eq!(press(&mut console, "++++-+"), [], "the bound is 5");
    assert_eq!(press(&mut console, "\r\r"), [scale(Count::Nudge(2), None)]);
    assert_eq!(press(&mut console, "+\x1b\r"), []);
}

#[test]
fn scaling_to_zero_asks_and_defaults_to_no() {
    let mut console = shop();
    assert_eq!(press(&mut console, "---\r\r"), []);
    assert_eq!(press(&mut console, "---\ry"), [scale(Count::To(0), Some(1))]);
}

#[test]
fn a_typed_count_is_guarded_by_what_the_operator_saw() {
    let mut console = shop();
    press(&mut console, "s");
    let mut txn = Txn::default();
    applied(&mut txn, "service.web", &json!({"command": "./web", "instances": 4}));
    commit(&mut console, txn);
    assert_eq!(press(&mut console, "1x2\r"), [scale(Count::To(12), Some(1))]);
}

#[test]
fn a_key_goes_to_the_selected_address_however_rows_come_and_go() {
    let mut console = shop();
    press(&mut console, "jk");
    let mut txn = Txn::default();
    applied(&mut txn, "service.api", &json!({"command": "./api", "instances": 1}));
    commit(&mut console, txn);
    assert_eq!(press(&mut console, "+\r"), [scale(Count::Nudge(1), None)]);
    let mut txn = Txn::default();
    for entry in console.store.family(&at("service.web")) {
        txn.remove(keys::entry(&entry.id()));
    }
    txn.remove(keys::record(&at("service.web")));
    commit(&mut console, txn);
    assert_eq!(press(&mut console, "+\rDSy"), []);
}

#[test]
fn refresh_is_for_the_marked_rows_and_runs_once_at_a_time() {
    let mut console = shop();
    assert_eq!(
        press(&mut console, "G rrr"),
        [Request::Refresh { names: vec!["file.config".into()], check: false }]
    );
}

#[test]
fn no_key_is_bound_twice() {
    let keys: Vec<_> = COMMANDS.iter().flat_map(|command| command.keys).collect();
    assert_eq!(keys.iter().collect::<std::collections::HashSet<_>>().len(), keys.len());
}

#[test]
fn any_keys_at_any_size_draw_a_frame_and_stage_only_valid_counts() {
    let typed =
        "yn0123456789é".chars().map(KeyCode::Char).chain([KeyCode::Backspace, KeyCode::Left]);
    let keys: Vec<_> =
        COMMANDS.iter().flat_map(|command| command.keys).copied().chain(typed).collect();
    let (mut console, mut rng) = (shop(), fastrand::Rng::with_seed(7));
    for _ in 0..1000 {
        console.update(Message::Key(KeyEvent::from(keys[rng.usize(..keys.len())])));
        console.opening = if rng.bool() { Opening::Demo } else { Opening::Stack };
        let most = if rng.bool() { 16 } else { 130 };
        draw(&mut console, rng.u16(0..most), rng.u16(0..30));
        for record in console.staged.keys().map(|address| &console.store.records[address]) {
            assert!(service::bounds(&record.spec).contains(&console.staged_count(record).unwrap()));
        }
    }
}
