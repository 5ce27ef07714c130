//! The certificates that the balancer serves. All of them come from files: the user's own, or those
//! that the agent writes. A host keeps its certificate until another one has been loaded.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};
use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio::sync::watch;

use super::certificate::{Certificate, Files, Pem, Stamp};
use crate::{
    drivers::balancer::{
        Rule, certificate_files,
        rule::{self, Tls, wildcard_for},
    },
    model::{certificate::ServedCertificate, text},
    os::{Folder, clock},
};

/// The most names under wildcards that wait for their first certificate, and for how long each does.
const MAX_DEMANDED: (usize, Duration) = (16, Duration::from_mins(1));

type Loaded = Result<Arc<Certificate>, String>;

#[derive(Default)]
pub struct Certificates {
    table: RwLock<Table>,
    loaded: Mutex<BTreeMap<Files, (Stamp, Loaded)>>,
    /// The names under wildcards that clients have asked for, and that have no certificate.
    demanded: Mutex<BTreeMap<String, Instant>>,
    refreshed: watch::Sender<()>,
}

#[derive(Default)]
struct Table {
    /// By host, wildcard, or an empty name for any host.
    hosts: BTreeMap<String, Host>,
    /// The hosts and wildcards with `tls = "auto"`.
    automatic: BTreeSet<String>,
    /// The file with the thumbprint of the stack's ACME account.
    thumbprint: PathBuf,
    /// The users' key files, with links resolved.
    keys: BTreeSet<PathBuf>,
}

#[derive(Default)]
struct Host {
    certificate: Option<Arc<Certificate>>,
    /// Why the certificate is not the one that the route asks for.
    error: Option<String>,
}

impl Table {
    fn is_automatic(&self, name: &str) -> bool {
        self.automatic.contains(name)
            || wildcard_for(name).is_some_and(|it| self.automatic.contains(&it))
    }

    fn find(&self, name: &str) -> Option<&Arc<Certificate>> {
        let of = |name: &str| self.hosts.get(name)?.certificate.as_ref();
        of(name).or_else(|| of(&wildcard_for(name)?)).or_else(|| of(""))
    }
}

fn plain_name(name: &str) -> String {
    name.trim_end_matches('.').to_ascii_lowercase()
}

/// Returns the files for each of a route's hosts. `issued` has the names that the agent has written.
fn files_of<'a>(folder: &Folder, rule: &'a Rule, issued: &'a [String]) -> Vec<(&'a str, Files)> {
    let written = |name: &str| {
        let path = certificate_files::of_name(folder, name);
        Files { chain: path.clone(), key: path }
    };
    let of_host = |host: &'a str| match &rule.tls {
        None => Vec::new(),
        Some(Tls::Files { cert, key }) => {
            vec![(host, Files { chain: cert.into(), key: key.into() })]
        }
        Some(Tls::Auto) if rule::is_wildcard(host) => {
            let under = issued.iter().filter(|name| wildcard_for(name).as_deref() == Some(host));
            under.filter(|name| *name != host).map(|name| (&**name, written(name))).collect()
        }
        Some(_) => vec![(host, written(rule::certificate_name(host)))],
    };
    rule.hosts_or_any().flat_map(of_host).collect()
}

impl Certificates {
    /// Loads the files that are new or have changed. Returns whether a host still has none.
    pub fn refresh(&self, folder: &Folder, rules: &[Arc<Rule>]) -> bool {
        let mut rules: Vec<_> = rules.iter().filter(|rule| rule.tls.is_some()).collect();
        // Where routes share a host, the user's own certificate comes last and so is the one served.
        rules.sort_by_key(|rule| matches!(rule.tls, Some(Tls::Files { .. })));
        let automatic = rules.iter().filter(|rule| rule.tls == Some(Tls::Auto));
        let mut table = Table {
            automatic: automatic.flat_map(|rule| rule.hosts_or_any()).map(str::to_owned).collect(),
            thumbprint: certificate_files::thumbprint(folder),
            ..Table::default()
        };
        let has_wildcard = table.automatic.iter().any(|host| rule::is_wildcard(host));
        let issued = if has_wildcard { certificate_files::names(folder) } else { Vec::new() };
        let (mut loaded, mut used) = (self.loaded.lock(), BTreeMap::new());
        for rule in rules {
            let is_users = matches!(rule.tls, Some(Tls::Files { .. }));
            for (name, files) in files_of(folder, rule, &issued) {
                table.keys.extend(is_users.then(|| folder.resolve(&files.key)));
                let (stamp, result) = &*used.entry(files.clone()).or_insert_with(|| {
                    let stamp = files.stamp(folder);
                    let known = loaded.remove(&files).filter(|(old, _)| *old == stamp);
                    known.unwrap_or_else(|| (stamp, files.load(folder).map(Arc::new)))
                });
                // The agent has yet to write a file of its own that is missing.
                let result = Some(result.clone()).filter(|_| is_users || stamp[0].is_some());
                table.hosts.insert(name.to_owned(), self.next_for(name, &files, result));
            }
        }
        *loaded = used;
        let mut demanded = self.demanded.lock();
        demanded.retain(|name, since| {
            since.elapsed() < MAX_DEMANDED.1 && !table.hosts.contains_key(name)
        });
        let is_waiting = !demanded.is_empty()
            || table.hosts.values().any(|host| host.certificate.is_none() && host.error.is_none());
        drop(demanded);
        *self.table.write() = table;
        self.refreshed.send_replace(());
        is_waiting
    }

