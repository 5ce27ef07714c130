//! The certificates that the routes ask for.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use crate::{
    drivers::balancer::rule::{Tls, certificate_name, wildcard_for},
    kinds::route::{self, Spec},
    model::{Address, Ask, Revision, certificate::Issuer, fields},
    store::State,
};

const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";

/// A balancer's `acme` table.
#[derive(Clone, Default, Deserialize)]
pub struct AcmeSettings {
    pub email: Option<String>,
    directory: Option<String>,
    pub ca: Option<String>,
}

/// What the routes ask for one host or wildcard.
#[derive(Clone)]
pub struct Want {
    pub issuer: Issuer,
    pub settings: AcmeSettings,
    pub routes: Vec<Address>,
    pub bindings: Vec<Address>,
    /// The newest change of those routes and their balancers, or request to retry one of them.
    pub asked: Revision,
}

#[derive(Default)]
pub struct Wanted {
    by_name: BTreeMap<String, Want>,
    /// The balancers and hosts for which some route has files of its own, which are served instead.
    pub with_files: BTreeSet<(String, String)>,
}

impl Wanted {
    pub fn of(state: &State) -> Self {
        let mut wanted = Self::default();
        for record in state.records_of(route::KIND).filter(|it| it.spec.contains_key("tls")) {
            let Ok(rule) = fields::parse::<Spec>(&record.spec).map(|it| it.rule()) else {
                continue;
            };
            let balancers: Vec<_> =
                route::balancers(&record.spec).filter_map(|it| state.records.get(&it)).collect();
            let settings = balancers
                .iter()
                .find_map(|it| AcmeSettings::deserialize(it.spec.get("acme")?).ok());
            let settings = settings.unwrap_or_default();
            let issuer = match rule.tls {
                Some(Tls::Auto) => {
                    Issuer::Acme(settings.directory.as_deref().unwrap_or(LETS_ENCRYPT).to_owned())
                }
                Some(Tls::Local) => Issuer::Local,
                _ => {
                    for balancer in route::balancers(&record.spec) {
                        let on = |host: &str| (balancer.name().to_owned(), host.to_owned());
                        wanted.with_files.extend(rule.hosts_or_any().map(on));
                    }
                    continue;
                }
            };
            let retries =
                state.requests_for(&record.address).filter(|ask| ask.value >= Ask::Repair);
            let changes =
                balancers.iter().map(|it| it.revision).chain(retries.map(|ask| ask.revision));
            let asked = changes.fold(record.revision, Revision::max);
            for name in rule.hosts_or_any().map(certificate_name) {
                let (routes, bindings) = Default::default();
                let own = Want {
                    issuer: issuer.clone(),
                    settings: settings.clone(),
                    routes,
                    bindings,
                    asked,
                };
                let want = wanted.by_name.entry(name.to_owned()).or_insert(own);
                // A host has one certificate. Every client trusts a public authority's.
                if want.issuer == Issuer::Local {
                    (want.issuer, want.settings) = (issuer.clone(), settings.clone());
                }
                want.asked = want.asked.max(asked);
                want.routes.push(record.address.clone());
                want.bindings.extend(route::bindings(record));
            }
        }
        wanted
    }

    pub fn all(&self) -> impl Iterator<Item = &Want> {
        self.by_name.values()
    }

    /// Returns what is wanted for a name that a route lists.
    pub fn listed(&self, name: &str) -> Option<&Want> {
        self.by_name.get(name)
    }

    /// Also finds a name under a wildcard. HTTP-01 cannot prove control of a wildcard, so each such
    /// name gets a certificate of its own.
    pub fn get(&self, name: &str) -> Option<&Want> {
        let above =
            || self.by_name.get(&wildcard_for(name)?).filter(|it| it.issuer != Issuer::Local);
        self.listed(name).or_else(above)
    }
}
