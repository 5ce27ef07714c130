//! Finds the pool for a request's host and path, or for a TCP port.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Instant,
};

use parking_lot::{Mutex, RwLock};

use super::{own_reply::OwnReply, path, pool::Pool};
use crate::drivers::balancer::{
    self, PoolChange, Rule, builtin::TrafficReply, rule::wildcard_for, weights::Weights,
};

const NO_ROUTE: OwnReply = OwnReply(404, "no route for this host and path");

/// The table, and when its traffic was last collected.
pub struct Pools(RwLock<Table>, Mutex<Instant>);

impl Default for Pools {
    fn default() -> Self {
        Self(RwLock::default(), Instant::now().into())
    }
}

/// The pools that a request could go to. There are two while a route is being renamed.
type Names = BTreeSet<String>;

#[derive(Default)]
struct Table {
    pools: BTreeMap<String, Arc<Pool>>,
    /// By host (empty for any host), then by normalised path.
    routes: BTreeMap<String, BTreeMap<String, Names>>,
    ports: BTreeMap<SocketAddr, Names>,
    /// The new address of each TCP route that has moved, by its old one. Connections that were
    /// accepted there still reach the route.
    moved: BTreeMap<SocketAddr, SocketAddr>,
}

/// Adds a name under a key, or removes it together with a key that is left empty.
fn list<K: Ord>(index: &mut BTreeMap<K, Names>, key: K, name: &str, is_listed: bool) {
    let mut names = index.remove(&key).unwrap_or_default();
    if is_listed {
        names.insert(name.to_owned());
    } else {
        names.remove(name);
    }
    index.extend((!names.is_empty()).then_some((key, names)));
}

impl Table {
    /// Matches by host first, then by the longest path prefix of whole segments.
    fn route(&self, host: &str, path: &str) -> Option<&Names> {
        let on = |host: &str| {
            let paths = self.routes.get(host)?;
            let shorter = path.rmatch_indices('/').map(|(at, _)| &path[..at.max(1)]);
            [path].into_iter().chain(shorter).find_map(|start| paths.get(start))
        };
        on(host).or_else(|| on(&wildcard_for(host)?)).or_else(|| on(""))
    }

    fn choose(&self, names: &Names) -> Option<(Arc<Pool>, Arc<Rule>)> {
        let pools = names.iter().filter_map(|name| self.pools.get(name));
        let pool = pools.max_by_key(|pool| names.len() > 1 && pool.has_members())?;
        Some((pool.clone(), pool.rule()?))
    }

    fn index(&mut self, name: &str, rule: &Rule, is_listed: bool) {
        if let Some(listen) = rule.listen {
            return list(&mut self.ports, listen, name, is_listed);
        }
        for host in rule.hosts_or_any() {
            let paths = self.routes.entry(host.to_owned()).or_default();
            list(paths, path::normalised(&rule.path).into_owned(), name, is_listed);
        }
    }
}

impl Pools {
    pub fn find(&self, host: &str, path: &str) -> Result<(Arc<Pool>, Arc<Rule>), OwnReply> {
        let has_capitals = host.bytes().any(|byte| byte.is_ascii_uppercase());
        let host: Cow<_> =
            if has_capitals { host.to_ascii_lowercase().into() } else { host.into() };
        let path = path::normalised(path);
        let (resolutions, table) = (path::resolutions(&path), self.0.read());
        let names = table.route(&host, &path).ok_or(NO_ROUTE)?;
        // The path is forwarded unchanged, so it must stay within its route however the instance
        // resolves it.
        for resolved in &resolutions {
            if table.route(&host, resolved).ok_or(NO_ROUTE)? != names {
                return Err(OwnReply(400, "the path's `..` leads to another route"));
            }
        }
        table.choose(names).ok_or(NO_ROUTE)
    }

    pub fn on_port(&self, listen: SocketAddr) -> Option<(Arc<Pool>, Arc<Rule>)> {
        let table = self.0.read();
        table.choose(
            table.ports.get(&listen).or_else(|| table.ports.get(table.moved.get(&listen)?))?,
        )
    }

    /// Returns the addresses of the TCP routes.
    pub fn ports(&self) -> BTreeSet<SocketAddr> {
        self.0.read().ports.keys().copied().collect()
    }

    /// Returns the addresses that routes have left for one that is `refused`.
    pub fn ports_left_for(&self, refused: impl Fn(&SocketAddr) -> bool) -> BTreeSet<SocketAddr> {
        let Table { moved, ports, .. } = &mut *self.0.write();
        moved.retain(|_, new| ports.contains_key(new));
        moved.iter().filter(|(_, new)| refused(new)).map(|(&old, _)| old).collect()
    }

    pub fn rules(&self) -> Vec<Arc<Rule>> {
        self.0.read().pools.values().filter_map(|pool| pool.rule()).collect()
    }

