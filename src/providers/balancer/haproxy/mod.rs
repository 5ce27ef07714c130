//! HAProxy, through its runtime API. A pool is a backend, and trueup's servers are known by name.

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

use self::stat::{Server, Standing};
use super::{
    Pool, PoolChange, Pools, Target, Trouble,
    socket::{LARGEST_REPLY, Socket},
    target::Result,
    text_file,
};
use crate::{
    model::{Endpoints, Span, text},
    os,
    os::Folder,
};

/// After a reload, for how long an open connection to a member may be a request of the old process.
const OLD_PROCESS_SERVES: Duration = Duration::from_mins(1);
const NO_SERVER: &str = "No such server.";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub socket: String,
    /// The file with the backend's section, to which the servers are written too.
    pub path: Option<String>,
    /// The rest of each server's line.
    pub options: Option<String>,
    pub drain_wait: Option<Span>,
}

/// They go into a command and into a file, and may be the end of neither.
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
    /// After a reload the old process finishes its requests, and cannot be asked about them.
    pub wait: Duration,
    /// Files that the servers were written to before, and the members that may be in them.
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
            0 => Err(format!("{socket} hung up without an answer").into()),
            _ => Ok(String::from_utf8_lossy(&reply).trim().to_owned()),
        }
    }

    /// Errors come as text like any other, so whatever is not a known answer is one.
    async fn order(&self, command: &str, answers: &[&str]) -> Result<()> {
        let reply = self.ask(command).await?;
        if reply.is_empty() || answers.iter().any(|answer| reply.contains(answer)) {
            return Ok(());
        }
        Err(refused(command, &reply))
    }

    async fn set_state(&self, pool: &str, member: SocketAddr, state: &str) -> Result<()> {
        let gone_will_do = if state == "ready" { &[][..] } else { &[NO_SERVER] };
        self.order(&format!("set server {pool}/{} state {state}", name_of(member)), gone_will_do)
            .await
    }

    /// A name stands for the first proxy that has it, which may be a frontend. Then all are listed.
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

    /// A new server starts in maintenance. One that is there may be draining, or disabled by hand.
    async fn add(&self, pool: &str, member: SocketAddr) -> Result<()> {
        let server = format!("{pool}/{}", name_of(member));
        let command = format!("add server {server} {member} {}", self.options());
        self.order(command.trim_end(), &["New server registered.", "Already exists"]).await?;
        if self.options().split(' ').any(|word| word == "check") {
            self.order(&format!("enable health {server}"), &["not configured"]).await?;
        }
        self.set_state(pool, member, "ready").await
    }

    /// False while it still has a connection, which an idle one loses a moment after this.
    async fn delete(&self, pool: &str, member: SocketAddr) -> Result<bool> {
        self.set_state(pool, member, "maint").await?;
        let reply = self.ask(&format!("del server {pool}/{}", name_of(member))).await?;
        Ok(reply.contains("Server deleted.") || reply.contains(NO_SERVER))
    }

    /// Makes the change to a file, if there is one.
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
            config::change(&text_file::locate(&folder, &pattern, &pool), &pool, &options, &change)
        };
        text_file::apart(write).await
    }

    /// The members that each pool has in its file; `None` with no `path`. A file that cannot be read
    /// lists nobody, and the write that follows says why.
    async fn listed(&self, pools: BTreeSet<String>) -> Option<BTreeMap<String, Endpoints>> {
        let (folder, pattern) = (self.folder.clone(), self.spec.path.clone()?);
        let read = move || {
            let mut files = BTreeMap::new();
            let mut members = |pool: &String| {
                let file = files.entry(pattern.replace("{pool}", pool)).or_insert_with(|| {
                    let text = text_file::load(&text_file::locate(&folder, &pattern, pool));
                    config::members(&text.ok().flatten().unwrap_or_default())
                });
                file.remove_entry(pool)
            };
            Ok(pools.iter().filter_map(&mut members).collect())
        };
        Some(text_file::apart(read).await.unwrap_or_default())
    }

    async fn write_files(&self, pool: &str, change: &PoolChange) -> Result<()> {
        let (paths, owned) = &self.earlier;
        let place = |path: &str| text_file::locate(&self.folder, path, pool);
        let own = self.spec.path.as_deref().map(place);
        for path in paths.iter().filter(|path| own != Some(place(path))) {
            self.in_file(Some(path), pool, PoolChange::draining(owned)).await?;
        }
        self.in_file(self.spec.path.as_ref(), pool, change.clone()).await
    }
}

