//! The built-in balancer on its own, controlled directly by a test.

use std::{
    io::Write,
    net::{Shutdown, TcpListener},
    os::unix::net::{UnixDatagram, UnixStream},
};

use serde_json::{Value, json};

use super::{
    Project,
    http::{self, Connection},
    tls::{Authority, Client},
    wait_for,
};

pub struct Proxy {
    pub port: u16,
    project: Project,
    _reserved: UnixDatagram,
}

impl Proxy {
    fn start() -> Self {
        let (project, (port, reserved)) = (Project::new(""), http::fixed_ports());
        let ports = format!("--listen 127.0.0.1:{port} --tls-listen 127.0.0.1:{}", port + 1);
        project.start(&format!("proxy {ports} --control ../../control"));
        Self { port, project, _reserved: reserved }
    }

    pub fn before(members: &[u16]) -> Self {
        let proxy = Self::start();
        proxy.change(members, &[]);
        proxy
    }

    /// Starts a balancer with one route, which has these fields besides its path.
    pub fn with(mut rule: Value, members: &[u16]) -> Self {
        let proxy = Self::start();
        rule["path"] = rule.get("path").cloned().unwrap_or("/".into());
        proxy.change_with(&rule, members, &[]);
        proxy
    }

    /// Like [`Self::with`], with a certificate for the host `test`.
    pub fn secure(mut rule: Value, members: &[u16]) -> (Self, Client) {
        let (proxy, authority) = (Self::start(), Authority::new());
        authority.issue(&proxy.project, "test", &["test"], 80);
        (rule["path"], rule["tls"]) =
            ("/".into(), json!({ "cert": "test.pem", "key": "test.key" }));
        proxy.change_with(&rule, members, &[]);
        let client = Client::new(proxy.port + 1, &authority.pem());
        (proxy, client)
    }

    /// Returns the pool's members that are draining.
    pub fn change(&self, add: &[u16], drain: &[u16]) -> Value {
        self.change_with(&json!({ "path": "/" }), add, drain)
    }

    pub fn change_with(&self, rule: &Value, add: &[u16], drain: &[u16]) -> Value {
        let [add, drain] = [add, drain]
            .map(|ports| ports.iter().map(|port| format!("127.0.0.1:{port}")).collect::<Vec<_>>());
        let order = json!({ "order": "change", "pool": "p", "change": { "rule": rule, "add": add, "drain": drain } });
        self.order(&order)["draining"].clone()
    }

    /// Sends a request to the control socket, and returns the reply.
    pub fn order(&self, order: &Value) -> Value {
        let mut control = wait_for("the proxy is up", || {
            UnixStream::connect(self.project.outer().join("control")).ok()
        });
        control
            .write_all(order.to_string().as_bytes())
            .and_then(|()| control.shutdown(Shutdown::Write))
            .unwrap();
        serde_json::from_reader(control).unwrap()
    }
}

pub fn accept(listener: &TcpListener) -> Connection {
    listener.set_nonblocking(true).unwrap();
    Connection::over(wait_for("the proxy connects", || listener.accept().ok()).0).unwrap()
}
