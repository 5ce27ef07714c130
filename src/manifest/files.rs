//! Finds and reads the files of a manifest: `trueup.toml`, the environment's file, and those that
//! the two include.

use std::{collections::BTreeSet, io, path::Path};

use glob::{MatchOptions, Pattern};
use toml::de::DeValue;

use super::{MAX_FILE_BYTES, ManifestError, ManifestErrors, head, syntax};
use crate::{
    model::text::{root_cause, size},
    os::{Folder, MANIFEST, paths, text_file},
};

pub const INCLUDE: &str = "include";
const MAX_FILES: usize = 10_000;

/// A record or a variable can be declared once in each layer. The later layer wins.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Layer {
    Base,
    Environment,
}

#[derive(Clone)]
pub struct FileName {
    /// The path from the manifest's folder.
    pub path: String,
    pub layer: Layer,
    pub is_included: bool,
}

pub struct File {
    pub name: FileName,
    pub text: String,
}

impl File {
    /// Returns a manifest that is only this text.
    pub fn alone(text: &str) -> Self {
        let name = FileName { path: MANIFEST.to_owned(), layer: Layer::Base, is_included: false };
        Self { name, text: text.to_owned() }
    }
}

fn whole_file(file: &str, message: String) -> ManifestErrors {
    ManifestErrors(vec![ManifestError {
        file: file.to_owned(),
        ..ManifestError::whole_file(message)
    }])
}

fn unreadable(folder: &Folder, file: &str, error: &io::Error) -> ManifestErrors {
    whole_file(
        file,
        match error.kind() {
            io::ErrorKind::NotFound => format!("there is no {file} in {}", folder.root().display()),
            _ => root_cause(error),
        },
    )
}

/// Returns the manifest and the environment's file, without those that they include.
pub fn main_names(folder: &Folder) -> Vec<FileName> {
    let overlay = folder.overlay_name().map(|path| (path, Layer::Environment));
    let both = [(MANIFEST.to_owned(), Layer::Base)].into_iter().chain(overlay);
    both.map(|(path, layer)| FileName { path, layer, is_included: false }).collect()
}

/// Returns all the files, with the base layer first. This reads only the start of the main files.
pub fn names(folder: &Folder) -> Result<Vec<FileName>, ManifestErrors> {
    let mut all = Vec::new();
    for main in main_names(folder) {
        let head = head::read_head(&folder.root().join(&main.path));
        let head = head.map_err(|error| unreadable(folder, &main.path, &error))?;
        let included = included(folder, &head).map_err(|(offset, message)| {
            let (file, line) = (main.path.clone(), Some(head[..offset].split('\n').count()));
            ManifestErrors(vec![ManifestError {
                file,
                line,
                subject: Some(INCLUDE.into()),
                message,
            }])
        })?;
        let layer = main.layer;
        all.push(main);
        all.extend(included.into_iter().map(|path| FileName { path, layer, is_included: true }));
    }
    Ok(all)
}

pub fn read(folder: &Folder, names: Vec<FileName>) -> Result<Vec<File>, ManifestErrors> {
    let mut total = 0;
    let read = |name: FileName| {
        let text = text_file::read(&folder.root().join(&name.path), MAX_FILE_BYTES);
        let text = text.map_err(|error| unreadable(folder, &name.path, &error))?;
        total += text.len() as u64;
        if total > MAX_FILE_BYTES {
            let why = format!("takes the manifest's files above {} in all", size(MAX_FILE_BYTES));
            return Err(whole_file(&name.path, why));
        }
        Ok(File { name, text })
    };
    names.into_iter().map(read).collect()
}

/// Returns the files that a head's `include` names. An error has its offset in the text.
fn included(folder: &Folder, head: &str) -> Result<BTreeSet<String>, (usize, String)> {
    let (table, errors) = syntax::read(head);
    // A syntax error is reported when the whole file is parsed.
    let Some(value) = table.get_ref().get(INCLUDE).filter(|_| errors.is_empty()) else {
        return Ok(BTreeSet::new());
    };
    let items = match value.get_ref() {
        DeValue::Array(items) => items.iter().collect(),
        _ => vec![value],
    };
    let mut found = BTreeSet::new();
    for item in items {
        let wrong = || "must be a list of paths, such as [\"services/*.toml\"]".to_owned();
        let matched = item.get_ref().as_str().ok_or_else(wrong).and_then(|it| matches(folder, it));
        found.extend(matched.map_err(|why| (item.span().start, why))?);
    }
    Ok(found)
}

/// Returns the files that match. None is an error, because an apply would delete their records.
fn matches(folder: &Folder, pattern: &str) -> Result<Vec<String>, String> {
    let root = Pattern::escape(&folder.root().to_string_lossy());
    // Editors keep their copies in files such as `.#web.toml`.
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let all = glob::glob_with(&Path::new(&root).join(pattern).to_string_lossy(), options)
        .map_err(|error| format!("`{pattern}` is not a valid pattern: {}", error.msg))?;
    let mut found = Vec::new();
    for path in all.take(MAX_FILES + 1) {
        let path = path.map_err(|it| {
            format!("cannot read {}: {}", it.path().display(), root_cause(it.error()))
        })?;
        let path = paths::tidy(&path);
        if !folder.is_own_file(&path) {
            found.push(
                path.strip_prefix(folder.root()).unwrap_or(&path).to_string_lossy().into_owned(),
            );
        }
    }
    match found.len() {
        0 => Err(format!("`{pattern}` matches no file")),
        1..=MAX_FILES => Ok(found),
        _ => Err(format!("`{pattern}` matches more than {MAX_FILES} files, which is the limit")),
    }
}
