//! Serves the control socket, which only the state folder's owner can access, and keeps the
//! listeners and certificates in step with the routes.

use std::{io, net::TcpListener, sync::Arc, time::Duration};

use serde::de::IgnoredAny;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{
    Proxy, answers, files,
    listeners::Listeners,
    takeover::{self, Handover, Predecessors},
};
use crate::{
    drivers::balancer::{
        Pool, PoolChange, Rule,
        builtin::{ControlRequest, TrafficReply},
        rule::Maintenance,
    },
    model::{Endpoints, text::root_cause},
};

const LARGEST_REQUEST: u64 = 32 << 20;
const ANSWER_WITHIN: Duration = Duration::from_secs(2);
/// How often files are checked for changes: usually, and while a certificate is awaited.
const CHECK_EVERY: (Duration, Duration) = (Duration::from_secs(1), Duration::from_millis(100));

pub struct Control {
    pub proxy: Arc<Proxy>,
    pub listeners: Listeners,
    pub predecessors: Predecessors,
}

impl Control {
    /// Never returns.
    pub async fn serve(&mut self, socket: &UnixListener) {
        let mut due = Instant::now();
        loop {
            tokio::select! {
                biased;
                () = sleep_until(due) => {
                    self.proxy.idle.close_expired();
                    self.proxy.http2.close_expired();
                    due = Instant::now() + if self.refresh(&[]) { CHECK_EVERY.1 } else { CHECK_EVERY.0 };
                }
                // Requests are handled one at a time in arrival order, so that an abandoned one
                // cannot overtake the one that corrects it.
                accepted = socket.accept() => match accepted {
                    Ok((stream, _)) => drop(timeout(ANSWER_WITHIN, self.answer(stream)).await),
                    Err(_) => sleep(Duration::from_millis(50)).await,
                },
            }
        }
    }

    /// Opens the routes' ports and loads their certificates. Returns whether one is awaited.
    pub fn refresh(&mut self, inherited: &[TcpListener]) -> bool {
        let proxy = &self.proxy;
        if !proxy.stop.is_cancelled() {
            self.listeners.follow_routes(proxy, inherited);
        }
        proxy.follow_release();
        proxy.certificates.refresh(&proxy.folder(), &proxy.pools.rules())
    }

    /// Returns whether the change calls for a refresh.
    pub fn change(&self, pool: &str, change: PoolChange) -> bool {
        let Proxy { pools, idle, http2, access_log, .. } = &*self.proxy;
        for &member in &change.drain {
            idle.close_to(member);
            http2.close_to(member);
        }
        if let Some(rule) = &change.rule {
            access_log.switch(rule.access_log);
        }
        let needs = |it: &Rule| (it.listen, it.tls.clone().map(|tls| (tls, it.hosts.clone())));
        let new = change.rule.as_ref().map(needs).unwrap_or_default();
        pools.change(pool, change).as_deref().map(needs).unwrap_or_default() != new
    }

    /// Returns what keeps a route from working, whatever members it has.
    fn problem(&self, rule: &Rule) -> Option<String> {
        let proxy = &self.proxy;
        let port = || self.listeners.refusals.get(&rule.listen?).cloned();
        let folder = || files::root(&proxy.folder(), rule.files.as_ref()?).err();
        let page = || {
            let path = rule.maintenance.as_ref().and_then(Maintenance::page)?;
            let error = answers::read_page(proxy, path).err()?;
            Some(format!("cannot read the maintenance page {path}: {}", root_cause(&error)))
        };
        port().or_else(folder).or_else(page)
    }

    /// Describes a pool. See [`Predecessors::draining`] for the last two.
    fn read(&mut self, name: &str, earlier: Vec<Pool>, removed: &Endpoints) -> Pool {
        let mut pool = self.proxy.pools.read(name);
        pool.draining.extend(self.predecessors.draining(name, earlier, removed));
        if let Some(rule) = &pool.rule {
            (pool.problem, pool.certificates) =
                (self.problem(rule), self.proxy.certificates.report(rule));
        }
        pool
    }

    async fn answer(&mut self, mut stream: UnixStream) -> io::Result<()> {
        let mut order = Vec::new();
        (&mut stream).take(LARGEST_REQUEST).read_to_end(&mut order).await?;
        let (request, proxy) = (serde_json::from_slice(&order)?, self.proxy.clone());
        let reply = match &request {
            ControlRequest::Read { pool } if pool.is_empty() => {
                // This is the health check, which a process that accepts nothing must not pass.
                if proxy.stop.is_cancelled() {
                    return Ok(());
                }
                serde_json::to_vec(&Pool { warning: proxy.capacity.warning(), ..Pool::default() })
            }
            ControlRequest::Read { pool } => {
                let earlier = self.predecessors.ask(&request).await;
                serde_json::to_vec(&self.read(pool, earlier, &Endpoints::new()))
            }
            ControlRequest::ReadAll { pools } => {
                let earlier: Vec<Vec<Pool>> = self.predecessors.ask(&request).await;
                let read = |(at, name): (usize, &String)| {
                    self.read(
                        name,
                        earlier.iter().filter_map(|all| all.get(at).cloned()).collect(),
                        &Endpoints::new(),
                    )
                };
                serde_json::to_vec(&pools.iter().enumerate().map(read).collect::<Vec<_>>())
            }
            ControlRequest::Change { pool, .. } | ControlRequest::Release { pool } => {
                let change = match &request {
                    ControlRequest::Change { change, .. } => change.clone(),
                    _ => proxy.pools.releasing(pool),
                };
                let removed = change.drain.clone();
                if self.change(pool, change) {
                    self.refresh(&[]);
                }
                let earlier = self.predecessors.ask(&request).await;
                serde_json::to_vec(&self.read(pool, earlier, &removed))
            }
            ControlRequest::Traffic => {
                let (span, mut pools) = proxy.pools.take_traffic();
                let earlier = self.predecessors.ask::<TrafficReply>(&request).await;
                for (name, traffic) in earlier.into_iter().flat_map(|(_, pools)| pools) {
                    pools.entry(name).or_default().add(traffic);
                }
                serde_json::to_vec(&(span, pools))
            }
            ControlRequest::HandOver => {
                let (pools, certificates) = (proxy.pools.as_changes(), proxy.certificates.export());
                let state = Handover { pools, certificates };
                return takeover::hand_over(&mut stream, self.listeners.sockets(), &state).await;
            }
            ControlRequest::Retire => {
                proxy.retire();
                // The successor asks the earlier processes itself.
                (self.listeners, self.predecessors) = Default::default();
                serde_json::to_vec(&())
            }
        };
        stream.write_all(&reply?).await
    }

    pub async fn retire_predecessors(&mut self) {
        self.predecessors.ask::<IgnoredAny>(&ControlRequest::Retire).await;
    }
}
