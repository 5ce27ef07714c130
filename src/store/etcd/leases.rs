//! etcd leases. A lease is renewed for as long as its handle lives, and expires one time-to-live
//! after that.

use std::{collections::HashMap, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{
    client::Client,
    wire::{self, Grant, Lease, Renewal},
};
use crate::{model::Id, os::clock, store::Result};

/// Renews one lease. The task exits when the lease has expired.
struct Renewer {
    task: AbortOnDropHandle<()>,
    renewed: Arc<Mutex<Instant>>,
}

#[derive(Default)]
pub struct Leases(Mutex<HashMap<Id, Renewer>>);

/// Renews the lease. Returns whether it still exists, or `None` if etcd cannot be reached.
async fn renew(client: &Client, lease: Id) -> Option<bool> {
    let (order, limit) = (Lease { lease: lease.0 }, client.access.lease / 4);
    let renewed = client.open::<_, Renewal>(wire::KEEP_ALIVE, order, limit).await;
    renewed.ok().map(|(renewal, _)| renewal.seconds > 0)
}

impl Leases {
    pub async fn grant(&self, client: &Arc<Client>) -> Result<Id> {
        // etcd's lease ids are signed, so keep the id positive.
        let lease = Id((clock::fresh_id().0 >> 1).max(1));
        let grant = Grant { seconds: client.access.lease.as_secs(), lease: lease.0 };
        let renewed = Arc::new(Mutex::new(Instant::now()));
        match client.call_idempotent::<_, ()>(wire::GRANT, grant).await {
            Err(error) if !error.says("already exists") => return Err(client.error(error)),
            _ => {}
        }
        let (client, last) = (client.clone(), renewed.clone());
        let task = tokio::spawn(async move {
            let mut pause = client.access.lease / 4;
            loop {
                sleep(pause).await;
                let asked = Instant::now();
                pause = match renew(&client, lease).await {
                    Some(false) => return,
                    Some(true) => {
                        *last.lock() = asked;
                        client.access.lease / 4
                    }
                    None => Duration::from_millis(100),
                };
            }
        });
        self.0.lock().insert(lease, Renewer { task: AbortOnDropHandle::new(task), renewed });
        Ok(lease)
    }

    pub async fn revoke(&self, client: &Client, lease: Id) -> Result<()> {
        self.0.lock().remove(&lease);
        match client.call_idempotent::<_, ()>(wire::REVOKE, Lease { lease: lease.0 }).await {
            Err(error) if !error.says("lease not found") => Err(client.error(error)),
            _ => Ok(()),
        }
    }

    /// Whether one of this handle's own leases has expired. Only queries etcd if a renewal is
    /// overdue.
    pub async fn has_ended(&self, client: &Client, lease: Id) -> bool {
        let known = self.0.lock().get(&lease).map(|it| (it.task.is_finished(), *it.renewed.lock()));
        match known {
            Some((false, renewed)) if renewed.elapsed() >= client.access.lease => {
                renew(client, lease).await == Some(false)
            }
            known => known.is_some_and(|(has_ended, _)| has_ended),
        }
    }
}
