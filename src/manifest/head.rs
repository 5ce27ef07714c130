//! Reads the keys before a manifest's first table. Every command needs them to find the store, and
//! must not spend time parsing the rest or fail on an error in it.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use super::{MAX_FILE_BYTES, ManifestError, ManifestErrors, syntax};
use crate::{
    model::text::root_cause,
    os::{Folder, MANIFEST, files, text_file},
};

pub const STORE: &str = "store";

#[derive(Default)]
pub struct Head {
    pub name: Option<String>,
    pub store: Option<StoreLine>,
}

pub struct StoreLine {
    pub url: String,
    pub file: String,
    line: usize,
}

impl StoreLine {
    pub fn error(&self, message: String) -> ManifestErrors {
        let (file, line) = (self.file.clone(), Some(self.line));
        ManifestErrors(vec![ManifestError { file, line, subject: Some(STORE.into()), message }])
    }
}

impl Head {
    /// Reads the top-level keys of the manifest, and over them the environment's. Returns `None` if
    /// the manifest or the environment's file is missing.
    pub fn read(folder: &Folder) -> Result<Option<Self>, ManifestErrors> {
        let Some(base) = Self::of_file(folder, MANIFEST)? else { return Ok(None) };
        let Some(overlay) = folder.overlay_name() else { return Ok(Some(base)) };
        let merged =
            |own: Self| Self { name: own.name.or(base.name), store: own.store.or(base.store) };
        Ok(Self::of_file(folder, &overlay)?.map(merged))
    }

    fn of_file(folder: &Folder, file: &str) -> Result<Option<Self>, ManifestErrors> {
        let wrong = |line, message| {
            ManifestErrors(vec![ManifestError {
                file: file.to_owned(),
                line,
                subject: None,
                message,
            }])
        };
        // Only a missing manifest counts as none: one that exists but cannot be read may name
        // another store.
        let path = folder.root().join(file);
        if path.symlink_metadata().is_err_and(|it| files::is_missing(&it)) {
            return Ok(None);
        }
        let text = read_head(&path).map_err(|it| wrong(None, root_cause(&it)))?;
        // Invisible characters must not hide the key, or a command would use the embedded store.
        let is_store = |line: &str| {
            let visible: String = line.chars().filter(char::is_ascii_graphic).collect();
            visible.trim_start_matches(['"', '\'']).starts_with(STORE)
                // An item of `include`, such as "store/*.toml", is no key.
                && (visible.contains('=') || !visible.contains(".toml"))
        };
        let (table, errors) = syntax::read(&text);
        let value = |key| table.get_ref().get(key)?.get_ref().as_str().map(str::to_owned);
        let line_of = |offset| text[..text.floor_char_boundary(offset)].split('\n').count();
        let store_line = |at: usize, url| StoreLine { url, file: file.to_owned(), line: at + 1 };
        let store = match (text.lines().position(is_store), value(STORE), errors.first()) {
            (None, ..) => None,
            // A partly parsed store or name could select another stack.
            (_, _, Some(error)) => {
                return Err(wrong(error.offset.map(line_of), error.message.clone()));
            }
            (Some(at), Some(url), _) => Some(store_line(at, url)),
            (Some(at), None, _) => {
                let advice = "write it as store = \"etcd://127.0.0.1:2379\"".to_owned();
                return Err(store_line(at, String::new()).error(advice));
            }
        };
        Ok(Some(Self { name: value("name"), store }))
    }
}

/// Returns the text before the first table. It is decoded like the whole file, so that the two
/// cannot disagree about the store.
pub fn read_head(path: &Path) -> io::Result<String> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let mut file = BufReader::new(text_file::as_utf8(File::open(path)?).take(MAX_FILE_BYTES + 1));
    let (mut bytes, mut line) = (Vec::new(), Vec::new());
    while file.read_until(b'\n', &mut line)? > 0 && !line.trim_ascii_start().starts_with(b"[") {
        bytes.append(&mut line);
    }
    text_file::read_stream(&*bytes, MAX_FILE_BYTES)
}
