//! The built-in balancer: a reverse proxy that runs as its own process.
//!
//! It does not use the store. The agent configures its pools over a control socket, and it keeps
//! serving them whether or not an agent is running.
//!
//! It parses HTTP/1 heads with httparse and relays messages itself, because hyper's server cannot
//! forward a 1xx reply or an undeclared trailer, and rejects targets that browsers and other proxies
//! accept.
//!
//! | module | job |
//! | --- | --- |
//! | [`listeners`], [`workers`], [`tls`], [`capacity`] | accept connections |
//! | [`clients`], [`http1`], [`http2`], [`tunnel`] | speak to clients and instances |
//! | [`forward`], [`exchange`], [`upload`], [`compress`] | take a request to its reply |
//! | [`pools`], [`pool`] | find a route and a member |
//! | [`answers`], [`files`] | reply without an instance |
//! | [`control`], [`takeover`] | obey the agent; replace an earlier process |
//! | [`meter`], [`attempt`], [`access_log`] | count and log requests |

mod access_log;
mod answers;
mod attempt;
mod body;
mod capacity;
mod clients;
mod compress;
mod control;
mod exchange;
mod files;
mod forward;
mod headers;
mod http1;
mod http2;
mod idle;
mod listeners;
mod meter;
mod own_reply;
mod path;
mod pool;
mod pools;
mod reply;
mod request;
mod sides;
mod stream;
mod takeover;
#[cfg(test)]
mod tests;
mod tls;
mod tunnel;
mod upload;
mod workers;

