//! The access log: one JSON line on standard output for each request.
//!
//! A line has no query string and no header but the host, and the stack's secrets are masked in it.
//! A thread of its own writes the lines, so that a slow disk delays no request.

use std::{
    io::{self, Write},
    net::{IpAddr, SocketAddr},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
        mpsc::{self, Receiver, SyncSender},
    },
    time::{Duration, Instant},
};

use serde::Serialize;

use super::request::Request;
use crate::{
    model::text,
    os::clock,
    secrets::{Keys, Reader, Used, Vault},
};

/// Lines beyond this many unwritten ones are dropped, and counted.
const BACKLOG: usize = 8192;
/// The pause between two writes, in which lines gather.
const PAUSE: Duration = Duration::from_millis(20);
const RELOAD_SECRETS_AFTER: Duration = Duration::from_secs(1);
/// The most characters of a path or a host that are logged. Twice as many are kept until secrets
/// have been masked, so that none is cut in half before that.
const MAX_CHARS: usize = 1000;

#[derive(Default)]
pub struct AccessLog {
    is_on: AtomicBool,
    writer: OnceLock<SyncSender<Line>>,
    dropped: Arc<AtomicU64>,
}

#[derive(Serialize)]
struct Line {
    time: u64,
    level: &'static str,
    /// The method and the path.
    message: String,
    status: u16,
    ms: f64,
    host: String,
    client: IpAddr,
    instance: Option<SocketAddr>,
}

impl AccessLog {
    pub fn switch(&self, is_on: bool) {
        self.is_on.store(is_on, Relaxed);
    }

    pub fn write(
        &self,
        request: &Request,
        instance: Option<SocketAddr>,
        status: u16,
        took: Duration,
    ) {
        if !self.is_on.load(Relaxed) {
            return;
        }
        let writer = self.writer.get_or_init(|| {
            let ((sender, lines), dropped) = (mpsc::sync_channel(BACKLOG), self.dropped.clone());
            let _ = std::thread::Builder::new().spawn(move || write_all(&lines, &dropped));
            sender
        });
        // What follows a `;` is a parameter too, and is often a session id.
        let path = request.path().split(';').next().unwrap_or_default();
        let line = Line {
            time: clock::now().0,
            level: if status >= 500 { "error" } else { "info" },
            message: text::shorten(&format!("{} {path}", request.method), 2 * MAX_CHARS),
            status,
            ms: (took.as_secs_f64() * 1e4).round() / 10.0,
            host: text::shorten(request.host, 2 * MAX_CHARS),
            client: request.peer.ip,
            instance,
        };
        if writer.try_send(line).is_err() {
            self.dropped.fetch_add(1, Relaxed);
        }
    }
}

fn write_all(lines: &Receiver<Line>, dropped: &AtomicU64) -> io::Result<()> {
    let folder = super::project_folder()?;
    // A vault masks every value that has been applied in its folder, and needs no store for that.
    let open =
        || (Instant::now(), Vault::open(&folder, Reader::Agent, Keys::default(), Used::new()));
    let (mut opened, mut vault) = open();
    while let Ok(first) = lines.recv() {
        if opened.elapsed() > RELOAD_SECRETS_AFTER {
            (opened, vault) = open();
        }
        let (mask, mut page) = (vault.mask(Vec::new()), Vec::new());
        for line in [first].into_iter().chain(lines.try_iter().take(BACKLOG)) {
            let [message, host] =
                [&line.message, &line.host].map(|it| text::shorten(&mask.line(it), MAX_CHARS));
            serde_json::to_writer(&mut page, &Line { message, host, ..line })?;
            page.push(b'\n');
        }
        let _ = io::stdout().write_all(&page);
        if let count @ 1.. = dropped.swap(0, Relaxed) {
            tracing::warn!(
                "{count} requests are missing from the access log, which could not keep up"
            );
        }
        std::thread::sleep(PAUSE);
    }
    Ok(())
}
