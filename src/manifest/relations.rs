//! Checks rules that span records: references exist and are compatible, nothing is claimed twice,
//! and there are no cycles.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use crate::{
    engine::graph,
    kinds::{Checked, Kind, Kinds, host, route, service, var},
    model::{
        Address, Fields, Place,
        limits::{MAX_RECORD_BYTES, MAX_STACK_BYTES, RECORD_TOO_LARGE, stack_too_large},
        place::{HOST, ON},
        text,
    },
    os::port,
    schema::{Mention, Problem},
};

/// The limit on "did you mean" hints, each of which compares a name with all the others.
pub(super) const MAX_HINTS: usize = 20;

/// Returns the problems between records. `specs` must include every record that any of them
/// references.
pub fn check(kinds: &Kinds, specs: &BTreeMap<Address, Checked>) -> Vec<(Address, Problem)> {
    let mut found = Vec::new();
    let (mut claimed, mut misses) = (BTreeMap::new(), 0);
    let mut ports = Ports::new();
    let host = specs.keys().find(|address| address.kind() == HOST);
    for (address, checked) in specs {
        let Some(kind) = kinds.get(address.kind()) else { continue };
        let mut report = |problem| found.push((address.clone(), problem));
        for mention in &checked.mentions {
            match specs.get(&mention.address).zip(kinds.get(mention.address.kind())) {
                // Skip a referenced record that has its own problems, since they may be the cause
                // of a mismatch here.
                Some((theirs, _)) if !theirs.problems.is_empty() => {}
                Some((theirs, other)) => kind
                    .check_mention((&checked.spec, mention), other, &theirs.spec)
                    .into_iter()
                    .for_each(&mut report),
                None => {
                    misses += 1;
                    report(missing(mention, (misses <= MAX_HINTS).then_some(specs)));
                }
            }
        }
        if !checked.problems.is_empty() {
            continue;
        }
        if let Some(host) = host.filter(|_| kind.needs_on() && !checked.spec.contains_key(ON)) {
            let why = format!("is required when the stack has hosts, such as on = [\"{host}\"]");
            report(Problem::at(ON, why));
        }
        let mut reported = BTreeSet::new();
        let on_others = checked.mentions.iter().filter_map(|Mention { address: other, .. }| {
            Some(kind.claims_on((address, &checked.spec), other, &specs.get(other)?.spec))
        });
        for (field, thing) in
            kind.placed_claims(address, &checked.spec).into_iter().chain(on_others.flatten())
        {
            let owner = *claimed.entry(thing.clone()).or_insert(address);
            if owner != address && reported.insert(field.clone()) {
                report(Problem::at(&field, format!("{thing} already belongs to {owner}")));
            }
        }
        let taken = port_taken(&mut ports, specs, kind, address);
        taken.filter(|_| reported.is_empty()).into_iter().for_each(report);
    }
    found.extend(too_many_automatic_ports(specs));
    found.extend(too_large_with_variables(specs));
    let dependencies: Vec<_> = specs.values().map(Checked::dependencies).collect();
    for cycle in graph::order(specs.keys().zip(&dependencies)).err().into_iter().flatten() {
        let [first, second, ..] = &cycle.0[..] else { continue };
        let mention = specs[first].mentions.iter().find(|mention| mention.address == *second);
        let path = mention.map(|mention| mention.path.clone()).unwrap_or_default();
        found.push((first.clone(), Problem { path, message: cycle.to_string() }));
    }
    found
}

/// Returns the first service at which a machine runs out of automatic ports.
fn too_many_automatic_ports(specs: &BTreeMap<Address, Checked>) -> Option<(Address, Problem)> {
    let mut wanted = BTreeMap::<_, usize>::new();
    let mut services = specs.iter().filter(|(address, _)| address.kind() == service::KIND);
    services.find_map(|(address, Checked { spec, .. })| {
        let named = Place::named_in(spec);
        let places = if named.is_empty() { vec![Place::local()] } else { named };
        let count = service::automatic_ports(spec) as usize;
        let shares =
            (0..).zip(&places).filter(|(_, place)| !place.is_cluster()).map(|(at, place)| {
                let total = wanted.entry(place.clone()).or_default();
                *total += count.saturating_sub(at).div_ceil(places.len());
                *total
            });
        let (total, most) = (shares.max()?, port::AUTOMATIC.len());
        let why = || {
            format!("needs {total} automatic ports on one machine in total, but only {most} are available")
        };
        (total > most).then(|| (address.clone(), Problem::at(service::COUNT, why())))
    })
}

