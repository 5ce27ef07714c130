//! Files of environment variables. The store holds only their fingerprint; the values are kept in
//! the state folder.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    model::{Fields, Hash, fields},
    os::{Folder, launch::Program, paths},
    secrets::{
        Keys,
        applied::Versions,
        dotenv::{self, Variables},
        expansion::{self, Expander},
    },
};

/// The prefix of a keyed digest. Format 1 stored unkeyed digests, against which guessed values
/// could be tested.
const KEYED: char = 'k';

/// One path or several. If two files set the same variable, the later one wins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum EnvPaths {
    One(PathBuf),
    Several(Vec<PathBuf>),
}

impl EnvPaths {
    pub fn in_spec(spec: &Fields) -> Option<Self> {
        Self::deserialize(spec.get("env_file")?).ok()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Path> {
        let all = match self {
            Self::One(path) => std::slice::from_ref(path),
            Self::Several(paths) => paths,
        };
        all.iter().map(PathBuf::as_path)
    }

    fn joined(&self) -> String {
        self.iter().map(Path::to_string_lossy).collect::<Vec<_>>().join("\n")
    }
}

/// Adds a file's variables to the program. The program's own variables take precedence, and resolve
/// any remaining references. Returns the referenced names that are unset.
pub fn add_variables(mut variables: Variables, program: &mut Program) -> Vec<String> {
    variables.retain(|name, _| !program.env.contains_key(name));
    let unset = expansion::complete(&mut variables, &program.env, |name| program.inherited(name));
    program.env.append(&mut variables);
    unset
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EnvFile {
    pub path: EnvPaths,
    /// The digest of the variables as applied. `None` for a file on a host, or if the path contains
    /// a reference.
    pub digest: Option<String>,
}

/// One version of a file's variables.
pub struct Content {
    /// The unkeyed digest, which is never written to the store.
    pub digest: String,
    pub variables: Variables,
}

/// Returns the keyed forms of a digest. The first is the one to use for a new record.
fn keyed<'a>(keys: &'a Keys, plain: &'a str) -> impl Iterator<Item = String> {
    keys.fingerprints("env_file", plain).map(|it| format!("{KEYED}{it}"))
}

fn digest_matches(keys: &Keys, stored: &str, plain: &str) -> bool {
    stored == plain || keyed(keys, plain).any(|it| it == stored)
}

impl EnvFile {
    pub fn at(path: EnvPaths) -> Self {
        Self { path, digest: None }
    }

    /// Returns the keyed form of a stored digest, or `None` if it is already keyed.
    pub fn keyed(keys: &Keys, stored: &str) -> Option<String> {
        keyed(keys, stored).next().filter(|_| !stored.starts_with(KEYED))
    }

    fn versions(&self, folder: &Folder) -> Versions {
        let path = Hash::of_bytes(self.path.joined().as_bytes());
        Versions::of_file(folder, &format!("{path:.16}"))
    }

    /// Parses the variables from `texts`, which has one text per path.
    pub fn parse(&self, folder: &Folder, texts: &[String]) -> Result<Variables, String> {
        let is_dotenv =
            |path| paths::tidy(&folder.root().join(folder.env_file(path))) == folder.dotenv();
        let shared = (!self.path.iter().any(is_dotenv)).then(|| dotenv::read(folder).ok());
        let mut expander = Expander::new(shared.flatten().unwrap_or_default());
        for (path, text) in self.path.iter().zip(texts) {
            expander
                .read(text)
                .map_err(|mistake| format!("{}:{mistake}", folder.env_file(path).display()))?;
        }
        Ok(expander.variables)
    }

    /// Reads the files as they are now, without saving a copy.
    pub fn read(&self, folder: &Folder) -> Result<Content, String> {
        let texts = self.path.iter().map(|path| dotenv::load(folder, path));
        let variables = self.parse(folder, &texts.collect::<Result<Vec<_>, _>>()?)?;
        let salted = fields::of(&json!({ "path": self.path.joined(), "variables": variables }));
        Ok(Content { digest: format!("{:.16}", Hash::of_fields(&salted)), variables })
    }

    /// Returns the digest to store for the current content. The existing digest is reused if
    /// nothing has changed.
    pub fn digest_now(&self, folder: &Folder, keys: &Keys) -> Result<String, String> {
        let plain = self.read(folder)?.digest;
        let same = self.digest.clone().filter(|stored| digest_matches(keys, stored, &plain));
        same.or_else(|| keyed(keys, &plain).next()).ok_or_else(|| "the stack has no key".to_owned())
    }

    /// Returns the variables as applied, if this folder has a copy. Otherwise reads the files and
    /// saves a copy.
    pub fn content(&self, folder: &Folder) -> Result<Content, String> {
        let versions = self.versions(folder);
        let applied = self.digest.as_ref().and_then(|stored| {
            let keys = Keys::read(folder);
            let digest = versions.ids().into_iter().find(|it| digest_matches(&keys, stored, it))?;
            Some(Content { variables: versions.recall(&digest)?, digest })
        });
        if let Some(applied) = applied {
            return Ok(applied);
        }
        let content = self.read(folder)?;
        // A full disk must not prevent an instance from starting.
        let _ = versions.remember(&content.digest, &content.variables);
        Ok(content)
    }
}
