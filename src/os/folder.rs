//! A project's folder, and the layout of the state folder inside it.

use std::{
    fs::{self, DirBuilder, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{files, paths};
use crate::model::Address;

pub const MANIFEST: &str = "trueup.toml";
const STATE: &str = ".trueup";
/// The file that records the state folder's inode and the project folder that contains it.
const ORIGIN: &str = "origin";

#[derive(Clone, Debug)]
pub struct Folder {
    root: Arc<Path>,
    /// The symbolic link through which the folder was named, such as `current`.
    link: Option<Arc<Path>>,
}

impl Folder {
    pub fn at(path: &Path) -> io::Result<Self> {
        let spelled: PathBuf = std::path::absolute(path)?.components().collect();
        let link = spelled.parent().zip(spelled.file_name()).filter(|_| spelled.is_symlink());
        let link = link.map(|(parent, name)| paths::resolve_links(parent).join(name).into());
        Ok(Self { root: path.canonicalize()?.into(), link })
    }

    fn unresolved(root: &Path) -> Self {
        Self { root: root.into(), link: None }
    }

    /// Returns the nearest folder, at or above the working directory, that has a manifest or state;
    /// otherwise the working directory.
    pub fn discover() -> io::Result<Self> {
        let start = Self::at(".".as_ref())?;
        let found = start.root.ancestors().map(Self::unresolved).find(Self::is_project);
        let found = found.unwrap_or(start);
        // After `cd current`, only the shell's `PWD` still contains the link.
        let shells = PathBuf::from(std::env::var_os("PWD").unwrap_or_default());
        let mut spellings = shells.ancestors().filter_map(|path| Self::at(path).ok());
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

    /// Returns the path of the secrets file.
    pub fn dotenv(&self) -> PathBuf {
        self.root.join(".env")
    }

    pub fn state(&self) -> PathBuf {
        self.root.join(STATE)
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
        let theirs = Self::unresolved(Path::new(root)).fingerprint().ok()?;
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
        if self.original().is_none() {
            // Ignore errors: a full disk must not prevent reading the state.
            let _ = self
                .remember(ORIGIN, &format!("{} {}", self.fingerprint()?.1, self.root.display()));
        }
        Ok(())
    }
}
