//! One order for a certificate, from its claim to its stored result.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio::time::{sleep, timeout};

use super::{acme, authority, local, wanted::Want};
use crate::{
    agent::{supervisor::SupervisorContext, writer::Writer},
    engine::within,
    model::{
        Place,
        certificate::{Authority, Certificate, Issued, Issuer},
        text,
    },
    monitor::{Event, EventKind},
    os::tls::Details,
    secrets::{Keys, keys::KEY_MISSING},
    store::{self, Stored, Txn, keys},
};

const ORDER_WITHIN: Duration = Duration::from_mins(2);
/// How long after that another agent takes the order over.
const CLAIM_SLACK: Duration = Duration::from_secs(30);
/// How long other hosts get to learn the account's thumbprint.
const SPREAD_WITHIN: Duration = Duration::from_secs(10);
const STORE_RETRY: Duration = Duration::from_secs(1);

pub struct Order {
    pub context: Arc<SupervisorContext>,
    pub writer: Arc<Writer>,
    pub name: String,
    pub want: Want,
    pub stored: Option<Stored<Certificate>>,
    pub key_id: Option<String>,
    pub agent: Place,
    /// Where the balancers are that may have to answer the challenge.
    pub places: BTreeSet<Place>,
}

impl Order {
    pub async fn run(self) {
        match self.claim().await {
            Ok(Some(claimed)) => self.finish(claimed).await,
            Ok(None) => {}
            Err(_) => sleep(STORE_RETRY).await,
        }
        self.context.wake.notify_one();
    }

    /// Returns `None` if another agent was first.
    async fn claim(&self) -> Result<Option<Stored<Certificate>>, String> {
        let (now, want) = (self.writer.system.now(), &self.want);
        let first = || Certificate { first_ordered: now, ..Certificate::default() };
        let mut claimed = self.stored.as_ref().map_or_else(first, |it| it.value.clone());
        if !claimed.has_answered(&want.issuer, want.asked) {
            claimed.error = None;
        }
        (claimed.ordered_from, claimed.answers) = (Some(want.issuer.clone()), want.asked);
        (claimed.ordering, claimed.next_try) =
            (Some(self.agent.clone()), now + ORDER_WITHIN + CLAIM_SLACK);
        let (key, mut txn) = (keys::certificate(&self.name), Txn::default());
        txn.expect(key.clone(), self.stored.as_ref().map(|it| it.revision)).put(key, &claimed);
        Ok(self.writer.commit(txn).await?.map(|revision| Stored { revision, value: claimed }))
    }

    /// The result is dropped if another agent has taken the order over meanwhile.
    async fn finish(&self, Stored { revision, value: mut certificate }: Stored<Certificate>) {
        let result = within(ORDER_WITHIN, self.issue()).await.flatten();
        let result = result.map_err(|why| text::shorten(&text::printable(&why), 500));
        let (name, now) = (&self.name, self.writer.system.now());
        let (kind, message) = match &result {
            Ok(it) => (
                EventKind::Certificate,
                format!(
                    "got a certificate for {name}, valid for {}",
                    text::age(it.expires.since(now))
                ),
            ),
            Err(why) => (EventKind::Failed, format!("cannot get a certificate for {name}: {why}")),
        };
        tracing::info!("{message}");
        self.writer.system.record(Event::new(now, &self.want.routes[0], kind, message));
        certificate.conclude(result, now);
        let mut txn = Txn::default();
        txn.expect(keys::certificate(name), Some(revision))
            .put(keys::certificate(name), &certificate);
        while self.writer.commit(txn.clone()).await.is_err() {
            sleep(STORE_RETRY).await;
        }
    }

    async fn issue(&self) -> Result<Issued, String> {
        let (folder, Want { issuer, settings, .. }) = (&self.context.folder, &self.want);
        let keys = Keys::read(folder).using(self.key_id.as_deref());
        let key_id = self.key_id.clone().filter(|_| keys.current().is_some()).ok_or(KEY_MISSING)?;
        let (authority, key) = authority::open(&self.writer, folder, issuer, &keys).await?;
        let signed = match issuer {
            Issuer::Local => {
                local::issue(&self.name, (&authority.public, &key), self.writer.system.now())?
            }
            Issuer::Acme(directory) => {
                let _ = timeout(SPREAD_WITHIN, self.wait_until_known()).await;
                acme::issue(folder, &self.name, (directory, settings), &key).await?
            }
        };
        let first = CertificateDer::from_pem_slice(signed.chain.as_bytes()).ok();
        let details = first
            .and_then(|it| Details::of(&it))
            .ok_or("the certificate that came back is not valid")?;
        let at = self.writer.system.now();
        if details.expires <= at {
            return Err("the certificate that came back has expired; check the clock".to_owned());
        }
        let key = keys.encrypt(&signed.key).ok_or(KEY_MISSING)?;
        Ok(Issued {
            by: issuer.clone(),
            at,
            expires: details.expires,
            chain: signed.chain,
            key,
            key_id,
        })
    }

    async fn wait_until_known(&self) {
        let (store, key) =
            (self.writer.session.store(), keys::authority(self.want.issuer.authority()));
        let is_known = |it: Stored<Authority>| {
            it.known_to.is_superset(&self.places) && it.known_to.contains(&self.agent)
        };
        while !store::read(&**store, &key).await.is_ok_and(|it| it.is_some_and(is_known)) {
            sleep(Duration::from_millis(50)).await;
        }
    }
}
