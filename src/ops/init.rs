//! `init --from`: a first manifest, attached to what runs in a cluster.

use std::{collections::BTreeSet, fs::File, io::Write};

use serde_json::json;

use super::{Error, Result};
use crate::{
    engine::within,
    manifest::table,
    model::{Address, Fields, fields, text::root_cause},
    os::{Folder, MANIFEST},
    providers::{
        Kinds,
        cluster::{self, Running},
        service,
    },
    secrets::Vault,
};

/// Returns the services that it has written. `given` is the cluster's spec. It changes nothing in
/// the cluster, and overwrites no file.
pub async fn init_from_cluster(folder: &Folder, given: &Fields) -> Result<Vec<Address>> {
    if folder.manifest().symlink_metadata().is_ok() {
        return Err(Error::Invalid(format!("there is a {MANIFEST} here already")));
    }
    let checked = Kinds::new(folder).get(cluster::KIND).map(|kind| kind.check(given));
    if let Some(problem) = checked.and_then(|mut checked| checked.problems.pop()) {
        return Err(Error::Invalid(format!("--{} {}", problem.path.join("."), problem.message)));
    }
    let mut spec = cluster::surroundings(folder, given).map_err(Error::Invalid)?;
    let survey = async { cluster::connect(folder, &spec, &Vault::default()).await?.survey().await };
    let running = within(cluster::TIMEOUT, survey).await.flatten().map_err(Error::Failed)?;
    if running.is_empty() {
        return Err(Error::Failed("nothing runs there; is it the right --namespace?".to_owned()));
    }
    // Each operator has their own.
    spec.retain(|field, value| {
        !value.is_null() && !["kubeconfig", "client_cert", "client_key"].contains(&field.as_str())
    });
    let place = address(cluster::KIND, &fields::show(&spec["kind"]))?;
    let mut text =
        "# trueup owns only the count of what it is attached to, and never deletes it.\n\n"
            .to_owned();
    text += &table::write(&place, &spec);
    let mut written = BTreeSet::new();
    for Running { name, group, count, has_port } in running {
        let plain =
            [Some(name.clone()), group.clone()].into_iter().flatten().collect::<Vec<_>>().join("-");
        let plain =
            format!("{:.90}", plain.replace(|c: char| !c.is_ascii_alphanumeric() && c != '_', "-"));
        let mut own = address(service::KIND, &plain)?;
        if written.contains(&own) {
            own = address(service::KIND, &format!("{plain}-{}", written.len()))?;
        }
        let port = has_port.then_some("auto");
        let mut spec = fields::of(
            &json!({ "on": [place], "attach": name, "group": group, "instances": count, "port": port }),
        );
        spec.retain(|_, value| !value.is_null());
        text = text + "\n" + &table::write(&own, &spec);
        written.insert(own);
    }
    File::create_new(folder.manifest())
        .and_then(|mut file| file.write_all(text.as_bytes()))
        .map_err(|error| {
            Error::Failed(format!("cannot write {MANIFEST}: {}", root_cause(&error)))
        })?;
    Ok(written.into_iter().collect())
}

fn address(kind: &str, name: &str) -> Result<Address> {
    Address::new(kind, name).map_err(|error| Error::Failed(error.to_string()))
}
