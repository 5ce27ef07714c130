//! The state of a record edit, from opening the editor until the edit is stored or discarded.

use std::path::PathBuf;

use crate::{
    manifest::table,
    model::{Address, Fields},
};

/// The reasons an edit was rejected, each with its line number if known.
pub type EditErrors = Vec<(Option<usize>, String)>;

/// An edit in progress. It has one owner at a time: the editor, its job, a conflict dialog, or the
/// edits kept for later.
#[derive(Clone, Debug, PartialEq)]
pub struct Editing {
    pub address: Address,
    pub base: Fields,
    pub text: String,
    /// The draft file. `None` until the editor is first opened.
    pub file: Option<PathBuf>,
    pub errors: EditErrors,
    /// Whether a rejected edit was saved again unchanged. If so, the editor does not reopen
    /// automatically.
    pub repeated: bool,
}

/// The result of an editor session.
pub enum Edited {
    Saved(Result<Fields, EditErrors>),
    Emptied,
    /// Nothing was saved. Contains the error if the editor failed.
    Left(Option<String>),
}

impl Editing {
    pub fn new(address: Address, base: &Fields, mine: &Fields) -> Self {
        let (base, text) = (table::writable(base), table::write(&address, mine));
        Self { address, base, text, file: None, errors: Vec::new(), repeated: false }
    }

    pub fn is_untouched(&self) -> bool {
        let meant =
            |text: &str| text.lines().filter(|line| !line.starts_with("# ")).collect::<String>();
        meant(&self.text) == meant(&table::write(&self.address, &self.base))
    }
}
