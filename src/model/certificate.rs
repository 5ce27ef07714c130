//! Certificates: those that balancers serve, and those that agents get and share through the store.

use std::{collections::BTreeSet, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Place, Revision, Timestamp};

/// The pause after a failed order. It grows fourfold, which stays within the five failures an hour
/// that Let's Encrypt allows for a name.
const RETRY: (Duration, Duration) = (Duration::from_secs(5), Duration::from_hours(1));
/// A certificate is about to expire in the last sixth of its life, but no earlier than this.
const WARN_WITHIN: Duration = Duration::from_hours(14 * 24);

/// What a balancer serves for one host.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServedCertificate {
    /// Empty for a route that takes any host.
    pub host: String,
    /// These three are `None` while there is no certificate.
    pub issuer: Option<String>,
    pub starts: Option<Timestamp>,
    pub expires: Option<Timestamp>,
    /// Why it is not the certificate that the route asks for.
    pub error: Option<String>,
}

impl ServedCertificate {
    pub fn is_about_to_expire(&self, now: Timestamp) -> bool {
        let validity = self.starts.zip(self.expires);
        validity.is_some_and(|(starts, expires)| {
            expires.since(now) < WARN_WITHIN.min(expires.since(starts) / 6)
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Issuer {
    /// The stack's own authority.
    Local,
    /// The ACME server with this directory URL.
    Acme(String),
}

/// The stack's ACME account, or its own authority.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Authority {
    /// The private key, encrypted with the stack's key.
    pub key: String,
    /// The account's thumbprint, or the authority's certificate.
    pub public: String,
    pub created: Timestamp,
    /// The hosts and machines that have written it to their state folders.
    pub known_to: BTreeSet<Place>,
}

impl Issuer {
    /// Returns the name of its [`Authority`]. One account key serves for every ACME server.
    pub fn authority(&self) -> &'static str {
        if *self == Self::Local { "local" } else { "acme" }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Issued {
    pub by: Issuer,
    pub at: Timestamp,
    pub expires: Timestamp,
    pub chain: String,
    /// The private key, encrypted with the stack's key that has this id.
    pub key: String,
    pub key_id: String,
}

impl Issued {
    fn lifetime(&self) -> Duration {
        self.expires.since(self.at)
    }

    pub fn renew_at(&self) -> Timestamp {
        self.expires - self.lifetime() / 3
    }
}

/// The certificate for one name, and how the orders for it have gone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Certificate {
    pub issued: Option<Issued>,
    pub first_ordered: Timestamp,
    /// The issuer of the latest order, and the newest change or request that the order covers.
    pub ordered_from: Option<Issuer>,
    pub answers: Revision,
    /// The agent whose order is in progress. Another may take over at `next_try`.
    pub ordering: Option<Place>,
    pub next_try: Timestamp,
    /// The failed orders since the last one that succeeded, and the reason for the latest.
    pub failures: u32,
    pub error: Option<String>,
}

impl Certificate {
    /// Returns whether the latest order was for this issuer, and came after revision `asked`.
    pub fn has_answered(&self, issuer: &Issuer, asked: Revision) -> bool {
        self.ordered_from.as_ref() == Some(issuer) && self.answers >= asked
    }

    /// Returns when `agent` may place an order that is needed. A change or a request to retry skips
    /// the pause after a failure.
    pub fn may_order_at(&self, agent: &Place, issuer: &Issuer, asked: Revision) -> Timestamp {
        let waits = match &self.ordering {
            Some(other) => other != agent,
            None => self.has_answered(issuer, asked),
        };
        if waits { self.next_try } else { Timestamp::default() }
    }

    pub fn conclude(&mut self, result: Result<Issued, String>, now: Timestamp) {
        self.ordering = None;
        match result {
            Ok(issued) => {
                // However short its life, a certificate is not ordered again and again.
                self.next_try = now + Duration::from_secs(1);
                (self.issued, self.failures, self.error) = (Some(issued), 0, None);
            }
            Err(error) => {
                let pause =
                    RETRY.0.saturating_mul(4_u32.saturating_pow(self.failures)).min(RETRY.1);
                // A short-lived certificate still gets ten tries before it expires.
                let valid = self.issued.as_ref().filter(|issued| issued.expires > now);
                let longest =
                    valid.map_or(pause, |it| (it.lifetime() / 30).max(Duration::from_secs(1)));
                self.next_try = now + pause.min(longest);
                (self.failures, self.error) = (self.failures.saturating_add(1), Some(error));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn issued(days: u64) -> Issued {
        let (chain, key, key_id) = Default::default();
        let expires = Timestamp(0) + Duration::from_hours(24 * days);
        Issued { by: Issuer::Local, at: Timestamp(0), expires, chain, key, key_id }
    }

    #[test]
    fn a_failing_renewal_keeps_the_certificate_and_backs_off_to_an_hour() {
        let (mut certificate, now) = (Certificate::default(), issued(90).renew_at());
        assert_eq!(now, Timestamp(0) + Duration::from_hours(60 * 24));
        certificate.conclude(Ok(issued(90)), Timestamp(0));
        let mut fail = || {
            certificate.conclude(Err("no".to_owned()), now);
            certificate.next_try.since(now).as_secs()
        };
        let pauses: Vec<_> = (0..40).map(|_| fail()).collect();
        assert_eq!((&pauses[..6], pauses[39]), (&[5, 20, 80, 320, 1280, 3600][..], 3600));
        assert_eq!((certificate.issued, certificate.failures), (Some(issued(90)), 40));
    }

    #[test]
    fn a_request_skips_the_pause_but_not_another_agents_order() {
        let [here, there] = ["host.a", "host.b"].map(|it| Place::at(&it.parse().unwrap()).unwrap());
        let (next_try, answers) = (Timestamp(9), Revision(5));
        let failed = Certificate {
            ordered_from: Some(Issuer::Local),
            answers,
            next_try,
            ..Certificate::default()
        };
        let at =
            |it: &Certificate, asked| it.may_order_at(&here, &Issuer::Local, Revision(asked)).0;
        assert_eq!([at(&failed, 5), at(&failed, 6)], [9, 0]);
        let by = |agent: &Place| Certificate { ordering: Some(agent.clone()), ..failed.clone() };
        assert_eq!([at(&by(&there), 6), at(&by(&here), 5)], [9, 0]);
    }
}
