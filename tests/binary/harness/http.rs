//! Minimal HTTP/1.1 over plain sockets, so that tests see exactly what is on the wire.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    os::{
        linux::net::SocketAddrExt,
        unix::net::{SocketAddr, UnixDatagram},
    },
};

use super::WAIT_TIMEOUT;

pub struct Connection<S = TcpStream>(pub BufReader<S>);

pub struct Message {
    /// The first line and the headers, in lower case.
    pub head: String,
    pub body: String,
}

impl Connection {
    pub fn over(stream: TcpStream) -> io::Result<Self> {
        stream.set_read_timeout(Some(WAIT_TIMEOUT))?;
        stream.set_nodelay(true)?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn to(port: u16) -> io::Result<Self> {
        Self::over(TcpStream::connect(("127.0.0.1", port))?)
    }
}

impl<S: Read + Write> Connection<S> {
    pub fn send(&mut self, text: &str) -> io::Result<()> {
        self.0.get_mut().write_all(text.as_bytes())
    }

    pub fn read_through(&mut self, end: &str) -> io::Result<String> {
        let mut text = String::new();
        while !text.ends_with(end) {
            if self.0.read_line(&mut text)? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
        Ok(text)
    }

    /// Reads a message. The body is read only if there is a `Content-Length`.
    pub fn receive(&mut self) -> io::Result<Message> {
        let head = self.read_through("\r\n\r\n")?.to_lowercase();
        let length =
            head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = String::new();
        (&mut self.0).take(length.unwrap_or(0)).read_to_string(&mut body)?;
        Ok(Message { head, body })
    }

    /// Sends a request with no body, and returns the reply. `headers` are whole lines.
    pub fn request(&mut self, line: &str, host: &str, headers: &str) -> io::Result<Message> {
        self.send(&format!("{line} HTTP/1.1\r\nHost: {host}\r\n{headers}\r\n"))?;
        self.receive()
    }

    pub fn ask(&mut self, path: &str) -> io::Result<()> {
        self.send(&format!("GET {path} HTTP/1.1\r\nHost: test\r\n\r\n"))
    }

    pub fn answer(&mut self, status: u16, body: &str) -> io::Result<()> {
        self.answer_with(status, "", body)
    }

    pub fn answer_with(&mut self, status: u16, headers: &str, body: &str) -> io::Result<()> {
        let length = body.len();
        self.send(&format!(
            "HTTP/1.1 {status} X\r\n{headers}Content-Length: {length}\r\n\r\n{body}"
        ))
    }
}

impl Message {
    pub fn word(&self, at: usize) -> &str {
        self.head.split(' ').nth(at).unwrap()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn status(&self) -> u16 {
        self.word(1).parse().unwrap()
    }
}

pub fn get(port: u16, path: &str) -> io::Result<Message> {
    let mut connection = Connection::to(port)?;
    connection.ask(path)?;
    connection.receive()
}

/// Sends one request on a new connection. See [`Connection::request`].
pub fn request(port: u16, line: &str, host: &str, headers: &str) -> Message {
    Connection::to(port).unwrap().request(line, host, headers).unwrap()
}

pub fn listen() -> (TcpListener, u16) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    (listener, port)
}

/// Reserves four consecutive ports that neither the kernel, trueup nor another test will choose.
pub fn fixed_ports() -> (u16, UnixDatagram) {
    let reserve = |first: u16| {
        let name = SocketAddr::from_abstract_name(format!("trueup-test-ports-{first}")).ok()?;
        let held = UnixDatagram::bind_addr(&name).ok()?;
        (first..first + 4)
            .all(|port| TcpStream::connect(("127.0.0.1", port)).is_err())
            .then_some((first, held))
    };
    (17000..20000).step_by(4).find_map(reserve).unwrap()
}