fn no_backend(pool: &str) -> Trouble {
    Trouble::Absent(format!("HAProxy has no backend `{pool}`"))
}

/// `listed` is as [`Haproxy::listed`] gives it.
fn pool_of(name: &str, servers: Vec<Server>, listed: Option<&BTreeMap<String, Endpoints>>) -> Pool {
    let (mut found, mut down) = (Pool::default(), Vec::new());
    for server in servers {
        match (member_named(&server.name), server.standing) {
            (None, Standing::Up) => found.foreign.extend(server.address),
            (None, _) | (_, Standing::Maintenance) => {}
            (Some(member), Standing::Draining) => found.draining.extend([member]),
            (Some(member), standing) => {
                found.serving.insert(member);
                down.extend((standing == Standing::Down).then_some(member));
            }
        }
    }
    found.complaint =
        (!down.is_empty()).then(|| format!("HAProxy's own check has {} down", text::listed(down)));
    if let Some(listed) = listed.map(|all| all.get(name).cloned().unwrap_or_default()) {
        (found.partial, found.serving) = (&found.serving ^ &listed, &found.serving & &listed);
    }
    found
}

fn refused(command: &str, reply: &str) -> Trouble {
    let advice = if reply.starts_with("Permission denied") {
        "; its socket needs `level admin`"
    } else {
        ""
    };
    let reply = text::shorten(reply.lines().next().unwrap_or_default(), 200);
    format!("HAProxy refused `{command}`: {reply}{advice}").into()
}

#[async_trait]
impl Target for Haproxy {
    async fn ping(&self) -> Result<()> {
        self.uptime().await.map(drop)
    }

    async fn read(&self, pool: &str) -> Result<Pool> {
        let servers = self.servers(pool).await?;
        Ok(pool_of(pool, servers, self.listed([pool.to_owned()].into()).await.as_ref()))
    }

    async fn read_all(&self, pools: &BTreeSet<String>) -> Result<Pools> {
        const COMMAND: &str = "show stat -1 6 -1";
        let reply = self.ask(COMMAND).await?;
        let mut backends = stat::parse(&reply).ok_or_else(|| refused(COMMAND, &reply))?;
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

    /// The file changes first, so a reload in between finds the new members. Trouble with the
    /// file keeps no traffic from where it should go.
    async fn change(&self, pool: &str, change: PoolChange) -> Result<Pool> {
        let written = self.write_files(pool, &change).await;
        for &member in &change.add {
            self.add(pool, member).await?;
        }
        for (member, _) in self.own(pool, &change.drain).await? {
            self.set_state(pool, member, "drain").await?;
        }
        written?;
        self.read(pool).await
    }

    /// A server in maintenance gets no new request, not even of a client that sticks to it.
    async fn drain(&self, pool: &str, members: &Endpoints) -> Result<Endpoints> {
        let mut busy = Endpoints::new();
        for (member, server) in self.own(pool, members).await? {
            // A reload that had read the file before the change brings a server back.
            if matches!(server.standing, Standing::Up | Standing::Down) {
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
        if uptime < OLD_PROCESS_SERVES && self.spec.path.is_some() {
            let members = members.clone();
            busy.extend(os::blocking(move || os::port::connected(&members)).await);
        }
        Ok(busy)
    }

    async fn evict(&self, pool: &str, members: &Endpoints) -> Result<()> {
        for (member, server) in self.own(pool, members).await? {
            self.set_state(pool, member, "maint").await?;
            self.order(&format!("shutdown sessions server {pool}/{}", server.name), &[NO_SERVER])
                .await?;
            while !self.delete(pool, member).await? {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
        Ok(())
    }
}