use std::{
    io,
    net::SocketAddr,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::RwLock;
use tokio::{
    net::UnixListener,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use self::{
    access_log::AccessLog,
    capacity::Capacity,
    control::Control,
    idle::Idle,
    listeners::{Listeners, Role},
    pools::Pools,
    takeover::{Inheritance, Predecessors},
    tls::Certificates,
    workers::Workers,
};
use crate::{
    drivers::balancer::builtin::GRACE,
    os::{self, ENVIRONMENT_VARIABLE, Folder, current_process, port},
};

/// How long a client may be idle between requests.
const CLIENT_IDLE: Duration = Duration::from_secs(75);
/// How long a client may take for the rest of a head that it has begun, or for a step of a handshake.
const HEAD_WITHIN: Duration = Duration::from_secs(15);
/// How long a process that has been replaced waits for one more request on an idle connection. Its
/// reply can announce the close, which a client may otherwise meet just as it sends.
const LAST_REQUEST_WITHIN: Duration = Duration::from_secs(2);
/// How long connections wait in their queue for the agent to send the routes, if the old process
/// could not.
const ROUTES_WITHIN: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    listen: SocketAddr,
    #[arg(long)]
    tls_listen: Option<SocketAddr>,
    /// This process's control socket.
    #[arg(long)]
    control: PathBuf,
    /// A link to point to the control socket.
    #[arg(long)]
    link: Option<PathBuf>,
    /// Replace the process that the link leads to.
    #[arg(long, requires = "link")]
    take_over: bool,
}

struct Proxy {
    pools: Pools,
    capacity: Capacity,
    idle: Idle,
    http2: http2::instance::Connections,
    certificates: Arc<Certificates>,
    tls_port: Option<u16>,
    access_log: AccessLog,
    workers: Workers,
    folder: RwLock<Folder>,
    /// The open connections, and the tasks that accept more.
    open: TaskTracker,
    /// Cancelled when the process is stopped or has been replaced. `is_stopping` is quicker to read.
    stop: CancellationToken,
    is_stopping: AtomicBool,
    is_retired: AtomicBool,
}

fn project_folder() -> io::Result<Folder> {
    let environment = std::env::var(ENVIRONMENT_VARIABLE).ok();
    Ok(Folder::at(".".as_ref())?.in_environment(environment.as_deref()))
}

impl Proxy {
    fn folder(&self) -> Folder {
        self.folder.read().clone()
    }

    /// Moves to the project's latest release, which has the routes' files.
    fn follow_release(&self) {
        if let Some(newer) = self.folder().newer_release() {
            *self.folder.write() = newer;
        }
    }

    /// Returns whether a client's connection can be kept alive after its reply.
    fn keeps_clients(&self) -> bool {
        !self.capacity.has_queue() && !self.is_stopping.load(Relaxed)
    }

    /// Completes when a client that is idle from now on should be disconnected.
    async fn closes_idle_clients(&self) {
        self.stop.cancelled().await;
        if self.is_retired.load(Relaxed) {
            sleep(LAST_REQUEST_WITHIN).await;
        }
    }

    fn begin_to_stop(&self) {
        self.is_stopping.store(true, Relaxed);
        self.stop.cancel();
    }

    fn retire(&self) {
        self.is_retired.store(true, Relaxed);
        self.begin_to_stop();
    }
}

/// Serves until `stop` is cancelled, then lets the requests in flight finish.
pub async fn run(options: Options, stop: &CancellationToken) -> io::Result<()> {
    current_process::raise_file_limit();
    let (workers, folder) = (Workers::start()?, project_folder()?);
    // The state folder outlives the release that this process was started in.
    let [own, link] = [Some(&options.control), options.link.as_ref()].map(|path| {
        let path = path?;
        Some(folder.resolve(path.parent()?).join(path.file_name()?))
    });
    let own = own.ok_or(io::ErrorKind::InvalidInput)?;
    let (pools, idle, http2, certificates, access_log) = Default::default();
    let proxy = Arc::new(Proxy {
        pools,
        capacity: Capacity::new(current_process::file_limit(), workers.count()),
        idle,
        http2,
        certificates,
        tls_port: options.tls_listen.map(|listen| listen.port()),
        access_log,
        workers,
        folder: folder.into(),
        open: TaskTracker::new(),
        stop: CancellationToken::new(),
        is_stopping: false.into(),
        is_retired: false.into(),
    });
    // Nothing is answered on the control socket until the ports accept connections.
    let socket = os::socket::listen(&own)?;
    let mut predecessors = Predecessors::default();
    if let Some(link) = &link {
        takeover::point(link, &own)?;
        predecessors =
            if options.take_over { Predecessors::find(link, &own) } else { predecessors };
    }
    let mut control =
        Control { proxy: proxy.clone(), listeners: Listeners::default(), predecessors };
    stop.run_until_cancelled(open_ports(&mut control, &options, &socket)).await.transpose()?;
    stop.run_until_cancelled(control.serve(&socket)).await;

    proxy.begin_to_stop();
    control.listeners = Listeners::default();
    proxy.open.close();
    // The agent limits the time of a process that has been replaced, by the routes' `drain_timeout`.
    let limit = if proxy.is_retired.load(Relaxed) { Duration::MAX } else { GRACE };
    tokio::select! {
        _ = timeout(limit, proxy.open.wait()) => {}
        () = control.serve(&socket) => {}
    }
    os::files::remove_if_there(&own).map(drop)
}

/// Starts to accept connections, with the sockets and routes of the old process if there is one.
async fn open_ports(
    control: &mut Control,
    options: &Options,
    socket: &UnixListener,
) -> io::Result<()> {
    let (proxy, Inheritance { sockets, state }) =
        (control.proxy.clone(), control.predecessors.inherit().await);
    let listen = |address| {
        let opened = port::listen_after(address, &sockets.iter().collect::<Vec<_>>());
        opened.map_err(|error| io::Error::other(port::refusal(address, &error)))
    };
    let mut ports = vec![(options.listen, listen(options.listen)?, Role::Http)];
    if let Some(address) = options.tls_listen {
        let role = Role::Https(tls::config(proxy.certificates.clone())?);
        ports.push((address, listen(address)?, role));
    }
    match state {
        Some(state) => {
            proxy.certificates.import(state.certificates);
            for (name, change) in state.pools {
                control.change(&name, change);
            }
            control.refresh(&sockets);
        }
        None if sockets.is_empty() => {}
        None => drop(timeout(ROUTES_WITHIN, control.serve(socket)).await),
    }
    for (address, opened, role) in ports {
        control.listeners.accept_on(&proxy, address, opened, &role)?;
    }
    // The old process can only close a socket of which no copy is left here.
    drop(sockets);
    control.retire_predecessors().await;
    Ok(())
}
