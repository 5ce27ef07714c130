//! What the console is told: by the terminal, by the store, and by its own effects.

use std::sync::Arc;

use crossterm::event::{KeyEvent, MouseEvent};

use super::state::{Edited, Editing, JobId, Line, Link, LogEntry, Reading, Subject};
use crate::{
    manifest::Mistakes,
    model::{Here, Operation},
    ops::{self, Event, Question, Summary, Tone, state::Export},
    store::{State, Update},
};

pub enum Message {
    Opened,
    Key(KeyEvent),
    Paste(String),
    Mouse(MouseEvent),
    Resized,
    /// Follows every batch of messages, and comes when time has passed.
    Tick,
    /// The terminal is the console's again.
    Returned,

    Link(Link),
    Connected(Here),
    Loaded(Box<State>),
    Store(Update),

    Progress(JobId, Box<Operation>),
    Asked(JobId, Box<Question>),
    Finished(JobId, Box<ops::Result<Summary>>),

    /// For the log that was opened as this number.
    Logs(u64, Result<Vec<LogEntry>, String>),
    History(Subject, Result<Vec<Event>, String>),
    Usage(Reading),
    Edited(Box<Editing>, Edited),
    Checked(Arc<Export>),
    ErrandEnded,
    Mistakes(Mistakes),
    Show(String, Vec<Line>),
    Notice(Tone, String),
}

impl Message {
    /// Whether all of the store may have been read for it.
    pub fn is_bulky(&self) -> bool {
        matches!(self, Self::Loaded(_) | Self::Finished(..))
    }

    pub fn is_input(&self) -> bool {
        matches!(
            self,
            Self::Key(_) | Self::Paste(_) | Self::Mouse(_) | Self::Resized | Self::Returned
        )
    }
}
