//! Dialogs and prompts, which are drawn over the panes and take keyboard input.

use serde_json::Value;
use tui_input::Input;

use super::{Bookmark, Editing, JobId, UserCommand};
use crate::{
    model::{Address, Id},
    ops::{Collision, Request},
    render::Severity,
};

pub type Line = (Severity, String);

pub enum Dialog {
    Help {
        scroll: usize,
    },
    /// A question, or read-only text if there are no choices.
    Text {
        title: String,
        lines: Vec<Line>,
        /// The question that the choices answer. It stays visible while the text scrolls.
        question: String,
        choices: Vec<Choice>,
        /// The choice that Enter activates. Starts as `None`, which means Cancel.
        highlighted: Option<usize>,
        scroll: usize,
    },
    Count {
        /// Each service with its count when the dialog opened.
        services: Vec<(Address, u32)>,
        input: Input,
        /// Whether the next typed character replaces the prefilled count.
        fresh: bool,
        error: Option<String>,
    },
    Conflict(Box<Conflict>),
}

pub struct Choice {
    pub key: char,
    pub label: String,
    pub then: Then,
}

pub enum Then {
    /// Answers a job that is waiting for confirmation. The job also gets an answer if the dialog is
    /// dismissed.
    Answer(JobId),
    Perform(Vec<Request>),
    /// Like `Perform`, but the operations ask for no further confirmation.
    Commit(Vec<Request>),
    Cancel(Id),
    Leave {
        how: Leaving,
        cancel: bool,
    },
    Run(UserCommand),
    /// Opens the palette with this line filled in.
    Type(String),
    /// Runs this line as a palette command.
    Line(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leaving {
    Quit,
    Suspend,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Mine,
    Theirs,
    /// For an instance count: their value plus my increase or decrease.
    Both,
}

pub struct Conflict {
    pub collision: Collision,
    /// The sides chosen so far, one per conflicting field. The dialog asks about the next field.
    pub chosen: Vec<Side>,
    /// Set once the operator scrolls. Until then, the view follows the field being asked about.
    pub scroll: Option<usize>,
    /// Set if the change came from the editor, so that it can be reopened there.
    pub editing: Option<Editing>,
}

impl Conflict {
    pub fn values(&self) -> impl Iterator<Item = Option<Value>> {
        self.collision.clashes.iter().zip(&self.chosen).map(|(clash, side)| match side {
            Side::Mine => clash.mine.clone(),
            Side::Theirs => clash.theirs.clone(),
            Side::Both => self.collision.both().map(Value::from),
        })
    }
}

impl Choice {
    pub fn new(key: char, label: impl Into<String>, then: Then) -> Self {
        Self { key, label: label.into(), then }
    }
}

impl Dialog {
    pub fn text(title: impl Into<String>, lines: Vec<Line>) -> Self {
        Self::question(title, lines, String::new(), Vec::new())
    }

    pub fn question(
        title: impl Into<String>,
        lines: Vec<Line>,
        question: String,
        choices: Vec<Choice>,
    ) -> Self {
        Self::Text { title: title.into(), lines, question, choices, highlighted: None, scroll: 0 }
    }

    pub fn choices(&self) -> &[Choice] {
        if let Self::Text { choices, .. } = self { choices } else { &[] }
    }

    /// Returns the job that is waiting for this dialog's answer.
    pub fn waiting_job(&self) -> Option<JobId> {
        if let Then::Answer(job) = self.choices().first()?.then { Some(job) } else { None }
    }

    /// Returns the label of the button that dismisses the dialog.
    pub fn dismiss_label(&self) -> &'static str {
        match self.choices().first().map(|choice| &choice.then) {
            Some(Then::Leave { .. }) => "Stay",
            Some(Then::Cancel(_)) => "Let it run",
            _ => "Cancel",
        }
    }

    /// Returns whether the dialog asks about quitting or suspending, if it asks about either.
    pub fn exit(&self) -> Option<Leaving> {
        if let Then::Leave { how, .. } = self.choices().first()?.then { Some(how) } else { None }
    }
}

/// A line of input that is being typed.
pub struct Prompt {
    pub purpose: Purpose,
    pub input: Input,
}

pub enum Purpose {
    Filter,
    /// A log search, with the position where it started.
    Search(Bookmark),
    /// A regular expression that log lines must match.
    Grep,
    /// If no completion is highlighted, Enter runs the line as typed.
    Palette {
        completions: Vec<Completion>,
        highlighted: Option<usize>,
    },
}

/// A completion for the palette's line.
pub struct Completion {
    /// The whole line after accepting this completion.
    pub line: String,
    pub word: String,
    pub help: String,
    pub key: String,
    /// Whether the line can run without more arguments.
    pub complete: bool,
}
