//! Support for a project that is deployed as `releases/1`, `releases/2` and so on, behind a link
//! such as `current`.
//!
//! All releases share one state folder, which names the release that the agent should work in.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::{Folder, clock, launch::Program};

/// The files in the state folder that record the project's folder, and the link that led to it.
const PROJECT: &str = "project";
const LINK: &str = "link";

impl Folder {
    fn shares_state_with(&self, other: &Self) -> bool {
        self.fingerprint().is_ok_and(|own| other.fingerprint().is_ok_and(|theirs| theirs == own))
    }

    /// Returns the folder from which the last change was requested, if it is a different one with
    /// the same state.
    pub fn newer_release(&self) -> Option<Self> {
        let named = self.recall(PROJECT).filter(|path| Path::new(path) != self.root())?;
        self.other_at(named.as_ref())
            .ok()
            .filter(|it| it.root() != self.root() && self.shares_state_with(it))
    }

    /// Returns the link's current target, if that is no longer this folder.
    pub fn repointed(&self) -> Option<Self> {
        self.other_at(self.link()?).ok().filter(|now| now.root() != self.root())
    }

    /// Returns the program's working directory and the folder of its command, with links resolved.
    pub fn release_of(&self, program: &Program) -> Vec<PathBuf> {
        let dir = self.root().join(&program.dir);
        let command = program.argv.first().filter(|it| it.contains('/')).map(|it| dir.join(it));
        let folders = [Some(&*dir), command.as_deref().and_then(Path::parent)];
        folders.into_iter().flatten().filter_map(|it| it.canonicalize().ok()).collect()
    }

    /// Makes the agent work in this folder from its next round on.
    pub fn make_current(&self) -> io::Result<()> {
        if let Some(link) = self.link() {
            self.remember(LINK, &link.to_string_lossy())?;
        } else if self.recall(PROJECT).is_none() && !self.state().is_symlink() {
            return Ok(());
        }
        self.remember(PROJECT, &self.root().to_string_lossy())
    }

    /// Gives a new release the state of the one that its link pointed to before. The state is moved
    /// next to the link, because any release may be removed.
    pub fn inherit_state(&self) -> io::Result<()> {
        let Some((link, earlier)) = self.link().zip(self.earlier_release()) else { return Ok(()) };
        if !earlier.state().is_symlink() {
            let name = link.file_name().unwrap_or_default().display();
            let beside = link.with_file_name(format!("{}-{name}", self.state_name()));
            // One atomic exchange moves the folder and leaves a link to it, so the agent never
            // finds it missing.
            symlink(&beside, &beside)?;
            renameat_with(CWD, earlier.state(), CWD, &beside, RenameFlags::EXCHANGE)
                .inspect_err(|_| drop(fs::remove_file(&beside)))?;
        }
        let shared = earlier.state().canonicalize()?;
        if self.state().exists() {
            let aside = format!("{}-{}", self.with_suffix(".trueup-copy"), clock::file_stamp());
            fs::rename(self.state(), self.root().join(aside))?;
        }
        symlink(shared, self.state())
    }

    /// Returns a sibling folder whose state was used through the same link. Returns `None` if this
    /// folder has its own state, other than an unused copy of that state.
    fn earlier_release(&self) -> Option<Self> {
        let link = self.link()?.to_string_lossy().into_owned();
        let candidates: Vec<PathBuf> = match self.original() {
            Some(original)
                if self.recall(PROJECT).map(PathBuf::from).as_ref() == Some(&original) =>
            {
                vec![original]
            }
            _ if self.state().symlink_metadata().is_ok() => return None,
            _ => fs::read_dir(self.root().parent()?).ok()?.flatten().map(|it| it.path()).collect(),
        };
        let mut folders = candidates.iter().filter_map(|path| self.other_at(path).ok());
        folders.find(|folder| folder.recall(LINK).as_ref() == Some(&link))
    }
}
