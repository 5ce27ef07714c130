//! The `init` operation: writes a first manifest. It runs nothing, changes nothing in a cluster and
//! overwrites no file.

use std::{
    collections::BTreeSet,
    fmt::Display,
    fs::{self, File},
    io::Write,
    path::Path,
};

use serde_json::json;

use crate::{
    engine::within,
    kinds::{Kinds, cluster, service},
    manifest::{
        Manifest,
        convert::{self, Note},
        table,
    },
    model::{Address, Fields, fields, text::root_cause},
    ops::stack::error::{Error, Result},
    os::{Folder, MANIFEST, paths},
    runtime::cluster::{Running, connect, settings_from_env},
    secrets::Vault,
};

const STARTER: &str = include_str!("../../../assets/starter.toml");

pub struct Written {
    pub records: Vec<Address>,
    pub notes: Vec<Note>,
}

pub fn starter(folder: &Folder) -> Result<Written> {
    refuse_if_manifest_exists(folder)?;
    write(folder, STARTER)?;
    let records = Manifest::load(folder, &Kinds::new(folder))?.specs.into_keys().collect();
    Ok(Written { records, notes: Vec::new() })
}

/// Converts `file` to a manifest. A relative path is looked up in the project folder first.
pub fn from_file(folder: &Folder, file: &Path) -> Result<Written> {
    refuse_if_manifest_exists(folder)?;
    let inside = Some(folder.root().join(file)).filter(|path| path.exists());
    let Some(found) = inside.or_else(|| file.canonicalize().ok()) else {
        let takes = "a Procfile, a process-compose.yaml, a supervisord.conf, a crontab, `nomad`, a Nomad URL, or `kubernetes`";
        return Err(Error::Invalid(format!(
            "there is no {}; --from takes {takes}",
            file.display()
        )));
    };
    let (converted, text) =
        convert::convert(folder, &paths::tidy(&found)).map_err(Error::Invalid)?;
    write(folder, &text)?;
    let records = converted.tables.into_iter().map(|(address, _)| address).collect();
    Ok(Written { records, notes: converted.notes })
}

/// Writes a manifest that attaches to the workloads in the cluster whose spec is `given`.
pub async fn from_cluster(folder: &Folder, given: &Fields) -> Result<Written> {
    refuse_if_manifest_exists(folder)?;
    let checked = Kinds::new(folder).get(cluster::KIND).map(|kind| kind.check(given));
    if let Some(problem) = checked.and_then(|mut checked| checked.problems.pop()) {
        return Err(Error::Invalid(format!("--{} {}", problem.path.join("."), problem.message)));
    }
    let mut spec = settings_from_env(folder, given).map_err(Error::Invalid)?;
    let listing = async { connect(folder, &spec, &Vault::default()).await?.list().await };
    let running = within(cluster::TIMEOUT, listing).await.flatten().map_err(Error::Failed)?;
    if running.is_empty() {
        return Err(Error::Failed(
            "nothing is running in that namespace; check --namespace".to_owned(),
        ));
    }
    // Leave out credentials, because each operator has their own.
    spec.retain(|field, value| {
        !value.is_null() && !["kubeconfig", "client_cert", "client_key"].contains(&field.as_str())
    });
    let (mut taken, mut records) = (BTreeSet::new(), Vec::new());
    let place = Address::new(cluster::KIND, &fields::show(&spec["kind"])).map_err(invalid)?;
    let mut text =
        "# For an attached service, trueup manages only the count and never deletes the workload.\n\n"
            .to_owned();
    text += &table::write(&place, &spec);
    for Running { name, group, count, has_port } in running {
        let whole = group.as_ref().map_or(name.clone(), |group| format!("{name}-{group}"));
        let own = Address::unused(service::KIND, &whole, &mut taken).map_err(invalid)?;
        let port = has_port.then_some("auto");
        let mut spec = fields::of(
            &json!({ "on": [place], "attach": name, "group": group, "instances": count, "port": port }),
        );
        spec.retain(|_, value| !value.is_null());
        text = text + "\n" + &table::write(&own, &spec);
        records.push(own);
    }
    write(folder, &text)?;
    Ok(Written { records, notes: Vec::new() })
}

fn invalid(error: impl Display) -> Error {
    Error::Invalid(error.to_string())
}

fn refuse_if_manifest_exists(folder: &Folder) -> Result<()> {
    match folder.manifest().symlink_metadata() {
        Ok(_) => Err(Error::Invalid(format!("there is a {MANIFEST} here already"))),
        Err(_) => Ok(()),
    }
}

fn write(folder: &Folder, text: &str) -> Result<()> {
    let path = folder.manifest();
    let written = File::create_new(&path).and_then(|mut file| {
        // A partly written manifest could be mistaken for a complete, smaller one.
        file.write_all(text.as_bytes()).inspect_err(|_| drop(fs::remove_file(&path)))
    });
    written
        .map_err(|error| Error::Failed(format!("cannot write {MANIFEST}: {}", root_cause(&error))))
}
