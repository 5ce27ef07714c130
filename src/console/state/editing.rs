//! An edit of a record, from the moment that its editor opens until it is stored or dropped.

use std::path::PathBuf;

use crate::{
    manifest::table,
    model::{Address, Fields},
};

/// Why an edit was refused, each with its line of the text.
pub type Complaints = Vec<(Option<usize>, String)>;

/// It is in one place at a time: in the editor, with its job, in a conflict, or kept for later.
#[derive(Clone, Debug, PartialEq)]
pub struct Editing {
    pub address: Address,
    pub base: Fields,
    pub text: String,
    /// There is none until the editor has been opened on it.
    pub file: Option<PathBuf>,
    pub complaints: Complaints,
    /// It was saved again just as it was refused, so the editor does not reopen by itself.
    pub repeated: bool,
}

/// How the editor was left.
pub enum Edited {
    Saved(Result<Fields, Complaints>),
    Emptied,
    /// Nothing was saved, or the editor failed for this reason.
    Left(Option<String>),
}

impl Editing {
    pub fn new(address: Address, base: &Fields, mine: &Fields) -> Self {
        let (base, text) = (table::writable(base), table::write(&address, mine));
        Self { address, base, text, file: None, complaints: Vec::new(), repeated: false }
    }

    pub fn is_untouched(&self) -> bool {
        let meant =
            |text: &str| text.lines().filter(|line| !line.starts_with("# ")).collect::<String>();
        meant(&self.text) == meant(&table::write(&self.address, &self.base))
    }
}
