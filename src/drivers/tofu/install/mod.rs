//! Finds a provider's program: at a path, in the cache, in a mirror or in a registry. A program
//! that comes from a `source` runs only if it, or the archive that it came from, is pinned.

pub mod cache;
pub mod lock;
mod mirror;
mod registry;
pub mod source;

use std::{
    env,
    path::{Path, PathBuf},
};

use self::{
    lock::{Checksum, Pin},
    mirror::Package,
    source::{Constraint, Source},
};
use crate::{
    model::text::{listed, root_cause},
    os::{self, Folder},
};

/// The variable that names a mirror for all providers, in place of their own.
pub const MIRROR_VARIABLE: &str = "TRUEUP_PROVIDER_MIRROR";

/// Where a provider's program comes from.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Path(PathBuf),
    Pinned(Remote, Pin),
}

/// A provider in a registry, and the folder that stands in for the registry, if any.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Remote {
    pub source: Source,
    pub mirror: Option<PathBuf>,
}

#[derive(Clone)]
pub struct Program {
    pub path: PathBuf,
    /// The file's SHA-256.
    pub checksum: String,
}

/// Returns the name that registries and mirrors have for this system.
fn platform() -> (&'static str, &'static str) {
    let architecture = match env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "x86" => "386",
        other => other,
    };
    (env::consts::OS, architecture)
}

impl Program {
    async fn at(path: PathBuf) -> Result<Self, String> {
        os::blocking(move || match cache::checksum(&path) {
            Ok(checksum) => Ok(Self { path, checksum }),
            Err(error) => Err(format!("cannot read {}: {}", path.display(), root_cause(&error))),
        })
        .await
    }
}

impl Remote {
    fn mirror(&self, folder: &Folder) -> Option<PathBuf> {
        let given = env::var_os(MIRROR_VARIABLE).filter(|it| !it.is_empty()).map(PathBuf::from);
        given.or(self.mirror.clone()).map(|it| folder.root().join(it))
    }

    /// Whether the pinned program can be had without the network.
    pub fn is_at_hand(&self, folder: &Folder, pin: Option<&Pin>) -> bool {
        self.mirror(folder).is_some() || pin.and_then(cache::program).is_some()
    }

    /// Fetches the newest version that `wanted` allows, and returns its pin.
    pub async fn pin_newest(&self, folder: &Folder, wanted: &Constraint) -> Result<Pin, String> {
        let (source, mirror) = (&self.source, self.mirror(folder));
        let (mut all, place) = match &mirror {
            Some(mirror) => {
                (mirror::versions(mirror, source)?, format!("the mirror {}", mirror.display()))
            }
            None => (registry::versions(source).await?, source.host.clone()),
        };
        all.sort_by(|a, b| b.cmp(a));
        let Some(version) = all.iter().find(|it| wanted.allows(it)) else {
            let (system, architecture) = platform();
            return Err(if all.is_empty() {
                format!("{place} has no {} for {system}_{architecture}", source.name())
            } else {
                format!(
                    "{place} has no version of {} that fits `{wanted}`; it has {}",
                    source.name(),
                    listed(&all)
                )
            });
        };
        let unpinned = Pin { version: version.clone(), checksums: [].into() };
        Ok(fetch(source, mirror.as_deref(), unpinned).await?.1)
    }
}

/// Copies a provider that Terraform or OpenTofu has installed in `plugins` to the cache, and
/// returns its pin.
pub async fn take_over(plugins: &Path, source: &Source, wanted: &Constraint) -> Option<Pin> {
    let all = mirror::versions(plugins, source).ok()?;
    let version = all.into_iter().filter(|it| wanted.allows(it)).max()?;
    let Package::Unpacked(path) = mirror::package(plugins, source, &version)? else { return None };
    let program = Program::at(path).await.ok()?;
    let checksums = [Checksum::Program(program.checksum.clone())].into();
    os::blocking(move || cache::copy(&program)).await.ok()?;
    Some(Pin { version, checksums })
}

pub(super) async fn program(folder: &Folder, origin: &Origin) -> Result<Program, String> {
    let (remote, pin) = match origin {
        Origin::Path(path) => return Program::at(folder.root().join(path)).await,
        Origin::Pinned(remote, pin) => (remote, pin),
    };
    let Some((path, pinned)) = cache::program(pin) else {
        return Ok(fetch(&remote.source, remote.mirror(folder).as_deref(), pin.clone()).await?.0);
    };
    let program = Program::at(path).await?;
    if program.checksum != pinned {
        let path = program.path.parent().unwrap_or(&program.path).display();
        return Err(format!(
            "the provider in {path} has changed since it was downloaded; remove that folder"
        ));
    }
    Ok(program)
}

/// Fetches the pin's version, and refuses it unless it has one of the pin's checksums. Returns the
/// pin with the checksums that were learned.
async fn fetch(
    source: &Source,
    mirror: Option<&Path>,
    mut pin: Pin,
) -> Result<(Program, Pin), String> {
    let name = format!("{} {}", source.name(), pin.version);
    let (download, published) = match mirror {
        Some(_) => (None, Vec::new()),
        None => {
            registry::download(source, &pin.version).await.map(|(file, sums)| (Some(file), sums))?
        }
    };
    let package = match (&download, mirror) {
        (Some(file), _) => Some(Package::Archive(file.path().to_owned())),
        (None, mirror) => mirror.and_then(|it| mirror::package(it, source, &pin.version)),
    };
    let package = package.ok_or_else(|| {
        format!("the mirror {} has no {name}", mirror.unwrap_or(Path::new("")).display())
    })?;
    let (program, archive) = match package {
        Package::Unpacked(path) => (Program::at(path).await?, None),
        Package::Archive(path) => {
            let (program, archive) = os::blocking(move || cache::unpack(&path))
                .await
                .map_err(|error| format!("cannot unpack {name}: {}", root_cause(&error)))?;
            (program, Some(Checksum::Archive(archive)))
        }
    };
    let found: Vec<_> =
        archive.into_iter().chain([Checksum::Program(program.checksum.clone())]).collect();
    if !pin.checksums.is_empty() && !found.iter().any(|it| pin.checksums.contains(it)) {
        return Err(format!(
            "the checksum of {name} is not the pinned one, so it was not run; it is now {}. If you trust the change, remove its entry from {}",
            found[0],
            lock::FILE
        ));
    }
    pin.checksums.extend(found.into_iter().chain(published));
    Ok((program, pin))
}
