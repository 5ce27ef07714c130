//! Writes the stored certificates to the private files from which this agent's balancers load them.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    sync::Arc,
    time::Duration,
};

use super::{
    authority,
    wanted::{Want, Wanted},
};
use crate::{
    agent::{
        controllers::context::Context,
        supervisor::SupervisorContext,
        workers::{Next, Status, WorkerSet, Workers},
        writer::Writer,
    },
    drivers::balancer::certificate_files,
    kinds::placement,
    model::{
        Place,
        certificate::{Authority, Issued},
        text::root_cause,
    },
    os::{self, Folder, files},
    secrets::{Keys, keys::KEY_MISSING},
    store::{Stored, Txn, keys},
};

/// How often the files are written again if they have been lost, and after a failure.
const CHECK_EVERY: (Duration, Duration) = (Duration::from_secs(30), Duration::from_secs(1));

#[derive(Clone, PartialEq)]
struct Desired {
    authorities: BTreeMap<String, Stored<Authority>>,
    certificates: BTreeMap<String, Issued>,
    places: BTreeSet<Place>,
}

#[derive(Default)]
struct Installed(Option<String>);

impl Status<Desired> for Installed {
    type Outcome = Result<(), String>;
    const WRITES: bool = true;

    fn record(&mut self, _: &Desired, outcome: Result<(), String>) -> Next {
        self.0 = outcome.err();
        Next::After(if self.0.is_some() { CHECK_EVERY.1 } else { CHECK_EVERY.0 })
    }
}

pub struct Installer {
    writer: Arc<Writer>,
    workers: Workers<(), Desired, Installed>,
}

impl Installer {
    pub fn new(context: &SupervisorContext, writer: &Arc<Writer>) -> Self {
        Self { writer: writer.clone(), workers: Workers::new(&context.wake) }
    }

    pub fn workers(&mut self) -> &mut dyn WorkerSet {
        &mut self.workers
    }

    pub fn error(&self) -> Option<String> {
        self.workers.all.get(&())?.status.0.clone()
    }

    pub fn follow(&mut self, cx: &Context, wanted: &Wanted) {
        let state = cx.state;
        let is_here = |want: &&Want| {
            let mut places = want.bindings.iter().filter_map(|it| placement::of_binding(state, it));
            places.any(|place| cx.here.serves(&place))
        };
        let used: BTreeSet<_> =
            wanted.all().filter(is_here).map(|want| want.issuer.authority()).collect();
        if used.is_empty() {
            return;
        }
        let own = state
            .certificates
            .iter()
            .filter(|(name, _)| wanted.get(name).as_ref().is_some_and(is_here));
        let desired = Desired {
            authorities: used
                .into_iter()
                .filter_map(|it| Some((it.to_owned(), state.authorities.get(it)?.clone())))
                .collect(),
            certificates: own
                .filter_map(|(name, it)| Some((name.clone(), it.issued.clone()?)))
                .collect(),
            places: cx
                .here
                .places()
                .chain([cx.here.machine.clone().unwrap_or_else(Place::local)])
                .collect(),
        };
        self.workers.want((), desired, Installed::default).start_if_due(|desired, _| {
            let folder = cx.processes.folder();
            let mut unused = certificate_files::names(folder);
            unused.retain(|name| {
                wanted.get(name).is_none() && !state.certificates.contains_key(name)
            });
            install(self.writer.clone(), folder.clone(), desired, unused)
        });
    }
}

async fn install(
    writer: Arc<Writer>,
    folder: Folder,
    desired: Desired,
    unused: Vec<String>,
) -> Result<(), String> {
    let own = desired.clone();
    os::blocking(move || write_all(&folder, &own, &unused)).await?;
    for (name, Stored { revision, mut value }) in desired.authorities {
        if !value.known_to.is_superset(&desired.places) {
            value.known_to.extend(desired.places.clone());
            let mut txn = Txn::default();
            txn.expect(keys::authority(&name), Some(revision)).put(keys::authority(&name), &value);
            writer.commit(txn).await?;
        }
    }
    Ok(())
}

/// A key that this folder cannot decrypt keeps no other file from being written.
fn write_all(folder: &Folder, desired: &Desired, unused: &[String]) -> Result<(), String> {
    let (keys, mut results) = (Keys::read(folder), Vec::new());
    let decrypt = |key: &str| keys.decrypt(key).ok_or_else(|| KEY_MISSING.to_owned());
    for (name, authority) in &desired.authorities {
        let [key, public] = authority::paths(folder, name);
        results.push(
            decrypt(&authority.key)
                .and_then(|it| write(&key, &it))
                .and_then(|()| write(&public, &authority.public)),
        );
    }
    for (name, issued) in &desired.certificates {
        let path = certificate_files::of_name(folder, name);
        results.push(decrypt(&issued.key).and_then(|key| write(&path, &(key + &issued.chain))));
    }
    for name in unused {
        let _ = files::remove_if_there(&certificate_files::of_name(folder, name));
    }
    results.into_iter().collect()
}

fn write(path: &Path, text: &str) -> Result<(), String> {
    if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    files::write_durably(path, text.as_bytes(), Some(0o600))
        .map_err(|error| format!("cannot write {}: {}", path.display(), root_cause(&error)))
}
