//! Routes requests to pool members, and tracks which members are still draining.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
    time::Instant,
};

use parking_lot::{Mutex, RwLock};

use super::{meter::Meter, path, request::OwnReply};
use crate::drivers::balancer::{self, PoolChange, Rule, builtin::TrafficReply, weights::Weights};

const NO_ROUTE: OwnReply = OwnReply(404, "no route for this host and path");

/// A request holds a reference to its member until its last byte, so a member is drained once all
/// references are dropped.
pub type Member = Arc<SocketAddr>;

/// The table, and when its traffic was last collected.
pub struct Pools(RwLock<Table>, Mutex<Instant>);

impl Default for Pools {
    fn default() -> Self {
        Self(RwLock::default(), Instant::now().into())
    }
}

#[derive(Default)]
struct Table {
    pools: BTreeMap<String, Pool>,
    /// Pool names by host (empty for any host), then by normalised path. Two pools share a key
    /// while a route is being renamed.
    routes: BTreeMap<String, BTreeMap<String, BTreeSet<String>>>,
}

#[derive(Default)]
struct Pool {
    /// `None` once the pool is released.
    rule: Option<Arc<Rule>>,
    serving: Vec<Member>,
    draining: Vec<(SocketAddr, Weak<SocketAddr>)>,
    weights: Weights,
    /// The running sum of the serving members' weights. Empty if there are no weights.
    weight_sums: Vec<u64>,
    turn: AtomicUsize,
    meter: Arc<Meter>,
}

impl Pool {
    fn drain(&mut self, leaves: impl Fn(&SocketAddr) -> bool) {
        let leaving = self.serving.extract_if(.., |member| leaves(member));
        self.draining.extend(leaving.map(|member| (*member, Arc::downgrade(&member))));
    }

    fn sum_weights(&mut self) {
        let weighted = self.serving.iter().filter(|_| !self.weights.is_empty());
        let sums = weighted.scan(0, |sum, member| {
            *sum += u64::from(self.weights.get(member).copied().unwrap_or(1));
            Some(*sum)
        });
        self.weight_sums = sums.collect();
    }

    /// Returns the position of the member whose turn it is.
    fn next_turn(&self) -> usize {
        let turn = self.turn.fetch_add(1, Ordering::Relaxed);
        let Some(&total) = self.weight_sums.last() else { return turn % self.serving.len().max(1) };
        // Multiples of the golden ratio spread evenly and have no period, so a canary gets its share
        // of even a few requests, and of each kind of request that comes at a regular interval.
        let fraction = (turn as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32;
        self.weight_sums.partition_point(|&sum| sum <= (fraction * total) >> 32)
    }
}

impl Table {
    /// Matches by host first, then by the longest path prefix of whole segments.
    fn route(&self, host: &str, path: &str) -> Option<&BTreeSet<String>> {
        let by_host = [host, ""].into_iter().filter_map(|host| self.routes.get(host));
        let starts = || {
            let shorter = path.rmatch_indices('/').map(|(at, _)| &path[..at.max(1)]);
            [path].into_iter().chain(shorter)
        };
        by_host.into_iter().find_map(|paths| starts().find_map(|start| paths.get(start)))
    }

    fn set_rule(&mut self, name: &str, rule: Option<Rule>) -> &mut Pool {
        let pool = self.pools.entry(name.to_owned()).or_default();
        let old = std::mem::replace(&mut pool.rule, rule.map(Arc::new));
        for (rule, is_new) in [(&old, false), (&pool.rule, true)] {
            let Some(rule) = rule else { continue };
            let host = rule.host.as_deref().unwrap_or_default().trim_end_matches('.');
            let paths = self.routes.entry(host.to_owned()).or_default();
            let start = path::normalised(&rule.path);
            let names = paths.entry(start.to_string()).or_default();
            if is_new {
                names.insert(name.to_owned());
            } else if names.remove(name) && names.is_empty() {
                paths.remove(&*start);
            }
        }
        pool
    }
}

impl Pools {
    /// Returns the next member, in round-robin order or by weight, that this request has not tried, and its pool's
    /// rule and meter. If the pool has no such member, the request is counted as unanswered.
    pub fn pick(
        &self,
        host: &str,
        path: &str,
        tried: &[SocketAddr],
    ) -> Result<(Member, Arc<Rule>, Arc<Meter>), OwnReply> {
        let (host, path) = (host.to_ascii_lowercase(), path::normalised(path));
        let (resolutions, table) = (path::resolutions(&path), self.0.read());
        let names = table.route(&host, &path).ok_or(NO_ROUTE)?;
        // The path is forwarded unchanged, so it must stay within its route however the instance
        // resolves it.
        for resolved in &resolutions {
            if table.route(&host, resolved).ok_or(NO_ROUTE)? != names {
                return Err(OwnReply(400, "the path's `..` leads to another route"));
            }
        }
        let pools = names.iter().filter_map(|name| table.pools.get(name));
        let pool = pools.max_by_key(|pool| !pool.serving.is_empty()).ok_or(NO_ROUTE)?;
        let (earlier, later) = pool.serving.split_at(pool.next_turn().min(pool.serving.len()));
        let member = later.iter().chain(earlier).find(|&member| !tried.contains(member));
        if let Some((member, rule)) = member.zip(pool.rule.clone()) {
            return Ok((member.clone(), rule, pool.meter.clone()));
        }
        pool.meter.count_unanswered();
        Err(match tried {
            [] => OwnReply(503, "no healthy instance"),
            _ => OwnReply(502, "no instance answered"),
        })
    }

