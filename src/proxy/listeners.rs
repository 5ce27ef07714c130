//! The balancer's listening sockets, and the tasks that accept their connections.

use std::{
    collections::BTreeMap,
    io,
    net::{self, SocketAddr, TcpListener},
    sync::Arc,
    time::Duration,
};

use rustls::ServerConfig;
use tokio::{net::TcpStream, time::sleep};
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{Proxy, clients, request::Peer, stream::Stream, tls, tunnel};
use crate::os::port;

/// The most connections that are still accepted from a socket that is being closed.
const MAX_QUEUED: usize = 4096;

#[derive(Clone)]
pub enum Role {
    Http,
    Https(Arc<ServerConfig>),
    Tcp,
}

struct Listener {
    /// Copies of those that the tasks accept on.
    sockets: Vec<TcpListener>,
    is_for_route: bool,
    _stops_accepting: DropGuard,
}

#[derive(Default)]
pub struct Listeners {
    open: BTreeMap<SocketAddr, Listener>,
    /// Why a TCP route's address is not listened on.
    pub refusals: BTreeMap<SocketAddr, String>,
}

impl Listeners {
    pub fn sockets(&self) -> impl Iterator<Item = &TcpListener> {
        self.open.values().flat_map(|listener| &listener.sockets)
    }

    pub fn accept_on(
        &mut self,
        proxy: &Arc<Proxy>,
        address: SocketAddr,
        sockets: Vec<TcpListener>,
        role: &Role,
    ) -> io::Result<()> {
        let closed = CancellationToken::new();
        let (is_for_route, stops) = (matches!(role, Role::Tcp), closed.clone().drop_guard());
        for socket in &sockets {
            let own = tokio::net::TcpListener::from_std(socket.try_clone()?)?;
            proxy.open.spawn(accept(proxy.clone(), (own, address), role.clone(), closed.clone()));
        }
        self.open.insert(address, Listener { sockets, is_for_route, _stops_accepting: stops });
        Ok(())
    }

    /// Listens for the TCP routes, whose sockets may be among the `inherited`. A route that moves
    /// keeps its old port until it has the new one.
    pub fn follow_routes(&mut self, proxy: &Arc<Proxy>, inherited: &[TcpListener]) {
        let wanted = proxy.pools.ports();
        let earlier = std::mem::take(&mut self.refusals);
        for &address in &wanted {
            if self.open.get(&address).is_some_and(|it| it.is_for_route) {
                continue;
            }
            let leaving =
                self.open.iter().filter(|(at, it)| it.is_for_route && !wanted.contains(at));
            let leaving: Vec<_> =
                leaving.flat_map(|(_, it)| &it.sockets).chain(inherited).collect();
            let opened = port::listen_after(address, &leaving);
            if let Err(error) = opened.and_then(|it| self.accept_on(proxy, address, it, &Role::Tcp))
            {
                let why = earlier
                    .get(&address)
                    .cloned()
                    .unwrap_or_else(|| port::refusal(address, &error));
                self.refusals.insert(address, why);
            }
        }
        let kept = &wanted | &proxy.pools.ports_left_for(|new| self.refusals.contains_key(new));
        self.open.retain(|address, it| !it.is_for_route || kept.contains(address));
    }
}

async fn accept(
    proxy: Arc<Proxy>,
    (socket, address): (tokio::net::TcpListener, SocketAddr),
    role: Role,
    closed: CancellationToken,
) {
    let start = async |accepted| {
        let held = (proxy.capacity.admit().await, proxy.open.token());
        proxy.idle.keep_at_most(proxy.capacity.free());
        let (own, role) = (proxy.clone(), role.clone());
        proxy.workers.spawn(async move {
            let _ = serve(&own, accepted, address, role).await;
            drop(held);
        });
    };
    let mut is_failing = false;
    while let Some(accepted) = closed.run_until_cancelled(socket.accept()).await {
        match accepted.and_then(|(client, from)| Ok((client.into_std()?, from))) {
            Ok(accepted) => {
                is_failing = false;
                start(accepted).await;
            }
            Err(error) => {
                if !std::mem::replace(&mut is_failing, true) {
                    tracing::warn!("cannot accept a connection: {error}");
                }
                sleep(Duration::from_millis(50)).await;
            }
        }
    }
    // Closing the socket would reset the connections that wait in its queue.
    let queued = socket
        .into_std()
        .map(|it| std::iter::from_fn(|| it.accept().ok()).take(MAX_QUEUED).collect::<Vec<_>>());
    for accepted in queued.unwrap_or_default() {
        start(accepted).await;
    }
}

async fn serve(
    proxy: &Proxy,
    (client, from): (net::TcpStream, SocketAddr),
    listen: SocketAddr,
    role: Role,
) -> io::Result<()> {
    client.set_nonblocking(true)?;
    client.set_nodelay(true)?;
    let client = TcpStream::from_std(client)?;
    let peer = Peer { ip: from.ip().to_canonical(), uses_tls: matches!(role, Role::Https(_)) };
    let stream = match role {
        Role::Http => Some(Stream::plain(client)),
        Role::Https(config) => Box::pin(tls::accept(proxy, config, client)).await,
        Role::Tcp => {
            Box::pin(tunnel::serve_tcp(proxy, client, listen)).await;
            None
        }
    };
    if let Some(stream) = stream {
        clients::http1::serve(proxy, stream, peer).await;
    }
    Ok(())
}
