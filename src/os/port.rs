//! Finds free TCP ports, and the process that uses a port.

use std::{
    collections::BTreeSet,
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{self, UnixDatagram},
    },
};

use tokio::net::TcpSocket;

use super::process_scan;
use crate::model::text::root_cause;

/// The range for automatic ports. It is below the kernel's ephemeral range, where an outgoing
/// connection could take a port while its instance starts or restarts.
pub const AUTOMATIC: Range<u16> = 20000..32768;

/// Prevents every other trueup on this machine from choosing the port, for as long as it is held.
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

/// Checks that a server could listen on `address`. Binds without listening, so it does not disturb
/// other processes.
pub fn check(address: SocketAddr) -> io::Result<()> {
    socket_for(address).map(drop)
}

/// Explains why nothing can listen on `address`, naming the process that uses it if this user may
/// see that.
pub fn refusal(address: SocketAddr, error: &io::Error) -> String {
    let holder =
        (error.kind() == io::ErrorKind::AddrInUse).then(|| holder(address.port())).flatten();
    let by = holder.map(|(pid, name)| format!(", by {name} (pid {pid})")).unwrap_or_default();
    format!("cannot listen on {address}: {}{by}", root_cause(error))
}

/// One row of the kernel's tables of TCP sockets.
struct Row {
    local: SocketAddr,
    remote: SocketAddr,
    state: u8,
    inode: u64,
}

const ESTABLISHED: u8 = 1;
const LISTENING: u8 = 10;

/// Parses an endpoint from those tables, where an address is written as 32-bit words in native byte
/// order.
fn endpoint(text: &str) -> Option<SocketAddr> {
    let (ip, port) = text.split_once(':')?;
    let word = |at: usize| Some(u32::from_str_radix(ip.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    let bytes = (0..ip.len()).step_by(8).map(word).collect::<Option<Vec<_>>>()?.concat();
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => Ipv4Addr::from(bytes).into(),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(ip, u16::from_str_radix(port, 16).ok()?))
}

fn sockets() -> Vec<Row> {
    let row = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        Some(Row {
            local: endpoint(fields.get(1)?)?,
            remote: endpoint(fields.get(2)?)?,
            state: u8::from_str_radix(fields.get(3)?, 16).ok()?,
            inode: fields.get(9)?.parse().ok()?,
        })
    };
    let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
    tables.iter().flatten().flat_map(|table| table.lines()).filter_map(row).collect()
}

/// Returns the `servers` that are at either end of an established connection on this machine.
pub fn connected(servers: &BTreeSet<SocketAddr>) -> BTreeSet<SocketAddr> {
    let open = sockets().into_iter().filter(|row| row.state == ESTABLISHED);
    open.flat_map(|row| [row.local, row.remote]).filter(|end| servers.contains(end)).collect()
}

fn holder(port: u16) -> Option<(i32, String)> {
    let row = sockets().into_iter().find(|it| it.local.port() == port && it.state == LISTENING)?;
    let socket = format!("socket:[{}]", row.inode);
    let pid = process_scan::pids().find(|pid| {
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