    pub fn take_traffic(&self) -> TrafficReply {
        let of_pool =
            |(name, pool): (&String, &Arc<Pool>)| Some((name.clone(), pool.take_traffic()?));
        let since = std::mem::replace(&mut *self.1.lock(), Instant::now());
        (since.elapsed(), self.0.read().pools.iter().filter_map(of_pool).collect())
    }

    /// Returns the rule that the pool had before.
    pub fn change(&self, name: &str, change: PoolChange) -> Option<Arc<Rule>> {
        let mut table = self.0.write();
        let pool = table.pools.entry(name.to_owned()).or_default().clone();
        let old = pool.rule();
        for (rule, is_listed) in [(old.as_deref(), false), (change.rule.as_ref(), true)] {
            let Some(rule) = rule else { continue };
            table.index(name, rule, is_listed);
        }
        let listen = |rule: Option<&Rule>| rule?.listen;
        if let Some((old, new)) =
            listen(old.as_deref()).zip(listen(change.rule.as_ref())).filter(|(old, new)| old != new)
        {
            table.moved.values_mut().filter(|it| **it == old).for_each(|it| *it = new);
            table.moved.insert(old, new);
        }
        pool.change(change);
        old
    }

    /// Returns the change that takes all members and the rule from a pool.
    pub fn releasing(&self, name: &str) -> PoolChange {
        PoolChange {
            weights: Some(Weights::new()),
            ..PoolChange::draining(&self.read(name).serving)
        }
    }

    pub fn read(&self, name: &str) -> balancer::Pool {
        let described = self.0.read().pools.get(name).map(|pool| pool.describe());
        if described == Some(balancer::Pool::default()) {
            self.0.write().pools.remove(name);
        }
        described.unwrap_or_default()
    }

    /// Returns the changes that would give another balancer the same pools.
    pub fn as_changes(&self) -> Vec<(String, PoolChange)> {
        let mut changes = Vec::new();
        for (name, pool) in &self.0.read().pools {
            let balancer::Pool { rule, serving: add, weights, .. } = pool.describe();
            let (Some(rule), hosts) = (rule, pool.plain_hosts()) else { continue };
            if rule.tls.is_some() && !hosts.is_empty() {
                let plain = Rule { hosts: hosts.into_iter().collect(), tls: None, ..rule.clone() };
                changes.push((
                    name.clone(),
                    PoolChange { rule: Some(plain), ..PoolChange::default() },
                ));
            }
            let change = PoolChange {
                rule: Some(rule),
                add,
                weights: Some(weights),
                ..PoolChange::default()
            };
            changes.push((name.clone(), change));
        }
        changes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        kinds::service::endpoint,
        model::Endpoints,
        proxy::pool::{Hold, Member, Pick},
    };

    fn change(host: Option<&str>, path: &str, add: &[u16], drain: &[u16]) -> PoolChange {
        let set = |ports: &[u16]| ports.iter().copied().map(endpoint).collect();
        PoolChange {
            rule: Some(Rule {
                hosts: host.map(str::to_owned).into_iter().collect(),
                path: path.to_owned(),
                ..Rule::default()
            }),
            add: set(add),
            drain: set(drain),
            weights: None,
        }
    }

    fn pick(pools: &Pools, host: &str, path: &str) -> Result<Member, u16> {
        match pools.find(host, path).map_err(|own| own.0)?.0.pick(&[], &Hold::default()) {
            Pick::Member(member) => Ok(member),
            _ => Err(503),
        }
    }

    #[test]
    fn a_wildcard_stands_for_one_label_and_yields_to_a_whole_name() {
        let pools = Pools::default();
        pools.change("any", change(Some("*.shop.test"), "/", &[1], &[]));
        pools.change("www", change(Some("www.shop.test"), "/", &[2], &[]));
        let ports = [
            "a.shop.test",
            "www.shop.test",
            "shop.test",
            "a.b.shop.test",
            "ashop.test",
            ".shop.test",
        ]
        .map(|host| pick(&pools, host, "/").map(|member| member.port()));
        assert_eq!(ports, [Ok(1), Ok(2), Err(404), Err(404), Err(404), Err(404)]);
    }

    #[test]
    fn the_host_counts_first_and_then_the_longest_path_by_whole_segments() {
        let pools = Pools::default();
        pools.change("all", change(None, "/", &[1], &[]));
        pools.change("api", change(None, "/api", &[2], &[]));
        pools.change("admin", change(Some("admin.test"), "/", &[3], &[]));
        let port = |host, path| pick(&pools, host, path).unwrap().port();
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
        let request = pick(&pools, "", "/").unwrap();
        pools.change("p", change(None, "/", &[2], &[1]));
        assert_eq!(pick(&pools, "", "/").unwrap().port(), 2);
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
            (0..1000).map(|_| pick(&pools, "", "/").unwrap().port()).collect::<Vec<_>>()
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
        let routed = |path| pick(&pools, "", path).map(|it| it.port());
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
