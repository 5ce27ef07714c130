//! A folder of providers, in either of the layouts of OpenTofu's filesystem mirrors.

use std::{
    fs,
    path::{Path, PathBuf},
};

use semver::Version;

use super::{
    cache, platform,
    source::{DEFAULT_HOST, Source},
};
use crate::model::text::root_cause;

/// Packages of providers are mostly laid out for this registry, which has the same names.
const TERRAFORM_HOST: &str = "registry.terraform.io";

pub enum Package {
    Archive(PathBuf),
    /// The program itself.
    Unpacked(PathBuf),
}

fn folders(mirror: &Path, source: &Source) -> impl Iterator<Item = PathBuf> {
    let hosts =
        [&*source.host].into_iter().chain((source.host == DEFAULT_HOST).then_some(TERRAFORM_HOST));
    hosts.map(move |host| mirror.join(host).join(source.name()))
}

pub fn package(mirror: &Path, source: &Source, version: &Version) -> Option<Package> {
    let (system, architecture) = platform();
    folders(mirror, source).find_map(|folder| {
        let archive = folder.join(format!(
            "terraform-provider-{}_{version}_{system}_{architecture}.zip",
            source.kind
        ));
        let unpacked =
            cache::program_in(&folder.join(format!("{version}/{system}_{architecture}")));
        unpacked.map(Package::Unpacked).or(archive.is_file().then_some(Package::Archive(archive)))
    })
}

/// Returns the versions that the mirror has for this system.
pub fn versions(mirror: &Path, source: &Source) -> Result<Vec<Version>, String> {
    fs::read_dir(mirror).map_err(|error| {
        format!("cannot read the mirror {}: {}", mirror.display(), root_cause(&error))
    })?;
    let files = folders(mirror, source).flat_map(fs::read_dir).flatten().flatten();
    let named = files
        .filter_map(|file| file.file_name().to_str()?.split('_').find_map(|it| it.parse().ok()));
    Ok(named.filter(|version| package(mirror, source, version).is_some()).collect())
}
