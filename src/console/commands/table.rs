//! The table of all commands. It defines the keys, footer, help and palette, and which commands a
//! read-only console refuses. When the footer is short of space, it drops hints from the end.

use super::{Handler, Hint, Row};
use crate::{
    console::{
        actions::{Arguments, Done},
        panes::{layout, page::Move},
        settings::keymap::{Command, Group, Takes},
        state::{Console, Pane, Sort},
    },
    kinds::{route, task, var},
    ops,
};

fn plain(name: &'static str, keys: &str, help: &'static str, run: fn(&mut Console) -> Done) -> Row {
    let command = Command::new(Group::Console, name, keys, help);
    Row { command, hint: |_| None, handler: Handler::Plain(run) }
}

fn with(
    (name, usage, takes): (&'static str, &'static str, Takes),
    keys: &str,
    help: &'static str,
    run: fn(&mut Console, &mut Arguments) -> Done,
) -> Row {
    let mut command = Command::new(Group::Console, name, keys, help);
    (command.usage, command.takes) = (usage, takes);
    Row { command, hint: |_| None, handler: Handler::With(run) }
}

impl Row {
    fn writes(mut self) -> Self {
        self.command.writes = true;
        self
    }

    fn hinted(self, hint: Hint) -> Self {
        Self { hint, ..self }
    }
}

