//! The built-in balancer: an HTTP/1.1 reverse proxy that runs as its own process.
//!
//! It does not use the store. The agent configures its pools over a control socket, and it keeps
//! serving them whether or not an agent is running.
//!
//! It parses heads with httparse and relays messages itself, because hyper's server cannot forward
//! a 1xx reply or an undeclared trailer, and rejects targets that browsers and other proxies
//! accept.

mod access_log;
mod attempt;
mod body;
mod capacity;
mod client;
mod control;
mod exchange;
mod headers;
mod idle;
mod meter;
mod path;
mod pools;
mod reply;
mod request;
mod stream;
#[cfg(test)]
mod tests;

use std::{io, net::SocketAddr, path::Path, sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{access_log::AccessLog, capacity::Capacity, idle::Idle, pools::Pools};
use crate::{
    drivers::balancer::builtin::GRACE,
    os::{self, current_process},
};

struct Proxy {
    pools: Pools,
    capacity: Capacity,
    idle: Idle,
    access_log: AccessLog,
    stop: CancellationToken,
}

/// Serves until `stop` is cancelled, then gives in-flight requests a short time to finish.
pub async fn run(listen: SocketAddr, control: &Path, stop: &CancellationToken) -> io::Result<()> {
    current_process::raise_file_limit();
    let socket = os::port::socket_for(listen)?;
    // Accepted connections inherit keepalive, which detects a client that vanishes during a stream
    // or WebSocket.
    socket.set_keepalive(true)?;
    let listener = socket.listen(4096)?;
    let capacity = Capacity::new(current_process::file_limit());
    let proxy = Arc::new(Proxy {
        pools: Pools::default(),
        capacity,
        idle: Idle::default(),
        access_log: AccessLog::default(),
        stop: stop.clone(),
    });
    // Bind the control socket second, so that once it accepts connections the port does too.
    tokio::spawn(control::serve(os::socket::listen(control)?, proxy.clone()));
    let open = TaskTracker::new();
    let accept = async {
        let mut is_failing = false;
        loop {
            let (stream, from) = match listener.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        tracing::warn!("cannot accept a connection: {error}");
                    }
                    sleep(Duration::from_millis(50)).await;
                    continue;
                }
            };
            is_failing = false;
            let place = proxy.capacity.admit().await;
            proxy.idle.keep_at_most(proxy.capacity.free());
            let proxy = proxy.clone();
            open.spawn(async move {
                client::serve(&proxy, stream, from.ip()).await;
                drop(place);
            });
        }
    };
    stop.run_until_cancelled(async { tokio::join!(accept, proxy.idle.close_expired()) }).await;
    drop(listener);
    open.close();
    let _ = timeout(GRACE, open.wait()).await;
    os::files::remove_if_there(control).map(drop)
}
