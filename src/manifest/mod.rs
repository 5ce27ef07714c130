//! Parses `trueup.toml` into validated specs, and turns those into the records that an apply would
//! store.

pub mod convert;
mod head;
mod json_schema;
mod mistake;
mod parse;
mod propose;
pub mod relations;
mod syntax;
pub mod table;
#[cfg(test)]
mod tests;
mod values;

use std::{collections::BTreeMap, io};

pub use self::{
    head::Head,
    json_schema::json_schema,
    mistake::{ManifestError, ManifestErrors},
    parse::record as parse_record,
    propose::Live,
    values::parse as parse_value,
};
use crate::{
    kinds::{Checked, Kinds},
    model::{Address, text::root_cause},
    os::{Folder, MANIFEST, text_file},
};

pub const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_RECORDS: usize = 250_000;

pub struct Manifest {
    pub name: Option<String>,
    pub specs: BTreeMap<Address, Checked>,
    /// The line on which each record first references each of its secrets.
    secret_lines: BTreeMap<(Address, String), usize>,
}

impl Manifest {
    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        self.secret_lines.keys().map(|(_, name)| name)
    }

    pub fn load(folder: &Folder, kinds: &Kinds) -> Result<Self, ManifestErrors> {
        let text = text_file::read(&folder.manifest(), MAX_FILE_BYTES).map_err(|error| {
            let message = match error.kind() {
                io::ErrorKind::NotFound => {
                    format!("there is no {MANIFEST} in {}", folder.root().display())
                }
                _ => root_cause(&error),
            };
            ManifestErrors(vec![ManifestError::whole_file(message)])
        })?;
        parse::manifest(&text, folder, kinds)
    }
}