fn when(useful: bool, word: &'static str) -> Option<&'static str> {
    useful.then_some(word)
}

fn on_record(console: &Console) -> bool {
    console.is_on_a_record() && console.selected_record().is_some()
}

fn on_service(console: &Console) -> bool {
    console.is_on_a_record() && console.has_service()
}

fn on_kind(console: &Console, kind: &str) -> bool {
    console.is_on_a_record() && console.listing.selected().is_some_and(|it| it.kind() == kind)
}

fn has_runs(console: &Console) -> bool {
    console.listing.selected().is_some_and(|it| console.store.task_runs.contains_key(it))
}

fn on_deploy(console: &Console) -> bool {
    console.chosen_event().is_some_and(|it| ops::is_deploy(it.author.verb, &it.address, &it.edits))
}

/// Whether the map and the timeline are worth opening, and not on the screen.
fn is_hidden(console: &Console) -> bool {
    console.focus == Pane::Desired && console.has_services() && !layout::has_band(console)
}

fn in_list(console: &Console) -> bool {
    console.focus == Pane::Desired && console.listing.total() > 0
}

pub fn all() -> Vec<Row> {
    let groups = [
        (Group::Incident, incident()),
        (Group::Traffic, canaries_and_autoscalers()),
        (Group::Demo, demo()),
        (Group::Move, confirm_and_back()),
        (Group::Incident, scrubbing()),
        (Group::Logs, logs()),
        (Group::Operations, cancel_and_retry()),
        (Group::Change, changes()),
        (Group::Incident, views()),
        (Group::Inspect, inspections()),
        (Group::Operations, operations()),
        (Group::Inspect, past()),
        (Group::List, list()),
        (Group::Move, moves()),
        (Group::State, state()),
        (Group::Console, console()),
    ];
    let grouped = |(group, rows): (Group, Vec<Row>)| {
        rows.into_iter().map(move |mut row| {
            row.command.group = group;
            row
        })
    };
    groups.into_iter().flat_map(grouped).collect()
}

#[rustfmt::skip]
fn incident() -> Vec<Row> {
    vec![
        plain("why", "w", "go to the cause, or the last outage", Console::why)
            .hinted(Console::why_hint),
        plain("fix", "F", "run the remedy in the footer", Console::fix)
            .hinted(|c| Some(&c.remedy()?.label)),
    ]
}

#[rustfmt::skip]
fn canaries_and_autoscalers() -> Vec<Row> {
    vec![
        with(("promote", "[SERVICE]", Takes::Service), "P", "let a canary go on; asks first", Console::promote).writes()
            .hinted(|c| when(c.promotable().is_ok(), "promote")),
        with(("autoscale", "[SERVICE…]", Takes::Service), "A", "resume a paused autoscaler", Console::autoscale).writes()
            .hinted(|c| when(on_record(c) && c.selected_record().is_some_and(|it| it.autoscaling.paused.is_some()), "autoscale")),
    ]
}

#[rustfmt::skip]
fn demo() -> Vec<Row> {
    vec![
        plain("bad-release", "B", "ship a release that fails requests", Console::ship_bad_release).writes()
            .hinted(|c| when(c.can_ship_bad_release() && c.verdict().causes.is_empty(), "ship a bad release")),
        plain("rush", "L", "triple the traffic, or end that", Console::toggle_rush).writes()
            .hinted(|c| c.has_rush().filter(|_| c.verdict().causes.is_empty()).map(|it| if it { "end the rush" } else { "rush" })),
    ]
}

#[rustfmt::skip]
fn scrubbing() -> Vec<Row> {
    vec![
        plain("earlier", ",", "show the stack a moment earlier", |c| c.scrub(-1)).hinted(Console::scrub_hint),
        plain("later", ".", "show it a moment later", |c| c.scrub(1)).hinted(Console::scrub_hint),
        plain("much-earlier", "<", "go ten columns earlier", |c| c.scrub(-10)),
        plain("much-later", ">", "go ten columns later", |c| c.scrub(10)),
        with(("at", "WHEN|now", Takes::Text), "", "go to a time, such as 10m or 14:05", Console::go_back_to),
    ]
}

#[rustfmt::skip]
fn views() -> Vec<Row> {
    vec![
        plain("map", "5", "show the map of the traffic", |c| c.focus_on(Pane::Map))
            .hinted(|c| when(is_hidden(c), "map")),
        plain("timeline", "6", "show the timeline", |c| c.focus_on(Pane::Timeline))
            .hinted(|c| when(is_hidden(c), "timeline")),
        with(("events", "[ADDRESS|all]", Takes::Records), "E", "show events; twice for the selection", Console::open_events)
            .hinted(|c| when(c.has_services() && !c.is_in_logs(), if !c.is_in_events() { "events" } else if c.events.follows_selection { "all records" } else { "selected" })),
    ]
}

#[rustfmt::skip]
fn logs() -> Vec<Row> {
    vec![
        with(("search", "[TEXT]", Takes::Text), "/", "search the logs", Console::search)
            .hinted(|c| when(c.is_in_logs(), "search")),
        plain("older-match", "n", "go to the previous match", |c| c.next_match(true))
            .hinted(|c| when(c.is_in_logs() && !c.logs.query.is_empty(), "match")),
        plain("newer-match", "N", "go to the next match", |c| c.next_match(false))
            .hinted(|c| when(c.is_in_logs() && !c.logs.query.is_empty(), "match")),
        plain("grep", "&", "show only lines that match a regex", Console::grep)
            .hinted(|c| when(c.is_in_logs(), "filter lines")),
        plain("follow", "f", "follow new lines, or pause", Console::follow)
            .hinted(|c| when(c.is_in_logs(), if c.logs.is_following() { "pause" } else { "follow" })),
        plain("wrap", "w", "toggle line wrapping", Console::wrap)
            .hinted(|c| when(c.is_in_logs(), "wrap")),
        plain("instance", "i", "cycle through instances or runs", Console::next_log)
            .hinted(|c| when(c.is_in_logs() && c.has_service(), "instance").or(when(c.is_in_logs() && has_runs(c), "run"))),
        plain("raw", "J", "toggle showing JSON lines as written", Console::raw),
        plain("times", "t", "toggle timestamps", Console::times)
            .hinted(|c| when(c.is_in_logs(), "times")),
    ]
}

#[rustfmt::skip]
fn confirm_and_back() -> Vec<Row> {
    vec![
        plain("confirm", "enter", "commit staged counts, or open", Console::confirm)
            .hinted(Console::confirm_hint),
        plain("back", "esc", "go back; clear staged, marks, filter", Console::back)
            .hinted(Console::back_hint),
    ]
}

#[rustfmt::skip]
fn cancel_and_retry() -> Vec<Row> {
    vec![
        plain("cancel", "x", "cancel an operation or a task's run", Console::cancel)
            .hinted(|c| when(c.user_commands > 0 || c.running_task().is_some() || c.cancellable().is_ok(), "cancel")),
        plain("retry", "t", "retry what failed", Console::retry).writes()
            .hinted(|c| when(!c.is_in_logs() && c.retriable().is_ok(), "retry")),
    ]
}

#[rustfmt::skip]
fn changes() -> Vec<Row> {
    let services = |name| (name, "[SERVICE…]", Takes::Service);
    vec![
        plain("more", "+ =", "add one instance; Enter commits", |c| c.stage(1)).writes()
            .hinted(|c| when(on_service(c), "scale")),
        plain("fewer", "-", "remove one instance; Enter commits", |c| c.stage(-1)).writes()
            .hinted(|c| when(on_service(c), "scale")),
        with(("scale", "[SERVICE] [N|+N|-N|auto]", Takes::Service), "s", "set the instance count", Console::scale).writes(),
        with(("var", "[NAME=VALUE]", Takes::Vars), "v", "change a variable and deploy it", Console::set_var).writes()
            .hinted(|c| when(on_kind(c, var::KIND), "set value")),
        with(("edit", "[ADDRESS]", Takes::Records), "e", "edit the record in $EDITOR", Console::edit).writes()
            .hinted(|c| when(on_record(c), "edit")),
        with(("set", "ADDRESS FIELD=VALUE… [--unset FIELD]", Takes::Fields), "", "set or unset fields", Console::set).writes(),
        plain("stop-or-start", "S", "stop or start; pause a route or schedule", Console::stop_or_start).writes()
            .hinted(|c| when(on_record(c) && c.selected_record().is_some_and(|it| route::is_paused(&it.spec)), "resume")),
        with(services("stop"), "", "drain and stop; keep the record", |c, words| c.switch(words, false)).writes(),
        with(services("start"), "", "start a stopped service or host", |c, words| c.switch(words, true)).writes(),
        with(services("restart"), "R", "restart instances or a balancer", Console::restart).writes()
            .hinted(|c| when(in_list(c) && (c.is_on_an_instance() || !c.marks.is_empty()), "restart")),
        with(services("reload"), "", "send instances their reload signal", Console::reload).writes(),
        with(("pause", "[ROUTE…]", Takes::Route), "", "hold a route's requests", |c, words| c.pause(words, true)).writes(),
        with(("resume", "[ROUTE…]", Takes::Route), "", "let a paused route go on", |c, words| c.pause(words, false)).writes(),
        with(("maintenance", "[ROUTE…] [--page FILE]", Takes::Route), "", "begin or end a route's maintenance", Console::maintenance).writes(),
        with(("delete", "[ADDRESS…]", Takes::Records), "D", "delete a record and its resources", Console::delete).writes(),
        with(("rollback", "[ADDRESS] [--to REVISION] [--operation ID]", Takes::Records), "u", "roll back a record; asks first", Console::rollback).writes()
            .hinted(|c| when(c.chosen_event().is_some(), "roll back")),
        plain("take-back", "U", "undo a whole deploy; asks first", Console::undo).writes()
            .hinted(|c| when(on_deploy(c) || on_kind(c, var::KIND), "undo deploy")),
        with(("destroy", "[--volumes]", Takes::Nothing), "", "delete every record", Console::destroy).writes(),
    ]
}

#[rustfmt::skip]
fn inspections() -> Vec<Row> {
    vec![
        with(("logs", "[NAME…|agent] [--since WHEN] [--until WHEN] [--grep REGEX]", Takes::Logs), "l", "show the logs", Console::open_logs)
            .hinted(|c| when(on_service(c) || on_kind(c, task::KIND), "logs")),
        plain("detail", "d", "show desired, applied and observed", Console::open_detail),
        with(("get", "[ADDRESS]", Takes::Records), "", "show the whole record", Console::get),
        plain("status", "", "check balancers; list all problems", Console::status),
        plain("copy", "Y", "copy the selection", Console::copy)
            .hinted(|c| when(c.focus == Pane::Detail, "copy")),
        with(("shell", "[INSTANCE]", Takes::Logs), "$", "shell with an instance's environment", Console::shell).writes()
            .hinted(|c| when(in_list(c) && c.is_on_an_instance(), "shell")),
        with(("run", "[TASK [--cancel] | NAME -- COMMAND]", Takes::Logs), "X", "run a task now, or a command", Console::one_off).writes()
            .hinted(|c| when(on_kind(c, task::KIND) && !c.is_in_logs(), "run now")),
    ]
}

#[rustfmt::skip]
fn operations() -> Vec<Row> {
    let scoped = |name| (name, "[ADDRESS…]", Takes::Records);
    let intended = |name| (name, "[ADDRESS…] [--var NAME=VALUE] [--reset]", Takes::Records);
    vec![
        with(intended("apply"), "a", "show the plan, confirm, then apply", Console::apply).writes()
            .hinted(|c| when(c.focus != Pane::Detail && c.can_plan(), "apply")),
        with(intended("plan"), "p", "show what apply would do", Console::plan)
            .hinted(|c| when(c.can_plan() && (c.listing.total() == 0 || c.settings.read_only), "plan")),
        with(scoped("refresh"), "r", "read resources to detect drift", Console::refresh).writes()
            .hinted(|c| when(c.focus != Pane::Detail && c.listing.total() > 0, "refresh")),
        with(scoped("reconcile"), "c", "refresh, then repair drift", Console::reconcile).writes()
            .hinted(|c| when(c.focus != Pane::Detail && c.listing.total() > 0, "reconcile")),
        with(scoped("check"), "C", "show what reconcile would do", Console::check)
            .hinted(|c| when(c.listing.total() > 0 && (c.focus == Pane::Reconcile || c.settings.read_only), "check")),
        with(("explain", "[TYPE]", Takes::Words(&[])), "", "show a resource type's attributes", Console::explain),
        plain("validate", "", "check the manifest by itself", Console::validate),
        with(("secret", "[set NAME | remove NAME]", Takes::Words(&["list", "set", "remove"])), "", "list, set or remove secrets", Console::secret),
        plain("manifest", "M", "edit the manifest in $EDITOR", Console::edit_manifest).writes()
            .hinted(|c| when(c.listing.total() == 0, "manifest")),
    ]
}

#[rustfmt::skip]
fn past() -> Vec<Row> {
    vec![
        with(("history", "[ADDRESS|all]", Takes::Records), "H", "show history; twice for all records", Console::open_history)
            .hinted(Console::history_hint),
    ]
}

#[rustfmt::skip]
fn list() -> Vec<Row> {
    vec![
        with(("filter", "[WORDS]", Takes::Text), "/", "filter by name, kind: or state:", Console::filter)
            .hinted(|c| when(in_list(c), "filter")),
        plain("problems", "!", "toggle showing only problems", Console::problems)
            .hinted(|c| when(in_list(c) && c.listing.has_problems(), "problems")),
        plain("mark", "space", "mark or unmark a row", Console::mark)
            .hinted(|c| when(in_list(c), "mark")),
        plain("mark-all", "* ctrl-a", "mark every row shown", Console::mark_all),
        plain("instances", "i", "show or hide a service's instances", Console::instances),
        plain("all-instances", "I", "show or hide all instances", Console::all_instances),
        plain("tree", "T", "toggle the dependency tree", Console::tree)
            .hinted(|c| when(in_list(c), "tree")),
        with(("sort", "[ORDER]", Takes::Words(&Sort::NAMES)), "o", "sort by kind, name, state, change", Console::sort)
            .hinted(|c| when(in_list(c), "sort")),
        plain("reverse", "O", "reverse the sort order", Console::reverse),
        with(("goto", "ADDRESS", Takes::Records), "", "select a record", Console::goto),
    ]
}

#[rustfmt::skip]
fn moves() -> Vec<Row> {
    vec![
        plain("down", "j down", "move down", |c| c.move_cursor(Move::Lines(1)))
            .hinted(|c| when(c.focus == Pane::Timeline, "span")),
        plain("up", "k up", "move up", |c| c.move_cursor(Move::Lines(-1)))
            .hinted(|c| when(c.focus == Pane::Timeline, "span")),
        plain("page-down", "pgdn ctrl-f", "move a page down", |c| c.move_cursor(Move::Pages(1))),
        plain("page-up", "pgup ctrl-b", "move a page up", |c| c.move_cursor(Move::Pages(-1))),
        plain("top", "g home", "go to the top", |c| c.move_cursor(Move::TOP)),
        plain("bottom", "G end", "go to the bottom", |c| c.move_cursor(Move::BOTTOM)),
        plain("right", "right", "expand; scroll the logs right", |c| c.move_sideways(true)),
        plain("left", "left", "collapse; scroll the logs left", |c| c.move_sideways(false)),
        plain("next-pane", "tab", "focus the next pane", |c| c.turn_pane(1))
            .hinted(|_| Some("pane")),
        plain("previous-pane", "shift-tab", "focus the previous pane", |c| c.turn_pane(-1)),
        plain("pane-1", "1", "focus Desired", |c| c.focus_on(Pane::Desired)),
        plain("pane-2", "2", "focus Steps", |c| c.focus_on(Pane::Steps)),
        plain("pane-3", "3", "focus Reconcile", |c| c.focus_on(Pane::Reconcile)),
        plain("pane-4", "4", "focus Detail, or its open tab", |c| c.focus_on(Pane::Detail)),
        plain("next-tab", "]", "show the next tab of pane 4", |c| c.turn_tab(1))
            .hinted(|c| when(c.focus == Pane::Detail, "tab")),
        plain("previous-tab", "[", "show the previous tab of pane 4", |c| c.turn_tab(3)),
        plain("zoom", "z", "zoom the focused pane", Console::zoom)
            .hinted(|c| Some(if c.zoomed { "unzoom" } else { "zoom" })),
    ]
}

#[rustfmt::skip]
fn state() -> Vec<Row> {
    vec![
        with(("resolve", "[ADDRESS] [--exists [--output NAME=VALUE] | --absent]", Takes::Records), "", "resolve an interrupted step", Console::resolve).writes(),
        with(("forget", "[ADDRESS] [--old]", Takes::Records), "", "stop managing a resource; keep it", Console::forget).writes(),
        with(("export", "FILE", Takes::Text), "", "write the state to a new file", Console::export).writes(),
        with(("import", "FILE", Takes::Text), "", "replace the state with an export", Console::import).writes(),
        with(("verify", "[FILE]", Takes::Text), "", "check the state for faults", Console::verify),
        plain("key", "", "show the stack's key", Console::show_key).writes(),
        plain("unit", "", "show the systemd unit", Console::unit),
    ]
}

#[rustfmt::skip]
fn console() -> Vec<Row> {
    let themes = Takes::Words(&["neutral", "dark", "light", "terminal", "none"]);
    vec![
        with(("theme", "NAME", themes), "", "change the colour theme", Console::theme),
        plain("mouse", "", "toggle mouse support", Console::mouse),
        plain("messages", "m", "show recent messages", Console::messages),
        plain("redraw", "ctrl-l", "redraw the screen", Console::redraw),
        plain("suspend", "ctrl-z", "suspend to the shell", Console::suspend),
        plain("palette", ":", "open the command palette", Console::palette).hinted(|_| Some("command")),
        plain("help", "?", "show this help", Console::help).hinted(|_| Some("help")),
        plain("quit", "q", "quit; services keep running", Console::quit).hinted(|_| Some("quit")),
    ]
}
