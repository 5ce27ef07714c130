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
    wait_for,
};

pub struct Proxy {
    pub port: u16,
    project: Project,
    _reserved: UnixDatagram,
}

impl Proxy {
    pub fn before(members: &[u16]) -> Self {
        let (project, (port, reserved)) = (Project::new(""), http::fixed_ports());
        project.start(&format!("proxy --listen 127.0.0.1:{port} --control ../../control"));
        let proxy = Self { port, project, _reserved: reserved };
        proxy.change(members, &[]);
        proxy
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
