//! A file of variables. The store has only their fingerprint, and the state folder their values.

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

/// Begins a digest that is keyed. Format 1 stored plain ones, against which a guess could be tested.
const KEYED: char = 'k';

/// Of two files that set a name, the later counts.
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

/// Puts a file's variables beneath the program's own, which also fill in the references that are left.
/// Returns the names that nothing sets.
pub fn add_variables(mut variables: Variables, program: &mut Program) -> Vec<String> {
    variables.retain(|name, _| !program.env.contains_key(name));
    let unset = expansion::complete(&mut variables, &program.env, |name| program.inherited(name));
    program.env.append(&mut variables);
    unset
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EnvFile {
    pub path: EnvPaths,
    /// Of its variables as they were applied. A file on a host, or at a path with a reference, has none.
    pub digest: Option<String>,
}

/// The variables that a file has had at one time.
pub struct Content {
    /// The plain one, which is never stored.
    pub digest: String,
    pub variables: Variables,
}

/// The forms of a plain digest that can be stored, the one for a new record first.
fn keyed<'a>(keys: &'a Keys, plain: &'a str) -> impl Iterator<Item = String> {
    keys.fingerprints("env_file", plain).map(|it| format!("{KEYED}{it}"))
}

fn stands_for(keys: &Keys, stored: &str, plain: &str) -> bool {
    stored == plain || keyed(keys, plain).any(|it| it == stored)
}

impl EnvFile {
    pub fn at(path: EnvPaths) -> Self {
        Self { path, digest: None }
    }

    /// `None` where it is keyed already.
    pub fn keyed(keys: &Keys, stored: &str) -> Option<String> {
        keyed(keys, stored).next().filter(|_| !stored.starts_with(KEYED))
    }

    fn versions(&self, folder: &Folder) -> Versions {
        let path = Hash::of_bytes(self.path.joined().as_bytes());
        Versions::of_file(folder, &format!("{path:.16}"))
    }

    /// The variables of files with these texts, one for each path.
    pub fn parse(&self, folder: &Folder, texts: &[String]) -> Result<Variables, String> {
        let is_dotenv = |path| paths::tidy(&folder.root().join(path)) == folder.dotenv();
        let shared = (!self.path.iter().any(is_dotenv)).then(|| dotenv::read(folder).ok());
        let mut expander = Expander::new(shared.flatten().unwrap_or_default());
        for (path, text) in self.path.iter().zip(texts) {
            expander.read(text).map_err(|mistake| format!("{}:{mistake}", path.display()))?;
        }
        Ok(expander.variables)
    }

    /// As the files are now. Nothing is kept.
    pub fn read(&self, folder: &Folder) -> Result<Content, String> {
        let texts = self.path.iter().map(|path| dotenv::load(folder, path));
        let variables = self.parse(folder, &texts.collect::<Result<Vec<_>, _>>()?)?;
        let salted = fields::of(&json!({ "path": self.path.joined(), "variables": variables }));
        Ok(Content { digest: format!("{:.16}", Hash::of_fields(&salted)), variables })
    }

    /// What is to be stored for the file as it is now. That is its digest still, if nothing has changed.
    pub fn digest_now(&self, folder: &Folder, keys: &Keys) -> Result<String, String> {
        let plain = self.read(folder)?.digest;
        let same = self.digest.clone().filter(|stored| stands_for(keys, stored, &plain));
        same.or_else(|| keyed(keys, &plain).next()).ok_or_else(|| "the stack has no key".to_owned())
    }

    /// As it was applied, where this folder has kept that. Else as it is now, which is then kept.
    pub fn content(&self, folder: &Folder) -> Result<Content, String> {
        let versions = self.versions(folder);
        let applied = self.digest.as_ref().and_then(|stored| {
            let keys = Keys::read(folder);
            let digest = versions.ids().into_iter().find(|it| stands_for(&keys, stored, it))?;
            Some(Content { variables: versions.recall(&digest)?, digest })
        });
        if let Some(applied) = applied {
            return Ok(applied);
        }
        let content = self.read(folder)?;
        // A full disk must not keep an instance from starting.
        let _ = versions.remember(&content.digest, &content.variables);
        Ok(content)
    }
}
