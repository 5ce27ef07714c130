//! A project's folder, and the layout of the state folder inside it.

use std::{
    collections::BTreeSet,
    fs::{self, DirBuilder, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{files, paths};
use crate::model::{Address, is_name_character};

pub const MANIFEST: &str = "trueup.toml";
pub const DOTENV: &str = ".env";
/// The variable that is equivalent to `--env`.
pub const ENVIRONMENT_VARIABLE: &str = "TRUEUP_ENV";
/// The file in a named environment's state folder that has its name.
const ENVIRONMENT: &str = "environment";
const STATE: &str = ".trueup";
/// The file that records the state folder's inode and the project folder that contains it.
const ORIGIN: &str = "origin";

#[derive(Clone, Debug)]
pub struct Folder {
    root: Arc<Path>,
    /// The symbolic link through which the folder was named, such as `current`.
    link: Option<Arc<Path>>,
    /// `None` for the default environment. Each has its own state folder and secrets.
    environment: Option<Arc<str>>,
}

pub fn is_environment_name(name: &str) -> bool {
    (1..=40).contains(&name.len()) && name.chars().all(is_name_character) && !name.starts_with('-')
}

fn environment_of_manifest(file_name: &str) -> Option<&str> {
    file_name.strip_prefix("trueup.")?.strip_suffix(".toml").filter(|it| is_environment_name(it))
}

impl Folder {
    pub fn at(path: &Path) -> io::Result<Self> {
        let spelled: PathBuf = std::path::absolute(path)?.components().collect();
        let link = spelled.parent().zip(spelled.file_name()).filter(|_| spelled.is_symlink());
        let link = link.map(|(parent, name)| paths::resolve_links(parent).join(name).into());
        Ok(Self { root: path.canonicalize()?.into(), link, environment: None })
    }

    /// Returns the same folder in another environment.
    #[must_use]
    pub fn in_environment(&self, name: Option<&str>) -> Self {
        Self { environment: name.map(Arc::from), ..self.clone() }
    }

    pub fn environment(&self) -> Option<&str> {
        self.environment.as_deref()
    }

    /// Returns the folder at `path`, in this environment.
    pub(super) fn other_at(&self, path: &Path) -> io::Result<Self> {
        Ok(Self::at(path)?.in_environment(self.environment()))
    }

    fn unresolved(&self, root: &Path) -> Self {
        Self { root: root.into(), link: None, environment: self.environment.clone() }
    }

    /// Returns the folder in each other environment: the default one, and each that has a manifest
    /// or state here.
    pub fn other_environments(&self) -> Vec<Self> {
        let files = fs::read_dir(self.root()).into_iter().flatten().flatten();
        let named = files.filter_map(|file| {
            let name = file.file_name().into_string().ok()?;
            let of_state = name.strip_prefix(STATE).and_then(|it| it.strip_prefix('.'));
            // A backup such as `.trueup.old` is no environment.
            let of_state = of_state.filter(|&it| {
                self.in_environment(Some(it)).recall(ENVIRONMENT).as_deref() == Some(it)
            });
            of_state.or(environment_of_manifest(&name)).map(|name| Some(name.to_owned()))
        });
        let all: BTreeSet<_> = named.chain([None]).collect();
        let others = all.iter().map(Option::as_deref).filter(|&name| name != self.environment());
        others.map(|name| self.in_environment(name)).collect()
    }

    /// Returns `name`, followed by a dot and the environment's name if there is one.
    pub fn with_suffix(&self, name: &str) -> String {
        self.environment().map_or(name.to_owned(), |environment| format!("{name}.{environment}"))
    }

    /// Returns the nearest folder, at or above the working directory, that has a manifest or state;
    /// otherwise the working directory.
    pub fn discover(environment: Option<&str>) -> io::Result<Self> {
        let start = Self::at(".".as_ref())?.in_environment(environment);
        let found = start.root.ancestors().map(|it| start.unresolved(it)).find(Self::is_project);
        let found = found.unwrap_or(start);
        // After `cd current`, only the shell's `PWD` still contains the link.
        let shells = PathBuf::from(std::env::var_os("PWD").unwrap_or_default());
        let mut spellings = shells.ancestors().filter_map(|path| found.other_at(path).ok());
        Ok(spellings.find(|it| it.root == found.root).unwrap_or(found))
    }

    pub fn link(&self) -> Option<&Path> {
        self.link.as_deref()
    }

    pub fn is_project(&self) -> bool {
        self.manifest().symlink_metadata().is_ok()
            || self.state().is_dir()
            || self.state().is_symlink()
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn name(&self) -> String {
        self.root.file_name().map_or("stack".into(), |name| name.to_string_lossy().into_owned())
    }

    pub fn manifest(&self) -> PathBuf {
        self.root.join(MANIFEST)
    }

    /// Returns the name of the file that the environment lays over the manifest.
    pub fn overlay_name(&self) -> Option<String> {
        self.environment().map(|environment| format!("trueup.{environment}.toml"))
    }

    pub fn dotenv_name(&self) -> String {
        self.with_suffix(DOTENV)
    }

    /// Returns the path of the plain secrets file.
    pub fn dotenv(&self) -> PathBuf {
        self.root.join(self.dotenv_name())
    }

    /// Returns a path from this folder with `..` and links resolved, so that two spellings of one
    /// file are equal.
    pub fn resolve(&self, path: impl AsRef<Path>) -> PathBuf {
        paths::resolve_links(&paths::tidy(&self.root.join(path)))
    }

    /// Returns the file that an `env_file` path means. `.env` stands for the environment's own.
    pub fn env_file(&self, path: &Path) -> PathBuf {
        if self.environment.is_some() && self.resolve(path) == self.resolve(DOTENV) {
            self.dotenv_name().into()
        } else {
            path.to_owned()
        }
    }

    pub fn state_name(&self) -> String {
        self.with_suffix(STATE)
    }

    pub fn state(&self) -> PathBuf {
        self.root.join(self.state_name())
    }

    /// Whether the path is a manifest, or is in a state folder, of any environment.
    pub fn is_own_file(&self, path: &Path) -> bool {
        let first = path.strip_prefix(self.root()).ok().and_then(|it| it.iter().next()?.to_str());
        first.is_some_and(|name| {
            [MANIFEST, STATE].contains(&name)
                || name.starts_with(&format!("{STATE}."))
                || environment_of_manifest(name).is_some()
        })
    }

    /// Returns the folder for the launch files and control sockets of the processes that the agent
    /// supervises.
    pub fn run(&self) -> PathBuf {
        self.state().join("run")
    }

    pub fn logs(&self) -> PathBuf {
        self.state().join("logs")
    }

    /// Returns the log of an address. All its generations write to the same one.
    pub fn log(&self, address: &Address) -> PathBuf {
        self.logs().join(format!("{}.log", address.file_stem()))
    }

    /// Returns the folder for state that an import replaced, and text that a step overwrote or
    /// deleted.
    pub fn backups(&self) -> PathBuf {
        self.state().join("backups")
    }

    /// Returns the path of the keys for the stack's fingerprints and encrypted values.
    pub fn key(&self) -> PathBuf {
        self.state().join("key")
    }

    /// Returns the path of the last applied values from `.env` and from `env_file`s.
    pub fn applied_values(&self) -> PathBuf {
        self.state().join("applied")
    }

    /// Returns the folder for record edits that are not committed yet.
    pub fn drafts(&self) -> PathBuf {
        self.state().join("drafts")
    }

    /// Reads a one-line setting from the state folder, such as its machine name, its host, or its
    /// agent's store.
    pub fn recall(&self, what: &str) -> Option<String> {
        fs::read_to_string(self.state().join(what)).ok().map(|text| text.trim().to_owned())
    }

    pub fn remember(&self, what: &str, line: &str) -> io::Result<()> {
        if self.recall(what).as_deref() == Some(line) {
            return Ok(());
        }
        files::write_durably(&self.state().join(what), format!("{line}\n").as_bytes(), Some(0o600))
    }

    /// Returns the path of the recorded figures, events and past states.
    pub fn archive(&self) -> PathBuf {
        self.state().join("monitor.db")
    }

    pub fn agent_lock(&self) -> PathBuf {
        self.state().join("agent.lock")
    }

    pub fn agent_log(&self) -> PathBuf {
        self.logs().join("agent.log")
    }

    /// Returns the state folder's device and inode, which differ in a copy and survive a rename.
    pub fn fingerprint(&self) -> io::Result<(u64, u64)> {
        fs::metadata(self.state()).map(|meta| (meta.dev(), meta.ino()))
    }

    /// Returns the project folder from which this state was copied, as long as that still has its
    /// own state.
    pub fn original(&self) -> Option<PathBuf> {
        let line = self.recall(ORIGIN)?;
        let (inode, root) = line.split_once(' ')?;
        let theirs = self.unresolved(Path::new(root)).fingerprint().ok()?;
        (theirs.1.to_string() == inode && theirs != self.fingerprint().ok()?).then(|| root.into())
    }

    /// Creates the state folder, private to its user and ignored by git.
    pub fn prepare(&self) -> io::Result<()> {
        for path in [self.state(), self.run(), self.logs()] {
            match DirBuilder::new().mode(0o700).create(path) {
                Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
                _ => {}
            }
        }
        if fs::metadata(self.state())?.mode() & 0o077 != 0 {
            fs::set_permissions(self.state(), Permissions::from_mode(0o700))?;
        }
        let ignore = self.state().join(".gitignore");
        if !fs::metadata(&ignore).is_ok_and(|meta| meta.len() > 0) {
            fs::write(ignore, "*\n")?;
            files::sync_folder(self.root())?;
        }
        if let Some(name) = self.environment() {
            let _ = self.remember(ENVIRONMENT, name);
        }
        if self.original().is_none() {
            // Ignore errors: a full disk must not prevent reading the state.
            let _ = self
                .remember(ORIGIN, &format!("{} {}", self.fingerprint()?.1, self.root.display()));
        }
        Ok(())
    }
}
