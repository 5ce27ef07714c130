//! A balancer's admin endpoint: a TCP port or a Unix socket.

use std::{fmt, io, path::PathBuf};

use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};

use super::BalancerError;
use crate::{
    model::text::root_cause,
    os::{self, Folder},
};

/// The maximum size of a reply, in bytes.
pub const LARGEST_REPLY: usize = 16 << 20;

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

#[derive(Debug, PartialEq)]
pub enum Socket {
    /// A host and a port.
    Tcp(String),
    /// A path relative to the project folder.
    Unix(PathBuf),
}

impl Socket {
    /// Parses `HOST:PORT` as TCP, and anything else as a path.
    pub fn parse(text: &str) -> Self {
        let is_tcp = text.rsplit_once(':').is_some_and(|(host, port)| {
            let is_host = |c: char| c.is_ascii_alphanumeric() || "-_.:[]".contains(c);
            !host.is_empty() && host.chars().all(is_host) && port.parse::<u16>().is_ok()
        });
        if is_tcp { Self::Tcp(text.to_owned()) } else { Self::Unix(text.into()) }
    }

    pub async fn connect(&self, folder: &Folder) -> Result<Box<dyn Stream>, BalancerError> {
        let stream: io::Result<Box<dyn Stream>> = match self {
            Self::Tcp(address) => TcpStream::connect(address).await.map(|it| Box::new(it) as _),
            Self::Unix(path) => {
                os::socket::connect(&folder.root().join(path)).await.map(|it| Box::new(it) as _)
            }
        };
        stream.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
                BalancerError::Absent(format!("nothing is listening on {self}"))
            }
            _ => self.failed(&error),
        })
    }

    pub fn failed(&self, error: &dyn std::error::Error) -> BalancerError {
        BalancerError::Failed(format!("{self}: {}", root_cause(error)))
    }
}

impl fmt::Display for Socket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => f.write_str(address),
            Self::Unix(path) => path.display().fmt(f),
        }
    }
}
