//! Builds a job with the fields that a service sets. Everything else stays as it was read, and a
//! trueup default never replaces a value that someone else has set.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};

use super::{
    job::{self, OWNER, STATED, VERSION, edit_list, nanoseconds, text},
    network, variables,
};
use crate::{
    os::launch::UNBUFFERED,
    runtime::{
        cluster::{Assignment, SHUTDOWN_DELAY, Workload, items, workload::Environment},
        process::STOP_SIGNAL,
    },
    secrets::dotenv::Variables,
};

/// The name that represents the timing settings of the group's `Update` in the list of explicitly
/// set fields.
const TIMES: &str = "Update";
/// Nomad's default values.
const DEFAULT_KILL_TIMEOUT: Duration = Duration::from_secs(5);
const DEFAULT_TIMES: [(&str, u64); 3] =
    [("MinHealthyTime", 10), ("HealthyDeadline", 300), ("ProgressDeadline", 600)];

pub struct Desired {
    pub job: Value,
    /// The path of the Variable that the task may read.
    pub path: variables::Path,
    pub secret: Variables,
}

/// Escapes text for a driver's configuration, which Nomad parses as an HCL template.
fn literal(text: &str) -> String {
    text.replace("${", "$${").replace("%{", "%%{")
}

impl Desired {
    /// `driver` is the cluster record's `driver`, if it sets one.
    pub fn new(
        old: Option<&Value>,
        assignment: &Assignment,
        workload: &Workload,
        driver: Option<&str>,
        sets_count: bool,
    ) -> Result<Self, String> {
        let name = &assignment.name;
        let mut job = old.cloned().unwrap_or_else(|| {
            let group = json!({ "Name": name, "Tasks": [{ "Name": name }] });
            json!({ "ID": name, "Name": name, "Type": "service", "Datacenters": ["*"], "TaskGroups": [group] })
        });
        let old_group = job::group(&job, assignment)?.clone();
        let was_ours = job::mark(&job, &old_group, OWNER).is_some();
        let main = job::main_task(&old_group, assignment).filter(|it| it.is_clear);
        let (at, old_task) = main.map(|it| it.best).ok_or_else(|| {
            format!(
                "the job {name} has several tasks; mark the service's task with `leader = true`"
            )
        })?;
        let path = variables::path(assignment, &job);

        let mut group = old_group.clone();
        if sets_count || old.is_none() {
            group["Count"] = assignment.instances.into();
        }
        let label = network::write(&mut group, at, assignment, workload, was_ours);
        let variables = environment(&group, assignment, workload, label.as_deref());
        let before = stated_before(old_task, was_ours);
        let states_times =
            [["rollout", "timeout"], ["rollout", "min_healthy"], ["health", "grace"]]
                .iter()
                .any(|it| assignment.states(it));
        let task = &mut group["Tasks"][at];
        let mut stated = stated(assignment, workload, driver, variables.plain);
        replace_stated(task, &before, &stated);
        choose_driver(task, old_task, &stated);
        fill_in(task, workload, label.as_deref());
        variables::refer(task, &path, assignment, &variables.secret);
        stated.extend(states_times.then(|| (TIMES.to_owned(), Value::Null)));
        task["Meta"][STATED] = stated.into_keys().collect::<Vec<_>>().join(" ").into();
        let owns_times = states_times || before.iter().any(|it| it == TIMES);
        write_update(&mut group, assignment, workload, owns_times);

        let marks_group = job::has_several_groups(&job) || group["Meta"][OWNER].is_string();
        let marks = if marks_group { &mut group["Meta"] } else { &mut job["Meta"] };
        marks[OWNER] = assignment.owner.text().into();
        marks[VERSION] = assignment.version().into();
        edit_list(&mut job["TaskGroups"], |all| {
            all.iter_mut()
                .filter(|it| it["Name"] == group["Name"])
                .for_each(|it| it.clone_from(&group));
        });
        job["Stop"] = false.into();

        Ok(Self { job, path, secret: variables.secret })
    }
}

