//! A note, outside the database, of a revision that it has reached. SQLite takes a lost or garbled
//! log for one that was never written, and would go on from an older state, or from none.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use crate::{model::Revision, os::files};

pub const FILE: &str = "state.revision";

pub struct Witness(File);

impl Witness {
    pub fn open(folder: &Path) -> io::Result<Self> {
        files::open_private(&folder.join(FILE)).map(Self)
    }

    /// Called once the revision is on disk, so the note may lag behind but is never ahead.
    pub fn note(&self, revision: Revision) {
        let _ = self.0.write_all_at(format!("{:020}\n", revision.0).as_bytes(), 0);
    }
}

/// Zero where there is no note.
pub fn read(folder: &Path) -> Revision {
    let noted = fs::read_to_string(folder.join(FILE)).ok();
    Revision(noted.and_then(|text| text.trim().parse().ok()).unwrap_or(0))
}
