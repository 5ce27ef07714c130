//! Converts how a container is attached to the network, and the names by which others find it.

use super::{draft::Draft, node::Node};

const HOST_NAME: &str = "host.docker.internal";

/// Returns whether the container is on the stack's network.
pub fn convert(draft: &mut Draft) -> Result<bool, String> {
    let node = draft.node;
    let mut is_attached = true;
    if let Some(mode) = node.take("network_mode") {
        match mode.str()? {
            own @ ("host" | "none") => {
                draft.set("container.network", own, &mode.at);
                is_attached = false;
            }
            // The other container is often a VPN, and traffic must not go around it unnoticed.
            shared if shared.contains(':') => {
                let why = "left out, so this is not started; trueup cannot share another container's network";
                draft.note(&mode.at, "network_mode", why);
                draft.hold_back(&mode.at);
            }
            _ => draft.note(
                &mode.at,
                "network_mode",
                "left out; the container joins the stack's network",
            ),
        }
    }
    if let Some(hostname) = node.take("hostname") {
        draft.set_text("container.hostname", hostname.str()?, &hostname.at);
    }
    note_extra_hosts(draft)?;
    let networks = node.take_entries("networks")?;
    if is_attached && !draft.member.is_task() {
        convert_aliases(draft, &networks)?;
    }
    for (name, network) in networks {
        draft.note_untaken(network, &format!("networks.{name}"));
    }
    Ok(is_attached)
}

fn note_extra_hosts(draft: &mut Draft) -> Result<(), String> {
    let Some(hosts) = draft.node.take("extra_hosts") else { return Ok(()) };
    let all = if hosts.is_map() {
        hosts.entries()?
    } else {
        hosts.items()?.iter().map(|it| Ok((it.str()?, it))).collect::<Result<_, String>>()?
    };
    for (text, node) in all {
        if text.split([':', '=']).next() != Some(HOST_NAME) {
            draft.note(&node.at, "extra_hosts", format!("left out; trueup adds only {HOST_NAME}"));
        }
    }
    Ok(())
}

fn convert_aliases(draft: &mut Draft, networks: &[(&str, &Node)]) -> Result<(), String> {
    let (node, member) = (draft.node, draft.member);
    let mut stated: Vec<_> =
        node.take("container_name").into_iter().chain(node.take("hostname")).collect();
    for (_, network) in networks {
        stated.extend(network.take_items("aliases")?);
    }
    let mut names = vec![(member.name, &node.at)];
    for alias in stated {
        names.push((alias.str()?, &alias.at));
    }
    names.extend(draft.project.linked_as(member.name));
    for (name, at) in names.into_iter().filter(|(name, _)| *name != member.address.name()) {
        if name != member.name && draft.project.member(name).is_some() {
            draft.note(at, "", format!("cannot also be found as {name}, which is another service"));
        } else {
            draft.push("aliases", name, at)?;
        }
    }
    Ok(())
}
