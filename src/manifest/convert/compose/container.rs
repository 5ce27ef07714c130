//! Converts the settings that go to the engine nearly as they are, and the limits.

use super::{draft::Draft, node::Node, project::Project, units};

const TEXTS: [(&str, &str); 3] =
    [("platform", "platform"), ("user", "user"), ("working_dir", "dir")];
const FLAGS: [&str; 3] = ["init", "privileged", "read_only"];
const LISTS: [&str; 5] = ["cap_add", "cap_drop", "dns", "group_add", "security_opt"];

pub fn convert(draft: &mut Draft) -> Result<(), String> {
    let node = draft.node;
    for (key, field) in TEXTS {
        if let Some(value) = node.take(key) {
            draft.set_text(field, value.str()?, &value.at);
        }
    }
    for key in FLAGS {
        if let Some(value) = node.take(key) {
            draft.set(&format!("container.{key}"), value.flag()?, &value.at);
        }
    }
    for key in LISTS {
        for item in node.take_items(key)? {
            if key == "dns" && is_fixed_address(draft.project, item.str()?) {
                draft.note(
                    &item.at,
                    key,
                    "left out, because it is a container's fixed address, which is not kept",
                );
                continue;
            }
            draft.push(&format!("container.{key}"), item.str()?, &item.at)?;
        }
    }
    for item in node.take_items("devices")? {
        let parts =
            ["source", "target", "permissions"].into_iter().filter_map(|it| item.get_str(it));
        let device = if item.is_map() { &parts.collect::<Vec<_>>().join(":") } else { item.str()? };
        draft.push("container.devices", device, &item.at)?;
    }
    for key in ["labels", "sysctls"] {
        if let Some(mapping) = node.take(key) {
            draft.set_public(&format!("container.{key}"), key, mapping)?;
        }
    }
    set_size(draft, "container.shm_size", node.take("shm_size"))?;
    convert_limits(draft)?;
    convert_open_files(draft)
}

fn is_fixed_address(project: &Project, ip: &str) -> bool {
    let networks = project.members.iter().filter_map(|it| it.node.get("networks")?.entries().ok());
    networks.flatten().any(|(_, network)| network.get_str("ipv4_address") == Some(ip))
}

fn set_size(draft: &mut Draft, field: &str, node: Option<&Node>) -> Result<(), String> {
    if let Some(node) = node
        && let Some(size) = units::size(node)?
    {
        draft.set(field, size, &node.at);
    }
    Ok(())
}

fn convert_limits(draft: &mut Draft) -> Result<(), String> {
    let node = draft.node;
    let deploy = node.take("deploy");
    let resources = deploy.and_then(|it| it.take("resources"));
    let limits = resources.and_then(|it| it.take("limits"));
    let limit = |key, older| limits.and_then(|it| it.take(key)).or(node.take(older));
    set_size(draft, "memory", limit("memory", "mem_limit"))?;
    if let Some(cpus) = limit("cpus", "cpus") {
        let cores = cpus.str()?.parse::<f64>().ok().filter(|cores| cores.is_finite());
        let cores =
            cores.ok_or_else(|| cpus.at.error("expected a number of cores, such as 0.5"))?;
        if cores > 0.0 {
            draft.set("cpu", cores, &cpus.at);
        }
    }
    if let Some(deploy) = deploy.filter(|it| it.get_str("mode") == Some("replicated")) {
        deploy.take("mode");
    }
    let sections =
        [(deploy, "deploy"), (resources, "deploy.resources"), (limits, "deploy.resources.limits")];
    for (section, path) in sections {
        if let Some(section) = section {
            section.entries()?;
            draft.note_untaken(section, path);
        }
    }
    Ok(())
}

fn convert_open_files(draft: &mut Draft) -> Result<(), String> {
    let Some(limits) = draft.node.take("ulimits") else { return Ok(()) };
    limits.entries()?;
    if let Some(files) = limits.get("nofile")
        && let Ok(hard) = files.get("hard").unwrap_or(files).count()
    {
        limits.take("nofile");
        draft.set("open_files", hard, &files.at);
        if files.get("soft").is_some_and(|soft| soft.count() != Ok(hard)) {
            draft.note(&files.at, "ulimits.nofile", "the soft limit is raised to the hard one");
        }
    }
    draft.note_untaken(limits, "ulimits");
    Ok(())
}
