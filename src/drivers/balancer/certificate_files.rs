//! The private files through which the agent gives certificates to the built-in balancers.

use std::{fs, path::PathBuf};

use crate::os::Folder;

pub fn folder(project: &Folder) -> PathBuf {
    project.state().join("tls")
}

fn issued(project: &Folder) -> PathBuf {
    folder(project).join("certificates")
}

/// Returns the file with a name's key and certificate chain.
pub fn of_name(project: &Folder, name: &str) -> PathBuf {
    issued(project).join(format!("{name}.pem"))
}

/// Returns the names that have a file.
pub fn names(project: &Folder) -> Vec<String> {
    let files = fs::read_dir(issued(project)).into_iter().flatten().flatten();
    files
        .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".pem")?.to_owned()))
        .collect()
}

/// Returns the file with the thumbprint of the stack's ACME account.
pub fn thumbprint(project: &Folder) -> PathBuf {
    folder(project).join("acme.thumbprint")
}

/// Returns the certificate of the stack's own authority, which clients have to trust.
pub fn local_authority(project: &Folder) -> PathBuf {
    folder(project).join("ca.pem")
}
