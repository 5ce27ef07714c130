//! Passes the stack's key between folders that share a store, without storing the key itself.
//!
//! Each agent keeps a request in the store with its own public key and the ids of the keys that it
//! has. A command that lacks the key writes one too. Anyone who has more keys encrypts them to that
//! public key. So getting the key requires write access to the store, which already allows reading
//! the agents' files.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::Stack;
use crate::{
    model::{Id, Revision},
    secrets::{Keys, keys::Recipient},
    store::{self, Range, State, Stored, Txn, Watch, keys},
};

/// How long to wait for a running agent's answer.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Request {
    public: String,
    lease: Id,
    has: BTreeSet<String>,
    parcel: Option<String>,
}

impl Request {
    fn put(&self) -> Txn {
        Txn::default().put_leased(self.lease, keys::key_request(&self.public), self).clone()
    }
}

/// Yields the current requests, and then yields them again after each change.
struct Requests<'a> {
    stack: &'a Stack,
    watch: Option<Box<dyn Watch>>,
    listed: Option<Revision>,
}

impl<'a> Requests<'a> {
    fn of(stack: &'a Stack) -> Self {
        Self { stack, watch: None, listed: None }
    }

    async fn next(&mut self) -> store::Result<Vec<Stored<Request>>> {
        let (store, range) = (&self.stack.store, [Range::prefix(keys::KEY_REQUESTS)]);
        if let Some(listed) = self.listed {
            let watch = self.watch.get_or_insert_with(|| store.watch(&range, listed));
            while watch
                .next()
                .await
                .map(|it| it.put.is_empty() && it.removed.is_empty() && !it.reset)?
            {}
        }
        let listing = store.list(&range).await?;
        self.listed = Some(listing.revision);
        Ok(listing.items.iter().filter_map(|item| item.decode().ok()).collect())
    }
}

/// Sends `held` to each request that lacks some of the keys. Returns whether all of them already
/// had every key.
async fn answer(stack: &Stack, held: &Keys, requests: Vec<Stored<Request>>) -> bool {
    let lacking: Vec<_> =
        requests.into_iter().filter(|it| !it.has.is_superset(&held.ids())).collect();
    let is_done = lacking.is_empty();
    for Stored { revision, value } in lacking.into_iter().filter(|it| it.parcel.is_none()) {
        let mut txn = Request { parcel: held.encrypt_for(&value.public), ..value }.put();
        txn.expect(txn.writes[0].key().to_owned(), Some(revision));
        // The request is under the requester's lease, which may have expired.
        let _ = stack.store.commit(Arc::new(txn)).await;
    }
    is_done
}

/// Sends running agents the keys that they lack, and waits briefly until they have them.
pub async fn offer(stack: &Stack, held: &Keys) {
    if stack.here.shared {
        let mut requests = Requests::of(stack);
        let offered = async {
            // An agent registers shortly before it writes its request, so wait for those requests
            // too.
            let up = State::load(&*stack.store, &keys::under(&[keys::PRESENCES])).await?.presences;
            loop {
                let all = requests.next().await?;
                let has_asked = |lease| all.iter().any(|it| it.lease == lease);
                let all_have_asked =
                    up.values().all(|it| it.format < keys::FORMAT || has_asked(it.lease));
                if answer(stack, held, all).await && all_have_asked {
                    return Ok::<_, store::StoreError>(());
                }
            }
        };
        let _ = timeout(ANSWER_TIMEOUT, offered).await;
    }
}

/// Requests the keys of an agent that has the key with this id. Returns none if no such agent is
/// running or this user has read-only access.
pub async fn ask(stack: &Stack, id: &str) -> Vec<String> {
    let Some(recipient) = Recipient::new().filter(|_| stack.here.shared) else { return Vec::new() };
    let (mut requests, mut lease) = (Requests::of(stack), None);
    let asked = async {
        loop {
            let all = requests.next().await.ok()?;
            if let Some(parcel) = all
                .iter()
                .find(|it| it.public == recipient.public)
                .and_then(|it| it.parcel.as_ref())
            {
                return recipient.open(parcel);
            }
            all.iter().find(|it| it.has.contains(id))?;
            if lease.is_none() {
                let lease = *lease.insert(stack.store.grant().await.ok()?);
                let request = Request {
                    public: recipient.public.clone(),
                    lease,
                    has: BTreeSet::new(),
                    parcel: None,
                };
                let _ = stack.store.commit(Arc::new(request.put())).await.ok()?;
            }
        }
    };
    let received = timeout(ANSWER_TIMEOUT, asked).await;
    if let Some(lease) = lease {
        let _ = stack.store.revoke(lease).await;
    }
    received.ok().flatten().unwrap_or_default()
}

/// Runs the agent's side of the exchange until the agent exits.
pub async fn serve(stack: &Stack, lease: Id) {
    let Some(recipient) = Recipient::new() else { return };
    let mut requests = Requests::of(stack);
    loop {
        let served = async {
            let mut all = requests.next().await?;
            let own =
                all.iter().position(|it| it.public == recipient.public).map(|at| all.remove(at));
            let received = own.as_ref().and_then(|own| recipient.open(own.parcel.as_ref()?));
            let held = Keys::read(&stack.folder).with(received.unwrap_or_default());
            held.save(&stack.folder)?;
            if own.is_none_or(|own| own.has != held.ids() || own.parcel.is_some()) {
                let request = Request {
                    public: recipient.public.clone(),
                    lease,
                    has: held.ids(),
                    parcel: None,
                };
                let _ = stack.store.commit(Arc::new(request.put())).await?;
            }
            answer(stack, &held, all).await;
            Ok::<_, store::StoreError>(())
        };
        if served.await.is_err() {
            sleep(Duration::from_secs(1)).await;
            requests = Requests::of(stack);
        }
    }
}
