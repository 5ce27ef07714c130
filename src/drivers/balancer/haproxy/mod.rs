//! HAProxy driver, using the runtime API. A pool is a backend, and trueup recognises its own
//! servers by name.

mod config;
mod stat;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use self::stat::{Server, ServerState};
use super::{
    BalancerDriver, BalancerError, Measured, Pool, PoolChange, Pools, config_file,
    driver::Result,
    socket::{LARGEST_REPLY, Socket},
    weights::Weights,
};
use crate::{
    model::{Endpoints, Span, text},
    os::{self, Folder},
};

/// How long after a reload an open connection to a member is assumed to be a request served by the
/// old process.
const RELOAD_OVERLAP: Duration = Duration::from_mins(1);
const NO_SERVER: &str = "No such server.";
/// Lists every backend and server.
const SHOW_ALL: &str = "show stat -1 6 -1";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub socket: String,
    /// The config file that contains the backend's section. Servers are also written there.
    pub path: Option<String>,
    /// Options appended to each `server` line.
    pub options: Option<String>,
    pub drain_wait: Option<Span>,
}

/// Validates server options. They are inserted into a runtime command and a config file, so they
/// must not contain separators for either.
pub fn check_options(text: &str) -> std::result::Result<(), String> {
    match text.chars().find(|&c| !c.is_ascii_alphanumeric() && !" _-.:/,=+@()".contains(c)) {
        Some(c) => Err(format!("must be plain words, like \"check maxconn 50\", with no {c:?}")),
        None => Ok(()),
    }
}

fn name_of(member: SocketAddr) -> String {
    format!("trueup-{}-{}", member.ip(), member.port())
}

fn member_named(name: &str) -> Option<SocketAddr> {
    let (ip, port) = name.strip_prefix("trueup-")?.rsplit_once('-')?;
    Some(SocketAddr::new(ip.parse().ok()?, port.parse().ok()?))
}

pub struct Haproxy {
    pub folder: Folder,
    pub spec: Spec,
    /// How long to wait after a reload. The old process finishes its requests, but cannot be
    /// queried about them.
    pub wait: Duration,
    /// Files that servers were previously written to, and the members that they may contain.
    pub earlier: (Vec<String>, Endpoints),
}

impl Haproxy {
    async fn ask(&self, command: &str) -> Result<String> {
        let socket = Socket::parse(&self.spec.socket);
        let (mut stream, mut reply) = (socket.connect(&self.folder).await?, Vec::new());
        let exchange = async {
            stream.write_all(format!("{command}\n").as_bytes()).await?;
            stream.take(LARGEST_REPLY as u64).read_to_end(&mut reply).await
        };
        match exchange.await.map_err(|error| socket.failed(&error))? {
            0 => Err(format!("{socket} closed the connection without replying").into()),
            _ => Ok(String::from_utf8_lossy(&reply).trim().to_owned()),
        }
    }

    /// Runs a command. HAProxy reports errors as plain text, so any non-empty reply that matches
    /// none of `answers` is an error.
    async fn run_command(&self, command: &str, answers: &[&str]) -> Result<()> {
        let reply = self.ask(command).await?;
        if reply.is_empty() || answers.iter().any(|answer| reply.contains(answer)) {
            return Ok(());
        }
        Err(refused(command, &reply))
    }

    async fn set_state(&self, pool: &str, member: SocketAddr, state: &str) -> Result<()> {
        let accepted_replies = if state == "ready" { &[][..] } else { &[NO_SERVER] };
        self.run_command(
            &format!("set server {pool}/{} state {state}", name_of(member)),
            accepted_replies,
        )
        .await
    }

    /// Lists a backend's servers. HAProxy resolves a name to the first proxy that has it, which may
    /// be a frontend; in that case all proxies are listed.
    async fn servers(&self, pool: &str) -> Result<Vec<Server>> {
        for proxy in [pool, "-1"] {
            let command = format!("show stat {proxy} 6 -1");
            let reply = self.ask(&command).await?;
            match stat::parse(&reply).map(|mut backends| backends.remove(pool)) {
                Some(Some(servers)) => return Ok(servers),
                Some(None) => {}
                None if reply.starts_with("No such proxy") => break,
                None => return Err(refused(&command, &reply)),
            }
        }
        Err(no_backend(pool))
    }

    async fn own(&self, pool: &str, among: &Endpoints) -> Result<Vec<(SocketAddr, Server)>> {
        let named = |server: Server| Some((member_named(&server.name)?, server));
        let servers = self.servers(pool).await?.into_iter().filter_map(named);
        Ok(servers.filter(|(member, _)| among.contains(member)).collect())
    }

