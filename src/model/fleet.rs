//! A service's instances in one cluster, as the agent has last seen them.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::ProcessState;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fleet {
    /// In an order that changes as little as it can.
    pub members: Vec<Member>,
    /// Why the cluster cannot be read. The members are then from before that.
    pub error: Option<String>,
}

/// An allocation or a pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: String,
    /// Among those in its cluster. One that replaces another may have the same for a while.
    pub rank: u32,
    pub state: ProcessState,
    pub endpoint: Option<SocketAddr>,
    pub restarts: u32,
    /// Why it is not healthy.
    pub reason: Option<String>,
}

impl Member {
    /// The start of an allocation's id, or a pod's name.
    pub fn handle(&self) -> String {
        let id = &self.id;
        let is_uuid = id.len() == 36 && id.bytes().all(|it| it == b'-' || it.is_ascii_hexdigit());
        if is_uuid { format!("{id:.8}") } else { id.clone() }
    }
}
