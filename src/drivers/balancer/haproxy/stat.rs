//! Parses the CSV reply to `show stat`.

use std::{collections::BTreeMap, net::SocketAddr};

use crate::model::traffic::{Counts, PoolTraffic, Reading};

#[derive(Debug, PartialEq)]
pub struct Server {
    pub name: String,
    pub address: Option<SocketAddr>,
    pub state: ServerState,
    /// The number of active and queued sessions.
    pub sessions: u64,
    pub weight: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ServerState {
    Up,
    /// Failed HAProxy's own health check.
    Down,
    Draining,
    Maintenance,
}

/// Returns each backend's running totals, or `None` if the text is not a `show stat` reply.
pub fn traffic(reply: &str) -> Option<BTreeMap<String, PoolTraffic>> {
    let mut lines = reply.lines();
    let header = cells(lines.next()?.strip_prefix("# ")?);
    let (mut pools, mut members) = (BTreeMap::new(), BTreeMap::new());
    for row in lines.map(cells) {
        let cell = |name| row.get(header.iter().position(|&title| title == name)?).copied();
        let number = |name| cell(name)?.parse::<u64>().ok();
        let sum = |names: &[&'static str]| names.iter().filter_map(|&it| number(it)).sum::<u64>();
        let is_backend = cell("svname") == Some("BACKEND");
        // A backend's 5xx include the replies that HAProxy made up because no server answered. A
        // server has those only as connection and response errors.
        let errors = sum(if is_backend { &["hrsp_5xx"] } else { &["hrsp_5xx", "econ", "eresp"] });
        let requests = errors + sum(&["hrsp_2xx", "hrsp_3xx", "hrsp_4xx", "hrsp_other"]);
        // In TCP mode, HAProxy sees no requests.
        let counts = number("hrsp_5xx").map(|_| Counts { requests, errors, ..Counts::default() });
        let reading = Reading {
            counts,
            in_flight: sum(&["scur"]),
            mean_ms: number("rtime"),
            ..Reading::default()
        };
        if is_backend {
            let members = std::mem::take(&mut members);
            pools.insert(cell("pxname")?.to_owned(), PoolTraffic { total: reading, members });
        } else if let Some(address) = cell("addr").and_then(|it| it.parse().ok()) {
            members.insert(address, reading);
        }
    }
    Some(pools)
}

/// Splits a CSV row. A check's description is quoted if it contains commas.
fn cells(line: &str) -> Vec<&str> {
    let mut quoted = false;
    line.split(|c| {
        quoted ^= c == '"';
        c == ',' && !quoted
    })
    .collect()
}

/// Returns each backend's servers, or `None` if the text is not a `show stat` reply.
pub fn parse(reply: &str) -> Option<BTreeMap<&str, Vec<Server>>> {
    let mut lines = reply.lines();
    let header = cells(lines.next()?.strip_prefix("# ")?);
    let column = |name| header.iter().position(|&title| title == name);
    let [proxy, name, queued, running, status, address, weight] =
        ["pxname", "svname", "qcur", "scur", "status", "addr", "uweight"].map(column);
    let (name, running, status) = (name?, running?, status?);
    // A backend's own row comes after the rows of its servers.
    let (mut backends, mut servers) = (BTreeMap::new(), Vec::new());
    for row in lines.map(cells) {
        let cell = |at: Option<usize>| at.and_then(|at| row.get(at)).copied().unwrap_or_default();
        let count = |at| cell(at).parse().unwrap_or(0_u64);
        if cell(Some(name)) == "BACKEND" {
            backends.insert(cell(proxy), std::mem::take(&mut servers));
            continue;
        }
        servers.push(Server {
            name: cell(Some(name)).to_owned(),
            address: cell(address).parse().ok(),
            state: match cell(Some(status)).split([' ', '(']).next() {
                Some("MAINT") => ServerState::Maintenance,
                Some("DRAIN") => ServerState::Draining,
                Some("DOWN" | "NOLB") => ServerState::Down,
                _ => ServerState::Up,
            },
            sessions: count(Some(running)).saturating_add(count(queued)),
            weight: cell(weight).parse().ok(),
        });
    }
    Some(backends)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const HEADER: &str = "# pxname,svname,qcur,scur,status,last_chk,addr,\n";

    #[test]
    fn columns_are_found_by_name_past_quoted_commas() {
        let reply =
            format!("{HEADER}be,a,1,2,DRAIN 1/3,\"no, sir\",127.0.0.1:80,\nbe,BACKEND,0,2,UP,,,\n");
        let (address, state) = ("127.0.0.1:80".parse().ok(), ServerState::Draining);
        let server = Server { name: "a".into(), address, state, sessions: 3, weight: None };
        assert_eq!(parse(&reply), Some([("be", vec![server])].into()));
        assert_eq!(parse("Unknown command."), None);
    }

    #[test]
    fn fuzzed_replies_give_only_servers_that_they_name() {
        let reply = format!(
            "{HEADER}be,a,1,2,UP,\"no, sir\",[::1]:80,\nbe,b,,0,MAINT,,127.0.0.1:9,\nbe,BACKEND,0,2,UP,,,\n"
        );
        crate::fuzz::run(&[&reply], |text| {
            let Some(servers) = parse(text).and_then(|mut all| all.remove("be")) else {
                return false;
            };
            assert!(servers.len() + 2 <= text.lines().count());
            assert!(servers.iter().all(|it| text.contains(&it.name) && !it.name.contains('\n')));
            true
        });
    }

    proptest! {
        #[test]
        fn no_reply_has_more_servers_than_lines(rows in "[be,\"9 (\nBACKEND]{0,80}") {
            let servers = parse(&format!("{HEADER}{rows}")).unwrap().remove("be").unwrap_or_default();
            prop_assert!(servers.len() <= rows.lines().count());
        }
    }
}
