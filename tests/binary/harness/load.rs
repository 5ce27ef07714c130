//! Clients that send requests continuously while a test changes the servers.

use std::{
    io::{self, Read, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread::JoinHandle,
    time::Duration,
};

use super::{
    http::{Connection, Message},
    tls, wait_until,
};

/// Balancers never retry a POST, so they cannot hide an instance that was stopped too soon.
const QUICK: &str = "POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 0\r\n\r\n";
const SLOW: &str = "POST /slow/400ms HTTP/1.1\r\nHost: test\r\nContent-Length: 0\r\n\r\n";

/// Whether a keep-alive connection may be closed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Connections {
    StayOpen,
    /// A reload may close it. A refused connection or an error status is still a failure.
    MayClose,
    /// Instances may fail requests, which the test learns from trueup.
    MayFail,
}

/// Sends one request, and returns its reply.
type Exchange = Box<dyn FnMut() -> io::Result<Message>>;
type Connect = Box<dyn Fn() -> io::Result<Exchange> + Send>;

fn repeating(
    mut connection: Connection<impl Read + Write + 'static>,
    request: &'static str,
) -> Exchange {
    Box::new(move || connection.send(request).and_then(|()| connection.receive()))
}

type Client = JoinHandle<Result<(), String>>;

pub struct Load {
    stop: Arc<AtomicBool>,
    clients: Vec<(Arc<AtomicUsize>, Client)>,
}

impl Load {
    /// Sends requests continuously over one keep-alive connection to each port.
    pub fn on(ports: impl IntoIterator<Item = u16>) -> Self {
        Self::of(ports.into_iter().map(|port| (port, QUICK)), Connections::StayOpen)
    }

    /// Sends GETs, which a balancer may retry on another instance.
    pub fn of_gets(port: u16) -> Self {
        Self::of(
            [(port, "GET / HTTP/1.1\r\nHost: test\r\n\r\n"); 8].into_iter(),
            Connections::StayOpen,
        )
    }

    /// Sends GETs, and goes on whatever their status is.
    pub fn of_users(port: u16) -> Self {
        Self::of(
            [(port, "GET / HTTP/1.1\r\nHost: test\r\n\r\n"); 3].into_iter(),
            Connections::MayFail,
        )
    }

    /// Sends quick requests, and enough slow ones that nearly every instance is busy when it is
    /// removed.
    pub fn mixed(port: u16, connections: Connections) -> Self {
        Self::of([QUICK; 2].into_iter().chain([SLOW; 24]).map(|it| (port, it)), connections)
    }

    /// Like [`Self::mixed`], for the host `test` over HTTPS. Half of the clients speak HTTP/2.
    pub fn secure(client: &tls::Client) -> Self {
        let both = |request: &'static str| -> [Connect; 2] {
            let (one, two) = (client.clone(), client.clone());
            let over_http2 = move || -> io::Result<Exchange> {
                let (mut connection, client) = (two.http2("test")?, two.clone());
                let line = request.split(" HTTP").next().unwrap();
                Ok(Box::new(move || match connection.request(line, &[]) {
                    // The server has said that it never saw the request.
                    Err(error)
                        if error.is_go_away() && error.reason() == Some(h2::Reason::NO_ERROR) =>
                    {
                        connection = client.http2("test")?;
                        connection.request(line, &[]).map_err(io::Error::other)
                    }
                    reply => reply.map_err(io::Error::other),
                }))
            };
            [Box::new(move || Ok(repeating(one.connect("test")?, request))), Box::new(over_http2)]
        };
        Self::start([QUICK].into_iter().chain([SLOW; 8]).flat_map(both), Connections::StayOpen)
    }

    /// Sends each request on a connection of its own.
    pub fn of_new_connections(port: u16) -> Self {
        let request =
            "POST / HTTP/1.1\r\nHost: test\r\nConnection: close\r\nContent-Length: 0\r\n\r\n";
        Self::of([(port, request); 4].into_iter(), Connections::StayOpen)
    }

    fn of(clients: impl Iterator<Item = (u16, &'static str)>, connections: Connections) -> Self {
        let plain = |(port, request)| -> Connect {
            Box::new(move || Ok(repeating(Connection::to(port)?, request)))
        };
        Self::start(clients.map(plain), connections)
    }

    fn start(clients: impl Iterator<Item = Connect>, connections: Connections) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let client = |connect: Connect| {
            let (stop, answered) = (stop.clone(), Arc::new(AtomicUsize::new(0)));
            let counter = answered.clone();
            let run = move || {
                let connect = || connect().map_err(|error| format!("connect: {error}"));
                let mut connection = connect()?;
                while !stop.load(SeqCst) {
                    let reply = connection();
                    if reply.as_ref().is_ok_and(|it| it.header("connection") == Some("close")) {
                        connection = connect()?;
                    }
                    match reply {
                        Ok(reply) if reply.status() == 200 => drop(counter.fetch_add(1, SeqCst)),
                        Ok(_) if connections == Connections::MayFail => {
                            counter.fetch_add(1, SeqCst);
                        }
                        Ok(reply) => return Err(reply.head + &reply.body),
                        Err(_) if connections == Connections::MayClose => connection = connect()?,
                        Err(error) => return Err(error.to_string()),
                    }
                    std::thread::sleep(Duration::from_millis(2));
                }
                Ok(())
            };
            (answered, std::thread::spawn(run))
        };
        let load = Self { clients: clients.map(client).collect(), stop };
        load.wait_for_more();
        load
    }

    fn wait_for_more(&self) {
        let before: Vec<_> =
            self.clients.iter().map(|(answered, _)| answered.load(SeqCst)).collect();
        for ((answered, client), before) in self.clients.iter().zip(before) {
            wait_until("requests are answered", || {
                answered.load(SeqCst) > before || client.is_finished()
            });
        }
    }

    #[track_caller]
    pub fn assert_none_failed(mut self) {
        self.wait_for_more();
        self.stop.store(true, SeqCst);
        for (_, client) in self.clients.drain(..) {
            assert_eq!(client.join().unwrap(), Ok(()));
        }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, SeqCst);
    }
}
