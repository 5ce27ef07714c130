//! Accessors for a job's JSON.

use std::time::Duration;

use serde_json::Value;

use crate::{
    model::text::listed,
    runtime::{
        cluster::{
            Assignment, Running, items,
            main_program::{Choice, choose, is_sidecar, is_usual, repository},
        },
        spec::Port,
    },
};

/// Keys in the job's `Meta`. If the job has several groups they go in the group's `Meta` instead,
/// because changing the job's replaces the allocations of every group.
pub const OWNER: &str = "trueup_owner";
pub const VERSION: &str = "trueup_version";
/// A key in a task's `Meta` that lists the fields that the service set explicitly at the last
/// write.
pub const STATED: &str = "trueup_fields";
/// The label of a port that trueup adds.
pub const PORT: &str = "main";

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

/// Returns the value of [`OWNER`] or [`VERSION`], from the group's `Meta` or else the job's.
pub fn mark<'a>(job: &'a Value, group: &'a Value, name: &str) -> Option<&'a str> {
    group["Meta"][name].as_str().or(job["Meta"][name].as_str())
}

pub fn has_several_groups(job: &Value) -> bool {
    items(&job["TaskGroups"]).count() > 1
}

pub fn count(group: &Value) -> u32 {
    group["Count"].as_u64().and_then(|count| count.try_into().ok()).unwrap_or(0)
}

pub fn group<'a>(job: &'a Value, assignment: &Assignment) -> Result<&'a Value, String> {
    let (name, groups) = (&assignment.name, items(&job["TaskGroups"]).collect::<Vec<_>>());
    let wanted = assignment.group.as_ref().or(assignment.workload.as_ref().map(|_| name));
    let named = groups.iter().find(|group| wanted.is_some_and(|name| group["Name"] == **name));
    match (named, &groups[..]) {
        (Some(group), _) => Ok(group),
        (_, [only]) if assignment.group.is_none() => Ok(only),
        _ => {
            let all = listed(groups.iter().filter_map(|group| group["Name"].as_str()));
            Err(format!("the job {name} has the task groups {all}; set `group` to one of them"))
        }
    }
}

/// Returns the services of the group and of its tasks.
pub fn services(group: &Value) -> impl Iterator<Item = &Value> {
    items(&group["Tasks"]).chain([group]).flat_map(|owner| items(&owner["Services"]))
}

/// Returns whether the group has health checks that Nomad runs, as opposed to Consul.
pub fn has_checks(group: &Value) -> bool {
    services(group).any(|it| it["Provider"] == "nomad" && items(&it["Checks"]).next().is_some())
}

pub fn ports(group: &Value) -> impl Iterator<Item = &Value> {
    let networks = items(&group["Networks"]);
    networks.flat_map(|it| items(&it["DynamicPorts"]).chain(items(&it["ReservedPorts"])))
}

fn has_number(port: &Value, wanted: Option<Port>) -> bool {
    matches!(wanted, Some(Port::From(number)) if port["To"] == number || port["Value"] == number)
}

/// Returns whether the task is given the port or registers a service on it.
fn uses(task: &Value, port: &Value) -> bool {
    let label = text(&port["Label"]);
    let settings = format!("{}{}", task["Config"], task["Env"]);
    let is_named = |kind| settings.contains(&format!("NOMAD_{kind}_{label}"));
    items(&task["Config"]["ports"]).any(|it| it == label)
        || items(&task["Services"]).any(|it| it["PortLabel"] == label)
        || ["PORT", "ADDR"].into_iter().any(is_named)
}

/// Returns the service's main task and its index in the group.
pub fn main_task<'a>(
    group: &'a Value,
    assignment: &Assignment,
) -> Option<Choice<(usize, &'a Value)>> {
    let image = assignment.workload.as_ref().and_then(|it| it.get("image")?.as_str());
    choose(items(&group["Tasks"]).enumerate(), |(_, task)| {
        let (name, own_image) = (text(&task["Name"]), repository(text(&task["Config"]["image"])));
        [
            task["Meta"][STATED].is_string(),
            task["Lifecycle"].is_null(),
            image.is_some_and(|image| repository(image) == own_image),
            name == assignment.name,
            task["Leader"] == true,
            ports(group).any(|port| has_number(port, assignment.port) && uses(task, port)),
            !is_sidecar(name) && !is_sidecar(own_image),
            is_usual(name) || group["Name"] == name,
            ports(group).any(|port| uses(task, port)),
        ]
    })
}

/// Returns the label of the service's port. The choice is clear unless all ports appear to belong
/// to sidecars.
pub fn port_label<'a>(group: &'a Value, assignment: &Assignment) -> Option<Choice<&'a str>> {
    let task = main_task(group, assignment).map_or(&Value::Null, |it| it.best.1);
    let rank = |port: &&Value| {
        let label = text(&port["Label"]);
        let is_owned_by_other =
            items(&group["Tasks"]).any(|it| uses(it, port)) && !uses(task, port);
        [
            has_number(port, assignment.port),
            task["Env"]["PORT"] == format!("${{NOMAD_PORT_{label}}}"),
            !is_owned_by_other && !is_sidecar(label),
            is_usual(label),
            uses(task, port),
            services(group).any(|it| it["PortLabel"] == label),
        ]
    };
    let best = choose(ports(group), rank)?.best;
    Some(Choice { best: text(&best["Label"]), is_clear: rank(&best)[..3].contains(&true) })
}

pub fn running(job: &Value) -> Vec<Running> {
    let is_one_of_several = has_several_groups(job);
    let describe = |group: &Value| Running {
        name: job["ID"].as_str().unwrap_or_default().to_owned(),
        group: group["Name"].as_str().filter(|_| is_one_of_several).map(str::to_owned),
        count: count(group),
        has_port: ports(group).next().is_some(),
    };
    items(&job["TaskGroups"]).map(describe).collect()
}

pub fn with_count(job: &Value, name: &Value, count: u32) -> Value {
    let mut job = job.clone();
    let groups = job["TaskGroups"].as_array_mut().into_iter().flatten();
    groups.filter(|group| group["Name"] == *name).for_each(|group| group["Count"] = count.into());
    job
}

pub fn nanoseconds(span: Duration) -> u64 {
    span.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// Edits a JSON list in place, creating it if it is missing.
pub fn edit_list(list: &mut Value, edit: impl FnOnce(&mut Vec<Value>)) {
    let mut all = items(list).cloned().collect();
    edit(&mut all);
    *list = all.into();
}
