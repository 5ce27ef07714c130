//! The files that a build sends to the engine.

use std::{
    fs::{self, File},
    io::{self, Read},
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
};

use glob::{MatchOptions, Pattern};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::{
    model::{Hash, text::root_cause},
    os::{Folder, files, paths, text_file},
    runtime::container_spec::Build,
};

const IGNORE_FILE: &str = ".dockerignore";
const LARGEST_TEXT: u64 = 4 << 20;
/// The Dockerfile's name in the archive. The real one may be ignored, or outside the folder.
pub const DOCKERFILE: &str = ".trueup.Dockerfile";

pub struct BuildContext {
    root: PathBuf,
    /// Relative to the root, with each folder before its content.
    paths: Vec<PathBuf>,
    pub dockerfile: String,
}

/// The patterns of a `.dockerignore`, each with whether it is an exception.
struct Ignored(Vec<(Pattern, bool)>);

impl Ignored {
    fn parse(text: &str) -> Result<Self, String> {
        let lines = text.lines().filter(|line| !line.starts_with('#')).map(str::trim);
        let rule = |line: &str| {
            let (pattern, is_exception) =
                line.strip_prefix('!').map_or((line, false), |it| (it.trim(), true));
            let tidied = paths::tidy(pattern.trim_start_matches('/').as_ref());
            // Docker also takes `**` within a name, as in `**.pyc`.
            let part = |part: &str| match part.strip_prefix("**") {
                Some("") => part.to_owned(),
                Some(rest) => format!("**/*{}", rest.trim_start_matches('*').replace("**", "*")),
                None => part.replace("**", "*"),
            };
            let parts: Vec<_> = tidied.to_string_lossy().split('/').map(part).collect();
            let pattern = Pattern::new(&parts.join("/").replace("[^", "[!"));
            Ok((
                pattern.map_err(|it| format!("{IGNORE_FILE}: `{line}`: {}", it.msg))?,
                is_exception,
            ))
        };
        lines.filter(|line| !line.is_empty()).map(rule).collect::<Result<_, _>>().map(Self)
    }

    /// The last pattern that matches the path or a folder above it decides.
    fn has(&self, path: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let matches = |pattern: &Pattern| {
            let mut above = path.ancestors().filter(|it| !it.as_os_str().is_empty());
            above.any(|it| pattern.matches_with(&it.to_string_lossy(), options))
        };
        self.0
            .iter()
            .rfind(|(pattern, _)| matches(pattern))
            .is_some_and(|(_, is_exception)| !is_exception)
    }

    /// Whether an exception could bring back something in an ignored folder.
    fn may_except_in(&self, folder: &Path) -> bool {
        self.0.iter().filter(|(_, is_exception)| *is_exception).any(|(pattern, _)| {
            let mut wanted = pattern.as_str().split('/');
            for name in folder {
                match wanted.next() {
                    Some("**") => return true,
                    Some(part)
                        if Pattern::new(part)
                            .is_ok_and(|it| it.matches(&name.to_string_lossy())) => {}
                    _ => return false,
                }
            }
            true
        })
    }
}

fn unreadable(path: &Path, error: &dyn std::error::Error) -> String {
    format!("cannot read {}: {}", path.display(), root_cause(error))
}

impl BuildContext {
    /// Lists the files. The manifest and the state folder, which has the stack's key, are never
    /// among them, and its `.env` files only on request. This blocks.
    pub fn read(folder: &Folder, build: &Build) -> Result<Self, String> {
        let root = folder.resolve(&build.context);
        let path = root.join(build.dockerfile.as_deref().unwrap_or("Dockerfile".as_ref()));
        let dockerfile =
            text_file::read(&path, LARGEST_TEXT).map_err(|it| unreadable(&path, &it))?;
        let own_list = path.with_added_extension(&IGNORE_FILE[1..]);
        let list = if own_list.exists() { own_list } else { root.join(IGNORE_FILE) };
        let mut ignored = match text_file::read(&list, LARGEST_TEXT) {
            Err(error) if files::is_missing(&error) => Ignored(Vec::new()),
            text => Ignored::parse(&text.map_err(|it| unreadable(&list, &it))?)?,
        };
        // These come first, so that an exception in the list can bring one back.
        for secrets in folder.other_environments().iter().chain([folder]).map(Folder::dotenv) {
            let name =
                secrets.strip_prefix(&root).ok().map(|it| Pattern::escape(&it.to_string_lossy()));
            ignored.0.splice(..0, name.and_then(|it| Some((Pattern::new(&it).ok()?, false))));
        }
        let inside = |path: &Path| path.strip_prefix(&root).unwrap_or(path).to_owned();
        let is_visited = |entry: &walkdir::DirEntry| {
            let path = inside(entry.path());
            !folder.is_own_file(entry.path())
                && (!ignored.has(&path) || ignored.may_except_in(&path))
        };
        let mut paths = Vec::new();
        for entry in WalkDir::new(&root).min_depth(1).into_iter().filter_entry(is_visited) {
            let entry = entry.map_err(|error| {
                let why = unreadable(error.path().unwrap_or(&root), &error);
                format!("{why}; if the build does not need it, list it in {IGNORE_FILE}")
            })?;
            let kind = entry.file_type();
            let is_sendable = kind.is_file() || kind.is_dir() || kind.is_symlink();
            paths.extend(Some(inside(entry.path())).filter(|it| is_sendable && !ignored.has(it)));
        }
        // It is replaced by one that hides the Dockerfile's copy from `COPY . .`.
        paths.retain(|path| path != Path::new(IGNORE_FILE));
        paths.sort();
        Ok(Self { root, paths, dockerfile })
    }

