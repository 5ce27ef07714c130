//! A route's certificates, as its balancers report them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Spec, bindings, is_in_maintenance, is_paused};
use crate::{
    drivers::balancer::{
        certificate_files,
        rule::{Tls, certificate_name},
    },
    kinds::{KindStatus, kind::When},
    model::{Level, Record, TargetReport, Timestamp, certificate::ServedCertificate, fields, text},
    os::Folder,
    store::State,
};

/// A renewal keeps failing once this many orders in a row have failed.
const KEEPS_FAILING: u32 = 3;

/// The certificate for one host. If the balancers differ, it is the one that expires first.
#[derive(Clone, Debug, Serialize)]
pub struct CertificateView {
    pub host: String,
    /// `auto`, `local` or `files`.
    pub source: &'static str,
    pub issuer: Option<String>,
    pub expires_at: Option<Timestamp>,
    /// Why the latest order failed, or why the files cannot be used.
    pub error: Option<String>,
    pub failures: u32,
    /// Whether it is for a name under a wildcard, which any client can ask for.
    #[serde(skip)]
    is_on_demand: bool,
    #[serde(skip)]
    served: ServedCertificate,
}

pub fn of<'a>(
    state: &State,
    route: &Record,
    reports: impl Iterator<Item = &'a TargetReport>,
) -> Vec<CertificateView> {
    let spec = route.spec.contains_key("tls").then(|| fields::parse::<Spec>(&route.spec).ok());
    let Some(rule) = spec.flatten().map(|spec| spec.rule()) else { return Vec::new() };
    let mut all: Vec<_> = reports.flat_map(|report| &report.certificates).collect();
    all.sort_by_key(|served| std::cmp::Reverse((served.error.is_none(), served.expires)));
    let worst: BTreeMap<_, _> = all.into_iter().map(|served| (&served.host, served)).collect();
    let source = match rule.tls {
        Some(Tls::Auto) => "auto",
        Some(Tls::Local) => "local",
        _ => "files",
    };
    let view = |served: &ServedCertificate| {
        let name = certificate_name(&served.host);
        let stored = state.certificates.get(name).filter(|_| source != "files");
        CertificateView {
            host: if served.host.is_empty() { "any host" } else { name }.to_owned(),
            source,
            issuer: served.issuer.clone(),
            expires_at: served.expires,
            error: served.error.clone().or_else(|| stored?.error.clone()),
            failures: stored.map_or(0, |it| it.failures),
            is_on_demand: rule.hosts_or_any().all(|host| host != served.host),
            served: served.clone(),
        }
    };
    worst.into_values().map(view).collect()
}

/// Like [`of`], from the agents' last reports.
pub fn reported(state: &State, route: &Record) -> Vec<CertificateView> {
    of(state, route, bindings(route).filter_map(|it| Some(&state.targets.get(&it)?.value)))
}

impl CertificateView {
    /// Returns what is wrong with it. `Down` is about this host alone.
    pub fn trouble(&self, now: Timestamp) -> Option<(Level, String)> {
        let (host, why) =
            (&self.host, self.error.as_ref().map(|it| format!(": {it}")).unwrap_or_default());
        let Some(expires) = self.expires_at else {
            let level = if self.error.is_some() { Level::Down } else { Level::Starting };
            let what = if self.error.is_some() { "there is no" } else { "waiting for the" };
            return (!self.is_on_demand)
                .then(|| (level, format!("{what} certificate for {host}{why}")));
        };
        if expires <= now {
            let level = if self.is_on_demand { Level::Warning } else { Level::Down };
            return Some((level, format!("the certificate for {host} has expired{why}")));
        }
        let what = match () {
            () if self.failures >= KEEPS_FAILING => "cannot be renewed, and ",
            () if self.served.error.is_some() => "cannot be replaced, and ",
            () if self.served.is_about_to_expire(now) => "",
            () => return None,
        };
        let left = text::age(expires.since(now));
        Some((Level::Warning, format!("the certificate for {host} {what}expires in {left}{why}")))
    }
}

/// Returns what a route's row and details say about its certificates, and about a pause.
pub(super) fn status(folder: &Folder, state: &State, route: &Record) -> KindStatus {
    let all = reported(state, route);
    let mut details = Vec::new();
    for view in &all {
        details.push(match view.issuer.as_ref().zip(view.expires_at) {
            Some((issuer, at)) => {
                ("tls", format!("{}, from {issuer}, expires", view.host), Some(When::Future(at)))
            }
            None => ("tls", format!("{} has no certificate", view.host), None),
        });
        details.extend(view.error.clone().map(|error| ("", error, None)));
    }
    if route.spec["tls"] == "local" {
        let path = certificate_files::local_authority(folder);
        let path = path.strip_prefix(folder.root()).unwrap_or(&path).display();
        details.push(("", format!("clients have to trust {path}"), None));
    }
    let summary = match all.iter().filter_map(|view| view.expires_at).min() {
        _ if is_in_maintenance(&route.spec) => Some(("maintenance".to_owned(), None)),
        _ if is_paused(&route.spec) => Some(("paused".to_owned(), None)),
        first => first.map(|at| ("tls".to_owned(), Some(When::Future(at)))),
    };
    let details =
        details.into_iter().map(|(label, text, at)| (label.to_owned(), (text, at))).collect();
    KindStatus { condition: None, summary, details }
}
