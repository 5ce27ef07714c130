//! Gets and renews the certificates of routes with `tls = "auto"` or `"local"`.
//!
//! An agent orders a certificate that one of its own balancers lacks. It claims the order in the
//! store, and stores the result with the private key encrypted. Every agent whose balancers need the
//! certificate then writes it to a private file, from which they load it.

mod acme;
mod authority;
mod files;
mod local;
mod order;
mod signed;
mod wanted;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use tokio_util::task::AbortOnDropHandle;

use self::{
    files::Installer,
    order::Order,
    wanted::{Want, Wanted},
};
use crate::{
    agent::{
        controllers::context::{Blocker, Context},
        supervisor::SupervisorContext,
        workers::WorkerSet,
        writer::Writer,
    },
    drivers::balancer::rule::{certificate_name, wildcard_for},
    kinds::placement,
    model::{
        Address, Phase, Place, Record, Revision, TargetReport, Timestamp,
        certificate::{Certificate, Issued, Issuer, ServedCertificate},
    },
    monitor::{Event, EventKind},
    store::{State, Txn, keys},
};

const MAX_ORDERS: usize = 4;
/// Anyone can ask for a name under a wildcard. So a wildcard gets only this many new ones in this
/// time, which leaves most of Let's Encrypt's 50 a week for the hosts that routes list.
const NEW_NAMES: (usize, Duration) = (20, Duration::from_hours(7 * 24));
const MAX_NAMES: usize = 200;

pub struct Certificates {
    context: Arc<SupervisorContext>,
    writer: Arc<Writer>,
    wanted: (Revision, Wanted),
    installer: Installer,
    orders: BTreeMap<String, AbortOnDropHandle<()>>,
    /// When each route's next order is due.
    due: BTreeMap<Address, Timestamp>,
    /// The names that were refused in the last round, so that each is reported once.
    refused: BTreeSet<String>,
}

/// Returns the name's certificate, if it is the one that is wanted and agents can read its key.
fn current<'a>(state: &'a State, name: &str, want: &Want) -> Option<&'a Issued> {
    let is_current = |issued: &&Issued| {
        let authority = state.authorities.get(Issuer::Local.authority());
        issued.by == want.issuer
            && Some(&issued.key_id) == state.key_id.as_ref()
            && (issued.by != Issuer::Local || authority.is_some_and(|it| it.created <= issued.at))
    };
    state.certificates.get(name)?.issued.as_ref().filter(is_current)
}

fn lists(report: &TargetReport, name: &str) -> bool {
    report.certificates.iter().any(|served| certificate_name(&served.host) == name)
}

impl Certificates {
    pub fn new(context: &Arc<SupervisorContext>, writer: &Arc<Writer>) -> Self {
        let (wanted, orders, due, refused) = Default::default();
        let installer = Installer::new(context, writer);
        Self {
            context: context.clone(),
            writer: writer.clone(),
            wanted,
            installer,
            orders,
            due,
            refused,
        }
    }

    pub fn workers(&mut self) -> &mut dyn WorkerSet {
        self.installer.workers()
    }

    /// Writes the files that have changed, and starts the orders that are due.
    pub fn advance(&mut self, cx: &Context) {
        if self.wanted.0 != cx.state.revision {
            self.wanted = (cx.state.revision, Wanted::of(cx.state));
        }
        self.installer.follow(cx, &self.wanted.1);
        self.orders.retain(|_, order| !order.is_finished());
        self.due.clear();
        let own: BTreeSet<_> = self.wanted.1.all().flat_map(|want| &want.bindings).collect();
        let served =
            own.into_iter().filter_map(|at| cx.bindings.report(at)).flat_map(|it| &it.certificates);
        let names: BTreeSet<_> = served.map(|it| certificate_name(&it.host)).collect();
        let refused_before = std::mem::take(&mut self.refused);
        for name in names {
            let Some(want) = self.wanted.1.get(name).filter(|_| !self.orders.contains_key(name))
            else {
                continue;
            };
            let (state, agent) = (cx.state, cx.here.machine.clone().unwrap_or_else(Place::local));
            let stored = state.certificates.get(name);
            let allowed = stored.map(|it| it.may_order_at(&agent, &want.issuer, want.asked));
            let due =
                current(state, name, want).map(Issued::renew_at).max(allowed).unwrap_or_default();
            if due > cx.now {
                for route in &want.routes {
                    self.due
                        .entry(route.clone())
                        .and_modify(|it| *it = due.min(*it))
                        .or_insert(due);
                }
            } else if let Some(why) = self.refusal(cx, name) {
                if !refused_before.contains(name) {
                    self.context.system.record(Event::new(
                        cx.now,
                        &want.routes[0],
                        EventKind::Failed,
                        why,
                    ));
                }
                self.refused.insert(name.to_owned());
            } else if self.orders.len() < MAX_ORDERS
                && let Some(places) = self.answering(cx, name, want)
            {
                let order = Order {
                    context: self.context.clone(),
                    writer: self.writer.clone(),
                    name: name.to_owned(),
                    want: want.clone(),
                    stored: stored.cloned(),
                    key_id: state.key_id.clone(),
                    agent,
                    places,
                };
                self.orders
                    .insert(name.to_owned(), AbortOnDropHandle::new(tokio::spawn(order.run())));
            }
        }
    }

