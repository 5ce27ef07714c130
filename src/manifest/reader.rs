//! Parses a manifest's files, and collects errors with their files and lines.

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    ManifestError, ManifestErrors,
    files::{File, Layer},
    syntax,
};
use crate::model::text::shorten;

/// A file with more syntax errors is not a manifest, and listing them would not help.
const MAX_SYNTAX_ERRORS: usize = 50;
/// Subjects and messages are truncated because both may quote the file.
const MAX_SUBJECT_CHARS: usize = 300;
const MAX_MESSAGE_CHARS: usize = 2000;

#[derive(Clone, Copy)]
pub struct Position {
    /// The file's index.
    pub file: usize,
    pub offset: usize,
}

/// A value as one file has it, and the position of its key.
#[derive(Clone, Copy)]
pub struct Part<'d> {
    pub at: Position,
    pub value: &'d Spanned<DeValue<'d>>,
}

impl<'d> Part<'d> {
    pub fn all_in(file: usize, table: &'d DeTable<'d>) -> impl Iterator<Item = (&'d str, Self)> {
        table.iter().map(move |(key, value)| {
            (
                key.get_ref().as_ref(),
                Self { at: Position { file, offset: key.span().start }, value },
            )
        })
    }

    /// Returns the keys and values of a table.
    pub fn children(self) -> Option<impl Iterator<Item = (&'d str, Self)>> {
        Some(Self::all_in(self.at.file, self.value.get_ref().as_table()?))
    }

    /// Follows `path` as far as it exists. Returns where it ends, and how many keys were found.
    fn follow(self, path: &[String]) -> (Position, usize) {
        let (mut value, mut offset, mut depth) = (self.value, self.at.offset, 0);
        for key in path {
            let inner = match value.get_ref() {
                DeValue::Table(table) => {
                    table.get_key_value(key.as_str()).map(|(key, inner)| (key.span().start, inner))
                }
                DeValue::Array(items) => key
                    .parse()
                    .ok()
                    .and_then(|at: usize| items.get(at))
                    .map(|item| (item.span().start, item)),
                _ => None,
            };
            let Some(inner) = inner else { break };
            ((offset, value), depth) = (inner, depth + 1);
        }
        (Position { offset, ..self.at }, depth)
    }
}

/// Returns where the field at `path` is set and `true`, or the nearest enclosing table and `false`.
/// A later part wins over an earlier one.
pub fn locate<'d>(parts: impl IntoIterator<Item = Part<'d>>, path: &[String]) -> (Position, bool) {
    let nearest = parts.into_iter().map(|part| part.follow(path)).max_by_key(|&(_, depth)| depth);
    nearest
        .map_or((Position { file: 0, offset: 0 }, false), |(at, depth)| (at, depth == path.len()))
}

pub struct Reader<'a> {
    pub files: &'a [File],
    /// The offsets of each file's line ends.
    newlines: Vec<Vec<usize>>,
    pub mistakes: Vec<ManifestError>,
}

impl<'a> Reader<'a> {
    /// Returns as much of each file as parses, and a reader that holds the syntax errors.
    pub fn parse(files: &'a [File]) -> (Vec<DeTable<'a>>, Self) {
        let newlines =
            files.iter().map(|it| it.text.match_indices('\n').map(|(at, _)| at).collect());
        let mut reader = Self { files, newlines: newlines.collect(), mistakes: Vec::new() };
        let mut documents = Vec::new();
        for (index, File { name, text }) in files.iter().enumerate() {
            let (document, errors) = syntax::read(text);
            for error in errors {
                let line = error.offset.map(|offset| reader.line(Position { file: index, offset }));
                // One typo can cause several parser errors, so report one per line.
                let is_new =
                    reader.mistakes.iter().all(|it| (&it.file, it.line) != (&name.path, line));
                if is_new && reader.mistakes.len() < MAX_SYNTAX_ERRORS {
                    let (file, message) = (name.path.clone(), error.message);
                    reader.mistakes.push(ManifestError { file, line, subject: None, message });
                }
            }
            documents.push(document.into_inner());
        }
        (documents, reader)
    }

    pub fn line(&self, at: Position) -> usize {
        self.newlines[at.file].partition_point(|&newline| newline < at.offset) + 1
    }

    pub fn path(&self, at: Position) -> &'a str {
        &self.files[at.file].name.path
    }

    pub fn layer(&self, at: Position) -> Layer {
        self.files[at.file].name.layer
    }

    pub fn note(&mut self, at: Position, subject: &str, message: &str) {
        self.mistakes.push(ManifestError {
            file: self.path(at).to_owned(),
            line: Some(self.line(at)),
            subject: Some(shorten(subject, MAX_SUBJECT_CHARS)),
            message: shorten(message, MAX_MESSAGE_CHARS),
        });
    }

    /// Returns `value` if there were no errors.
    pub fn finish<T>(mut self, value: T) -> Result<T, ManifestErrors> {
        self.mistakes.sort();
        self.mistakes.dedup();
        if self.mistakes.is_empty() { Ok(value) } else { Err(ManifestErrors(self.mistakes)) }
    }
}
