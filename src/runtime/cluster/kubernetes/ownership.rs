//! Tracks and transfers field ownership in a Deployment's `managedFields`.
//!
//! A server-side apply removes an omitted field only if an earlier apply set it and no other
//! manager owns it. Creating a Deployment is not an apply, so the fields set at creation are
//! transferred first.

use serde_json::{Value, json};

use super::deployment::VERSION;
use crate::runtime::cluster::items;

pub const MANAGER: &str = "trueup";
/// The probe handler types. A probe has exactly one.
pub const HANDLERS: [&str; 4] = ["exec", "httpGet", "tcpSocket", "grpc"];

/// A path of keys in the `FieldsV1` format.
pub type FieldPath = Vec<String>;

pub fn path(dotted: &str) -> FieldPath {
    dotted.split('.').map(|name| format!("f:{name}")).collect()
}

pub fn in_container(name: &str, dotted: &str) -> FieldPath {
    [path("spec.template.spec.containers"), vec![named(name)], path(dotted)].concat()
}

pub fn variable(container: &str, name: &str) -> FieldPath {
    [in_container(container, "env"), vec![named(name)]].concat()
}

fn named(name: &str) -> String {
    format!("k:{}", json!({ "name": name }))
}

pub struct Owners {
    applied: Value,
    others: Vec<Value>,
    pub has_changed: bool,
}

impl Owners {
    /// Reads the owners, and transfers to trueup's apply entry the `container` and rollout fields
    /// that trueup has set by other requests.
    pub fn of(deployment: &Value, container: &str) -> Self {
        let (applied, others): (Vec<_>, _) = items(&deployment["metadata"]["managedFields"])
            .cloned()
            .partition(|it| it["manager"] == MANAGER && it["operation"] == "Apply");
        let applied = applied.into_iter().next().unwrap_or_else(|| {
            json!({
                "manager": MANAGER, "operation": "Apply", "apiVersion": "apps/v1",
                "fieldsType": "FieldsV1", "fieldsV1": {},
            })
        });
        let mut owners = Self { applied, others, has_changed: false };
        let mark =
            [path("spec.template.metadata.annotations"), vec![format!("f:{VERSION}")]].concat();
        // `kubectl rollout undo` takes ownership of the version annotation, along with fields that
        // are not trueup's.
        let is_own = |it: &Value| {
            owns(it, &mark) && !it["manager"].as_str().is_some_and(|it| it.starts_with("kubectl"))
        };
        let of_container = ["command", "workingDir", "env", "ports", "readinessProbe", "lifecycle"]
            .map(|field| in_container(container, field));
        let of_rollout = [
            "spec.minReadySeconds",
            "spec.progressDeadlineSeconds",
            "spec.strategy",
            "spec.template.spec.terminationGracePeriodSeconds",
        ];
        for field in of_container.into_iter().chain(of_rollout.map(path)) {
            owners.take_from(is_own, &field);
        }
        owners
    }

    pub fn is_owned_by_other(&self, field: &FieldPath) -> bool {
        self.others.iter().any(|entry| owns(entry, field))
    }

    /// Takes ownership of a field, so that the next apply replaces it whole instead of merging.
    pub fn take(&mut self, field: &FieldPath) {
        self.take_from(|_| true, field);
    }

    fn take_from(&mut self, gives: impl Fn(&Value) -> bool, field: &FieldPath) {
        let Some((last, above)) = field.split_last() else { return };
        for entry in self.others.iter_mut().filter(|entry| gives(entry)) {
            let parent = above.iter().try_fold(&mut entry["fieldsV1"], |it, step| it.get_mut(step));
            let Some(taken) = parent.and_then(|it| it.as_object_mut()?.remove(last)) else {
                continue;
            };
            merge(
                field.iter().fold(&mut self.applied["fieldsV1"], |it, step| &mut it[step]),
                taken,
            );
            self.has_changed = true;
        }
    }

    pub fn managed_fields(&self) -> Value {
        self.others.iter().chain([&self.applied]).cloned().collect()
    }
}

fn owns(entry: &Value, field: &FieldPath) -> bool {
    field.iter().try_fold(&entry["fieldsV1"], |it, step| it.get(step)).is_some()
}

fn merge(into: &mut Value, set: Value) {
    match set {
        Value::Object(inner) if into.is_object() => {
            inner.into_iter().for_each(|(step, below)| merge(&mut into[step], below));
        }
        set => *into = set,
    }
}
