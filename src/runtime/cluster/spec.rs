//! Connects to a cluster, taking unset fields from the environment.

use std::env;

use serde::Deserialize;
use serde_json::Value;

use super::{ClusterRuntime, kubernetes, nomad};
use crate::{
    model::{Fields, fields, quoting::Syntax},
    os::Folder,
    secrets::{
        Vault,
        dotenv::{self, Variables},
    },
};

pub const TOKEN: &str = "token";

/// Fields and the environment variables that provide their defaults. All but the last are for
/// Nomad.
const VARIABLES: [(&str, &str); 9] = [
    ("address", "NOMAD_ADDR"),
    ("namespace", "NOMAD_NAMESPACE"),
    ("region", "NOMAD_REGION"),
    (TOKEN, "NOMAD_TOKEN"),
    ("ca_cert", "NOMAD_CACERT"),
    ("client_cert", "NOMAD_CLIENT_CERT"),
    ("client_key", "NOMAD_CLIENT_KEY"),
    ("tls_server_name", "NOMAD_TLS_SERVER_NAME"),
    ("kubeconfig", "KUBECONFIG"),
];

/// Returns the environment variables to pass to a new agent. With Kubernetes that is all but
/// `TRUEUP_*`, because a credential plug-in may need any of them.
pub fn agent_variables(has_kubernetes: bool) -> Variables {
    let is_needed = |name: &str| {
        VARIABLES.iter().any(|(_, it)| *it == name)
            || (has_kubernetes && !name.starts_with("TRUEUP_"))
    };
    let all =
        env::vars_os().filter_map(|(name, it)| name.into_string().ok().zip(it.into_string().ok()));
    all.filter(|(name, _)| is_needed(name)).collect()
}

pub fn is_nomad(spec: &Fields) -> bool {
    spec.get("kind").is_some_and(|kind| kind == "nomad")
}

/// Returns the spec with unset fields filled in from `.env`, or else from the environment.
fn completed(folder: &Folder, spec: &Fields) -> Result<Fields, String> {
    let file = dotenv::read(folder)?;
    let is_meant = |(field, _): &(&str, _)| (*field == "kubeconfig") != is_nomad(spec);
    let found = VARIABLES
        .into_iter()
        .filter(is_meant)
        .filter_map(|(field, name)| Some((field.to_owned(), dotenv::setting(&file, name)?.into())));
    Ok(fields::overlaid(&found.collect(), spec.clone()))
}

/// Returns all non-secret settings that identify the cluster in the current environment. Null means
/// the default.
pub fn settings_from_env(folder: &Folder, spec: &Fields) -> Result<Fields, String> {
    let mut found = completed(folder, spec)?;
    found.remove(TOKEN);
    match fields::parse(&found)? {
        Spec::Nomad(spec) => {
            found.or_insert("address", spec.address().into());
            found.or_insert("namespace", "default".into());
            found.or_insert("region", Value::Null);
        }
        // The kubeconfig may be unreadable for now: its path may be an unresolved reference, or the
        // file may not have been created yet.
        Spec::Kubernetes(spec) => {
            found.extend(spec.current(folder).unwrap_or_default());
            found.or_insert("kubeconfig", Value::Null);
        }
    }
    Ok(found)
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Spec {
    Nomad(Box<nomad::Spec>),
    Kubernetes(kubernetes::Spec),
}

/// Connects to a cluster. `inputs` may contain secret references.
pub async fn connect(
    folder: &Folder,
    inputs: &Fields,
    vault: &Vault,
) -> Result<Box<dyn ClusterRuntime>, String> {
    let revealed = vault.reveal(inputs, |_| Some(Syntax::Plain))?;
    Ok(match fields::parse(&completed(folder, &revealed)?)? {
        Spec::Nomad(spec) => Box::new(nomad::Nomad::new(folder, *spec)?),
        Spec::Kubernetes(spec) => Box::new(kubernetes::Kubernetes::new(folder, &spec).await?),
    })
}
