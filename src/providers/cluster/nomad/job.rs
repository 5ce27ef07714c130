//! A job's JSON: what is read from it, and the fields of it that a service sets.

use std::time::Duration;

use serde_json::{Value, json};

use crate::{
    model::text::listed,
    providers::{
        cluster::{Assignment, LINGER, Running, Workload, items},
        command::CommandLine,
        process::STOP_SIGNAL,
        service::Port,
    },
};

/// In the job's `Meta`.
pub const OWNER: &str = "trueup_owner";
pub const VERSION: &str = "trueup_version";

const PORT: &str = "main";
/// What a service sets of its driver's configuration.
const CONFIG: [&str; 5] = ["command", "args", "image", "ports", "work_dir"];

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
            Err(format!("the job {name} has the task groups {all}; name one in `group`"))
        }
    }
}

/// Whether Nomad itself, and not Consul, runs health checks of the group.
pub fn has_checks(group: &Value) -> bool {
    let owners = items(&group["Tasks"]).chain([group]);
    let mut services = owners.flat_map(|owner| items(&owner["Services"]));
    services.any(|it| it["Provider"] == "nomad" && items(&it["Checks"]).next().is_some())
}

pub fn running(job: &Value) -> Vec<Running> {
    let is_one_of_several = items(&job["TaskGroups"]).count() > 1;
    let describe = |group: &Value| Running {
        name: job["ID"].as_str().unwrap_or_default().to_owned(),
        group: group["Name"].as_str().filter(|_| is_one_of_several).map(str::to_owned),
        count: count(group),
        has_port: items(&group["Networks"])
            .any(|it| items(&it["DynamicPorts"]).chain(items(&it["ReservedPorts"])).count() > 0),
    };
    items(&job["TaskGroups"]).map(describe).collect()
}

pub fn with_count(job: &Value, name: &Value, count: u32) -> Value {
    let mut job = job.clone();
    let groups = job["TaskGroups"].as_array_mut().into_iter().flatten();
    groups.filter(|group| group["Name"] == *name).for_each(|group| group["Count"] = count.into());
    job
}

fn nanoseconds(span: Duration) -> u64 {
    span.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// A driver's configuration is read as HCL, which would take these for its own.
fn literal(text: &str) -> String {
    text.replace("${", "$${").replace("%{", "%%{")
}

/// Sets `fields` in an object, which it makes where there is none.
fn set(object: &mut Value, fields: Value) {
    match (object.as_object_mut(), fields) {
        (Some(object), Value::Object(fields)) => object.extend(fields),
        (_, fields) => *object = fields,
    }
}

/// The item of this name in a list, or else its first, which it makes where there is none.
fn item<'a>(list: &'a mut Value, name: &str) -> &'a mut Value {
    if items(list).next().is_none_or(|first| !first.is_object()) {
        *list = json!([{ "Name": name }]);
    }
    let at = items(list).position(|item| item["Name"] == name).unwrap_or(0);
    &mut list[at]
}

/// Resources, constraints and all else that a service does not set stay as they are in `old`.
pub fn written(
    old: Option<&Value>,
    assignment: &Assignment,
    workload: &Workload,
    driver: &str,
) -> Value {
    let name = &assignment.name;
    let new = || json!({ "ID": name, "Name": name, "Type": "service", "Datacenters": ["*"] });
    let mut job = old.cloned().unwrap_or_else(new);
    set(&mut job, json!({ "Stop": false }));
    set(&mut job["Meta"], json!({ OWNER: assignment.owner.text(), VERSION: assignment.version() }));

    let is_checked = workload.health.http.is_some() || workload.checks_port();
    let unset = Duration::from_secs((!is_checked).into());
    let min_healthy = workload.rollout.min_healthy.map_or(unset, |span| span.0);
    let deadline = workload.start_timeout() + min_healthy;
    let to = match (workload.port, &workload.image) {
        (Some(Port::From(port)), Some(_)) => port,
        _ => 0,
    };
    let network = workload.port.map(|_| json!({ "DynamicPorts": [{ "Label": PORT, "To": to }] }));
    let group = item(&mut job["TaskGroups"], name);
    set(group, json!({ "Count": assignment.instances, "Networks": Vec::from_iter(network) }));
    let update = json!({
        "MaxParallel": workload.rollout.batch,
        "HealthCheck": if is_checked { "checks" } else { "task_states" },
        "MinHealthyTime": nanoseconds(min_healthy),
        "HealthyDeadline": nanoseconds(deadline),
        // Nomad refuses one that is shorter than the time in which a task may stop.
        "ProgressDeadline": nanoseconds(deadline.max(workload.stop_timeout()) + Duration::from_secs(1)),
        "AutoRevert": true,
    });
    set(&mut group["Update"], update);
    let (old, mut new) =
        (item(&mut group["Tasks"], name), task(assignment, workload, driver, is_checked));
    // Volumes, credentials and the like.
    let others = old["Config"].as_object().filter(|_| old["Driver"] == new["Driver"]);
    for (name, value) in
        others.into_iter().flatten().filter(|(name, _)| !CONFIG.contains(&name.as_str()))
    {
        new["Config"][name] = value.clone();
    }
    set(old, new);
    job
}

fn task(assignment: &Assignment, workload: &Workload, driver: &str, is_checked: bool) -> Value {
    let mut config = json!({});
    let argv = workload.command.iter().flat_map(CommandLine::argv);
    if let Some((first, rest)) = argv.map(|word| literal(&word)).collect::<Vec<_>>().split_first() {
        set(&mut config, json!({ "command": first, "args": rest }));
    }
    if let Some(image) = &workload.image {
        let ports = Vec::from_iter(workload.port.map(|_| PORT));
        set(&mut config, json!({ "image": literal(image), "ports": ports }));
    }
    if let Some(dir) = &workload.dir {
        config["work_dir"] = literal(dir).into();
    }
    let mut env = workload.env.clone();
    env.insert("INSTANCE".to_owned(), "${NOMAD_ALLOC_INDEX}".to_owned());
    // A change of this restarts the task also where nothing else of it has changed.
    env.extend(assignment.version().map(|version| ("TRUEUP_VERSION".to_owned(), version)));
    if workload.port.is_some() {
        env.insert("PORT".to_owned(), format!("${{NOMAD_PORT_{PORT}}}"));
    }
    if workload.port.is_some() && workload.image.is_none() {
        env.entry("HOST".to_owned()).or_insert(format!("${{NOMAD_IP_{PORT}}}"));
    }
    // Nomad takes no check more often, or with less time, than a second.
    let at_least_a_second = |span: Duration| nanoseconds(span.max(Duration::from_secs(1)));
    let check = is_checked.then(|| {
        json!({
            "Type": if workload.health.http.is_some() { "http" } else { "tcp" },
            "Path": workload.health.http,
            "Interval": at_least_a_second(workload.health.interval.0),
            "Timeout": at_least_a_second(workload.health.timeout.0),
        })
    });
    let service = workload.port.map(|_| {
        let checks = Vec::from_iter(check);
        json!({ "Name": assignment.name, "Provider": "nomad", "PortLabel": PORT, "Checks": checks })
    });
    json!({
        "Driver": if workload.image.is_some() { "docker" } else { driver },
        "Config": config,
        "Env": env,
        "User": workload.user,
        "Services": Vec::from_iter(service),
        "ShutdownDelay": workload.port.map_or(0, |_| nanoseconds(LINGER)),
        "KillTimeout": nanoseconds(workload.stop_timeout()),
        "KillSignal": format!("SIG{}", workload.stop_signal.as_deref().unwrap_or(STOP_SIGNAL)),
    })
}
