//! A file outside the database that records a revision that it has reached. SQLite treats a lost or
//! corrupt log as one that was never written, and would silently continue from an older or empty
//! state.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use crate::{model::Revision, os::files};

pub const FILE: &str = "state.revision";

pub struct RevisionFile(File);

impl RevisionFile {
    pub fn open(folder: &Path) -> io::Result<Self> {
        files::open_private(&folder.join(FILE)).map(Self)
    }

    /// Records a revision. Called once that is on disk, so the file may lag behind but is never
    /// ahead.
    pub fn note(&self, revision: Revision) {
        let _ = self.0.write_all_at(format!("{:020}\n", revision.0).as_bytes(), 0);
    }
}

/// Returns the recorded revision, or zero if there is none.
pub fn read(folder: &Path) -> Revision {
    let noted = fs::read_to_string(folder.join(FILE)).ok();
    Revision(noted.and_then(|text| text.trim().parse().ok()).unwrap_or(0))
}