    /// Returns why a new name under a wildcard gets no certificate.
    fn refusal(&self, cx: &Context, name: &str) -> Option<String> {
        let (stored, wanted) = (&cx.state.certificates, &self.wanted.1);
        let wildcard = wildcard_for(name)
            .filter(|_| wanted.listed(name).is_none() && !stored.contains_key(name))?;
        let is_sibling = |other: &str| {
            wanted.listed(other).is_none() && wildcard_for(other).as_ref() == Some(&wildcard)
        };
        let siblings: Vec<_> = stored.iter().filter(|(other, _)| is_sibling(other)).collect();
        let unstored =
            self.orders.keys().filter(|it| is_sibling(it) && !stored.contains_key(*it)).count();
        let recent =
            siblings.iter().filter(|(_, it)| cx.now.since(it.first_ordered) < NEW_NAMES.1).count();
        (recent + unstored >= NEW_NAMES.0 || siblings.len() + unstored >= MAX_NAMES).then(|| {
            format!(
                "a name under {wildcard} gets no certificate, because the limit is {} new names a week and {MAX_NAMES} in all; list it in `host`",
                NEW_NAMES.0
            )
        })
    }

    /// Returns the places of the balancers that a challenge may reach, once they all have the route.
    /// One that is broken or out of reach holds up no order.
    fn answering(&self, cx: &Context, name: &str, want: &Want) -> Option<BTreeSet<Place>> {
        let mut places = BTreeSet::new();
        for binding in &want.bindings {
            let place = placement::of_binding(cx.state, binding);
            let place = place.filter(|it| !placement::is_unreachable(cx.state, it));
            let Some((place, report)) = place.zip(cx.state.targets.get(binding)) else { continue };
            if report.error.is_none() {
                let is_ready = lists(report, name) || self.wanted.1.listed(name).is_none();
                is_ready.then(|| places.insert(place))?;
            }
        }
        Some(places)
    }

    pub fn next_due(&self, route: &Address) -> Option<Timestamp> {
        self.due.get(route).copied()
    }

    /// Returns why a host of the route does not have the certificate that it asks for. A renewal
    /// that fails is no reason while the old certificate is valid.
    pub fn blocker<'a>(
        &self,
        cx: &Context,
        route: &Record,
        reports: impl Iterator<Item = &'a TargetReport>,
    ) -> Option<Blocker> {
        route.spec.get("tls")?;
        let wanted = &self.wanted.1;
        let of_host = |(balancer, served): (&str, &ServedCertificate)| {
            let name = certificate_name(&served.host);
            if wanted.with_files.contains(&(balancer.to_owned(), served.host.clone())) {
                let expired = served.expires.filter(|&at| at <= cx.now);
                let expired = expired.map(|at| format!("its certificate expired at {at} UTC"));
                return served.error.clone().or(expired).map(|why| (Phase::Failed, why));
            }
            let (want, stored) = (wanted.listed(name)?, cx.state.certificates.get(name));
            let failure = match current(cx.state, name, want).filter(|it| it.expires > cx.now) {
                Some(issued)
                    if served.expires == Some(issued.expires) && served.error.is_none() =>
                {
                    return None;
                }
                Some(_) => self.installer.error().or_else(|| served.error.clone()),
                None => stored
                    .filter(|it| it.has_answered(&want.issuer, want.asked))
                    .and_then(|it| it.error.clone()),
            };
            Some(match failure {
                Some(why) => (Phase::Failed, format!("cannot get a certificate for {name}: {why}")),
                None => (Phase::Working, format!("getting a certificate for {name}")),
            })
        };
        // All hosts have their outcome before one is reported as failed.
        let all =
            reports.flat_map(|report| report.certificates.iter().map(|it| (report.name(), it)));
        let all = all.filter_map(of_host);
        all.min_by_key(|(phase, _)| *phase != Phase::Working)
    }

    /// Removes what no route can use any more. A valid certificate is kept for a route that comes back.
    pub fn remove_unused(&self, cx: &Context, txn: &mut Txn) {
        let wanted = &self.wanted.1;
        let is_unused =
            |name: &str, Certificate { issued, first_ordered, .. }: &Certificate| match issued {
                _ if wanted.listed(name).is_some() => false,
                Some(issued) => issued.expires <= cx.now && wanted.get(name).is_none(),
                None => wanted.get(name).is_none() || cx.now.since(*first_ordered) >= NEW_NAMES.1,
            };
        for (name, _) in cx.state.certificates.iter().filter(|(name, it)| is_unused(name, it)) {
            txn.remove(keys::certificate(name));
        }
    }
}
