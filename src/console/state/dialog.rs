//! What can stand over the panes, and take the keyboard.

use serde_json::Value;
use tui_input::Input;

use super::{Bookmark, Editing, Errand, JobId};
use crate::{
    model::{Address, Id},
    ops::{Collision, Request, Tone},
};

pub type Line = (Tone, String);

pub enum Dialog {
    Help {
        scroll: usize,
    },
    /// With no choices, it is only to be read.
    Text {
        title: String,
        lines: Vec<Line>,
        /// Names what the choices are about, and stays in view.
        question: String,
        choices: Vec<Choice>,
        /// The choice that Enter takes. It begins as none, which is Cancel.
        pointed: Option<usize>,
        scroll: usize,
    },
    Count {
        /// Each with the count that it had when the dialog opened.
        services: Vec<(Address, u32)>,
        input: Input,
        /// The prefilled count gives way to the first digit typed.
        fresh: bool,
        complaint: Option<String>,
    },
    Conflict(Box<Conflict>),
}

pub struct Choice {
    pub key: char,
    pub label: String,
    pub then: Then,
}

pub enum Then {
    /// A job is waiting for the answer, whichever it is.
    Answer(JobId),
    Perform(Vec<Request>),
    /// The same, with no further question.
    Commit(Vec<Request>),
    Cancel(Id),
    Leave {
        how: Leaving,
        cancel: bool,
    },
    Run(Errand),
    /// Opens the palette on this line.
    Type(String),
    /// Runs this line of the palette.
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
    /// Of a count: theirs, changed by as much as mine was.
    Both,
}

pub struct Conflict {
    pub collision: Collision,
    /// For the first few clashes. The next one is being asked about.
    pub chosen: Vec<Side>,
    /// Once the operator has scrolled. Until then, the clash that is asked about is in view.
    pub scroll: Option<usize>,
    /// Where it came from the editor, to which it can go back.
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
        Self::Text { title: title.into(), lines, question, choices, pointed: None, scroll: 0 }
    }

    pub fn choices(&self) -> &[Choice] {
        if let Self::Text { choices, .. } = self { choices } else { &[] }
    }

    /// The job that waits for its answer.
    pub fn asker(&self) -> Option<JobId> {
        if let Then::Answer(job) = self.choices().first()?.then { Some(job) } else { None }
    }

    /// The word on the choice that does nothing.
    pub fn refusal(&self) -> &'static str {
        match self.choices().first().map(|choice| &choice.then) {
            Some(Then::Leave { .. }) => "Stay",
            Some(Then::Cancel(_)) => "Let it run",
            _ => "Cancel",
        }
    }

    /// The way out of the console that it asks about.
    pub fn exit(&self) -> Option<Leaving> {
        if let Then::Leave { how, .. } = self.choices().first()?.then { Some(how) } else { None }
    }
}

/// A line that is being typed.
pub struct Prompt {
    pub purpose: Purpose,
    pub input: Input,
}

pub enum Purpose {
    Filter,
    /// With the place in the logs at which it began.
    Search(Bookmark),
    /// With none pointed at, Enter takes the line as it is typed.
    Palette {
        offers: Vec<Offer>,
        pointed: Option<usize>,
    },
}

/// A way to go on with the palette's line.
pub struct Offer {
    /// The whole line, once this is taken.
    pub line: String,
    pub word: String,
    pub help: String,
    pub key: String,
    /// The line can be run as it is.
    pub complete: bool,
}