fn environment(
    group: &Value,
    assignment: &Assignment,
    workload: &Workload,
    label: Option<&str>,
) -> Environment {
    let mut fixed = Variables::from([("INSTANCE".to_owned(), "${NOMAD_ALLOC_INDEX}".to_owned())]);
    // Changing this variable restarts the task even if nothing else has changed.
    fixed.extend(assignment.version().map(|version| ("TRUEUP_VERSION".to_owned(), version)));
    fixed.extend(label.map(|label| ("PORT".to_owned(), format!("${{NOMAD_PORT_{label}}}"))));
    let mut defaults = Variables::new();
    if workload.image.is_none() {
        defaults.insert(UNBUFFERED.0.to_owned(), UNBUFFERED.1.to_owned());
        let on_host = label.filter(|_| network::uses_host_network(group));
        defaults.extend(on_host.map(|label| ("HOST".to_owned(), format!("${{NOMAD_IP_{label}}}"))));
    }
    workload.environment(fixed, defaults)
}

/// The task fields that the service sets explicitly, keyed by names such as `User`, `Env.PORT` and
/// `Config.image`.
type Stated = BTreeMap<String, Value>;

fn stated(
    assignment: &Assignment,
    workload: &Workload,
    driver: Option<&str>,
    env: Variables,
) -> Stated {
    let argv = workload.argv(literal, |name| format!("${{{name}}}"));
    let argv = argv.as_deref().and_then(<[String]>::split_first);
    let timeout =
        assignment.states(&["stop_timeout"]).then(|| nanoseconds(workload.stop_timeout()));
    let fields = [
        ("Driver", json!(driver.filter(|_| workload.image.is_none()))),
        ("Config.image", json!(workload.image.as_deref().map(literal))),
        ("Config.command", json!(argv.map(|it| it.0))),
        ("Config.args", json!(argv.map(|it| it.1))),
        ("Config.work_dir", json!(workload.dir.as_deref().map(literal))),
        ("User", json!(workload.user)),
        ("KillTimeout", json!(timeout)),
        ("KillSignal", json!(workload.stop_signal.as_ref().map(|name| format!("SIG{name}")))),
    ];
    let fields = fields.into_iter().filter(|(_, value)| !value.is_null());
    let env = env.into_iter().map(|(name, value)| (format!("Env.{name}"), value.into()));
    fields.map(|(name, value)| (name.to_owned(), value)).chain(env).collect()
}

/// Returns the fields that the service set at the last write. If a trueup job has no such list, all
/// of them are assumed.
fn stated_before(task: &Value, was_ours: bool) -> Vec<String> {
    const ALL: &str = "Driver Config.image Config.command Config.args Config.work_dir User \
                       KillTimeout KillSignal Update";
    let words = |list: &str| list.split_whitespace().map(str::to_owned).collect::<Vec<_>>();
    match task["Meta"][STATED].as_str() {
        Some(list) => words(list),
        None if was_ours => {
            let env = task["Env"].as_object().into_iter().flatten();
            env.map(|(name, _)| format!("Env.{name}")).chain(words(ALL)).collect()
        }
        None => Vec::new(),
    }
}

fn replace_stated(task: &mut Value, before: &[String], stated: &Stated) {
    fn holder<'a, 'n>(task: &'a mut Value, field: &'n str) -> (&'a mut Value, &'n str) {
        match field.split_once('.') {
            Some((table @ ("Env" | "Config"), name)) => (&mut task[table], name),
            _ => (task, field),
        }
    }
    for field in before {
        if let (Value::Object(table), name) = holder(task, field) {
            table.remove(name);
        }
    }
    for (field, value) in stated {
        let (table, name) = holder(task, field);
        table[name] = value.clone();
    }
}

/// Keeps the task's driver if it can run the service. If the driver changes, drops the old driver's
/// settings, which the new one would reject.
fn choose_driver(task: &mut Value, old: &Value, stated: &Stated) {
    let has_image = stated.contains_key("Config.image");
    let fits = if has_image {
        old["Config"]["image"].is_string()
    } else {
        ["exec", "exec2", "raw_exec"].contains(&text(&task["Driver"]))
    };
    task["Driver"] = match (fits, has_image) {
        (true, true) => old["Driver"].clone(),
        (true, false) => task["Driver"].clone(),
        (false, true) => "docker".into(),
        (false, false) => "raw_exec".into(),
    };
    let is_same = task["Driver"] == old["Driver"];
    if let Some(config) = task["Config"].as_object_mut().filter(|_| !is_same) {
        config.retain(|name, _| stated.contains_key(&format!("Config.{name}")));
    }
}