    async fn uptime(&self) -> Result<Duration> {
        let reply = self.ask("show info").await?;
        let seconds =
            reply.lines().find_map(|line| line.strip_prefix("Uptime_sec: ")?.parse().ok());
        seconds.map(Duration::from_secs).ok_or_else(|| refused("show info", &reply))
    }

    fn options(&self) -> &str {
        self.spec.options.as_deref().unwrap_or_default()
    }

    /// Adds a server, unless it exists. A new server starts in maintenance.
    async fn add(&self, pool: &str, member: SocketAddr) -> Result<()> {
        let server = format!("{pool}/{}", name_of(member));
        let command = format!("add server {server} {member} {}", self.options());
        self.run_command(command.trim_end(), &["New server registered.", "Already exists"]).await?;
        if self.options().split(' ').any(|word| word == "check") {
            self.run_command(&format!("enable health {server}"), &["not configured"]).await?;
        }
        Ok(())
    }

    /// Gives each of trueup's servers its weight, or else the one that it was added with.
    async fn set_weights(&self, pool: &str, weights: &Weights) -> Result<()> {
        for Server { name, weight, .. } in self.servers(pool).await? {
            let wanted = match member_named(&name).map(|member| weights.get(&member)) {
                Some(None) => "100%".to_owned(),
                Some(Some(&wanted)) if Some(wanted) != weight => wanted.to_string(),
                _ => continue,
            };
            let command = format!("set server {pool}/{name} weight {wanted}");
            self.run_command(&command, &[NO_SERVER]).await?;
        }
        Ok(())
    }

    /// Deletes a server. Returns false while it still has a connection; idle connections close
    /// shortly after this call.
    async fn delete(&self, pool: &str, member: SocketAddr) -> Result<bool> {
        self.set_state(pool, member, "maint").await?;
        let reply = self.ask(&format!("del server {pool}/{}", name_of(member))).await?;
        Ok(reply.contains("Server deleted.") || reply.contains(NO_SERVER))
    }

    /// Applies the change to the config file, if one is set.
    async fn in_file(
        &self,
        pattern: Option<&String>,
        pool: &str,
        change: PoolChange,
    ) -> Result<()> {
        let Some(pattern) = pattern else { return Ok(()) };
        let (folder, pattern) = (self.folder.clone(), pattern.clone());
        let (pool, options) = (pool.to_owned(), self.options().to_owned());
        let write = move || {
            config::change(&config_file::locate(&folder, &pattern, &pool), &pool, &options, &change)
        };
        config_file::on_own_thread(write).await
    }

    /// Returns the members of each pool according to its config file, or `None` if `path` is unset.
    /// An unreadable file counts as empty; the next write reports the error.
    async fn listed(&self, pools: BTreeSet<String>) -> Option<BTreeMap<String, Endpoints>> {
        let (folder, pattern) = (self.folder.clone(), self.spec.path.clone()?);
        let read = move || {
            let mut files = BTreeMap::new();
            let mut members = |pool: &String| {
                let file = files.entry(pattern.replace("{pool}", pool)).or_insert_with(|| {
                    let text = config_file::load(&config_file::locate(&folder, &pattern, pool));
                    config::members(&text.ok().flatten().unwrap_or_default())
                });
                file.remove_entry(pool)
            };
            Ok(pools.iter().filter_map(&mut members).collect())
        };
        Some(config_file::on_own_thread(read).await.unwrap_or_default())
    }

    async fn write_files(&self, pool: &str, change: &PoolChange) -> Result<()> {
        let (paths, owned) = &self.earlier;
        let place = |path: &str| config_file::locate(&self.folder, path, pool);
        let own = self.spec.path.as_deref().map(place);
        for path in paths.iter().filter(|path| own != Some(place(path))) {
            self.in_file(Some(path), pool, PoolChange::draining(owned)).await?;
        }
        self.in_file(self.spec.path.as_ref(), pool, change.clone()).await
    }
}

fn no_backend(pool: &str) -> BalancerError {
    BalancerError::Absent(format!("HAProxy has no backend `{pool}`"))
}

