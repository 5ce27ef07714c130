//! The URL at which a route is reached.

use crate::{
    agent::controllers::context::Context,
    drivers::balancer::{builtin, rule::is_wildcard},
    kinds::{balancer, placement, route::Spec},
    model::Address,
};

/// Returns the route's URL on its first built-in balancer. With `tls` it names a host, which the
/// certificate has to match.
pub fn url(cx: &Context, spec: &Spec) -> Option<String> {
    let entry = |name: &String| cx.state.entry(&Address::new(balancer::KIND, name).ok()?);
    let (rule, mut entries) = (spec.rule(), spec.balancers.iter().filter_map(entry));
    let entry = entries.find(|entry| balancer::url(entry).is_some())?;
    let host = placement::address(cx.state, &entry.place());
    let base = match (
        rule.listen,
        builtin::address_of(entry, "tls_listen").filter(|_| rule.tls.is_some()),
    ) {
        (Some(listen), _) => format!("tcp://{}", builtin::reachable_on(host, listen)),
        (_, Some(listen)) => {
            match (rule.hosts_or_any().find(|it| !it.is_empty() && !is_wildcard(it)), listen.port())
            {
                (Some(name), 443) => format!("https://{name}"),
                (Some(name), port) => format!("https://{name}:{port}"),
                (None, _) => format!("https://{}", builtin::reachable_on(host, listen)),
            }
        }
        (None, None) => balancer::url(entry)?.to_owned(),
    };
    Some(format!("{base}{}", rule.path.trim_end_matches('/')))
}