    pub fn take_traffic(&self) -> TrafficReply {
        let of_pool = |(name, pool): (&String, &Pool)| {
            // The pool itself holds one reference to each serving member.
            let serving = pool.serving.iter().map(|it| (**it, Arc::strong_count(it) - 1));
            let draining = pool.draining.iter().map(|(at, it)| (*at, it.strong_count()));
            Some((name.clone(), pool.meter.take(serving.chain(draining))?))
        };
        let since = std::mem::replace(&mut *self.1.lock(), Instant::now());
        (since.elapsed(), self.0.read().pools.iter().filter_map(of_pool).collect())
    }

    pub fn change(&self, name: &str, change: PoolChange) {
        let mut table = self.0.write();
        let pool = table.set_rule(name, change.rule);
        pool.drain(|address| change.drain.contains(address));
        for address in change.add {
            if pool.serving.iter().all(|member| **member != address) {
                pool.serving.push(address.into());
            }
        }
        if let Some(weights) = change.weights {
            pool.weights = weights;
        }
        pool.sum_weights();
    }

    pub fn release(&self, name: &str) {
        let mut table = self.0.write();
        let pool = table.set_rule(name, None);
        pool.drain(|_| true);
        (pool.weights, pool.weight_sums) = Default::default();
    }

    pub fn read(&self, name: &str) -> balancer::Pool {
        let mut table = self.0.write();
        let Some(pool) = table.pools.get_mut(name) else { return balancer::Pool::default() };
        pool.draining.retain(|(_, member)| member.strong_count() > 0);
        let described = balancer::Pool {
            rule: pool.rule.as_deref().cloned(),
            serving: pool.serving.iter().map(|member| **member).collect(),
            draining: pool.draining.iter().map(|&(address, _)| address).collect(),
            weights: pool.weights.clone(),
            ..balancer::Pool::default()
        };
        if described == balancer::Pool::default() {
            table.pools.remove(name);
        }
        described
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{kinds::service::endpoint, model::Endpoints};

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
            weights: None,
        }
    }

    #[test]
    fn the_host_counts_first_and_then_the_longest_path_by_whole_segments() {
        let pools = Pools::default();
        pools.change("all", change(None, "/", &[1], &[]));
        pools.change("api", change(None, "/api", &[2], &[]));
        pools.change("admin", change(Some("admin.test"), "/", &[3], &[]));
        let port = |host, path| pools.pick(host, path, &[]).unwrap().0.port();
        assert_eq!(
            [port("x", "/"), port("x", "/apiary"), port("x", "/api"), port("x", "/api/1")],
            [1, 1, 2, 2]
        );
        assert_eq!(port("ADMIN.test", "/api"), 3);
    }

    #[test]
    fn a_member_drains_until_its_last_request_finishes() {
        let pools = Pools::default();
        pools.change("p", change(None, "/", &[1], &[]));
        let request = pools.pick("", "/", &[]).unwrap();
        pools.change("p", change(None, "/", &[2], &[1]));
        assert_eq!(pools.pick("", "/", &[]).unwrap().0.port(), 2);
        assert_eq!(pools.read("p").draining, Endpoints::from([endpoint(1)]));
        drop(request);
        assert_eq!(pools.read("p").draining, Endpoints::new());
    }

    #[test]
    fn a_member_gets_its_share_of_every_kind_of_request_until_the_weights_are_removed() {
        let pools = Pools::default();
        let weigh = |weights: &[(u16, u32)]| {
            let weights = Some(weights.iter().map(|&(port, it)| (endpoint(port), it)).collect());
            pools.change("p", PoolChange { weights, ..change(None, "/", &[1, 2, 3, 4], &[]) });
            (0..1000).map(|_| pools.pick("", "/", &[]).unwrap().0.port()).collect::<Vec<_>>()
        };
        let ports = weigh(&[(1, 3), (2, 1), (3, 3), (4, 3)]);
        for step in [1, 2, 5, 10] {
            let own = ports.iter().step_by(step).filter(|&&port| port == 2).count();
            assert!(own.abs_diff(100 / step) <= 2, "{own} of every {step}");
        }
        assert_eq!(weigh(&[]).iter().filter(|&&port| port == 2).count(), 250);
    }

    #[test]
    fn dot_segments_never_lead_out_of_a_route() {
        let pools = Pools::default();
        pools.change("public", change(None, "/public", &[1], &[]));
        pools.change("admin", change(None, "/admin", &[2], &[]));
        let routed = |path| pools.pick("", path, &[]).map(|(it, ..)| it.port()).map_err(|it| it.0);
        for path in
            ["/public/a/../b", "/public/./.well-known", "/%70ublic/a%2Fb", "/public/..a/b.."]
        {
            assert_eq!(routed(path), Ok(1), "{path}");
        }
        for path in [
            "/public/../private",
            "/public/%2e%2E/private",
            "/public/..%2fprivate",
            "/public/..;/private",
            "/public//../private",
            "/public/..\\private",
            "/public/a%2fb/../../private",
            "/public/..",
            "/private/../public",
        ] {
            assert_eq!(routed(path), Err(404), "{path}");
        }
        assert_eq!(routed("/public/../admin"), Err(400));
    }
}
