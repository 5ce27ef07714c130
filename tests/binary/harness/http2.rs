//! HTTP/2 as a client and as an instance, for tests that are not async themselves.

use std::{fmt::Write, io, net::TcpListener, sync::LazyLock};

use bytes::Bytes;
use h2::{
    RecvStream, SendStream,
    client::{ResponseFuture, SendRequest},
    server::SendResponse,
};
use http::{HeaderMap, Request};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    runtime::{Builder, Runtime},
    sync::mpsc,
};

use super::{WAIT_TIMEOUT, http::Message};

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

#[track_caller]
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(async { tokio::time::timeout(WAIT_TIMEOUT, future).await }).unwrap()
}

#[derive(Clone)]
pub struct Http2 {
    sender: SendRequest<Bytes>,
    origin: String,
}

impl Http2 {
    pub(super) async fn over(
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        origin: String,
    ) -> io::Result<Self> {
        let (sender, connection) = h2::client::handshake(stream).await.map_err(io::Error::other)?;
        tokio::spawn(connection);
        Ok(Self { sender, origin })
    }

    /// Connects without TLS.
    pub fn to(port: u16) -> Self {
        let connect = async {
            let stream = tokio::net::TcpStream::connect(("127.0.0.1", port)).await?;
            Self::over(stream, "http://test".to_owned()).await
        };
        block_on(connect).unwrap()
    }

    /// Starts a request, such as `GET /`.
    pub fn start(
        &self,
        line: &str,
        headers: &[(&str, &str)],
        has_body: bool,
    ) -> Result<(ResponseFuture, SendStream<Bytes>), h2::Error> {
        let (method, path) = line.split_once(' ').unwrap();
        let head = Request::builder().method(method).uri(format!("{}{path}", self.origin));
        let head = headers.iter().fold(head, |head, (name, value)| head.header(*name, *value));
        block_on(self.sender.clone().ready())?.send_request(head.body(()).unwrap(), !has_body)
    }

    pub fn request(&self, line: &str, headers: &[(&str, &str)]) -> Result<Message, h2::Error> {
        receive(self.start(line, headers, false)?.0)
    }

    pub fn max_streams(&self) -> usize {
        self.sender.current_max_send_streams()
    }
}

/// Reads a whole reply. Its trailers are listed after its headers.
pub fn receive(reply: ResponseFuture) -> Result<Message, h2::Error> {
    let (parts, mut body) = block_on(reply)?.into_parts();
    let (text, trailers) = read_to_end(&mut body)?;
    let mut head = format!("http/2 {} \r\n", parts.status.as_u16());
    for (name, value) in parts.headers.iter().chain(&trailers) {
        write!(head, "{name}: {}\r\n", value.to_str().unwrap().to_lowercase()).unwrap();
    }
    Ok(Message { head, body: text })
}

pub fn read_some(body: &mut RecvStream) -> Result<Option<Bytes>, h2::Error> {
    let data = block_on(body.data()).transpose()?;
    let _ = body.flow_control().release_capacity(data.as_ref().map_or(0, Bytes::len));
    Ok(data)
}

pub fn read_to_end(body: &mut RecvStream) -> Result<(String, HeaderMap), h2::Error> {
    let mut all = Vec::new();
    while let Some(data) = read_some(body)? {
        all.extend(data);
    }
    Ok((String::from_utf8(all).unwrap(), block_on(body.trailers())?.unwrap_or_default()))
}

type Call = (Request<RecvStream>, SendResponse<Bytes>);

/// An instance that speaks HTTP/2 without TLS, and hands each request to the test.
pub struct Instance {
    pub port: u16,
    calls: mpsc::UnboundedReceiver<Call>,
}

impl Instance {
    pub fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (port, (sender, calls)) =
            (listener.local_addr().unwrap().port(), mpsc::unbounded_channel());
        listener.set_nonblocking(true).unwrap();
        RUNTIME.spawn(async move {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            while let Ok((stream, _)) = listener.accept().await {
                let sender = sender.clone();
                tokio::spawn(async move {
                    let mut connection = h2::server::handshake(stream).await.unwrap();
                    while let Some(Ok(call)) = connection.accept().await {
                        let _ = sender.send(call);
                    }
                });
            }
        });
        Self { port, calls }
    }

    pub fn accept(&mut self) -> Call {
        block_on(self.calls.recv()).unwrap()
    }
}
