//! The lock file, which pins each provider's version and checksums.

use std::{collections::BTreeSet, fmt, fs};

use semver::Version;
use serde::{Deserialize, Serialize};

use super::source::{Constraint, Source};
use crate::{
    model::text::root_cause,
    os::{Folder, files, text_file},
};

pub const FILE: &str = "trueup.lock";
const MAX_FILE_BYTES: u64 = 4 << 20;
const HEADING: &str =
    "# trueup pins providers here. Commit this file. To upgrade a provider, remove its entry.\n\n";

/// A SHA-256, in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Checksum {
    Archive(String),
    Program(String),
}

impl TryFrom<String> for Checksum {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_digest =
            |it: &str| it.len() == 64 && it.bytes().all(|byte| byte.is_ascii_hexdigit());
        match text.split_once(':').filter(|(_, digest)| is_digest(digest)) {
            Some(("zip", digest)) => Ok(Self::Archive(digest.to_ascii_lowercase())),
            Some(("program", digest)) => Ok(Self::Program(digest.to_ascii_lowercase())),
            _ => Err("a checksum is `zip:` or `program:`, and then a SHA-256".to_owned()),
        }
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Archive(digest) => write!(f, "zip:{digest}"),
            Self::Program(digest) => write!(f, "program:{digest}"),
        }
    }
}

impl From<Checksum> for String {
    fn from(checksum: Checksum) -> Self {
        checksum.to_string()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pin {
    pub version: Version,
    pub checksums: BTreeSet<Checksum>,
}

#[derive(Serialize, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    source: String,
    #[serde(flatten)]
    pin: Pin,
}

/// Entries are never removed, because another environment may use them.
#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lock {
    #[serde(default)]
    provider: BTreeSet<Entry>,
}

impl Lock {
    pub fn read(folder: &Folder) -> Result<Self, String> {
        let text = match text_file::read(&folder.root().join(FILE), MAX_FILE_BYTES) {
            Err(error) if files::is_missing(&error) => return Ok(Self::default()),
            text => text.map_err(|it| format!("cannot read {FILE}: {}", root_cause(&it)))?,
        };
        let lock: Self = toml::from_str(&text).map_err(|error| {
            let before = text.get(..error.span().map_or(0, |it| it.start)).unwrap_or_default();
            format!("{FILE}:{}: {}", before.matches('\n').count() + 1, error.message())
        })?;
        match lock.provider.iter().find(|it| it.pin.checksums.is_empty()) {
            Some(entry) => {
                Err(format!("{FILE} has no checksums for {}; remove its entry", entry.source))
            }
            None => Ok(lock),
        }
    }

    /// Returns the newest pinned version that `wanted` allows.
    pub fn find(&self, source: &Source, wanted: &Constraint) -> Option<&Pin> {
        let source = source.to_string();
        let own = self.provider.iter().filter(|it| it.source == source).map(|it| &it.pin);
        own.filter(|pin| wanted.allows(&pin.version)).max()
    }

    pub fn add(folder: &Folder, source: &Source, pin: &Pin) -> Result<(), String> {
        let mut lock = Self::read(folder)?;
        lock.provider.insert(Entry { source: source.to_string(), pin: pin.clone() });
        let text = toml::to_string_pretty(&lock).map_err(|it| it.to_string())?;
        // Each release of a project may link to one lock file.
        let path = folder.root().join(FILE);
        files::write_durably(
            &fs::canonicalize(&path).unwrap_or(path),
            (HEADING.to_owned() + &text).as_bytes(),
            None,
        )
        .map_err(|error| format!("cannot write {FILE}: {}", root_cause(&error)))
    }
}
