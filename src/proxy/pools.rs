//! Which member gets a request, and which members are still draining.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use parking_lot::RwLock;

use super::member::Member;
use crate::providers::balancer::{self, PoolChange, Rule};

#[derive(Default)]
pub struct Pools(RwLock<BTreeMap<String, Pool>>);

#[derive(Default)]
struct Pool {
    /// `None` once it is released.
    rule: Option<Arc<Rule>>,
    serving: Vec<Arc<Member>>,
    /// A request holds its member until its last byte, so a member is drained once it is dropped.
    draining: Vec<(SocketAddr, Weak<Member>)>,
    turn: AtomicUsize,
}

pub enum Miss {
    NoRoute,
    NoMember,
}

impl Pool {
    fn drain(&mut self, leaves: impl Fn(&SocketAddr) -> bool) {
        let leaving = self.serving.extract_if(.., |member| leaves(&member.address));
        self.draining.extend(leaving.map(|member| (member.address, Arc::downgrade(&member))));
    }
}

/// How closely a rule fits a request: a host counts first, then the longer path.
fn fit(rule: &Rule, host: &str, path: &str) -> Option<(bool, usize)> {
    let rest = path.strip_prefix(rule.path.as_str());
    let under =
        rule.path == "/" || rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'));
    let at_host = rule.host.as_ref().is_none_or(|only| only.eq_ignore_ascii_case(host));
    (under && at_host).then_some((rule.host.is_some(), rule.path.len()))
}

impl Pools {
    /// The next member in turn that has not been tried for this request, with its pool's rule.
    pub fn pick(
        &self,
        host: &str,
        path: &str,
        tried: &[SocketAddr],
    ) -> Result<(Arc<Member>, Arc<Rule>), Miss> {
        let pools = self.0.read();
        let fitting =
            pools.values().filter_map(|pool| Some((fit(pool.rule.as_ref()?, host, path)?, pool)));
        let (_, pool) = fitting
            .max_by_key(|&(fit, pool)| (fit, !pool.serving.is_empty()))
            .ok_or(Miss::NoRoute)?;
        let turn = pool.turn.fetch_add(1, Ordering::Relaxed) % pool.serving.len().max(1);
        let (earlier, later) = pool.serving.split_at(turn);
        later
            .iter()
            .chain(earlier)
            .find(|member| !tried.contains(&member.address))
            .cloned()
            .zip(pool.rule.clone())
            .ok_or(Miss::NoMember)
    }

    pub fn change(&self, name: &str, change: PoolChange) {
        let mut pools = self.0.write();
        let pool = pools.entry(name.to_owned()).or_default();
        pool.rule = change.rule.map(Arc::new);
        pool.drain(|address| change.drain.contains(address));
        for address in change.add {
            if pool.serving.iter().all(|member| member.address != address) {
                pool.serving.push(Arc::new(Member::new(address)));
            }
        }
    }

    pub fn release(&self, name: &str) {
        if let Some(pool) = self.0.write().get_mut(name) {
            pool.rule = None;
            pool.drain(|_| true);
        }
    }

    pub fn read(&self, name: &str) -> balancer::Pool {
        let mut pools = self.0.write();
        pools.retain(|_, pool| {
            pool.draining.retain(|(_, member)| member.strong_count() > 0);
            pool.rule.is_some() || !pool.draining.is_empty()
        });
        let describe = |pool: &Pool| balancer::Pool {
            rule: pool.rule.as_deref().cloned(),
            serving: pool.serving.iter().map(|member| member.address).collect(),
            draining: pool.draining.iter().map(|&(address, _)| address).collect(),
            ..balancer::Pool::default()
        };
        pools.get(name).map(describe).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::Endpoints, providers::service::endpoint};

    fn change(host: Option<&str>, path: &str, add: &[u16], drain: &[u16]) -> PoolChange {
        let set = |ports: &[u16]| ports.iter().copied().map(endpoint).collect();
        PoolChange {
            rule: Some(Rule {
                host: host.map(str::to_owned),
                path: path.to_owned(),
                ..Rule::default()
            }),
            add: set(add),
            drain: set(drain),
        }
    }

    #[test]
    fn the_host_counts_first_and_then_the_longest_path_by_whole_segments() {
        let pools = Pools::default();
        pools.change("all", change(None, "/", &[1], &[]));
        pools.change("api", change(None, "/api", &[2], &[]));
        pools.change("admin", change(Some("admin.test"), "/", &[3], &[]));
        let port = |host, path| pools.pick(host, path, &[]).ok().unwrap().0.address.port();
        assert_eq!(
            [port("x", "/"), port("x", "/apiary"), port("x", "/api"), port("x", "/api/1")],
            [1, 1, 2, 2]
        );
        assert_eq!(port("ADMIN.test", "/api"), 3);
    }

    #[test]
    fn a_member_drains_until_its_last_request_lets_go() {
        let pools = Pools::default();
        pools.change("p", change(None, "/", &[1], &[]));
        let request = pools.pick("", "/", &[]).ok().unwrap();
        pools.change("p", change(None, "/", &[2], &[1]));
        assert_eq!(pools.pick("", "/", &[]).ok().unwrap().0.address.port(), 2);
        assert_eq!(pools.read("p").draining, Endpoints::from([endpoint(1)]));
        drop(request);
        assert_eq!(pools.read("p").draining, Endpoints::new());
    }
}
