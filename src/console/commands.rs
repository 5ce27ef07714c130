//! The one table of keys. It drives the keyboard, the footer and the help.

use crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use super::{
    actions::Move,
    effects::Effect,
    state::{Console, Pane},
};

pub struct Command {
    pub keys: &'static [KeyCode],
    /// The keys as help and footer write them. Empty where the row above speaks for this one too.
    pub label: &'static str,
    pub help: &'static str,
    /// Its word in the footer, where it is of use right now.
    pub hint: fn(&Console) -> Option<&'static str>,
    pub run: fn(&mut Console) -> Vec<Effect>,
}

const fn command(
    keys: &'static [KeyCode],
    label: &'static str,
    help: &'static str,
    run: fn(&mut Console) -> Vec<Effect>,
) -> Command {
    Command { keys, label, help, hint: |_| None, run }
}

impl Command {
    const fn hinted(self, hint: fn(&Console) -> Option<&'static str>) -> Self {
        Self { hint, ..self }
    }
}

fn when(useful: bool, word: &'static str) -> Option<&'static str> {
    useful.then_some(word)
}

use KeyCode::{BackTab, Char, Down, End, Enter, Esc, Home, PageDown, PageUp, Tab, Up};

/// In the order of the footer, which drops hints from the middle when it is short of room.
pub const COMMANDS: &[Command] = &[
    command(&[Char('+'), Char('=')], "+/-", "stage a service's count, up or down", |c| c.stage(1))
        .hinted(|c| when(c.selected_service().is_some(), "stage")),
    command(&[Char('-')], "", "", |c| c.stage(-1)),
    command(&[Enter], "Enter", "commit the staged counts", Console::commit)
        .hinted(|c| when(!c.staged.is_empty(), "commit")),
    command(&[Esc], "Esc", "drop staged counts, then marks, then the zoom", Console::back)
        .hinted(|c| when(!c.staged.is_empty(), "drop").or(when(!c.marks.is_empty(), "unmark"))),
    command(&[Char('x')], "x", "cancel this console's latest operation", Console::cancel)
        .hinted(|c| when(c.running_jobs().next().is_some(), "cancel")),
    command(
        &[Char('r')],
        "r",
        "refresh: read the real things (marked rows, or all)",
        Console::refresh,
    )
    .hinted(|c| when(!c.rows.is_empty(), "refresh")),
    command(&[Char('c')], "c", "reconcile: read, then repair (marked rows, or all)", |c| {
        c.reconcile(false)
    })
    .hinted(|c| when(!c.rows.is_empty(), "reconcile")),
    command(&[Char('C')], "C", "check what a reconcile would do; write nothing", |c| {
        c.reconcile(true)
    }),
    command(&[Char('a')], "a", "show the manifest's plan, and apply it on a yes", Console::apply)
        .hinted(|_| Some("apply")),
    command(&[Char('p')], "p", "show the manifest's plan", |_| vec![Effect::Plan]),
    command(&[Char('s')], "s", "type a service's count", Console::ask_count)
        .hinted(|c| when(c.selected_service().is_some(), "count")),
    command(&[Char('S')], "S", "stop or start a service; asks first", Console::toggle),
    command(&[Char('R')], "R", "restart a service, as a rollout; asks first", Console::restart),
    command(&[Char('D')], "D", "delete a record and what it made; asks first", Console::delete),
    command(&[Char(' ')], "Space", "mark a row", Console::mark)
        .hinted(|c| when(!c.rows.is_empty(), "mark")),
    command(&[Char('j'), Down], "j/k", "move down, up; also the arrow and page keys", |c| {
        c.travel(Move::Lines(1))
    }),
    command(&[Char('k'), Up], "", "", |c| c.travel(Move::Lines(-1))),
    command(&[PageDown], "", "", |c| c.travel(Move::Pages(1))),
    command(&[PageUp], "", "", |c| c.travel(Move::Pages(-1))),
    command(&[Char('g'), Home], "g/G", "go to the top, the bottom", |c| {
        c.travel(Move::Lines(isize::MIN))
    }),
    command(&[Char('G'), End], "", "", |c| c.travel(Move::Lines(isize::MAX))),
    command(&[Tab], "Tab", "focus the next pane; 1 to 4 focus one", |c| {
        c.focus_on(Pane::ALL[(c.focus as usize + 1) % 4])
    })
    .hinted(|_| Some("pane")),
    command(&[BackTab], "", "", |c| c.focus_on(Pane::ALL[(c.focus as usize + 3) % 4])),
    command(&[Char('1')], "", "", |c| c.focus_on(Pane::Desired)),
    command(&[Char('2')], "", "", |c| c.focus_on(Pane::Steps)),
    command(&[Char('3')], "", "", |c| c.focus_on(Pane::Reconcile)),
    command(&[Char('4')], "", "", |c| c.focus_on(Pane::Detail)),
    command(&[Char('z')], "z", "zoom the focused pane", Console::zoom)
        .hinted(|c| Some(if c.zoomed { "unzoom" } else { "zoom" })),
    command(&[Char('?')], "?", "this help", Console::help).hinted(|_| Some("help")),
    command(&[Char('q')], "q", "quit; services keep running, except in the demo", Console::quit)
        .hinted(|_| Some("quit")),
];

pub fn find(key: KeyEvent) -> Option<&'static Command> {
    let plain = key.modifiers.difference(KeyModifiers::SHIFT).is_empty();
    COMMANDS.iter().find(|command| plain && command.keys.contains(&key.code))
}
