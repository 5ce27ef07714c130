//! Reads the keys before a manifest's first table. Every command needs them to find the store, and
//! must not spend time parsing the rest or fail on an error in it.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
};

use super::{MAX_FILE_BYTES, ManifestError, ManifestErrors, syntax};
use crate::{
    model::text::root_cause,
    os::{Folder, files, text_file},
};

pub const STORE: &str = "store";

#[derive(Default)]
pub struct Head {
    pub name: Option<String>,
    /// The store URL and its line number.
    pub store: Option<(String, usize)>,
}

impl Head {
    /// Reads the manifest's top-level keys. Returns `None` if there is no manifest.
    pub fn read(folder: &Folder) -> Result<Option<Self>, ManifestErrors> {
        let wrong = |line, subject: Option<&str>, message| {
            ManifestErrors(vec![ManifestError {
                line,
                subject: subject.map(str::to_owned),
                message,
            }])
        };
        // Only a missing manifest counts as none: one that exists but cannot be read may name
        // another store.
        if folder.manifest().symlink_metadata().is_err_and(|it| files::is_missing(&it)) {
            return Ok(None);
        }
        let text = read_head(folder).map_err(|it| wrong(None, None, root_cause(&it)))?;
        // Invisible characters must not hide the key, or a command would use the embedded store.
        let is_store = |line: &str| {
            let visible: String = line.chars().filter(char::is_ascii_graphic).collect();
            visible.trim_start_matches(['"', '\'']).starts_with(STORE)
        };
        let (table, errors) = syntax::read(&text);
        let value = |key| table.get_ref().get(key)?.get_ref().as_str().map(str::to_owned);
        let line_of = |offset| text[..text.floor_char_boundary(offset)].split('\n').count();
        let store = match (text.lines().position(is_store), value(STORE), errors.first()) {
            (None, ..) => None,
            // A partly parsed store or name could select another stack.
            (_, _, Some(error)) => {
                let line = error.offset.map(line_of);
                return Err(wrong(line, None, error.message.clone()));
            }
            (Some(at), Some(store), _) => Some((store, at + 1)),
            (Some(at), None, _) => {
                let advice = "write it as store = \"etcd://127.0.0.1:2379\"".to_owned();
                return Err(wrong(Some(at + 1), Some(STORE), advice));
            }
        };
        Ok(Some(Self { name: value("name"), store }))
    }
}

/// Returns the text before the first table. It is decoded like the whole file, so that the two
/// cannot disagree about the store.
fn read_head(folder: &Folder) -> io::Result<String> {
    if !folder.manifest().metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut file =
        BufReader::new(text_file::as_utf8(File::open(folder.manifest())?).take(MAX_FILE_BYTES + 1));
    let (mut bytes, mut line) = (Vec::new(), Vec::new());
    while file.read_until(b'\n', &mut line)? > 0 && !line.trim_ascii_start().starts_with(b"[") {
        bytes.append(&mut line);
    }
    text_file::read_stream(&*bytes, MAX_FILE_BYTES)
}
