//! Finds free TCP ports, listens on them, and finds the process that uses a port.

use std::{
    collections::BTreeSet,
    fs, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener},
    ops::Range,
    os::{
        fd::OwnedFd,
        linux::net::SocketAddrExt,
        unix::net::{self, UnixDatagram},
    },
};

use rustix::{
    net::{AddressFamily, SocketFlags, SocketType, sockopt},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

use super::process_scan;
use crate::model::text::root_cause;

/// The range for automatic ports. It is below the kernel's ephemeral range, where an outgoing
/// connection could take a port while its instance starts or restarts.
pub const AUTOMATIC: Range<u16> = 20000..32768;

/// Linux reserves the ports below this one for processes with a capability.
pub const FIRST_UNPRIVILEGED: u16 = 1024;
const BACKLOG: i32 = 4096;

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
    bind(address, false).map(drop)
}

/// Explains why nothing can listen on `address`, naming the process that uses it if this user may
/// see that.
pub fn refusal(address: SocketAddr, error: &io::Error) -> String {
    if error.kind() == io::ErrorKind::PermissionDenied && address.port() < FIRST_UNPRIVILEGED {
        return format!(
            "cannot listen on {address}: a port below {FIRST_UNPRIVILEGED} needs the capability CAP_NET_BIND_SERVICE, which the agent has if systemd runs it with the unit that `trueup unit` prints"
        );
    }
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

/// Reads the tables of the network that a process is in. `process` is a pid, or `self`.
fn sockets(process: &str) -> Vec<Row> {
    let row = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().collect();
        Some(Row {
            local: endpoint(fields.get(1)?)?,
            remote: endpoint(fields.get(2)?)?,
            state: u8::from_str_radix(fields.get(3)?, 16).ok()?,
            inode: fields.get(9)?.parse().ok()?,
        })
    };
    let tables =
        ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/{process}/net/{name}")));
    tables.iter().flatten().flat_map(|table| table.lines()).filter_map(row).collect()
}

/// Returns the `servers` that are at either end of an established connection on this machine.
pub fn connected(servers: &BTreeSet<SocketAddr>) -> BTreeSet<SocketAddr> {
    let open = sockets("self").into_iter().filter(|row| row.state == ESTABLISHED);
    open.flat_map(|row| [row.local, row.remote]).filter(|end| servers.contains(end)).collect()
}

/// Returns the addresses with a listener in the network of a process, as for [`sockets`].
pub fn listening(process: &str) -> BTreeSet<SocketAddr> {
    sockets(process).into_iter().filter(|row| row.state == LISTENING).map(|row| row.local).collect()
}

fn holder(port: u16) -> Option<(i32, String)> {
    let row =
        sockets("self").into_iter().find(|it| it.local.port() == port && it.state == LISTENING)?;
    let socket = format!("socket:[{}]", row.inode);
    let pid = process_scan::pids().find(|pid| {
        let mut open = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        open.any(|fd| fs::read_link(fd.path()).is_ok_and(|target| target.as_os_str() == &*socket))
    })?;
    Some((pid, fs::read_to_string(format!("/proc/{pid}/comm")).ok()?.trim_end().to_owned()))
}

fn bind(address: SocketAddr, shares_port: bool) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_socket_reuseport(&socket, shares_port)?;
    rustix::net::bind(&socket, &address)?;
    Ok(socket)
}

/// Returns a non-blocking socket that listens on `address`.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    listen_beside(address, &[])
}

fn listen_beside(address: SocketAddr, rivals: &[&TcpListener]) -> io::Result<TcpListener> {
    rivals.iter().try_for_each(|rival| sockopt::set_socket_reuseport(rival, true))?;
    let socket = bind(address, !rivals.is_empty())?;
    // Accepted connections inherit keepalive, which detects a client that vanishes during a stream
    // or WebSocket.
    sockopt::set_socket_keepalive(&socket, true)?;
    rustix::net::listen(&socket, BACKLOG)?;
    sockopt::set_socket_reuseport(&socket, false)?;
    Ok(socket.into())
}

/// Returns the sockets to accept on for `address`, given the `earlier` ones that are about to be
/// closed. One that has the same port is no obstacle. If `address` includes its address, it is among
/// the result: the kernel goes on preferring it, so closing it would reset connections.
pub fn listen_after(address: SocketAddr, earlier: &[&TcpListener]) -> io::Result<Vec<TcpListener>> {
    let earlier = earlier.iter().filter_map(|&it| Some((it.local_addr().ok()?, it)));
    let (addresses, rivals): (Vec<_>, Vec<_>) =
        earlier.filter(|(at, _)| at.port() == address.port()).unzip();
    let own = match addresses.iter().position(|&at| at == address) {
        Some(same) => rivals[same].try_clone()?,
        None => listen_beside(address, &rivals)?,
    };
    let is_dual = sockopt::ipv6_v6only(&own) == Ok(false);
    let is_kept = |at: SocketAddr| at != address && includes(address.ip(), is_dual, at.ip());
    let kept = addresses.into_iter().zip(rivals).filter(|&(at, _)| is_kept(at));
    kept.map(|(_, it)| it.try_clone()).chain([Ok(own)]).collect()
}

/// Returns whether a socket on `ip` accepts all that one on `other` does. An IPv6 socket `is_dual` if
/// it accepts IPv4 too.
fn includes(ip: IpAddr, is_dual: bool, other: IpAddr) -> bool {
    let (ip, other) = (ip.to_canonical(), other.to_canonical());
    ip == other
        || ip.is_unspecified() && (ip.is_ipv4() == other.is_ipv4() || ip.is_ipv6() && is_dual)
}

fn open_process(pid: i32) -> io::Result<OwnedFd> {
    Ok(pidfd_open(Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?)
}

/// Returns whether [`listeners_of`] is allowed, for which this process must be able to trace the other.
pub fn may_copy_from(pid: i32) -> bool {
    open_process(pid).is_ok_and(|it| pidfd_getfd(it, 0, PidfdGetfdFlags::empty()).is_ok())
}

/// Copies another process's listening TCP sockets.
pub fn listeners_of(pid: i32) -> io::Result<Vec<TcpListener>> {
    let process = open_process(pid)?;
    let listening = sockets("self").into_iter().filter(|row| row.state == LISTENING);
    let names: BTreeSet<_> = listening.map(|row| format!("socket:[{}]", row.inode)).collect();
    let open = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten();
    open.filter(|fd| {
        fs::read_link(fd.path()).is_ok_and(|it| names.contains(&*it.to_string_lossy()))
    })
    .filter_map(|fd| fd.file_name().to_str()?.parse().ok())
    .map(|fd| Ok(pidfd_getfd(&process, fd, PidfdGetfdFlags::empty())?.into()))
    .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_includes_itself_and_a_wildcard_includes_its_family() {
        for (ip, is_dual, other, expected) in [
            ("::ffff:127.0.0.1", true, "127.0.0.1", true),
            ("127.0.0.2", false, "127.0.0.1", false),
            ("127.0.0.1", false, "0.0.0.0", false),
            ("0.0.0.0", false, "127.0.0.1", true),
            ("0.0.0.0", false, "::", false),
            ("::", false, "::1", true),
            ("::", true, "0.0.0.0", true),
            ("::", false, "0.0.0.0", false),
        ] {
            let found = includes(ip.parse().unwrap(), is_dual, other.parse().unwrap());
            assert_eq!(found, expected, "{ip} and {other}");
        }
    }
}
