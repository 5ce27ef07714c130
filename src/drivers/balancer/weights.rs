//! Member weights, with which a balancer gives canaries their share of the requests.

use std::{collections::BTreeMap, net::SocketAddr};

use crate::model::{Endpoints, traffic::float};

/// Empty if all members get the same share.
pub type Weights = BTreeMap<SocketAddr, u32>;

/// The highest weight that HAProxy takes.
const HIGHEST: u32 = 256;
/// How far the ratio of the two weights may be from the exact one.
const TOLERANCE: f64 = 0.03;

/// Returns weights that give the `canaries` among the `members` this percentage of the requests.
/// They are as low as they can be, because a pool may also have servers that are not trueup's.
pub fn for_canaries(members: &Endpoints, canaries: &Endpoints, share: u32) -> Weights {
    let (new, old) = (members.intersection(canaries).count(), members.difference(canaries).count());
    if new == 0 || old == 0 {
        return Weights::new();
    }
    let exact =
        f64::from(share) / f64::from(100 - share.min(99)) * float(old as u64) / float(new as u64);
    let (low, high) = lowest_pair(exact.max(1.0 / exact));
    let (new, old) = if exact < 1.0 { (low, high) } else { (high, low) };
    members.iter().map(|it| (*it, if canaries.contains(it) { new } else { old })).collect()
}

/// Returns the lowest two weights that have about this ratio, which is at least 1.
fn lowest_pair(ratio: f64) -> (u32, u32) {
    let fits =
        |low: u32, high: u32| (f64::from(high) / f64::from(low) / ratio - 1.0).abs() <= TOLERANCE;
    let pair = |low| Some((low, (low..=HIGHEST).find(|&high| fits(low, high))?));
    (1..=HIGHEST).find_map(pair).unwrap_or((1, HIGHEST))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kinds::service::endpoint;

    fn share_of(new: u16, old: u16, share: u32) -> f64 {
        let (members, canaries) = ((0..new + old).map(endpoint), (0..new).map(endpoint));
        let weights = for_canaries(&members.collect(), &canaries.collect(), share);
        assert!(weights.values().all(|it| (1..=HIGHEST).contains(it)));
        let own: u32 = weights.values().take(new.into()).sum();
        100.0 * f64::from(own) / f64::from(weights.values().sum::<u32>())
    }

    #[test]
    fn canaries_get_their_share_within_three_percent_of_it() {
        for (new, old) in [(1, 1), (1, 3), (2, 2), (2, 7), (1, 64), (3, 200)] {
            for share in [1, 5, 10, 25, 33, 50, 75] {
                let found = share_of(new, old, share);
                assert!(
                    (found / f64::from(share) - 1.0).abs() <= 0.031,
                    "{new} {old} {share}: {found}"
                );
            }
        }
    }

    #[test]
    fn a_share_beyond_the_highest_weight_gets_that_weight() {
        assert!((share_of(1, 768, 50) - 25.0).abs() < 0.01);
    }

    #[test]
    fn one_version_alone_needs_no_weights() {
        let members = Endpoints::from([endpoint(1)]);
        assert_eq!(for_canaries(&members, &members, 10), Weights::new());
        assert_eq!(for_canaries(&members, &Endpoints::new(), 10), Weights::new());
    }
}
