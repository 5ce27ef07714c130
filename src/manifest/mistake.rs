//! Manifest errors and their locations.

use std::fmt;

use serde::Serialize;

use crate::{model::text::counted, os::MANIFEST};

const MAX_SHOWN: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct ManifestError {
    /// The file's path from the manifest's folder.
    pub file: String,
    pub line: Option<usize>,
    /// The dotted name of the field.
    pub subject: Option<String>,
    pub message: String,
}

/// A non-empty list of manifest errors, in file order.
#[derive(Clone, Debug, thiserror::Error)]
pub struct ManifestErrors(pub Vec<ManifestError>);

impl ManifestError {
    /// Creates an error about the whole file, with no line number.
    pub fn whole_file(message: impl Into<String>) -> Self {
        Self { file: MANIFEST.to_owned(), line: None, subject: None, message: message.into() }
    }
}

impl fmt::Display for ManifestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.file)?;
        if let Some(line) = self.line {
            write!(f, ":{line}")?;
        }
        if let Some(subject) = &self.subject {
            write!(f, ": {subject}")?;
        }
        write!(f, ": {}", self.message)
    }
}

impl fmt::Display for ManifestErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let [only] = &self.0[..] {
            return only.fmt(f);
        }
        write!(f, "the manifest has {}", counted(self.0.len(), "mistake"))?;
        self.0.iter().take(MAX_SHOWN).try_for_each(|mistake| write!(f, "\n{mistake}"))?;
        match self.0.len().saturating_sub(MAX_SHOWN) {
            0 => Ok(()),
            more => write!(f, "\nand {more} more; use --json to list them all"),
        }
    }
}
