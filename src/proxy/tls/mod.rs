//! TLS towards clients.

mod certificate;
mod certificates;

use std::{io, sync::Arc, time::Duration};

use rustls::{
    ServerConfig,
    crypto::aws_lc_rs::{self, Ticketer},
    server::Acceptor,
    version::{TLS12, TLS13},
};
use tokio::{net::TcpStream, time::timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_util::either::Either;

pub use self::{certificate::Pem, certificates::Certificates};
use super::{HEAD_WITHIN, Proxy, stream::Stream};

/// How long a handshake waits for the first certificate of a name under a wildcard.
const ISSUED_WITHIN: Duration = Duration::from_secs(30);

pub fn config(certificates: Arc<Certificates>) -> io::Result<Arc<ServerConfig>> {
    let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
    let builder = builder.with_protocol_versions(&[&TLS13, &TLS12]).map_err(io::Error::other)?;
    let mut config = builder.with_no_client_auth().with_cert_resolver(certificates);
    config.alpn_protocols = ["h2", "http/1.1", "http/1.0"].map(Vec::from).into();
    config.ticketer = Ticketer::new().map_err(io::Error::other)?;
    Ok(config.into())
}

/// Returns `None` if the handshake fails or takes too long.
pub async fn accept(proxy: &Proxy, config: Arc<ServerConfig>, client: TcpStream) -> Option<Stream> {
    let handshake = async {
        let hello = LazyConfigAcceptor::new(Acceptor::default(), client);
        let start = timeout(HEAD_WITHIN, hello).await.ok()?.ok()?;
        if let Some(name) = start.client_hello().server_name().map(str::to_owned) {
            let _ = timeout(ISSUED_WITHIN, proxy.certificates.demand(&name)).await;
        }
        timeout(HEAD_WITHIN, start.into_stream(config)).await.ok()?.ok()
    };
    let stream = proxy.capacity.unless_evicted(handshake).await??;
    Some(Stream::new(Either::Right(stream.into())))
}
