//! Finding free TCP ports.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{self, UnixDatagram},
    },
};

use tokio::net::TcpSocket;

use super::census;
use crate::model::text::root_cause;

/// Below the kernel's range for outgoing connections, any of which could take a port from there
/// while its instance starts or restarts.
const AUTOMATIC: Range<u16> = 20000..32768;

/// Keeps every other trueup on this machine from choosing the port, for as long as it is held.
/// It is a name in the abstract socket namespace, and accepts nothing from the network.
#[derive(Debug)]
pub struct Reservation {
    pub port: u16,
    _name: UnixDatagram,
}

pub fn reserve(port: u16) -> io::Result<Reservation> {
    let name = net::SocketAddr::from_abstract_name(format!("trueup-port-{port}"))?;
    Ok(Reservation { port, _name: UnixDatagram::bind_addr(&name)? })
}

pub fn reserve_free(ip: IpAddr) -> io::Result<Reservation> {
    let first = fastrand::u16(AUTOMATIC);
    for port in (first..AUTOMATIC.end).chain(AUTOMATIC.start..first) {
        match reserve(port).and_then(|held| check((ip, port).into()).map(|()| held)) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {}
            found => return found,
        }
    }
    Err(io::Error::other("no port is free"))
}

/// Whether a server could listen there. It binds without listening, which gets in nobody's way.
pub fn check(address: SocketAddr) -> io::Result<()> {
    socket_for(address).map(drop)
}

/// Why nothing can listen on `address`, with whoever is in the way, as far as this user may know.
pub fn refusal(address: SocketAddr, error: &io::Error) -> String {
    let holder =
        (error.kind() == io::ErrorKind::AddrInUse).then(|| holder(address.port())).flatten();
    let by = holder.map(|(pid, name)| format!(", by {name} (pid {pid})")).unwrap_or_default();
    format!("cannot listen on {address}: {}{by}", root_cause(error))
}

fn holder(port: u16) -> Option<(i32, String)> {
    const LISTENING: &str = "0A";
    let local = format!(":{port:04X}");
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    let socket = tables.iter().flatten().flat_map(|table| table.lines()).find_map(|line| {
        let fields: Vec<_> = line.split_whitespace().collect();
        let is_it = fields.get(1)?.ends_with(&local) && *fields.get(3)? == LISTENING;
        is_it.then_some(format!("socket:[{}]", fields.get(9)?))
    })?;
    let pid = census::pids().find(|pid| {
        let mut open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        open.any(|fd| fs::read_link(fd.path()).is_ok_and(|target| target.as_os_str() == &*socket))
    })?;
    Some((pid, fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim_end().to_owned()))
}

pub fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}