/// `listed` is the result of [`Haproxy::listed`].
fn pool_of(name: &str, servers: Vec<Server>, listed: Option<&BTreeMap<String, Endpoints>>) -> Pool {
    let (mut found, mut down) = (Pool::default(), Vec::new());
    for server in servers {
        match (member_named(&server.name), server.state) {
            (None, ServerState::Up) => found.foreign.extend(server.address),
            (None, _) | (_, ServerState::Maintenance) => {}
            (Some(member), ServerState::Draining) => found.draining.extend([member]),
            (Some(member), state) => {
                found.serving.insert(member);
                found.weights.extend(server.weight.map(|weight| (member, weight)));
                down.extend((state == ServerState::Down).then_some(member));
            }
        }
    }
    found.warning = (!down.is_empty())
        .then(|| format!("HAProxy's health check reports {} down", text::listed(down)));
    if let Some(listed) = listed.map(|all| all.get(name).cloned().unwrap_or_default()) {
        (found.partial, found.serving) = (&found.serving ^ &listed, &found.serving & &listed);
    }
    found
}

fn refused(command: &str, reply: &str) -> BalancerError {
    let advice = if reply.starts_with("Permission denied") {
        "; its socket needs `level admin`"
    } else {
        ""
    };
    let reply = text::shorten(reply.lines().next().unwrap_or_default(), 200);
    format!("HAProxy refused `{command}`: {reply}{advice}").into()
}

#[async_trait]
impl BalancerDriver for Haproxy {
    async fn ping(&self) -> Result<()> {
        self.uptime().await.map(drop)
    }

    async fn read(&self, pool: &str) -> Result<Pool> {
        let servers = self.servers(pool).await?;
        Ok(pool_of(pool, servers, self.listed([pool.to_owned()].into()).await.as_ref()))
    }

    async fn read_all(&self, pools: &BTreeSet<String>) -> Result<Pools> {
        let reply = self.ask(SHOW_ALL).await?;
        let mut backends = stat::parse(&reply).ok_or_else(|| refused(SHOW_ALL, &reply))?;
        let listed = self.listed(pools.clone()).await;
        let mut read = |pool: &str| {
            Ok(pool_of(
                pool,
                backends.remove(pool).ok_or_else(|| no_backend(pool))?,
                listed.as_ref(),
            ))
        };
        Ok(pools.iter().map(|pool| (pool.clone(), read(pool))).collect())
    }

    /// Writes the file first, so that a concurrent reload picks up the new members. A file error is
    /// reported only after traffic has been switched.
    async fn change(&self, pool: &str, change: PoolChange) -> Result<Pool> {
        let written = self.write_files(pool, &change).await;
        for &member in &change.add {
            self.add(pool, member).await?;
        }
        if let Some(weights) = &change.weights {
            self.set_weights(pool, weights).await?;
        }
        // A server that existed may be draining or manually disabled.
        for &member in &change.add {
            self.set_state(pool, member, "ready").await?;
        }
        for (member, _) in self.own(pool, &change.drain).await? {
            self.set_state(pool, member, "drain").await?;
        }
        written?;
        self.read(pool).await
    }

    /// Puts idle servers into maintenance, where they receive no new requests, even from sticky
    /// sessions, and deletes them.
    async fn drain(&self, pool: &str, members: &Endpoints) -> Result<Endpoints> {
        let mut busy = Endpoints::new();
        for (member, server) in self.own(pool, members).await? {
            // A reload that read the file before the change brings the server back.
            if matches!(server.state, ServerState::Up | ServerState::Down) {
                self.set_state(pool, member, "drain").await?;
            }
            if server.sessions > 0 || !self.delete(pool, member).await? {
                busy.insert(member);
            }
        }
        let uptime = self.uptime().await?;
        if uptime < self.wait {
            return Ok(members.clone());
        }
        if uptime < RELOAD_OVERLAP && self.spec.path.is_some() {
            let members = members.clone();
            busy.extend(os::blocking(move || os::port::connected(&members)).await);
        }
        Ok(busy)
    }

    async fn traffic(&self, _: &BTreeSet<String>) -> Result<Measured> {
        let reply = self.ask(SHOW_ALL).await?;
        stat::traffic(&reply).map(Measured::Totals).ok_or_else(|| refused(SHOW_ALL, &reply))
    }

    async fn evict(&self, pool: &str, members: &Endpoints) -> Result<()> {
        for (member, server) in self.own(pool, members).await? {
            self.set_state(pool, member, "maint").await?;
            self.run_command(
                &format!("shutdown sessions server {pool}/{}", server.name),
                &[NO_SERVER],
            )
            .await?;
            while !self.delete(pool, member).await? {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
        Ok(())
    }
}
