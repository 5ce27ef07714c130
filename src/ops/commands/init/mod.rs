//! The `init` operation: writes a first manifest. It runs nothing, changes nothing in a cluster and
//! overwrites no file. It only adds to `.env` the passwords that it takes out of another tool's file.

mod terraform;

use std::{
    collections::BTreeSet,
    fmt::Display,
    fs::{self, File},
    io::{self, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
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
    secrets::{
        Vault,
        dotenv::{self, Variables},
    },
};

const STARTER: &str = include_str!("../../../../assets/starter.toml");

#[derive(Default)]
pub struct Written {
    pub records: Vec<Address>,
    pub notes: Vec<Note>,
    pub is_from_compose: bool,
    /// Whether the records are stored and applied as well.
    pub has_state: bool,
}

pub fn starter(folder: &Folder) -> Result<Written> {
    refuse_if_manifest_exists(folder)?;
    write(folder, STARTER)?;
    let records = Manifest::load(folder, &Kinds::new(folder))?.specs.into_keys().collect();
    Ok(Written { records, ..Written::default() })
}

/// Converts `file` to a manifest, with the Compose files in `more` laid over it.
pub async fn from_file(folder: &Folder, file: &str, more: &[String]) -> Result<Written> {
    refuse_if_manifest_exists(folder)?;
    let file = find(folder, file)?;
    let more = more.iter().map(|file| find(folder, file)).collect::<Result<Vec<_>>>()?;
    if convert::terraform::state::is_state(&file) {
        if !more.is_empty() {
            return Err(Error::Invalid("a state cannot be combined with other files".to_owned()));
        }
        return Box::pin(terraform::convert(folder, &file)).await;
    }
    let (converted, text) = convert::convert(folder, &file, &more).map_err(Error::Invalid)?;
    write_with_secrets(folder, &text, &converted.secrets, "the Compose file")?;
    let is_from_compose = converted.has_containers();
    let records = converted.tables.into_iter().map(|(address, _)| address).collect();
    Ok(Written { records, notes: converted.notes, is_from_compose, has_state: false })
}

fn write_with_secrets(
    folder: &Folder,
    text: &str,
    secrets: &Variables,
    origin: &str,
) -> Result<()> {
    write(folder, text)?;
    add_secrets(folder, secrets, origin).map_err(|error| {
        // The manifest is no use without them, and it would be in the way of another try.
        drop(fs::remove_file(folder.manifest()));
        Error::Failed(format!("cannot add to {}: {}", folder.dotenv_name(), root_cause(&error)))
    })
}

/// A relative path is looked up in the project folder first.
fn find(folder: &Folder, file: &str) -> Result<PathBuf> {
    let inside = Some(folder.root().join(file)).filter(|path| path.exists());
    let found = inside.or_else(|| fs::canonicalize(file).ok()).ok_or_else(|| {
        let takes = "a compose.yaml, a Procfile, a process-compose.yaml, a supervisord.conf, a crontab, a terraform.tfstate, `nomad`, a Nomad URL, or `kubernetes`";
        Error::Invalid(format!("there is no {file}; --from takes {takes}"))
    })?;
    Ok(paths::tidy(&found))
}

/// Appends to `.env`, in a form that Compose reads in the same way.
fn add_secrets(folder: &Folder, secrets: &Variables, origin: &str) -> io::Result<()> {
    if secrets.is_empty() {
        return Ok(());
    }
    let mut file =
        File::options().read(true).append(true).create(true).mode(0o600).open(folder.dotenv())?;
    let mut before = String::new();
    file.read_to_string(&mut before).map_err(|_| io::Error::other("save it as UTF-8"))?;
    let mut lines = if before.is_empty() { vec![] } else { vec![String::new()] };
    lines.extend((!before.is_empty() && !before.ends_with('\n')).then(String::new));
    lines.push(format!("# Passwords from {origin}, added by `trueup init`."));
    for (name, value) in secrets {
        let is_plain = value.chars().all(|c| c.is_ascii_alphanumeric() || "_-./+=".contains(c));
        lines.push(format!(
            "{name}={}",
            if is_plain { value.clone() } else { dotenv::written(value) }
        ));
    }
    let written = file.write_all((lines.join("\n") + "\n").as_bytes());
    written.inspect_err(|_| drop(file.set_len(before.len() as u64)))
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
    Ok(Written { records, ..Written::default() })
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