/// Returns the first record that exceeds the record or stack size limit once its variables are
/// substituted.
fn too_large_with_variables(specs: &BTreeMap<Address, Checked>) -> Option<(Address, Problem)> {
    let mut total = 0;
    specs.iter().find_map(|(address, checked)| {
        let mut own = 0;
        let used = checked.mentions.iter().filter(|it| it.address.kind() == var::KIND);
        used.into_iter().find_map(|Mention { path, address: used, .. }| {
            let size = var::value(&specs.get(used)?.spec).len() as u64;
            (own, total) = (own + size, total + size);
            let why = (own > MAX_RECORD_BYTES).then(|| RECORD_TOO_LARGE.to_owned());
            let message = why.or_else(|| (total > MAX_STACK_BYTES).then(stack_too_large))?;
            Some((address.clone(), Problem { path: path.clone(), message }))
        })
    })
}

/// The listeners on each port of each host, with their IP addresses. A host of `None` is this
/// machine.
type Ports<'a> = BTreeMap<(Option<Place>, u16), Vec<(IpAddr, &'a Address)>>;

/// Adds the record's ports to `ports` and returns the first conflict. Two different listen
/// addresses still conflict if one is a wildcard, or resolves to the other's host address.
fn port_taken<'a>(
    ports: &mut Ports<'a>,
    specs: &BTreeMap<Address, Checked>,
    kind: &dyn Kind,
    address: &'a Address,
) -> Option<Problem> {
    let covers = |wide: IpAddr, ip: IpAddr| {
        wide == ip || (wide.is_unspecified() && (wide.is_ipv6() || ip.is_ipv4()))
    };
    let (spec, mut found) = (&specs[address].spec, None);
    let places = |spec: &Fields| {
        let named = Place::named_in(spec);
        let unplaced = named.is_empty().then_some(None);
        named.into_iter().filter(Place::is_host).map(Some).chain(unplaced)
    };
    // A route listens wherever its balancers are.
    let owners: Vec<_> = match address.kind() {
        route::KIND => {
            route::balancers(spec).filter_map(|it| Some(&specs.get(&it)?.spec)).collect()
        }
        _ => vec![spec],
    };
    for place in owners.into_iter().flat_map(places) {
        let ip = place.as_ref().and_then(|it| host::address(&specs.get(it.address())?.spec));
        for (field, listen) in kind.listens(spec, ip) {
            let (ip, holders) = (
                listen.ip().to_canonical(),
                ports.entry((place.clone(), listen.port())).or_default(),
            );
            let holder =
                holders.iter().find(|&&(theirs, _)| covers(theirs, ip) || covers(ip, theirs));
            found = found.or_else(|| {
                Some(Problem::at(field, format!("{listen} already belongs to {}", holder?.1)))
            });
            holders.push((ip, address));
        }
    }
    found
}

fn missing(mention: &Mention, among: Option<&BTreeMap<Address, Checked>>) -> Problem {
    let wanted = &mention.address;
    let known = || among.into_iter().flat_map(BTreeMap::keys);
    let of_kind = known().filter(|address| address.kind() == wanted.kind());
    let names: Vec<&str> = of_kind.map(Address::name).collect();
    let hint = if names.is_empty() {
        let near = text::nearest(wanted.as_str(), known().map(Address::as_str));
        near.map(|near| format!("; did you mean `{near}`?")).unwrap_or_default()
    } else {
        text::suggestion(wanted.name(), &names)
    };
    Problem { path: mention.path.clone(), message: format!("there is no {wanted}{hint}") }
}
