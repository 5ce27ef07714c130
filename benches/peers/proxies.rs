//! Starts other proxies in front of a project's instances. Like the built-in balancer, each reuses
//! its connections to them, adds `X-Forwarded-For`, and serves the project's `localhost.pem`.

use std::process::Command;

use serde_json::json;

use crate::harness::{Project, http, servers, wait_until};

pub const HAPROXY_DEFAULTS: &str =
    "defaults\n mode http\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n";

#[derive(Clone, Copy)]
pub struct Ports {
    pub plain: u16,
    pub tls: u16,
}

/// Starts a proxy, and returns its pid.
type Start = fn(&Project, Ports) -> i32;

pub const ALL: [(&str, Start); 3] = [("HAProxy", haproxy), ("Caddy", caddy), ("Traefik", traefik)];

fn members(project: &Project) -> impl Iterator<Item = String> {
    project.instances("port").into_iter().map(|port| format!("127.0.0.1:{port}"))
}

fn launch(project: &Project, name: &str, arguments: &[&str], ports: Ports) -> i32 {
    let mut command = Command::new(servers::program(name));
    command.args(arguments).env("HOME", &project.root).env_remove("XDG_DATA_HOME");
    let pid = servers::launch(project, &mut command, ports.tls);
    wait_until("it serves", || http::get(ports.plain, "/").is_ok_and(|it| it.status() == 200));
    pid
}

fn haproxy(project: &Project, ports @ Ports { plain, tls }: Ports) -> i32 {
    let servers: Vec<_> =
        members(project).enumerate().map(|(at, it)| format!(" server s{at} {it}\n")).collect();
    let config = format!(
        "global\n maxconn 1000\n{HAPROXY_DEFAULTS}listen edge\n bind 127.0.0.1:{plain}\n \
         bind 127.0.0.1:{tls} ssl crt both.pem\n balance roundrobin\n http-reuse always\n option forwardfor\n{}",
        servers.concat()
    );
    project.write(
        "both.pem",
        &["localhost.pem", "localhost.key"].map(|it| project.read(it).unwrap()).concat(),
    );
    project.write("edge.cfg", &config);
    launch(project, "haproxy", &["-db", "-f", "edge.cfg"], ports)
}

fn caddy(project: &Project, ports: Ports) -> i32 {
    let handler = json!({
        "handler": "reverse_proxy",
        "upstreams": members(project).map(|dial| json!({ "dial": dial })).collect::<Vec<_>>(),
        "load_balancing": { "selection_policy": { "policy": "round_robin" } },
        "transport": { "protocol": "http", "keep_alive": { "max_idle_conns_per_host": 256 } },
    });
    let server = |port: u16| {
        json!({
            "listen": [format!("127.0.0.1:{port}")], "protocols": ["h1", "h2"],
            "automatic_https": { "disable": true }, "routes": [{ "handle": [handler] }],
        })
    };
    let mut secure = server(ports.tls);
    secure["tls_connection_policies"] = json!([{}]);
    let files = json!([{ "certificate": "localhost.pem", "key": "localhost.key" }]);
    let config = json!({
        "admin": { "disabled": true, "config": { "persist": false } },
        "apps": {
            "http": { "servers": { "plain": server(ports.plain), "secure": secure } },
            "tls": { "certificates": { "load_files": files }, "disable_ocsp_stapling": true },
        },
    });
    project.write("caddy.json", &config.to_string());
    launch(project, "caddy-2.11", &["run", "--config", "caddy.json"], ports)
}

fn traefik(project: &Project, ports: Ports) -> i32 {
    let router = |entry: &str| json!({ "rule": "PathPrefix(`/`)", "service": "web", "entryPoints": [entry] });
    let mut secure = router("secure");
    secure["tls"] = json!({});
    let servers: Vec<_> =
        members(project).map(|it| json!({ "url": format!("http://{it}") })).collect();
    let dynamic = json!({
        "http": {
            "routers": { "plain": router("plain"), "secure": secure },
            "services": { "web": { "loadBalancer": { "servers": servers } } },
        },
        "tls": { "certificates": [{ "certFile": "localhost.pem", "keyFile": "localhost.key" }] },
    });
    let entry = |port: u16| json!({ "address": format!("127.0.0.1:{port}") });
    let config = json!({
        "global": { "checkNewVersion": false, "sendAnonymousUsage": false },
        "entryPoints": { "plain": entry(ports.plain), "secure": entry(ports.tls) },
        "providers": { "file": { "filename": "routes.yaml", "watch": false } },
    });
    project.write("routes.yaml", &dynamic.to_string());
    project.write("traefik.yaml", &config.to_string());
    launch(project, "traefik", &["--configFile", "traefik.yaml"], ports)
}
