//! Finds the store that a command uses, and the folder's identity in that store.

use std::{env, fmt};

use super::error::{Error, Result};
use crate::{
    manifest::Head,
    model::{
        Address, Here, Place, place,
        text::{root_cause, suggestion},
    },
    os::{Folder, MANIFEST, clock},
    runtime::process::launch_file,
    secrets::dotenv,
    store::etcd::Access,
};

const EMBEDDED: &str = "embedded";
/// The environment variable equivalent to `--store`.
const STORE: &str = "TRUEUP_STORE";
const USER: &str = "TRUEUP_ETCD_USER";
const PASSWORD: &str = "TRUEUP_ETCD_PASSWORD";
const FILES: [&str; 3] = ["TRUEUP_ETCD_CACERT", "TRUEUP_ETCD_CERT", "TRUEUP_ETCD_KEY"];

/// The names under which a folder remembers its store, machine and host.
const REMEMBERED_STORE: &str = "store";
const REMEMBERED_MACHINE: &str = "machine";
const REMEMBERED_HOST: &str = "host";

/// A project folder, and the store that overrides its manifest's, if one was given.
#[derive(Clone)]
pub struct Source {
    pub folder: Folder,
    given: Option<String>,
}

#[derive(Clone, PartialEq)]
pub enum Location {
    Embedded,
    Etcd(Box<Access>),
}

impl Source {
    pub fn new(folder: Folder, flag: Option<String>) -> Self {
        Self { folder, given: flag.or_else(|| env::var(STORE).ok().filter(|it| !it.is_empty())) }
    }

    /// Returns the source that the manifest names, whatever the flags and variables say.
    pub fn declared(folder: Folder) -> Self {
        Self { folder, given: None }
    }

    pub fn embedded(folder: Folder) -> Self {
        Self { folder, given: Some(EMBEDDED.to_owned()) }
    }

    /// Returns whether commands can run here. An empty folder is enough if a remote store was
    /// given.
    pub fn is_project(&self) -> bool {
        self.folder.is_project() || self.given.as_ref().is_some_and(|given| given != EMBEDDED)
    }

    /// Refuses an environment that the project does not have, so that a mistyped name does not look
    /// like an empty stack.
    pub fn refuse_if_unknown_environment(&self) -> Result<()> {
        let folder = &self.folder;
        let Some((name, file)) = folder.environment().zip(folder.overlay_name()) else {
            return Ok(());
        };
        if !folder.manifest().exists()
            || folder.root().join(&file).exists()
            || folder.state().exists()
        {
            return Ok(());
        }
        let others = folder.other_environments();
        let names: Vec<_> = others.iter().filter_map(Folder::environment).collect();
        let hint = if names.is_empty() { String::new() } else { suggestion(name, &names) };
        Err(Error::Invalid(format!(
            "there is no environment `{name}`, because there is no {file}{hint}"
        )))
    }

    pub fn locate(&self) -> Result<Location> {
        let head = || Head::read(&self.folder);
        let location = match &self.given {
            Some(given) => {
                Location::parse(given).map_err(|why| Error::Invalid(format!("--store {why}")))?
            }
            None => match head()? {
                None => Location::last_used_in(&self.folder),
                Some(Head { store: None, .. }) => Location::Embedded,
                Some(Head { store: Some(store), .. }) => {
                    let mut location =
                        Location::parse(&store.url).map_err(|why| store.error(why))?;
                    // Environments that inherit one prefix each get their own beside it.
                    if let Location::Etcd(access) = &mut location
                        && store.file == MANIFEST
                        && let Some(prefix) = access.prefix.strip_suffix('/')
                    {
                        access.prefix = self.folder.with_suffix(prefix) + "/";
                    }
                    location
                }
            },
        };
        let Location::Etcd(mut access) = location else { return Ok(location) };
        if access.prefix.is_empty() {
            let head = head()?.ok_or_else(|| Error::Invalid(format!(
                "with no {MANIFEST} here, the store's URL must name the stack, such as {access}/trueup/NAME"
            )))?;
            access.prefix = format!(
                "/trueup/{}/",
                self.folder.with_suffix(head.name.as_deref().unwrap_or("default"))
            );
            access.is_unnamed = head.name.is_none();
        }
        let file = dotenv::read(&self.folder).map_err(Error::Invalid)?;
        let variable = |name| dotenv::setting(&file, name);
        access.user = access.user.or_else(|| variable(USER));
        access.password = access.password.or_else(|| variable(PASSWORD));
        for (path, name) in
            [&mut access.cacert, &mut access.cert, &mut access.key].into_iter().zip(FILES)
        {
            let given = path.take().or_else(|| variable(name).map(Into::into));
            *path = given.map(|path| self.folder.root().join(path));
        }
        Ok(Location::Etcd(access))
    }
}

