//! One client per cluster, whose connections are shared by all its services.

use std::sync::{Arc, Weak};

use tokio::sync::Mutex;

use super::{ClusterRuntime, connect};
use crate::{model::Fields, os::Folder, secrets::Vault};

/// A shared client, which lives as long as any service uses it.
pub struct Connection {
    inputs: Fields,
    client: Mutex<Option<Arc<dyn ClusterRuntime>>>,
}

#[derive(Default)]
pub struct Connections(parking_lot::Mutex<Vec<Weak<Connection>>>);

impl Connections {
    pub fn to(&self, inputs: &Fields) -> Arc<Connection> {
        let mut all = self.0.lock();
        all.retain(|it| it.strong_count() > 0);
        let known = all.iter().filter_map(Weak::upgrade).find(|it| it.inputs == *inputs);
        known.unwrap_or_else(|| {
            let new = Arc::new(Connection { inputs: inputs.clone(), client: Mutex::default() });
            all.push(Arc::downgrade(&new));
            new
        })
    }
}

impl Connection {
    pub async fn client(
        &self,
        folder: &Folder,
        vault: &Vault,
    ) -> Result<Arc<dyn ClusterRuntime>, String> {
        let mut client = self.client.lock().await;
        match &*client {
            Some(known) => Ok(known.clone()),
            None => Ok(client.insert(self.reconnect(folder, vault).await?).clone()),
        }
    }

    /// Creates a new client with the current credentials.
    pub async fn reconnect(
        &self,
        folder: &Folder,
        vault: &Vault,
    ) -> Result<Arc<dyn ClusterRuntime>, String> {
        Ok(connect(folder, &self.inputs, vault).await?.into())
    }

    /// Replaces `old` with `new` and returns the client to use. If another service has already
    /// replaced `old`, returns that replacement.
    pub async fn replace(
        &self,
        old: &Arc<dyn ClusterRuntime>,
        new: Arc<dyn ClusterRuntime>,
    ) -> Arc<dyn ClusterRuntime> {
        let mut client = self.client.lock().await;
        client.take_if(|known| Arc::ptr_eq(known, old));
        client.get_or_insert(new).clone()
    }
}
