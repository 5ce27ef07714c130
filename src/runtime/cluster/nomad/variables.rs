//! Stores a service's secrets in the Nomad Variable that its task can read without a policy. Each
//! version has its own items, so a restarted old allocation or a reverted job still gets the old
//! values.

use std::{collections::BTreeSet, fmt::Write};

use reqwest::Method;
use serde_json::{Value, json};

use super::{
    api::{Api, ApiError},
    job::{self, edit_list},
};
use crate::{
    runtime::cluster::{Assignment, items},
    secrets::dotenv::Variables,
};

/// The prefix of trueup's item names. The version follows it.
const PREFIX: &str = "trueup_";
/// A file in the task's secrets folder, which is in memory.
const FILE: &str = "secrets/trueup.env";

/// The names of the job, the group and the task.
pub type Path = [String; 3];

/// `job` is null if the job does not exist.
pub fn path(assignment: &Assignment, job: &Value) -> Path {
    let group = job::group(job, assignment).unwrap_or(&Value::Null);
    let task = job::main_task(group, assignment).map_or(&Value::Null, |it| it.best.1);
    [&job["ID"], &group["Name"], &task["Name"]]
        .map(|it| it.as_str().unwrap_or(&assignment.name).to_owned())
}

fn item(assignment: &Assignment, name: &str) -> String {
    let name = name.replace(|it: char| !it.is_ascii_alphanumeric() && it != '_', "__");
    format!("{PREFIX}{}_{name}", assignment.version().unwrap_or_default())
}

/// Returns the `NOMAD_*` variables that `value` refers to. Nomad does not expand them in a
/// template's output.
fn nomad_references(value: &str) -> BTreeSet<&str> {
    let is_name = |name: &&str| name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
    let names = value.split("${").skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
    names.filter(|name| name.starts_with("NOMAD_")).filter(is_name).collect()
}

/// Adds to the task a template that turns the Variable's items into environment variables.
pub fn refer(task: &mut Value, path: &Path, assignment: &Assignment, secret: &Variables) {
    let mut lines = format!("{{{{ with nomadVar \"nomad/jobs/{}\" }}}}\n", path.join("/"));
    for (name, value) in secret {
        let _ = write!(lines, "{name}={{{{ .{}.Value", item(assignment, name));
        for own in nomad_references(value) {
            let _ = write!(lines, " | replaceAll \"${{{own}}}\" (env \"{own}\")");
        }
        lines.push_str(" | toJSON }}\n");
        task["Env"].as_object_mut().and_then(|env| env.remove(name));
    }
    let template = json!({
        "DestPath": FILE,
        "EmbeddedTmpl": lines + "{{ end }}\n",
        "Envvars": true,
        "ErrMissingKey": true,
        "ChangeMode": "noop",
        "Perms": "0600",
    });
    edit_list(&mut task["Templates"], |all| {
        all.retain(|it| it["DestPath"] != FILE);
        all.extend((!secret.is_empty()).then_some(template));
    });
}

/// Returns the versions that may still run: all those back to the last stable one, which Nomad
/// would revert to.
pub async fn versions_in_use(api: &Api, assignment: &Assignment) -> Result<Vec<String>, ApiError> {
    let (all, _): (Value, _) = api.get(&["job", &assignment.name, "versions"], &[]).await?;
    let all: Vec<_> = items(&all["Versions"]).collect();
    let end = all.iter().position(|it| it["Stable"] == true).map_or(all.len(), |at| at + 1);
    let version = |it: &&Value| {
        job::mark(it, job::group(it, assignment).ok()?, job::VERSION).map(str::to_owned)
    };
    Ok(all[..end].iter().filter_map(version).collect())
}

/// Writes this version's secrets, and deletes trueup's items for versions not in `kept`. Other
/// items are preserved.
pub async fn write(
    api: &Api,
    path: &Path,
    assignment: &Assignment,
    secret: &Variables,
    kept: &[String],
) -> Result<(), ApiError> {
    let url = ["var", "nomad", "jobs", &path[0], &path[1], &path[2]];
    let old = match api.get::<Value>(&url, &[]).await {
        Err(ApiError::Missing(_)) => Value::Null,
        // A token that may not read Variables cannot have written any.
        Err(ApiError::Denied(_)) if secret.is_empty() => return Ok(()),
        Err(ApiError::Denied(why)) => {
            let path = url[1..].join("/");
            return Err(ApiError::Denied(format!(
                "{why}; secrets need permission to read and write the Variable {path}"
            )));
        }
        read => read?.0,
    };
    let before = old["Items"].as_object().cloned().unwrap_or_default();
    let mut after = before.clone();
    after.retain(|name, _| {
        let version = name.strip_prefix(PREFIX).and_then(|rest| rest.split_once('_'));
        version.is_none_or(|(version, _)| kept.iter().any(|it| it == version))
    });
    after.extend(secret.iter().map(|(name, value)| (item(assignment, name), json!(value))));
    let index = old["ModifyIndex"].as_u64().unwrap_or(0).to_string();
    let guarded = (&url[..], &[("cas", &*index)][..]);
    if after == before {
        Ok(())
    } else if after.is_empty() {
        api.write(Method::DELETE, guarded, None).await
    } else {
        api.write(Method::PUT, guarded, Some(&json!({ "Items": after }))).await
    }
}
