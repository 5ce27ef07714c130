//! Finds the routes that take over from another.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, BTreeSet},
};

use crate::{
    agent::controllers::context::Context,
    drivers::balancer::Rule,
    kinds::route::{self, RouteBinding, Spec},
    model::{Address, fields},
    store::State,
};

/// Returns each host and path that leads to a route. For a TCP route, that is its address alone.
fn entrances(rule: &Rule) -> Vec<(String, String)> {
    match rule.listen {
        Some(listen) => vec![(listen.to_string(), String::new())],
        None => rule.hosts_or_any().map(|host| (host.to_owned(), rule.path.clone())).collect(),
    }
}

/// Route records, indexed by the pool and by the host and path that they use on a balancer.
#[derive(Default)]
pub struct RouteIndex {
    pub by_pool: BTreeMap<String, Specs>,
    by_host_and_path: BTreeMap<(String, String), Specs>,
}

impl RouteIndex {
    pub fn of(state: &State) -> Self {
        let mut index = Self::default();
        for record in state.records_of(route::KIND) {
            let Ok(spec) = fields::parse::<Spec>(&record.spec) else { continue };
            let (address, rule) = (&record.value.address, spec.rule());
            index
                .by_pool
                .entry(spec.pool(address))
                .or_default()
                .push((address.clone(), spec.clone()));
            for entrance in entrances(&rule) {
                index
                    .by_host_and_path
                    .entry(entrance)
                    .or_default()
                    .push((address.clone(), spec.clone()));
            }
        }
        index
    }
}

type Specs = Vec<(Address, Spec)>;

/// Returns the routes that take over one of this route's pools or paths, as after a rename.
pub fn successors<'a>(
    cx: &Context,
    index: &'a OnceCell<RouteIndex>,
    route: &Address,
) -> BTreeSet<&'a Address> {
    let index = index.get_or_init(|| RouteIndex::of(cx.state));
    let mut found = BTreeSet::new();
    for entry in cx.state.parts(route) {
        let Some(binding) = RouteBinding::recorded(entry) else { continue };
        let is_named =
            |spec: &Spec| spec.balancers.iter().any(|it| Some(&**it) == entry.address.part());
        // An external balancer may have been renamed together with the route.
        let with_pool = index.by_pool.get(&binding.pool).into_iter().flatten();
        let with_pool =
            with_pool.filter(|(_, spec)| !binding.balancer.is_builtin() || is_named(spec));
        let with_path = binding
            .rule
            .iter()
            .flat_map(entrances)
            .filter_map(|it| index.by_host_and_path.get(&it));
        let with_path = with_path.flatten().filter(|(_, spec)| is_named(spec));
        found.extend(with_pool.chain(with_path).map(|(address, _)| address));
    }
    found
}
