//! The stack's network, and the names on it. The engine's DNS has the containers' names. The names
//! of processes are in a hosts file that all containers share, so that a change needs no restart.

use std::{
    fmt::Write,
    fs::{self, File, Permissions},
    io,
    net::IpAddr,
    os::unix::fs::{FileExt, PermissionsExt},
    path::PathBuf,
    time::Duration,
};

use bollard::models::{NetworkCreateRequest, NetworkInspect};
use ipnet::IpNet;
use tokio::time::sleep;

use super::{engine::Engine, forwarder, owner::run_folder};
use crate::{
    model::text::root_cause,
    os::{self, Folder, lock::Lock},
    runtime::{container_spec::MACHINE_NAME, failure::Failure},
};

pub struct Network {
    pub name: String,
    pub id: String,
}

pub fn hosts_file(folder: &Folder) -> PathBuf {
    run_folder(folder).join("hosts")
}

fn unwritable(error: &io::Error) -> String {
    format!("cannot set up the containers' network in the state folder: {}", root_cause(error))
}

/// An older engine makes two networks of one name if two processes ask at once.
async fn lock(folder: &Folder) -> Result<Lock, String> {
    fs::create_dir_all(run_folder(folder)).map_err(|it| unwritable(&it))?;
    loop {
        match Lock::acquire(&run_folder(folder).join("network.lock"))
            .map_err(|it| unwritable(&it))?
        {
            Some(lock) => return Ok(lock),
            None => sleep(Duration::from_millis(10)).await,
        }
    }
}

async fn find(engine: &Engine, name: &str) -> Result<Option<NetworkInspect>, Failure> {
    match engine.find(engine.docker().inspect_network(name, None)).await? {
        Some(other) if !engine.owner.owns(other.labels.as_ref()) => {
            Err(format!("the engine has a network called {name} that is not this stack's").into())
        }
        found => Ok(found),
    }
}

/// Creates the network if it is missing, and brings its hosts file and forwarder up to date.
pub async fn ensure(engine: &Engine) -> Result<Network, Failure> {
    let (name, folder) = (engine.owner.name("net"), engine.folder.clone());
    let mut found = find(engine, &name).await?;
    let _lock = lock(&folder).await?;
    if found.is_none() && find(engine, &name).await?.is_none() {
        // The file says that there may be a network to remove.
        os::files::open_private(&hosts_file(&folder)).map_err(|it| unwritable(&it))?;
        let labels = Some(engine.owner.labels(&folder));
        let request = NetworkCreateRequest { name: name.clone(), labels, ..Default::default() };
        let failed = |why| format!("cannot create the network {name}: {why}");
        engine
            .change(engine.docker().create_network(request))
            .await
            .map_err(|it| it.explained(failed))?;
    }
    if found.is_none() {
        found = find(engine, &name).await?;
    }
    let found = found.ok_or(format!("the network {name} was removed"))?;
    let gateway = gateway(&found).ok_or(format!("the network {name} has no IPv4 gateway"))?;
    let written = os::blocking(move || {
        write_hosts(&folder, gateway.addr())?;
        forwarder::ensure(&folder, gateway)
    });
    written.await.map_err(|it| unwritable(&it))?;
    Ok(Network { name, id: found.id.unwrap_or_default() })
}

fn gateway(network: &NetworkInspect) -> Option<IpNet> {
    network.ipam.as_ref()?.config.iter().flatten().find_map(|config| {
        let subnet: IpNet = config.subnet.as_ref()?.parse().ok()?;
        let given = config.gateway.as_ref().and_then(|it| it.parse().ok());
        let ip: IpAddr = given.or(subnet.hosts().next()).filter(IpAddr::is_ipv4)?;
        IpNet::new(ip, subnet.prefix_len()).ok()
    })
}

/// Writes in place, because the containers have this very file mounted.
fn write_hosts(folder: &Folder, gateway: IpAddr) -> io::Result<()> {
    let mut text = "127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n".to_owned();
    let names = forwarder::neighbours(folder).into_iter().flat_map(|it| it.names);
    for name in [MACHINE_NAME.to_owned()].into_iter().chain(names) {
        let _ = writeln!(text, "{gateway} {name}");
    }
    let path = hosts_file(folder);
    let old = fs::read_to_string(&path).unwrap_or_default();
    if old.trim_end() == text.trim_end() {
        return Ok(());
    }
    // Padding keeps a reader from ever seeing the end of an older line.
    text.extend(std::iter::repeat_n('\n', old.len().saturating_sub(text.len())));
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    file.set_permissions(Permissions::from_mode(0o644))?;
    file.write_all_at(text.as_bytes(), 0)
}

/// Removes the network. An engine has addresses for only about 30.
pub async fn remove(engine: &Engine) -> Result<(), Failure> {
    let name = engine.owner.name("net");
    let _lock = lock(&engine.folder).await?;
    if find(engine, &name).await?.is_some() {
        let failed = |why| format!("cannot remove the network {name}: {why}");
        engine
            .change(engine.docker().remove_network(&name))
            .await
            .map_err(|it| it.explained(failed))?;
    }
    Ok(os::files::remove_if_there(&hosts_file(&engine.folder))
        .map(drop)
        .map_err(|it| unwritable(&it))?)
}
