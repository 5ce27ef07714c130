//! From `trueup.toml` to checked specs, and from those to the records that an apply would store.

mod head;
mod mistake;
mod parse;
mod propose;
pub mod relations;
pub mod table;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, fs, io};

pub use head::Head;
pub use mistake::{Mistake, Mistakes};
pub use parse::{record as parse_record, value as parse_value};
pub use propose::Live;

use crate::{
    model::{Address, text::root_cause},
    os::{Folder, MANIFEST},
    providers::{Checked, Kinds},
};

const LARGEST: u64 = 64 << 20;

pub struct Manifest {
    pub name: Option<String>,
    pub specs: BTreeMap<Address, Checked>,
    /// Where each record first names each of its secrets.
    secret_lines: BTreeMap<(Address, String), usize>,
}

impl Manifest {
    pub fn secrets(&self) -> impl Iterator<Item = &String> {
        self.secret_lines.keys().map(|(_, name)| name)
    }

    pub fn load(folder: &Folder, kinds: &Kinds) -> Result<Self, Mistakes> {
        let text = read_text(&folder.manifest()).map_err(|error| {
            let message = match error.kind() {
                io::ErrorKind::NotFound => {
                    format!("there is no {MANIFEST} in {}", folder.root().display())
                }
                _ => root_cause(&error),
            };
            Mistakes(vec![Mistake { line: None, subject: None, message }])
        })?;
        parse::manifest(&text, folder, kinds)
    }
}

fn read_text(path: &std::path::Path) -> io::Result<String> {
    let meta = fs::metadata(path)?;
    if !meta.is_file() || meta.len() > LARGEST {
        return Err(io::Error::other("it is not a regular file of at most 64 MiB"));
    }
    String::from_utf8(fs::read(path)?).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.split(|&byte| byte == b'\n').count();
        io::Error::other(format!("line {line} is not UTF-8; save the file as UTF-8"))
    })
}
