//! Finding free TCP ports.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    ops::Range,
    os::{
        linux::net::SocketAddrExt,
        unix::net::{self, UnixDatagram},
    },
};

use tokio::net::TcpSocket;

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

pub fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    Ok(socket)
}
