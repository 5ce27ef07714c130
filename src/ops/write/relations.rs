//! Checks an edited record against the records that it names, or that could claim the same things.

use std::collections::{BTreeMap, BTreeSet};

use super::{edit::refuse, records, staging::Staged};
use crate::{
    engine::graph,
    kinds::{Checked, Kind, balancer, cluster, host, route, service},
    manifest::relations,
    model::{Address, Record},
    ops::stack::{Stack, error::Result},
    store::{Compare, Range, State, Txn, keys},
};

/// Above this many automatic ports, an increase is checked against the ports of all other services.
const MANY_PORTS: u32 = 1000;

/// Checks an edited spec against related records, and makes `txn` conditional on them. Most edits
/// cannot affect other records, and then none are read.
pub async fn check(
    stack: &Stack,
    kind: &dyn Kind,
    before: &Record,
    after: Checked,
    txn: &mut Txn,
) -> Result<()> {
    let (address, store) = (&before.address, &*stack.store);
    let [had, has] = [&before.spec, &after.spec].map(service::automatic_ports);
    let claims_more = has > had.max(MANY_PORTS)
        || kind.placed_claims(address, &after.spec) != kind.placed_claims(address, &before.spec);
    let offers_other = kind.outputs(&after.spec) != kind.outputs(&before.spec);
    // What a route may ask for depends on its balancers.
    let is_routing =
        [route::KIND, balancer::KIND].contains(&kind.name()) && before.spec != after.spec;
    let asks_other_of_cluster = after.mentions.iter().any(|it| it.address.kind() == cluster::KIND)
        && cluster::possible_incompatibilities(&before.spec)
            != cluster::possible_incompatibilities(&after.spec);
    let names_other =
        kind.check(&before.spec).mentions != after.mentions || asks_other_of_cluster || is_routing;
    if !(claims_more || offers_other || names_other) {
        return Ok(());
    }
    let mut ranges = vec![Range::prefix(keys::RECORDS)];
    if !offers_other && !names_other {
        // Services and balancers share the ports of their hosts.
        let rivals =
            BTreeSet::from([kind.name(), service::KIND, balancer::KIND, route::KIND, host::KIND]);
        ranges =
            rivals.iter().map(|kind| Range::Prefix(format!("{}{kind}.", keys::RECORDS))).collect();
    }
    let state = State::load(store, &ranges).await?;
    records::guard_claims(txn, state.revision);
    let mut specs = checked(stack, state.records.values().map(|record| &record.value));
    specs.insert(address.clone(), after);
    if offers_other || names_other {
        let start = BTreeSet::from([address.clone()]);
        let mut read = graph::closure(start.clone(), |at| {
            specs.get(at).map(Checked::dependencies).unwrap_or_default()
        });
        read.extend(records::referrers(store, &start).await?);
        for other in read.iter().filter(|&other| other != address) {
            txn.expect(keys::record(other), state.records.get(other).map(|record| record.revision));
        }
        txn.require(Compare::NoneNewer(keys::referrers(address), state.revision));
    } else {
        for checked in specs.values_mut() {
            checked.mentions.clear();
        }
    }
    refuse(relations::check(&stack.kinds, &specs))
}

fn checked<'a>(
    stack: &Stack,
    records: impl Iterator<Item = &'a Record>,
) -> BTreeMap<Address, Checked> {
    let check = |it: &Record| {
        Some((it.address.clone(), stack.kinds.get(it.address.kind())?.check_record(it)))
    };
    records.filter_map(check).collect()
}

/// Checks the specs that a variable's new value has changed, and makes `txn` conditional on the
/// other records.
pub async fn check_substituted(stack: &Stack, staged: &Staged, txn: &mut Txn) -> Result<()> {
    refuse(staged.problems.clone())?;
    if !staged.has_substituted {
        return Ok(());
    }
    let state = State::load(&*stack.store, &[Range::prefix(keys::RECORDS)]).await?;
    records::guard_claims(txn, state.revision);
    let stored = state.records.values().map(|record| &record.value);
    refuse(relations::check(
        &stack.kinds,
        &checked(stack, stored.chain(staged.changes.values().flatten())),
    ))
}
