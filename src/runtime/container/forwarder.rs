//! Lets containers reach the stack's processes and balancers, which listen on loopback. A small
//! process listens on the same ports at the network's gateway, and passes connections on. It
//! outlives the agent, as the containers do.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    net::{IpAddr, SocketAddr},
    path::Path,
    time::Duration,
};

use ipnet::IpNet;
use serde::{Serialize, de::DeserializeOwned};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::owner::run_folder;
use crate::{
    os::{
        self, Folder, clock, current_process,
        file_notify::Listener,
        files,
        launch::{self, Program, Streams},
        lock::{self, Lock},
    },
    runtime::neighbours::Neighbours,
};

const NEIGHBOURS: &str = "neighbours.json";
const GATEWAY: &str = "gateway.json";
const LOCK: &str = "forwarder.lock";
/// How often it looks again without being notified.
const RECHECK: Duration = Duration::from_secs(1);

fn load<T: DeserializeOwned>(path: impl AsRef<Path>) -> io::Result<Option<T>> {
    match fs::read(path) {
        Err(error) if files::is_missing(&error) => Ok(None),
        bytes => Ok(serde_json::from_slice(&bytes?)?),
    }
}

fn save(folder: &Folder, name: &str, value: &impl Serialize) -> io::Result<()> {
    let (path, bytes) = (run_folder(folder).join(name), serde_json::to_vec(value)?);
    if fs::read(&path).is_ok_and(|old| old == bytes) {
        return Ok(());
    }
    fs::create_dir_all(run_folder(folder))?;
    let staged = path.with_extension(clock::fresh_id().to_string());
    fs::write(&staged, bytes)?;
    fs::rename(staged, path)?;
    // A rename notifies no listener.
    fs::write(run_folder(folder).join("changed"), "\n")
}

pub fn neighbours(folder: &Folder) -> Option<Neighbours> {
    load(run_folder(folder).join(NEIGHBOURS)).ok().flatten()
}

/// With `None`, the forwarder exits.
pub fn set_neighbours(folder: &Folder, neighbours: Option<&Neighbours>) -> io::Result<()> {
    if neighbours.is_none() && !run_folder(folder).exists() {
        return Ok(());
    }
    save(folder, NEIGHBOURS, &neighbours)
}

/// Starts the forwarder if it is needed. `gateway` is the machine's address in the network. This
/// blocks.
pub fn ensure(folder: &Folder, gateway: IpNet) -> io::Result<()> {
    save(folder, GATEWAY, &gateway)?;
    let is_needed = neighbours(folder).is_some_and(|it| !it.endpoints.is_empty());
    if is_needed && !lock::is_held(&run_folder(folder).join(LOCK))? {
        let program =
            Program { may_use_low_ports: true, ..Program::trueup(&["forwarder", "-C", "."]) };
        let (child, _) = launch::start_with(&program, folder, Streams::silent()?, |_| Ok(()))?;
        std::thread::Builder::new().spawn(move || child.wait())?;
    }
    Ok(())
}

/// The forwarder's own code.
pub async fn main(folder: &Folder) -> io::Result<()> {
    current_process::raise_file_limit();
    current_process::show_as(c"trueup-forward");
    let Some(lock) = Lock::acquire(&run_folder(folder).join(LOCK))? else { return Ok(()) };
    // Relative paths stay valid if the project folder is moved, or a release is removed.
    std::env::set_current_dir(run_folder(folder))?;
    let changes = Listener::new(".".as_ref());
    // `None` for an endpoint that containers reach directly.
    let mut served = BTreeMap::<(IpNet, SocketAddr), Option<AbortOnDropHandle<()>>>::new();
    loop {
        let (Neighbours { endpoints, .. }, gateway) =
            match (load(NEIGHBOURS), load::<IpNet>(GATEWAY)) {
                (Ok(Some(neighbours)), Ok(Some(gateway))) => (neighbours, gateway),
                (Ok(_), Ok(_)) => break,
                // Out of file descriptors, it goes on as it was.
                _ => {
                    sleep(RECHECK).await;
                    continue;
                }
            };
        served.retain(|(at, endpoint), _| *at == gateway && endpoints.contains(endpoint));
        let new: Vec<_> =
            endpoints.into_iter().filter(|&it| !served.contains_key(&(gateway, it))).collect();
        let listening = if new.is_empty() { BTreeSet::new() } else { os::port::listening("self") };
        for endpoint in new {
            let on_port = || listening.iter().filter(|it| it.port() == endpoint.port());
            // Listening before the program does would take the port from one that wants every address.
            if on_port().any(|it| it.ip().is_unspecified()) {
                served.insert((gateway, endpoint), None);
            } else if listening.contains(&endpoint)
                && let Ok(listener) = TcpListener::bind((gateway.addr(), endpoint.port())).await
            {
                let task = tokio::spawn(forward(listener, (gateway, endpoint)));
                served.insert((gateway, endpoint), Some(AbortOnDropHandle::new(task)));
            }
        }
        let _ = timeout(RECHECK, changes.notified()).await;
    }
    drop(lock);
    Ok(())
}

async fn forward(listener: TcpListener, (network, endpoint): (IpNet, SocketAddr)) {
    // Other networks, and other machines, can send to the gateway's address too.
    let is_inside = |ip: IpAddr| network.contains(&ip) && ip != network.addr();
    loop {
        match listener.accept().await {
            Ok((mut client, peer)) if is_inside(peer.ip()) => {
                tokio::spawn(async move {
                    let mut server = TcpStream::connect(endpoint).await?;
                    client.set_nodelay(true).and(server.set_nodelay(true))?;
                    tokio::io::copy_bidirectional(&mut client, &mut server).await
                });
            }
            Ok(_) => {}
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}
