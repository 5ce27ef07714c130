//! One item of `volumes`.

use std::{fmt, path::PathBuf, str::FromStr};

use crate::{model::text::suggestion, os::paths};

const OPTIONS: [&str; 7] = ["ro", "rw", "z", "Z", "concurrent", "external", "exact"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub source: MountSource,
    /// The path in the container.
    pub target: String,
    pub is_read_only: bool,
    /// Whether several containers may write to it at once.
    pub is_concurrent: bool,
    /// `z` or `Z`, which make the engine relabel the files for `SELinux`.
    pub relabel: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum MountSource {
    /// One of the stack's volumes. In the engine, its name starts with the stack's.
    Named(String),
    /// The engine's volume of exactly this name. It is created if it is missing.
    Exact(String),
    /// Like `Exact`, but someone else creates and removes it.
    External(String),
    /// A file or folder, from the project folder or from `~`.
    Path(PathBuf),
    /// A volume of the instance's own, which its successors get.
    PerInstance,
}

impl fmt::Display for MountSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) | Self::Exact(name) | Self::External(name) => {
                write!(f, "volume {name}")
            }
            Self::Path(path) => path.display().fmt(f),
            Self::PerInstance => f.write_str("a volume of its own"),
        }
    }
}

impl Mount {
    pub fn is_exclusive(&self) -> bool {
        let is_socket = matches!(&self.source, MountSource::Path(path)
            if path.extension().is_some_and(|it| it == "sock"));
        !self.is_read_only && !self.is_concurrent && !is_socket
    }
}

fn is_volume_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.len() <= 128
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

impl FromStr for Mount {
    /// A phrase that follows the item.
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (source, target, options) = match text.split(':').collect::<Vec<_>>()[..] {
            [target] => (None, target, ""),
            [target, options] if !options.starts_with('/') && target.starts_with('/') => {
                (None, target, options)
            }
            [source, target] => (Some(source), target, ""),
            [source, target, options] => (Some(source), target, options),
            _ => return Err("must be SOURCE:PATH, or SOURCE:PATH:OPTIONS".to_owned()),
        };
        let target = paths::tidy(target.as_ref());
        if !target.is_absolute() || target.parent().is_none() || text.contains('\0') {
            return Err(
                "needs an absolute path in the container, like \"data:/var/lib/data\"".into()
            );
        }
        let options: Vec<_> = options.split(',').filter(|it| !it.is_empty()).collect();
        if let Some(unknown) = options.iter().find(|it| !OPTIONS.contains(it)) {
            return Err(format!(
                "has the unknown option `{unknown}`{}",
                suggestion(unknown, &OPTIONS)
            ));
        }
        let has = |option| options.contains(&option);
        let source = match source {
            Some(name) if is_volume_name(name) && has("external") => {
                MountSource::External(name.into())
            }
            Some(name) if is_volume_name(name) && has("exact") => MountSource::Exact(name.into()),
            Some(name) if is_volume_name(name) => MountSource::Named(name.into()),
            _ if has("external") || has("exact") => {
                return Err("can be `external` or `exact` only with a volume's name".to_owned());
            }
            Some(path) if path.starts_with(['.', '/']) || path == "~" || path.starts_with("~/") => {
                MountSource::Path(PathBuf::from(path).components().collect())
            }
            Some(_) => {
                return Err(
                    "must start with a volume's name, or with a path like ./data".to_owned()
                );
            }
            None => MountSource::PerInstance,
        };
        Ok(Self {
            source,
            target: target.to_string_lossy().into_owned(),
            is_read_only: has("ro"),
            is_concurrent: has("concurrent"),
            relabel: ["Z", "z"].into_iter().find(|&it| has(it)).map(str::to_owned),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_written_mount_that_is_not_concurrent_is_exclusive() {
        for (text, source, is_exclusive) in [
            ("data:/var/lib/db/", MountSource::Named("data".into()), true),
            ("data:/var/lib/db:concurrent,z", MountSource::Named("data".into()), false),
            ("old:/var/lib/db:external", MountSource::External("old".into()), true),
            ("./db/:/var/lib/db", MountSource::Path("./db".into()), true),
            ("~/db:/var/lib/db:ro", MountSource::Path("~/db".into()), false),
            ("/run/a.sock:/var/lib/db", MountSource::Path("/run/a.sock".into()), false),
            ("/var/lib/db", MountSource::PerInstance, true),
        ] {
            let mount: Mount = text.parse().unwrap();
            assert_eq!((&mount.source, &*mount.target), (&source, "/var/lib/db"), "{text}");
            assert_eq!(mount.is_exclusive(), is_exclusive, "{text}");
        }
    }

    #[test]
    fn a_wrong_mount_is_explained() {
        for (text, says) in [
            ("data", "absolute path"),
            ("data:/", "absolute path"),
            ("data:/a:readonly", "unknown option `readonly`"),
            ("conf/a:/a", "a path like ./data"),
            ("./a:/a:external", "only with a volume's name"),
            ("a:/b:ro:d", "SOURCE:PATH"),
        ] {
            let why = text.parse::<Mount>().unwrap_err();
            assert!(why.contains(says), "{text}: {why}");
        }
    }
}