    /// Returns what a host serves next. A certificate that works is not replaced by one that does not.
    fn next_for(&self, name: &str, files: &Files, loaded: Option<Loaded>) -> Host {
        let old = self.table.read().hosts.get(name).and_then(|host| host.certificate.clone());
        let new = match loaded {
            Some(Ok(new)) => new,
            failed => return Host { certificate: old, error: failed.and_then(Result::err) },
        };
        let (details, now, file) = (&new.details, clock::now(), files.chain.display());
        let error = if !name.is_empty() && !details.covers(name) {
            Some(format!("{file} is not for {name}, but for {}", text::listed(&details.names)))
        } else if now < details.starts {
            Some(format!("{file} is not valid before {} UTC", details.starts))
        } else {
            let is_older = old.as_ref().is_some_and(|old| old.details.expires > now);
            (details.expires <= now && is_older).then(|| format!("{file} has expired"))
        };
        Host { certificate: if error.is_some() { old.or(Some(new)) } else { Some(new) }, error }
    }

    /// Waits for the certificate of a name under a wildcard with `tls = "auto"`. The agent learns of
    /// the name from [`Self::report`].
    pub async fn demand(&self, name: &str) {
        let (name, mut refreshed) = (plain_name(name), self.refreshed.subscribe());
        let is_missing = || {
            let table = self.table.read();
            !table.hosts.contains_key(&name)
                && table.is_automatic(&name)
                && wildcard_for(&name).is_none_or(|it| !table.hosts.contains_key(&it))
        };
        if !is_missing() {
            return;
        }
        {
            let mut demanded = self.demanded.lock();
            if demanded.len() >= MAX_DEMANDED.0 && !demanded.contains_key(&name) {
                return;
            }
            demanded.entry(name.clone()).or_insert_with(Instant::now);
        }
        while is_missing() && refreshed.changed().await.is_ok() {}
    }

    pub fn can_serve(&self, host: &str) -> bool {
        let (table, name) = (self.table.read(), plain_name(host));
        let is_on_demand = table.is_automatic(&name) && !table.automatic.contains(&name);
        is_on_demand || table.find(&name).is_some()
    }

    pub fn thumbprint_for(&self, host: &str) -> Option<String> {
        let table = self.table.read();
        table.is_automatic(&plain_name(host)).then(|| fs::read_to_string(&table.thumbprint).ok())?
    }

    pub fn is_key(&self, file: &Path) -> bool {
        self.table.read().keys.contains(file)
    }

    /// Returns what is served for each of a route's hosts.
    pub fn report(&self, rule: &Rule) -> Vec<ServedCertificate> {
        let demanded: Vec<_> = self.demanded.lock().keys().cloned().collect();
        let table = self.table.read();
        let mut names = BTreeSet::new();
        for host in rule.hosts_or_any().filter(|_| rule.tls.is_some()) {
            if rule.tls == Some(Tls::Auto) && rule::is_wildcard(host) {
                let known = table.hosts.keys().chain(&demanded).map(String::as_str);
                names.extend(
                    known.filter(|&it| it != host && wildcard_for(it).as_deref() == Some(host)),
                );
            } else {
                names.insert(host);
            }
        }
        let served = |name: &str| {
            let host = table.hosts.get(name);
            let details = host.and_then(|host| Some(&host.certificate.as_ref()?.details));
            ServedCertificate {
                host: name.to_owned(),
                issuer: details.map(|it| it.issuer.clone()),
                starts: details.map(|it| it.starts),
                expires: details.map(|it| it.expires),
                error: host.and_then(|host| host.error.clone()),
            }
        };
        names.into_iter().map(served).collect()
    }

    /// Returns the certificates for a balancer that replaces this one, in case their files no
    /// longer work.
    pub fn export(&self) -> BTreeMap<String, Pem> {
        let table = self.table.read();
        table
            .hosts
            .iter()
            .filter_map(|(name, it)| Some((name.clone(), it.certificate.as_ref()?.pem.clone())))
            .collect()
    }

    pub fn import(&self, all: BTreeMap<String, Pem>) {
        let unnamed = Files { chain: PathBuf::new(), key: PathBuf::new() };
        let host =
            |pem: Pem| Host { certificate: pem.parse(&unnamed).ok().map(Arc::new), error: None };
        self.table.write().hosts.extend(all.into_iter().map(|(name, pem)| (name, host(pem))));
    }
}

impl fmt::Debug for Certificates {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Certificates")
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        let table = self.table.read();
        // A client that connects to an IP address sends no name.
        let any = || {
            let mut all = table.hosts.values().filter_map(|host| host.certificate.as_ref());
            all.clone().find(|it| it.details.has_ip_address()).or_else(|| all.next())
        };
        let found = match hello.server_name() {
            Some(name) => table.find(&plain_name(name)),
            None => table.find("").or_else(any),
        };
        found.map(|certificate| certificate.key.clone())
    }
}
