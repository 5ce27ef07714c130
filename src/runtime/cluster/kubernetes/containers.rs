//! Finds the service's main container in a pod or pod template, and that container's port.

use serde_json::Value;

use crate::runtime::{
    cluster::{
        Assignment, items,
        main_program::{Choice, choose, is_sidecar, is_usual, repository},
    },
    spec::Port,
};

/// Annotations of a pod that name its main container.
pub const OWN: &str = "trueup/container";
pub const DEFAULT: &str = "kubectl.kubernetes.io/default-container";

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn number(port: &Value) -> Option<u16> {
    port["containerPort"].as_u64()?.try_into().ok()
}

pub fn main<'a>(pod: &'a Value, assignment: &Assignment) -> Option<Choice<&'a Value>> {
    let image = assignment.workload.as_ref().and_then(|it| it.get("image")?.as_str());
    choose(items(&pod["spec"]["containers"]), |it| {
        let (name, own_image) = (text(&it["name"]), repository(text(&it["image"])));
        let declared = || items(&it["ports"]).filter_map(number);
        [
            pod["metadata"]["annotations"][OWN] == name,
            image.is_some_and(|image| repository(image) == own_image),
            pod["metadata"]["annotations"][DEFAULT] == name,
            name == assignment.name,
            declared().any(|port| assignment.port == Some(Port::From(port))),
            !is_sidecar(name) && !is_sidecar(own_image),
            is_usual(name),
            own_image.ends_with(&assignment.name),
            items(&it["ports"]).any(|port| is_usual(text(&port["name"]))),
            declared().next().is_some(),
        ]
    })
}

/// Returns the port that a container serves on: its `PORT` variable, or else the most likely of its
/// declared ports.
pub fn port(container: &Value) -> Option<u16> {
    let variable = items(&container["env"]).find(|it| it["name"] == "PORT");
    variable.and_then(|it| text(&it["value"]).parse().ok()).or_else(|| {
        let by_tcp = items(&container["ports"]).filter(|it| it["protocol"] != "UDP");
        let rank = |it: &&Value| [is_usual(text(&it["name"])), !is_sidecar(text(&it["name"]))];
        number(choose(by_tcp, rank)?.best)
    })
}