    /// Hashes the names, modes and contents, but not the times. This blocks.
    pub fn digest(&self) -> Result<Hash, String> {
        let (mut all, mut buffer) = (Sha256::new_with_prefix(&self.dockerfile), vec![0; 64 << 10]);
        for name in &self.paths {
            let path = self.root.join(name);
            let mut add = || -> io::Result<()> {
                let meta = path.symlink_metadata()?;
                let size = if meta.is_dir() { 0 } else { meta.len() };
                all.update(format!("\0{:o} {size} ", meta.permissions().mode()));
                all.update([name.as_os_str().as_bytes(), b"\0"].concat());
                if meta.is_symlink() {
                    all.update(fs::read_link(&path)?.as_os_str().as_bytes());
                } else if meta.is_file() {
                    let mut file = File::open(&path)?;
                    while let length @ 1.. = file.read(&mut buffer)? {
                        all.update(&buffer[..length]);
                    }
                }
                Ok(())
            };
            add().map_err(|it| unreadable(&path, &it))?;
        }
        Ok(Hash::of_bytes(&all.finalize()))
    }

    /// Writes the tar archive. This blocks.
    pub fn pack(&self, into: impl io::Write) -> Result<(), String> {
        let mut archive = tar::Builder::new(into);
        archive.follow_symlinks(false);
        archive.sparse(false);
        for name in &self.paths {
            let path = self.root.join(name);
            archive.append_path_with_name(&path, name).map_err(|it| unreadable(&path, &it))?;
        }
        let hidden = format!("{DOCKERFILE}\n{IGNORE_FILE}\n");
        let mut finish = || {
            for (name, text) in [(DOCKERFILE, &self.dockerfile), (IGNORE_FILE, &hidden)] {
                let mut header = tar::Header::new_gnu();
                header.set_size(text.len() as u64);
                header.set_mode(0o644);
                archive.append_data(&mut header, name, text.as_bytes())?;
            }
            archive.finish()
        };
        finish().map_err(|error| format!("cannot pack the build's files: {}", root_cause(&error)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn context(files: &[(&str, &str)]) -> (tempfile::TempDir, BuildContext) {
        let root = tempfile::tempdir().unwrap();
        for (name, text) in [("Dockerfile", "FROM scratch")].iter().chain(files) {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let build = serde_json::from_str(r#"{ "context": "." }"#).unwrap();
        let context = BuildContext::read(&Folder::at(root.path()).unwrap(), &build).unwrap();
        (root, context)
    }

    #[test]
    fn ignored_files_and_the_state_folder_are_not_sent() {
        let list = "\u{feff}# logs\r\n/data\r\n**.pyc\r\n*.md\r\n!README.md\r\nvendor/\r\n!vendor/kept\r\n";
        let names = "data/db a.pyc lib/b.pyc lib/b.py NOTES.md README.md lib/c.md vendor/x vendor/kept/y .trueup/key trueup.toml .env trueup.live.toml .env.live";
        let files: Vec<_> =
            names.split(' ').map(|it| (it, "")).chain([(IGNORE_FILE, list)]).collect();
        let sent = [
            "Dockerfile",
            "README.md",
            "lib",
            "lib/b.py",
            "lib/c.md",
            "vendor/kept",
            "vendor/kept/y",
        ];
        assert_eq!(context(&files).1.paths, sent.map(PathBuf::from));
        let asked = context(&[(".env", ""), (IGNORE_FILE, "!.env")]).1.paths;
        assert_eq!(asked, [".env", "Dockerfile"].map(PathBuf::from));
    }

    #[test]
    fn the_digest_changes_with_content_and_names_only() {
        let digest = |files| {
            let (_root, context) = context(files);
            context.digest().unwrap()
        };
        assert_eq!(digest(&[("a", "1")]), digest(&[("a", "1"), ("trueup.toml", "x")]));
        assert_ne!(digest(&[("a", "1")]), digest(&[("a", "2")]));
        assert_ne!(digest(&[("a", "1")]), digest(&[("b", "1")]));
    }
}
