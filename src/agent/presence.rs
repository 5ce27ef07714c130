//! Announces this agent in the store, and serves remote calls.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::writer::Writer;
use crate::{
    model::{Place, Presence},
    ops::{self, Error, Stack, key_exchange, remote},
    os::{self, cgroup},
    store::{self, Commit, Item, Range, Session, Txn, keys},
};

fn shared_places(stack: &Stack) -> impl Iterator<Item = Place> {
    stack.here.places().filter(|place| !place.is_local())
}

/// Registers this agent for its places. The folder's lock allows one agent per folder; this allows
/// one per host.
pub async fn announce(stack: &Stack, session: &Session) -> ops::Result<()> {
    let machine = stack.here.machine.clone().unwrap_or_else(Place::local);
    let pid = std::process::id();
    let boot = os::process::identify(pid).map(|process| process.boot).unwrap_or_default();
    let own = Presence {
        pid,
        format: keys::FORMAT,
        machine,
        lease: session.lease(),
        boot,
        cpu_refusal: cgroup::cpu_refusal(),
    };
    loop {
        let mut txn = Txn::default();
        for place in shared_places(stack) {
            match store::read::<Presence>(&*stack.store, &keys::presence(&place)).await? {
                // The previous agent no longer has the lock, so its claims can be released before
                // its lease expires.
                Some(last) if last.machine == own.machine => stack.store.revoke(last.lease).await?,
                Some(other) => {
                    return Err(Error::Failed(format!(
                        "{place} already has an agent (pid {} on {}); if that agent has just exited, try again in a few seconds",
                        other.pid, other.machine
                    )));
                }
                None => {}
            }
            let key = keys::presence(&place);
            txn.expect(key.clone(), None).put_leased(own.lease, key, &own);
        }
        if txn.is_empty() || session.commit(txn).await? != Commit::Rejected {
            return Ok(());
        }
    }
}

/// Serves remote calls and key exchange until it is dropped. Calls in progress then continue.
pub struct RemoteCallServer {
    _tasks: [AbortOnDropHandle<()>; 2],
}

impl RemoteCallServer {
    pub async fn open(stack: &Stack, writer: &Arc<Writer>) -> store::Result<Option<Self>> {
        let ranges: Vec<_> =
            shared_places(stack).map(|it| Range::Prefix(keys::calls(&it))).collect();
        if ranges.is_empty() {
            return Ok(None);
        }
        let waiting = stack.store.list(&ranges).await?;
        let mut watch = stack.store.watch(&ranges, waiting.revision);
        let (stack, writer) = (stack.clone(), writer.clone());
        let (own, lease) = (stack.clone(), writer.session.lease());
        let exchange = async move {
            if own.here.shared {
                key_exchange::serve(&own, lease).await;
            }
        };
        let take = move |call: Item| {
            let (stack, writer) = (stack.clone(), writer.clone());
            tokio::spawn(async move {
                if let Err(error) = remote::answer_call(&stack, &writer.session, call).await {
                    tracing::warn!("remote call failed: {error}");
                }
            });
        };
        let task = tokio::spawn(async move {
            waiting.items.into_iter().for_each(&take);
            loop {
                match watch.next().await {
                    Ok(update) => update.put.into_iter().for_each(&take),
                    Err(_) => sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(Some(Self { _tasks: [task, tokio::spawn(exchange)].map(AbortOnDropHandle::new) }))
    }
}
