//! Turns published ports into routes, so that a service can scale and roll.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::{
    draft::Draft,
    health,
    node::Line,
    ports::{self, Port},
};
use crate::{
    kinds::{balancer, route},
    manifest::convert::Conversion,
    model::{Address, fields},
};

/// Ports inside a container that nearly always speak plain HTTP.
const HTTP_PORTS: [u16; 12] =
    [80, 2368, 3000, 4000, 4200, 5000, 5173, 5601, 8000, 8080, 8081, 8888];

/// Ports of debuggers and of FTP's data connections, which are rarely a service's main one.
const SIDE_PORTS: [u16; 6] = [20, 2345, 5005, 5678, 9003, 9229];

pub struct Route {
    service: String,
    listen: SocketAddr,
    is_http: bool,
    at: Line,
}

/// Sets the service's ports, and returns the routes that it needs.
pub fn convert(draft: &mut Draft) -> Result<Vec<Route>, String> {
    let member = draft.member;
    let ports = match ports::read(draft.node.take_items("ports")?) {
        Err(why) if !member.is_active => {
            draft.note(&draft.node.at, "ports", format!("left out: {why}"));
            Vec::new()
        }
        ports => ports?,
    };
    let checked = health::http_ports(draft.node, member.name);
    let is_http = |port: &Port| match port.app_protocol {
        Some(stated) => stated.eq_ignore_ascii_case("http"),
        None => checked.contains(&port.target) || HTTP_PORTS.contains(&port.target),
    };
    // A balancer listens even while its service is stopped, which could take another's port.
    let routable = ports.iter().filter(|port| port.protocol == "tcp" && member.is_active);
    let stated = draft.node.get("environment").and_then(|it| it.get_str("PORT")?.parse().ok());
    let test = draft.node.get("healthcheck").and_then(|it| it.get("test")?.items().ok());
    let test = test.into_iter().flatten().filter_map(|it| Some(&*it.text().ok()?.value));
    let tested: Vec<u16> =
        test.flat_map(|it| it.split([' ', ':', '/'])).filter_map(|it| it.parse().ok()).collect();
    let main = routable.clone().min_by_key(|port| {
        let (target, is_unbound) = (port.target, port.published == 0);
        (
            is_unbound,
            stated != Some(target),
            !is_http(port),
            !tested.contains(&target),
            SIDE_PORTS.contains(&target),
        )
    });
    if let Some(main) = main {
        if stated != Some(main.target) && routable.clone().any(|it| it.target != main.target) {
            let why = format!(
                "{} is taken for its main port, so it is passed in PORT and has to be listening",
                main.target
            );
            draft.note(main.at, "ports", why);
        }
        draft.set("port", "auto", main.at);
        draft.set("container_port", main.target, main.at);
    }
    let mut routes = Vec::new();
    for port in &ports {
        draft.project.interpolator.budget.spend(256, port.at)?;
        let main = main.filter(|main| port.protocol == "tcp" && port.target == main.target);
        let left_out = match main {
            Some(main) if port.published == 0 && !is_http(main) => Some(
                "has no route, because it names no port on the machine; `trueup status` shows the one in use",
            ),
            Some(main) => {
                let (service, listen) = (member.address.name().to_owned(), port.listen());
                routes.push(Route { service, listen, is_http: is_http(main), at: port.at.clone() });
                if port.published < 1024 && port.published > 0 {
                    let why = "the balancer needs root, or the unit from `trueup unit`, to listen below port 1024";
                    draft.note(port.at, "ports", why);
                }
                None
            }
            None if port.published == 0 => {
                Some("left out; give it a port on the machine in `publish`")
            }
            None if !member.is_active && draft.project.published.contains(&port.published) => {
                Some("left out, because a service that is started has this port")
            }
            None if port.protocol == "sctp" => Some("left out; trueup publishes only TCP and UDP"),
            None if member.replicas > 1 => {
                Some("left out; only one port can be shared between instances")
            }
            None => publish(draft, port).map(|()| None)?,
        };
        if let Some(why) = left_out {
            draft.note(port.at, "ports", why);
            continue;
        }
        if port.is_picked {
            draft.note(port.at, "ports", "only the first port of the range is used");
        }
        if port.ip.is_none() {
            let how = if main.is_some() {
                "write 0.0.0.0 in its `listen`"
            } else {
                "put 0.0.0.0: before it in `publish`"
            };
            draft.note(
                port.at,
                "ports",
                format!("listens only on 127.0.0.1; to open it to other machines, {how}"),
            );
        }
    }
    Ok(routes)
}

fn publish(draft: &mut Draft, port: &Port) -> Result<(), String> {
    let outer =
        if port.ip.is_some() { port.listen().to_string() } else { port.published.to_string() };
    let protocol = if port.protocol == "udp" { "/udp" } else { "" };
    draft.push("publish", &format!("{outer}:{}{protocol}", port.target), port.at)?;
    if draft.member.is_active {
        let why = "published directly, so the service cannot scale, and stops before its successor starts";
        draft.note(port.at, "ports", why);
    }
    Ok(())
}

impl Route {
    pub fn is_http(&self) -> bool {
        self.is_http
    }
}

/// Adds the routes and their balancers. Each HTTP port needs a balancer of its own, and the TCP
/// routes share one of those.
pub fn add_all(routes: &[Route], converted: &mut Conversion) -> Result<(), String> {
    let mut add = |kind, name: &str, spec: Value, at: &Line| {
        let address =
            Address::unused(kind, name, &mut converted.taken).map_err(|why| at.error(why))?;
        converted.lines.insert(address.to_string(), at.to_string());
        converted.tables.push((address.clone(), fields::of(&spec)));
        Ok::<_, String>(address.name().to_owned())
    };
    let (http, tcp): (Vec<_>, Vec<_>) = routes.iter().partition(|route| route.is_http);
    let mut shared = None;
    for Route { service, listen, is_http, at } in http.into_iter().chain(tcp) {
        let port = if listen.port() == 0 { "auto".to_owned() } else { listen.port().to_string() };
        let builtin = |listen: &str| json!({ "kind": "builtin", "listen": listen });
        let balancer = match &shared {
            _ if *is_http => {
                add(balancer::KIND, &format!("port-{port}"), builtin(&listen.to_string()), at)?
            }
            Some(name) => String::clone(name),
            None => add(balancer::KIND, "ports", builtin("127.0.0.1:0"), at)?,
        };
        let mut spec = json!({ "service": service, "balancers": [balancer] });
        if !is_http {
            spec["protocol"] = "tcp".into();
            spec["listen"] = listen.to_string().into();
        }
        add(route::KIND, &format!("{service}-{port}"), spec, at)?;
        shared.get_or_insert(balancer);
    }
    Ok(())
}
