//! Clients that send requests continuously while a test changes the servers.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    thread::JoinHandle,
    time::Duration,
};

use super::{http::Connection, wait_until};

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

    fn of(clients: impl Iterator<Item = (u16, &'static str)>, connections: Connections) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let client = |(port, request)| {
            let (stop, answered) = (stop.clone(), Arc::new(AtomicUsize::new(0)));
            let counter = answered.clone();
            let run = move || {
                let connect = || Connection::to(port).map_err(|error| format!("connect: {error}"));
                let mut connection = connect()?;
                while !stop.load(SeqCst) {
                    match connection.send(request).and_then(|()| connection.receive()) {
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
