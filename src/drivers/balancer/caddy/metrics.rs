//! Reads a pool's traffic from Caddy's metrics.
//!
//! Caddy counts requests by server and by the name of the route's handler, and not by pool. So a
//! pool has counts only if no other handler shares those two labels. For upstreams, Caddy gives
//! only the requests in flight.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::Value;

use super::endpoint;
use crate::model::traffic::{Counts, PoolTraffic, Reading};

/// What a request counts as if it took longer than Caddy's last bound, which is 10 s.
const SLOWEST: Duration = Duration::from_secs(11);

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Returns the `reverse_proxy` handlers at any depth of a handler.
fn proxies(handler: &Value) -> Vec<&Value> {
    if handler["handler"] == "reverse_proxy" {
        return vec![handler];
    }
    items(&handler["routes"]).flat_map(|route| items(&route["handle"])).flat_map(proxies).collect()
}

/// Returns the running totals of one server's handler, from the text of `/metrics`.
fn counts(text: &str, server: &str, handler: &str) -> Counts {
    let (mut counts, mut timed, mut failed, mut within) =
        (Counts::default(), 0, 0, BTreeMap::new());
    let mut seconds = 0.0;
    for line in text.lines().filter_map(|line| line.strip_prefix("caddy_http_")) {
        let Some((name, rest)) = line.split_once('{') else { continue };
        let Some((labels, value)) = rest.rsplit_once("} ") else { continue };
        let label = |wanted: &str| {
            let mut pairs = labels.split(',').filter_map(|pair| pair.split_once('='));
            pairs.find(|(name, _)| *name == wanted).map(|(_, value)| value.trim_matches('"'))
        };
        if (label("server"), label("handler")) != (Some(server), Some(handler)) {
            continue;
        }
        let value = value.parse::<f64>().unwrap_or_default();
        seconds += if name == "request_duration_seconds_sum" { value } else { 0.0 };
        // Large counts are written like `1.2e+06`.
        #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "a count")]
        let value = value as u64;
        match name {
            "requests_total" => counts.requests += value,
            "request_errors_total" => failed += value,
            "request_duration_seconds_count" => {
                timed += value;
                counts.errors +=
                    if label("code").is_some_and(|it| it.starts_with('5')) { value } else { 0 };
            }
            "request_duration_seconds_bucket" => {
                let bound = label("le").and_then(|it| it.parse().ok()).unwrap_or(f64::INFINITY);
                *within
                    .entry(Duration::try_from_secs_f64(bound).unwrap_or(SLOWEST))
                    .or_default() += value;
            }
            _ => {}
        }
    }
    // Caddy 2.6 leaves a request that no upstream answered out of the histogram.
    counts.errors += counts.requests.saturating_sub(timed).min(failed);
    let mut faster = 0;
    for (bound, count) in within {
        counts.latency.record(bound, u64::saturating_sub(count, faster));
        faster = count;
    }
    let total = Duration::try_from_secs_f64(seconds).unwrap_or_default();
    counts.latency.total_micros = total.as_micros().try_into().unwrap_or(u64::MAX);
    counts
}

/// `upstreams` is the reply to `/reverse_proxy/upstreams`, and `text` that to `/metrics`.
pub fn traffic(
    pools: &BTreeSet<String>,
    config: &Value,
    upstreams: &Value,
    text: &str,
) -> BTreeMap<String, PoolTraffic> {
    let (http, mut found) = (&config["apps"]["http"], BTreeMap::new());
    let in_flight: BTreeMap<_, _> = items(upstreams)
        .filter_map(|it| Some((it["address"].as_str()?, it["num_requests"].as_u64()?)))
        .collect();
    for (name, server) in http["servers"].as_object().into_iter().flatten() {
        let is_counted = !http["metrics"].is_null() || !server["metrics"].is_null();
        let handlers: Vec<_> =
            items(&server["routes"]).flat_map(|it| items(&it["handle"])).collect();
        for handler in &handlers {
            let (inside, label) =
                (proxies(handler), handler["handler"].as_str().unwrap_or_default());
            let is_alone = inside.len() == 1
                && handlers.iter().filter(|it| it["handler"] == label).count() == 1;
            for proxy in inside {
                let Some(pool) = proxy["@id"].as_str().and_then(|id| pools.get(id)) else {
                    continue;
                };
                let member = |upstream: &Value| {
                    let in_flight = *in_flight.get(upstream["dial"].as_str()?)?;
                    Some((endpoint(upstream)?.0, Reading { in_flight, ..Reading::default() }))
                };
                let members: BTreeMap<_, _> =
                    items(&proxy["upstreams"]).filter_map(member).collect();
                let total = Reading {
                    counts: (is_counted && is_alone).then(|| counts(text, name, label)),
                    in_flight: members.values().map(|it| it.in_flight).sum(),
                    ..Reading::default()
                };
                found.insert(pool.clone(), PoolTraffic { total, members });
            }
        }
    }
    found
}
