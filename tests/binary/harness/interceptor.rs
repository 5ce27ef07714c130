//! A TCP relay that lets a test make a competing change between a client's read and its write.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpStream},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
        mpsc::{self, Receiver, Sender},
    },
    thread,
};

use super::{WAIT_TIMEOUT, http};

pub struct Interceptor {
    pub port: u16,
    writes: Arc<AtomicUsize>,
    /// The first write is held until the sender received here is dropped.
    held: Receiver<Sender<()>>,
}

impl Interceptor {
    /// Starts a relay to `server`. A request that contains the text `write` counts as a write.
    pub fn before(server: u16, write: &'static str) -> Self {
        let ((listener, port), (arrivals, held)) = (http::listen(), mpsc::channel());
        let writes = Arc::new(AtomicUsize::new(0));
        let count = writes.clone();
        let relay = move |mut client: TcpStream| {
            let mut upstream = TcpStream::connect(("127.0.0.1", server)).ok()?;
            let (mut from, mut to) = (upstream.try_clone().ok()?, client.try_clone().ok()?);
            thread::spawn(move || std::io::copy(&mut from, &mut to));
            let mut buffer = vec![0; 1 << 16];
            while let Ok(read @ 1..) = client.read(&mut buffer) {
                let is_write = String::from_utf8_lossy(&buffer[..read]).contains(write);
                if is_write && count.fetch_add(1, SeqCst) == 0 {
                    let (sender, released) = mpsc::channel();
                    let _ = arrivals.send(sender).map(|()| released.recv());
                }
                upstream.write_all(&buffer[..read]).ok()?;
            }
            upstream.shutdown(Shutdown::Both).ok()
        };
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let relay = relay.clone();
                thread::spawn(move || relay(client));
            }
        });
        Self { port, writes, held }
    }

    /// Runs `edit` while the first write is held.
    pub fn before_first_write(&self, edit: impl FnOnce()) {
        let _held = self.held.recv_timeout(WAIT_TIMEOUT).unwrap();
        edit();
    }

    pub fn writes(&self) -> usize {
        self.writes.load(SeqCst)
    }
}