/// Returns the job with only a shutdown delay added, which lets routes remove an allocation before
/// it stops. Returns `None` if it already has one or needs none.
pub fn with_shutdown_delay(job: &Value, assignment: &Assignment) -> Option<Value> {
    let group = job::group(job, assignment).ok()?;
    let (at, task) = job::main_task(group, assignment)?.best;
    let is_routed = assignment.port.is_some() && job::ports(group).next().is_some();
    if !is_routed
        || job["Stop"] == true
        || task["ShutdownDelay"].as_u64() >= Some(nanoseconds(SHUTDOWN_DELAY))
    {
        return None;
    }
    let (place, mut job) = (items(&job["TaskGroups"]).position(|it| it == group)?, job.clone());
    job["TaskGroups"][place]["Tasks"][at]["ShutdownDelay"] = nanoseconds(SHUTDOWN_DELAY).into();
    Some(job)
}

fn fill_in(task: &mut Value, workload: &Workload, label: Option<&str>) {
    let usual = nanoseconds(DEFAULT_KILL_TIMEOUT);
    if task["KillTimeout"].as_u64().is_none_or(|it| it == usual) {
        task["KillTimeout"] = nanoseconds(workload.stop_timeout()).into();
    }
    if text(&task["KillSignal"]).is_empty() {
        task["KillSignal"] = format!("SIG{STOP_SIGNAL}").into();
    }
    let Some(label) = label else { return };
    task["ShutdownDelay"] =
        task["ShutdownDelay"].as_u64().max(Some(nanoseconds(SHUTDOWN_DELAY))).into();
    if workload.image.is_some() && !items(&task["Config"]["ports"]).any(|it| it == label) {
        edit_list(&mut task["Config"]["ports"], |all| all.push(label.into()));
    }
}

/// Writes the group's update policy. Nomad stops an allocation before starting its replacement
/// unless that is a canary. So if two versions can run side by side, all new allocations (or one
/// batch) are canaries.
fn write_update(group: &mut Value, assignment: &Assignment, workload: &Workload, owns_times: bool) {
    let mut volumes = group["Volumes"].as_object().into_iter().flatten();
    let is_exclusive = workload.rollout.stop_first
        || job::ports(group).any(|port| port["Value"].as_u64() > Some(0))
        || volumes.any(|(_, volume)| volume["ReadOnly"] != true);
    let batch = assignment.states(&["rollout", "batch"]).then_some(workload.rollout.batch);
    let count = job::count(group).max(1) as usize;
    let canaries = if is_exclusive { 0 } else { batch.unwrap_or(count).min(count) };
    let is_checked = job::services(group).any(|it| items(&it["Checks"]).next().is_some());
    let slowest_stop = items(&group["Tasks"]).filter_map(|it| it["KillTimeout"].as_u64()).max();

    let update = &mut group["Update"];
    update["Canary"] = canaries.into();
    update["AutoPromote"] = (canaries > 0).into();
    update["AutoRevert"] = true.into();
    update["HealthCheck"] = if is_checked { "checks" } else { "task_states" }.into();
    if batch.is_some() || is_exclusive || update["MaxParallel"].as_u64().unwrap_or(0) == 0 {
        update["MaxParallel"] = workload.rollout.batch.into();
    }
    let second = nanoseconds(Duration::from_secs(1));
    let is_usual = |(name, seconds): &(&str, u64)| {
        update[name].as_u64().is_none_or(|it| it == seconds * second)
    };
    if owns_times || DEFAULT_TIMES.iter().all(is_usual) {
        let min_healthy = workload.rollout.min_healthy.map(|span| nanoseconds(span.0));
        update["MinHealthyTime"] = min_healthy.unwrap_or(0).into();
        update["HealthyDeadline"] = nanoseconds(workload.deadline()).saturating_add(second).into();
        update["ProgressDeadline"] = 0.into();
    }
    if !is_checked && workload.rollout.min_healthy.is_none() {
        update["MinHealthyTime"] = update["MinHealthyTime"].as_u64().max(Some(second)).into();
    }
    // Nomad rejects a progress deadline shorter than the healthy deadline or the longest kill
    // timeout.
    let least =
        update["HealthyDeadline"].as_u64().max(slowest_stop).map(|it| it.saturating_add(second));
    update["ProgressDeadline"] = update["ProgressDeadline"].as_u64().max(least).into();
}