impl Location {
    fn parse(text: &str) -> Result<Self, String> {
        if text == EMBEDDED {
            Ok(Self::Embedded)
        } else {
            Ok(Self::Etcd(Access::parse(text)?.into()))
        }
    }

    fn url(&self) -> String {
        match self {
            Self::Embedded => EMBEDDED.to_owned(),
            Self::Etcd(access) => access.url(),
        }
    }

    /// Returns the store that an agent in this folder last used.
    fn last_used_in(folder: &Folder) -> Self {
        folder
            .recall(REMEMBERED_STORE)
            .and_then(|url| Self::parse(&url).ok())
            .unwrap_or(Self::Embedded)
    }

    /// Returns `embedded`, or the URL without its options.
    pub fn name(&self) -> String {
        if self.is_shared() { self.to_string() } else { self.url() }
    }

    pub fn is_shared(&self) -> bool {
        *self != Self::Embedded
    }

    /// Returns the store that the folder's agent last used, unless it is certainly this one.
    pub fn other_in(&self, folder: &Folder) -> Option<Self> {
        let served = Self::last_used_in(folder);
        let is_same = match (self, &served) {
            (Self::Etcd(own), Self::Etcd(other)) => {
                own.prefix == other.prefix
                    && own.endpoints.iter().any(|it| other.endpoints.contains(it))
            }
            _ => *self == served,
        };
        (!is_same).then_some(served)
    }

    pub fn wrong_store_error(&self, other: &Self) -> Error {
        Error::Invalid(format!(
            "this folder's stack is in {other}, not in {self}; to move it, run `trueup --store {} state export > state.json` and then `trueup state import state.json`",
            shell_words::quote(&other.url())
        ))
    }

    pub fn take_over(&self, folder: &Folder) -> Result<()> {
        if self.is_shared() || self.other_in(folder).is_some() {
            folder.remember(REMEMBERED_STORE, &self.url()).map_err(state_write_error)?;
        }
        Ok(())
    }

    /// Returns the environment variables that an agent needs to reach this same store.
    pub fn variables(&self) -> Vec<(String, String)> {
        let mut all = vec![(STORE, Some(self.url()))];
        if let Self::Etcd(access) = self {
            let files = [&access.cacert, &access.cert, &access.key];
            let files = files.map(|path| path.as_ref().map(|it| it.to_string_lossy().into_owned()));
            all.extend(FILES.into_iter().zip(files).chain([(PASSWORD, access.password.clone())]));
        }
        all.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Embedded => f.write_str("the embedded store"),
            Self::Etcd(access) => access.fmt(f),
        }
    }
}

#[expect(clippy::needless_pass_by_value, reason = "passed to `map_err`")]
pub fn state_write_error(error: std::io::Error) -> Error {
    Error::Failed(format!("cannot write to the state folder: {}", root_cause(&error)))
}

fn place(kind: &str, name: &str) -> Option<Place> {
    Place::at(&Address::new(kind, name).ok()?)
}

pub fn here(folder: &Folder, shared: bool) -> Here {
    // The name is stored with the state folder's inode, so that a copy of the folder counts as
    // another machine.
    let inode = folder.fingerprint().map(|(_, inode)| inode.to_string()).unwrap_or_default();
    let machine = folder.recall(REMEMBERED_MACHINE).filter(|_| shared).and_then(|line| {
        let (name, of) = line.split_once(' ').unwrap_or((&line, &inode));
        place(place::MACHINE, name.trim_start_matches("machine.")).filter(|_| of == inode)
    });
    let host = folder.recall(REMEMBERED_HOST).and_then(|name| place(place::HOST, &name));
    Here { shared, machine, host }
}

/// Gives the folder a machine name unless it has one. Concurrent callers end up with the same name.
pub fn name_machine(folder: &Folder) -> Result<()> {
    if here(folder, true).machine.is_some() {
        return Ok(());
    }
    let lock = folder.state().join("machine.lock");
    let _turn = std::fs::File::create(lock)
        .and_then(|file| file.lock().map(|()| file))
        .map_err(state_write_error)?;
    if here(folder, true).machine.is_some() {
        return Ok(());
    }
    let own = gethostname::gethostname()
        .to_string_lossy()
        .replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let (_, inode) = folder.fingerprint().map_err(state_write_error)?;
    let line = format!("{own:.40}-{} {inode}", clock::fresh_id().short());
    folder.remember(REMEMBERED_MACHINE, &line).map_err(state_write_error)
}

/// Makes the folder's agent serve `host`, now and on every later start.
pub fn name_host(folder: &Folder, host: &Place) -> Result<()> {
    if let Some(other) = here(folder, false).host.filter(|other| other != host)
        && !launch_file::all(folder).is_empty()
    {
        return Err(Error::Invalid(format!(
            "this folder runs processes as {other}; drain that host first, or use another folder"
        )));
    }
    folder.remember(REMEMBERED_HOST, host.address().name()).map_err(state_write_error)
}
