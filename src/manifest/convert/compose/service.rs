//! Converts one Compose service.

use super::{
    container,
    draft::Draft,
    environment, health, image, mounts, network,
    node::{Content, Node},
    routes::{self, Route},
    text::Text,
    units,
};

/// Returns the service's routes, or `None` if all of it has to be left out.
pub fn convert(draft: &mut Draft, dotenv_grows: bool) -> Result<Option<Vec<Route>>, String> {
    if !image::convert(draft)? {
        return Ok(None);
    }
    let (node, member) = (draft.node, draft.member);
    if let Some(profiles) = node.get("profiles").filter(|_| !member.is_active) {
        let (verb, name) = (if member.is_task() { "run" } else { "start" }, member.address.name());
        let why = format!("no profile of it is active, so it waits for `trueup {verb} {name}`");
        draft.note(&profiles.at, "profiles", why);
        draft.hold_back(&profiles.at);
    }
    convert_commands(draft)?;
    environment::convert(draft, dotenv_grows)?;
    container::convert(draft)?;
    convert_dependencies(draft)?;
    let is_attached = network::convert(draft)?;
    let has_exclusive_mount = mounts::convert(draft)?;
    // Every port of a container is open to the others anyway.
    node.take("expose");
    let mut routes = Vec::new();
    if member.is_task() {
        convert_task(draft);
    } else {
        if is_attached {
            routes = routes::convert(draft)?;
        } else if let Some(ports) = node.take("ports") {
            draft.note(&ports.at, "ports", "left out; it has no effect with this `network_mode`");
        }
        convert_lifecycle(draft, is_attached)?;
    }
    let is_web = routes.iter().any(Route::is_http);
    if let Some(volumes) = node.get("volumes").filter(|_| is_web && has_exclusive_mount) {
        let why = "it writes to a mount, so it stops before its successor starts; if two may run at once, add the option `concurrent`";
        draft.note(&volumes.at, "volumes", why);
    }
    for key in ["tty", "stdin_open"] {
        if node.get(key).is_some_and(|it| it.flag() == Ok(false)) {
            node.take(key);
        }
    }
    draft.note_untaken(node, "");
    Ok(Some(routes))
}

fn convert_commands(draft: &mut Draft) -> Result<(), String> {
    for key in ["entrypoint", "command"] {
        let Some(node) = draft.node.take_even_empty(key) else { continue };
        let words = if let Content::Text(text) = &node.content {
            let (words, is_cut) =
                text.words().ok_or_else(|| node.at.error("a quote is never closed"))?;
            if is_cut {
                let why = "ends at its first `;`, `&`, `|`, `<` or `>`, as in Compose, which runs no shell";
                draft.note(&node.at, key, why);
            }
            words
        } else {
            Text::of_words(node.items()?.iter().map(Node::text).collect::<Result<Vec<_>, _>>()?)
        };
        let arguments = draft.arguments(&words, &node.at)?;
        if key == "entrypoint" || !arguments.is_empty() {
            draft.set(key, arguments, &node.at);
        }
    }
    Ok(())
}

fn convert_dependencies(draft: &mut Draft) -> Result<(), String> {
    let node = draft.node;
    let mut needs = node.take_entries("depends_on")?;
    for item in node.take_items("links")?.iter().chain(node.take_items("volumes_from")?) {
        let name = item.str()?.split(':').next().unwrap_or_default();
        needs.extend(draft.project.member(name).map(|_| (name, item)));
    }
    for (name, how) in needs {
        let key = format!("depends_on.{name}");
        how.take("condition");
        let is_required = how.take_flag("required")? != Some(false);
        match draft.project.member(name) {
            None if is_required && draft.member.is_active => {
                return Err(how.at.error(format!("there is no service `{name}` to depend on")));
            }
            Some(other) if other.is_active || !draft.member.is_active => {
                draft.push("depends_on", other.address.as_str(), &how.at)?;
                if how.take_flag("restart")? == Some(true) && !draft.member.is_task() {
                    draft.push("restart_on", other.address.as_str(), &how.at)?;
                }
                if !is_required {
                    draft.note(&how.at, &key, "is now required");
                }
            }
            _ => draft.note(&how.at, &key, "left out, because that service is not started"),
        }
    }
    Ok(())
}

fn convert_task(draft: &mut Draft) {
    let node = draft.node;
    match draft.member.replicas {
        0 => draft.hold_back(&node.at),
        1 => {}
        _ => draft.note(&node.at, "", "runs once, because a task has no replicas"),
    }
    if let Some(restart) = node.take("restart").filter(|it| it.flag() != Ok(false)) {
        draft.note(
            &restart.at,
            "restart",
            "left out; the next `trueup apply` retries a failed task",
        );
    }
}

fn convert_lifecycle(draft: &mut Draft, is_attached: bool) -> Result<(), String> {
    let (node, member) = (draft.node, draft.member);
    health::convert(draft)?;
    if member.replicas != 1 {
        draft.set("instances", member.replicas, &node.at);
    }
    if let Some(signal) = node.take("stop_signal") {
        let name = signal.str()?.to_uppercase();
        draft.set_text("stop_signal", name.trim_start_matches("SIG"), &signal.at);
    }
    if let Some(period) = node.take("stop_grace_period") {
        draft.set("stop_timeout", units::written(units::duration(period)?), &period.at);
    }
    if let Some(restart) = node.take("restart")
        && !["always", "unless-stopped"].contains(&restart.str()?)
    {
        draft.note(&restart.at, "restart", "trueup restarts a service after any exit");
    }
    // Compose never ran two copies of a lone worker or scheduler, and it may rely on that. Nor can
    // two share the ports of the machine's own network.
    let is_scheduler = ["beat", "cron", "scheduler"].iter().any(|it| member.name.ends_with(it));
    let serves = ["ports", "expose"].iter().any(|key| node.get(key).is_some())
        || (!is_scheduler && !health::http_ports(node, member.name).is_empty());
    if member.replicas <= 1 && !(serves && is_attached) {
        draft.set("rollout.stop_first", true, &node.at);
    }
    Ok(())
}
