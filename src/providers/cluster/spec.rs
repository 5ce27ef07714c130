//! Cluster fields, their defaults from the environment, and connecting to a cluster.

use std::env;

use serde::Deserialize;
use serde_json::{Value, json};

use super::{Cluster, kubernetes, nomad, workload};
use crate::{
    model::{
        Fields, fields,
        place::ON,
        quoting::Syntax,
        template::{self, Reference},
    },
    os::Folder,
    providers::{
        kind::ON_HOST,
        schema::{Field, NON_EMPTY, Problem, Shape, optional, required},
    },
    secrets::{
        Vault,
        dotenv::{self, Variables},
    },
};

pub const FIELDS: &[Field] = &[
    required("kind", "The type of scheduler.", Shape::Choice(&["nomad", "kubernetes"])),
    optional("namespace", "The namespace of the jobs or Deployments.", NON_EMPTY),
    optional(
        "address",
        "nomad: the URL of the API.",
        Shape::Text(|text| nomad::base(text).map(drop)),
    ),
    optional("region", "nomad: the region.", NON_EMPTY),
    optional("token", "nomad: the ACL token, as a secret reference.", NON_EMPTY),
    optional("ca_cert", "nomad: the path of the CA certificate.", NON_EMPTY),
    optional("client_cert", "nomad: the path of the client certificate.", NON_EMPTY),
    optional("client_key", "nomad: the path of the client certificate's private key.", NON_EMPTY),
    optional(
        "tls_server_name",
        "nomad: the name to verify in the server's certificate.",
        NON_EMPTY,
    ),
    optional(
        "driver",
        "nomad: the task driver that runs commands.",
        Shape::Choice(&["raw_exec", "exec"]),
    ),
    optional("kubeconfig", "kubernetes: the path of the kubeconfig.", NON_EMPTY),
    optional("context", "kubernetes: the kubeconfig context to use.", NON_EMPTY),
    ON_HOST,
];

const TOKEN: &str = "token";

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

fn is_nomad(spec: &Fields) -> bool {
    spec.get("kind").is_some_and(|kind| kind == "nomad")
}

/// Returns whether `field` is valid for this spec's kind of cluster.
pub fn takes(spec: &Fields, field: &str) -> bool {
    ["kind", "namespace", ON].contains(&field)
        || ["kubeconfig", "context"].contains(&field) != is_nomad(spec)
}

pub fn rules(spec: &Fields) -> Vec<Problem> {
    let kind = spec.get("kind").map(fields::show).unwrap_or_default();
    let foreign = spec.keys().filter(|field| !takes(spec, field));
    let foreign =
        foreign.map(|field| Problem::at(field, format!("is not valid for kind = \"{kind}\"")));
    let is_bare = |token: &&Value| !template::is_template(&fields::show(token));
    let bare = (spec.get(TOKEN).filter(is_bare))
        .map(|_| Problem::at(TOKEN, "would be stored in plain text; use \"${{ secret.NAME }}\""));
    foreign.chain(bare).collect()
}

/// Returns the service's incompatibility, if any, with Nomad and with Kubernetes.
pub fn possible_incompatibilities(service: &Fields) -> [Option<&'static str>; 2] {
    ["nomad", "kubernetes"].map(|kind| objection(service, &fields::of(&json!({ "kind": kind }))))
}

/// Returns why a cluster with the spec `theirs` cannot run the service, if it cannot.
pub fn objection(service: &Fields, theirs: &Fields) -> Option<&'static str> {
    let has = |path: &[&str]| fields::get(service, path).is_some();
    if !is_nomad(theirs) && has(&["group"]) {
        return Some("has no task groups");
    }
    if has(&["attach"]) {
        return None;
    }
    let dir = service.get("dir").and_then(Value::as_str);
    let mut shown = workload::SHOWN.into_iter().filter_map(|path| fields::get(service, path));
    let objections = [
        (
            shown.any(names_secret),
            "would expose a secret used in `image`, `dir`, `user`, `health.http` or `health.headers`",
        ),
        (
            is_nomad(theirs) && has(&["health", "port"]),
            "checks only the service's own port, so `health.port` is not supported",
        ),
        (
            !is_nomad(theirs) && !has(&["image"]),
            "runs images, so the service needs `image` or `attach`",
        ),
        (
            !is_nomad(theirs) && has(&["user"]),
            "takes the user from the image, so `user` is not supported",
        ),
        (
            is_nomad(theirs) && has(&["health", "command"]),
            "checks only by `http` or `tcp`, so `health.command` is not supported",
        ),
        (
            dir.is_some_and(|dir| !dir.starts_with(['/', '$'])),
            "does not have this project's folder, so `dir` must be absolute",
        ),
    ];
    objections.into_iter().find(|(holds, _)| *holds).map(|(_, why)| why)
}

fn names_secret(value: &Value) -> bool {
    let is_secret = |it: &Reference| matches!(it, Reference::Secret(_));
    match value {
        Value::Object(inner) => inner.values().any(names_secret),
        _ => template::references(&fields::show(value)).is_ok_and(|all| all.iter().any(is_secret)),
    }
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
pub fn surroundings(folder: &Folder, spec: &Fields) -> Result<Fields, String> {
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
) -> Result<Box<dyn Cluster>, String> {
    let revealed = vault.reveal(inputs, |_| Some(Syntax::Plain))?;
    Ok(match fields::parse(&completed(folder, &revealed)?)? {
        Spec::Nomad(spec) => Box::new(nomad::Nomad::new(folder, *spec)?),
        Spec::Kubernetes(spec) => Box::new(kubernetes::Kubernetes::new(folder, &spec).await?),
    })
}
