//! The built-in balancer: an HTTP/1.1 reverse proxy in a process of its own.
//!
//! It knows nothing of the store. The agent tells it its pools over a control socket, and it goes
//! on serving them whether or not an agent is there.

mod control;
mod forward;
mod member;
mod pools;
mod waiting;

use std::{convert::Infallible, io, net::SocketAddr, path::Path, sync::Arc, time::Duration};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::pools::Pools;
use crate::{os, providers::balancer::builtin::GRACE};

/// For which a client may be silent between requests, or take over a request's head.
const CLIENT_IDLE: Duration = Duration::from_secs(75);

/// Serves until `stop`, and then for a little while the requests that it already has.
pub async fn run(listen: SocketAddr, control: &Path, stop: &CancellationToken) -> io::Result<()> {
    os::myself::raise_file_limit();
    let listener = os::port::socket_for(listen)?.listen(4096)?;
    let pools = Arc::new(Pools::default());
    // Bound second, so a control socket that accepts means that the port does too.
    tokio::spawn(control::serve(os::socket::listen(control)?, pools.clone()));
    let open = TaskTracker::new();
    while let Some(accepted) = stop.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, client)) => {
                open.spawn(serve(stream, client, pools.clone(), stop.child_token()));
            }
            Err(error) => {
                tracing::warn!("cannot accept: {error}");
                sleep(Duration::from_millis(50)).await;
            }
        }
    }
    drop(listener);
    open.close();
    let _ = timeout(GRACE, open.wait()).await;
    os::files::remove_if_there(control).map(drop)
}

async fn serve(stream: TcpStream, client: SocketAddr, pools: Arc<Pools>, stop: CancellationToken) {
    let _ = stream.set_nodelay(true);
    let handle = service_fn(|request| {
        let pools = pools.clone();
        async move { Ok::<_, Infallible>(forward::forward(&pools, client.ip(), request).await) }
    });
    let connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(CLIENT_IDLE)
        .serve_connection(TokioIo::new(stream), handle)
        .with_upgrades();
    let mut connection = std::pin::pin!(connection);
    if stop.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}
