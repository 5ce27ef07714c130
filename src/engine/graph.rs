//! Dependency order.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::{algo::kosaraju_scc, graph::DiGraph};

use crate::model::Address;

/// A path that ends where it starts.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("dependency cycle: {}", self.path())]
pub struct Cycle(pub Vec<Address>);

impl Cycle {
    pub fn path(&self) -> String {
        self.0.iter().map(Address::as_str).collect::<Vec<_>>().join(" -> ")
    }
}

/// Sorts the nodes so that each comes after its dependencies. Dependencies that are not nodes are
/// ignored.
pub fn order<'a>(
    nodes: impl IntoIterator<Item = (&'a Address, &'a BTreeSet<Address>)>,
) -> Result<Vec<&'a Address>, Vec<Cycle>> {
    let mut graph = DiGraph::<&Address, ()>::new();
    let nodes: BTreeMap<_, _> = nodes
        .into_iter()
        .map(|(address, needs)| (address, (graph.add_node(address), needs)))
        .collect();
    for &(node, needs) in nodes.values() {
        for &(need, _) in needs.iter().filter_map(|need| nodes.get(need)) {
            graph.add_edge(need, node, ());
        }
    }
    let (mut ordered, mut cycles) = (Vec::new(), Vec::new());
    for component in kosaraju_scc(&graph).into_iter().rev() {
        match component[..] {
            [node] if !graph.contains_edge(node, node) => ordered.push(graph[node]),
            _ => {
                let members = component.iter().map(|&node| (graph[node], nodes[graph[node]].1));
                cycles.push(cycle_among(&members.collect()));
            }
        }
    }
    if cycles.is_empty() { Ok(ordered) } else { Err(cycles) }
}

/// Finds a cycle. Every member depends on some member, so following dependencies must revisit one.
fn cycle_among(members: &BTreeMap<&Address, &BTreeSet<Address>>) -> Cycle {
    let (mut path, mut places) = (Vec::new(), BTreeMap::new());
    let mut next = members.keys().next().copied();
    while let Some(address) = next {
        let met = places.insert(address, path.len());
        path.push(address.clone());
        if let Some(start) = met {
            return Cycle(path.split_off(start));
        }
        next = members[address].iter().find(|need| members.contains_key(need));
    }
    Cycle(path)
}

/// Returns the addresses in `scope`, and the nodes that depend on them directly or indirectly.
pub fn with_dependents<'a>(
    scope: BTreeSet<Address>,
    nodes: impl IntoIterator<Item = (&'a Address, &'a BTreeSet<Address>)>,
) -> BTreeSet<Address> {
    if scope.is_empty() {
        return scope;
    }
    let mut dependents: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (address, needs) in nodes {
        for need in needs {
            dependents.entry(need).or_default().push(address.clone());
        }
    }
    closure(scope, |address| dependents.get(address).cloned().unwrap_or_default())
}

/// Returns the addresses in `scope`, and all those reachable from them through `next`.
pub fn closure<I: IntoIterator<Item = Address>>(
    mut scope: BTreeSet<Address>,
    next: impl Fn(&Address) -> I,
) -> BTreeSet<Address> {
    let mut open: Vec<_> = scope.iter().cloned().collect();
    while let Some(address) = open.pop() {
        open.extend(next(&address).into_iter().filter(|found| scope.insert(found.clone())));
    }
    scope
}
