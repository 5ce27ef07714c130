//! Writes a service's port and health check into its task group, preserving other ports, services
//! and checks.

use std::time::Duration;

use serde_json::{Value, json};

use super::job::{self, PORT, STATED, edit_list, nanoseconds, text};
use crate::runtime::{
    cluster::{Assignment, Workload, items},
    spec::Port,
};

/// The name of the check that trueup adds.
const CHECK: &str = "trueup";

pub fn uses_host_network(group: &Value) -> bool {
    ["", "host"].contains(&text(&group["Networks"][0]["Mode"]))
}

fn each(list: &mut Value) -> impl Iterator<Item = &mut Value> {
    list.as_array_mut().into_iter().flatten()
}

/// Writes the port and check, and returns the port's label. `task` is the index of the service's
/// main task.
pub fn write(
    group: &mut Value,
    task: usize,
    assignment: &Assignment,
    workload: &Workload,
    was_ours: bool,
) -> Option<String> {
    // In a trueup job that has no list of fields, the check has Nomad's default name.
    let is_unnamed = was_ours && group["Tasks"][task]["Meta"][STATED].is_null();
    let unnamed = is_unnamed.then(|| format!("service: \"{}\" check", assignment.name));
    edit_services(group, task, |service| {
        let is_own = |it: &Value| {
            it["Name"] == CHECK || unnamed.as_ref().is_some_and(|name| it["Name"] == *name)
        };
        edit_list(&mut service["Checks"], |all| all.retain(|it| !is_own(it)));
    });
    let Some(port) = workload.port else {
        if was_ours {
            remove_port(group, task);
        }
        return None;
    };
    let label = job::port_label(group, assignment).filter(|it| it.is_clear).map(|it| it.best);
    let label = label.unwrap_or(PORT).to_owned();
    let inside = match (port, &workload.image) {
        (Port::From(number), Some(_)) => Some(number),
        _ => (label == PORT).then_some(0),
    };
    write_port(group, &label, inside);
    write_check(group, task, &label, assignment, workload);
    Some(label)
}

fn edit_services(group: &mut Value, task: usize, mut edit: impl FnMut(&mut Value)) {
    each(&mut group["Tasks"][task]["Services"]).for_each(&mut edit);
    each(&mut group["Services"]).for_each(edit);
}

fn remove_port(group: &mut Value, task: usize) {
    let remove = |list: Option<&mut Value>, is_it: fn(&Value) -> bool| {
        list.and_then(Value::as_array_mut).into_iter().for_each(|all| all.retain(|it| !is_it(it)));
    };
    remove(group.pointer_mut("/Networks/0/DynamicPorts"), |it| it["Label"] == PORT);
    let task = &mut group["Tasks"][task];
    remove(task.get_mut("Services"), |it| it["PortLabel"] == PORT);
    remove(task.pointer_mut("/Config/ports"), |it| it == PORT);
}

fn write_port(group: &mut Value, label: &str, inside: Option<u16>) {
    let is_new = !job::ports(group).any(|it| it["Label"] == label);
    edit_list(&mut group["Networks"], |all| all.resize(all.len().max(1), json!({})));
    let network = &mut group["Networks"][0];
    if is_new {
        edit_list(&mut network["DynamicPorts"], |all| all.push(json!({ "Label": label })));
    }
    let Some(inside) = inside else { return };
    for kind in ["DynamicPorts", "ReservedPorts"] {
        let is_due =
            |it: &&mut Value| it["Label"] == label && (it["To"] != 0 || it["Value"] != inside);
        each(&mut network[kind]).filter(is_due).for_each(|it| it["To"] = inside.into());
    }
}

/// Adds trueup's check, unless the service defines none and the port already has another check.
fn write_check(
    group: &mut Value,
    task: usize,
    label: &str,
    assignment: &Assignment,
    workload: &Workload,
) {
    let on_port = || job::services(group).filter(|it| it["PortLabel"] == label);
    let is_checked = on_port().any(|it| items(&it["Checks"]).next().is_some());
    let mut check = check(workload).filter(|_| workload.defines_check() || !is_checked);
    if on_port().next().is_none() {
        // Nomad allows only one service provider per group.
        let provider = job::services(group).next().map_or("nomad", |it| text(&it["Provider"]));
        let service = json!({ "Name": assignment.name, "Provider": provider, "PortLabel": label });
        edit_list(&mut group["Tasks"][task]["Services"], |all| all.push(service));
    }
    edit_services(group, task, |service| {
        if service["PortLabel"] == label {
            edit_list(&mut service["Checks"], |all| all.extend(check.take()));
        }
    });
}

fn check(workload: &Workload) -> Option<Value> {
    let health = &workload.health;
    // Nomad requires a check's interval and timeout to be at least one second.
    let at_least_a_second = |span: Duration| nanoseconds(span.max(Duration::from_secs(1)));
    let headers = health.headers.iter().map(|(name, value)| (name.clone(), json!([value])));
    (health.http.is_some() || workload.checks_port()).then(|| {
        json!({
            "Name": CHECK,
            "Type": if health.http.is_some() { "http" } else { "tcp" },
            "Path": health.http,
            "Header": headers.collect::<Value>(),
            "Interval": at_least_a_second(health.interval.0),
            "Timeout": at_least_a_second(health.timeout.0),
        })
    })
}
