//! Merges the endpoints that several targets serve.

use std::{collections::BTreeSet, net::SocketAddr};

pub type Endpoints = BTreeSet<SocketAddr>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Merged {
    /// The endpoints that every target serves.
    Serving(Endpoints),
    /// These targets did not answer, so the common set is unknown.
    Unknown(Vec<String>),
    NoTargets,
}

/// Intersects the targets' sets. `None` means that the target did not answer.
pub fn merge<'a>(targets: impl IntoIterator<Item = (&'a str, Option<&'a Endpoints>)>) -> Merged {
    let mut common: Option<Endpoints> = None;
    let mut silent = Vec::new();
    for (name, served) in targets {
        match served {
            Some(served) => common = Some(common.map_or_else(|| served.clone(), |c| &c & served)),
            None => silent.push(name.to_owned()),
        }
    }
    if silent.is_empty() {
        common.map_or(Merged::NoTargets, Merged::Serving)
    } else {
        Merged::Unknown(silent)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: [u8; 4] = [127, 0, 0, 1];
    const B: [u8; 4] = [127, 0, 0, 2];

    fn set(hosts: &[([u8; 4], &[u16])]) -> Endpoints {
        hosts
            .iter()
            .flat_map(|&(ip, ports)| ports.iter().map(move |&port| (ip, port).into()))
            .collect()
    }

    fn merged(one: &Endpoints, two: &Endpoints) -> Merged {
        let merged = merge([("one", Some(one)), ("two", Some(two))]);
        assert_eq!(merged, merge([("two", Some(two)), ("one", Some(one))]));
        merged
    }

    #[test]
    fn a_port_counts_when_every_target_serves_it() {
        let one = set(&[(A, &[80, 443, 53]), (B, &[80])]);
        let two = set(&[(A, &[80, 443]), (B, &[80])]);
        assert_eq!(merged(&one, &two), Merged::Serving(set(&[(A, &[80, 443]), (B, &[80])])));
    }

    #[test]
    fn a_port_listed_twice_by_one_target_is_not_served_by_two() {
        assert_eq!(merged(&set(&[(A, &[80, 80])]), &set(&[])), Merged::Serving(set(&[])));
    }

    #[test]
    fn a_port_listed_twice_still_counts_once() {
        let (one, two) = (set(&[(A, &[80, 80, 443])]), set(&[(A, &[80, 443])]));
        assert_eq!(merged(&one, &two), Merged::Serving(set(&[(A, &[80, 443])])));
    }

    #[test]
    fn an_address_with_no_common_port_is_not_served() {
        assert_eq!(merged(&set(&[(A, &[80])]), &set(&[(A, &[443])])), Merged::Serving(set(&[])));
    }

    #[test]
    fn an_unreachable_target_makes_the_result_unknown_and_is_named() {
        let merged = merge([("one", Some(&set(&[(A, &[80])]))), ("two", None)]);
        assert_eq!(merged, Merged::Unknown(vec!["two".to_owned()]));
    }

    #[test]
    fn no_targets_is_not_success() {
        assert_eq!(merge([]), Merged::NoTargets);
    }
}
