//! The client side of a built-in balancer's control socket. Each connection carries one JSON
//! request and one JSON reply.

use std::{io, path::Path};

use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{model::text::root_cause, os};

pub const NOT_RUNNING: &str = "not running";

/// Sends a request. Returns `None` if nothing listens on the socket.
pub async fn request<T: DeserializeOwned>(
    socket: &Path,
    request: &(impl Serialize + Sync),
) -> Result<Option<T>, String> {
    let exchange = async {
        let mut stream = os::socket::connect(socket).await?;
        stream.write_all(&serde_json::to_vec(request)?).await?;
        stream.shutdown().await?;
        let mut reply = Vec::new();
        stream.read_to_end(&mut reply).await?;
        io::Result::Ok(Some(serde_json::from_slice(&reply)?))
    };
    exchange.await.or_else(|error| match error.kind() {
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Ok(None),
        _ => Err(format!("control socket failed: {}", root_cause(&error))),
    })
}

/// Checks that the balancer responds, and returns its current warning, if any.
pub async fn check(socket: &Path) -> Result<Option<String>, String> {
    let reply = request::<Value>(socket, &json!({ "order": "read", "pool": "" })).await?;
    Ok(reply.ok_or(NOT_RUNNING)?["complaint"].as_str().map(str::to_owned))
}
