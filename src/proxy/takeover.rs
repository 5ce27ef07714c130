//! Replaces a running balancer without refusing a connection.
//!
//! 1. The new process listens on a control socket of its own, and points the balancer's link to it.
//!    From then on, the agent's requests wait there. If it exits, they go to the old one again.
//! 2. The old process hands over its listening sockets and its pools, and both accept connections.
//! 3. The old process is told to retire. It stops accepting, and finishes the requests that it has.
//!
//! Until the old process exits, the new one passes every request of the agent on to it. So it sees
//! the same members, and its open requests count when one drains.

use std::{
    collections::BTreeMap,
    fs, io,
    net::TcpListener,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::UnixStream,
    time::timeout,
};

use super::tls::Pem;
use crate::{
    drivers::balancer::{
        Pool, PoolChange,
        builtin::{ControlRequest, sockets_beside},
    },
    model::Endpoints,
    os::{self, files},
    runtime::process::control_socket,
};

/// How long an old process gets to answer a request that is passed on.
const ANSWER_WITHIN: Duration = Duration::from_millis(500);

/// What follows the listening sockets in the reply to [`ControlRequest::HandOver`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Handover {
    pub pools: Vec<(String, PoolChange)>,
    pub certificates: BTreeMap<String, Pem>,
}

#[derive(Default)]
pub struct Inheritance {
    pub sockets: Vec<TcpListener>,
    /// `None` if the old process could not say what it serves.
    pub state: Option<Handover>,
}

/// Makes `link` lead to the socket `own`, which is in the same folder.
pub fn point(link: &Path, own: &Path) -> io::Result<()> {
    let staged = own.with_extension("link");
    files::remove_if_there(&staged)?;
    symlink(own.file_name().unwrap_or_default(), &staged)?;
    fs::rename(staged, link)
}

/// The earlier processes of this balancer that may still be running.
#[derive(Default)]
pub struct Predecessors {
    sockets: Vec<PathBuf>,
    /// The removed members of each pool for which they may have requests open.
    draining: BTreeMap<String, Endpoints>,
}

impl Predecessors {
    pub fn find(link: &Path, own: &Path) -> Self {
        let sockets = sockets_beside(link).into_iter().filter(|path| path != own).collect();
        Self { sockets, ..Self::default() }
    }

    /// Asks each in turn for what it serves. One that has retired has no sockets left, and one that
    /// hangs is killed by the agent.
    pub async fn inherit(&self) -> Inheritance {
        for socket in &self.sockets {
            match inherit_from(socket).await {
                Ok(inheritance) if !inheritance.sockets.is_empty() => return inheritance,
                Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => {
                    tracing::warn!("cannot take over from the old balancer: {error}");
                }
                _ => {}
            }
        }
        Inheritance::default()
    }

    /// Passes a request on, and returns the replies. Forgets the processes that have exited.
    pub async fn ask<T: DeserializeOwned>(&mut self, request: &ControlRequest) -> Vec<T> {
        let ask = |socket| timeout(ANSWER_WITHIN, control_socket::request(socket, request));
        let answers = join_all(self.sockets.iter().map(PathBuf::as_path).map(ask)).await;
        let mut replies = Vec::new();
        for (socket, answer) in std::mem::take(&mut self.sockets).into_iter().zip(answers) {
            if matches!(answer, Ok(Ok(None))) {
                let _ = files::remove_if_there(&socket);
            } else {
                replies.extend(answer.ok().and_then(Result::ok).flatten());
                self.sockets.push(socket);
            }
        }
        replies
    }

    /// Returns a pool's members that they may still be using, given their `replies` about it and the
    /// members just `removed`. A process that has not replied has finished nothing.
    pub fn draining(&mut self, pool: &str, replies: Vec<Pool>, removed: &Endpoints) -> Endpoints {
        let earlier = self.draining.remove(pool).unwrap_or_default();
        let mut all =
            if replies.len() < self.sockets.len() { &earlier | removed } else { Endpoints::new() };
        all.extend(replies.into_iter().flat_map(|it| it.draining));
        self.draining.extend((!all.is_empty()).then(|| (pool.to_owned(), all.clone())));
        all
    }
}

async fn inherit_from(socket: &Path) -> io::Result<Inheritance> {
    let mut stream = os::socket::connect(socket).await?;
    stream.write_all(&serde_json::to_vec(&ControlRequest::HandOver)?).await?;
    stream.shutdown().await?;
    let sockets =
        os::socket::receive_files(&stream).await?.into_iter().map(TcpListener::from).collect();
    let mut state = Vec::new();
    stream.read_to_end(&mut state).await?;
    if state.is_empty() {
        // The first release does not know the request, so its socket is copied out of it.
        let pid = stream.peer_cred()?.pid().ok_or(io::ErrorKind::NotFound)?;
        return Ok(Inheritance { sockets: os::port::listeners_of(pid)?, state: None });
    }
    Ok(Inheritance { sockets, state: Some(serde_json::from_slice(&state)?) })
}

pub async fn hand_over(
    stream: &mut UnixStream,
    sockets: impl Iterator<Item = &TcpListener>,
    state: &Handover,
) -> io::Result<()> {
    os::socket::send_files(stream, sockets).await?;
    stream.write_all(&serde_json::to_vec(state)?).await
}
