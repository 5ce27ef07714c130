//! A service's instances in one cluster, as last observed by the agent.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::ProcessState;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClusterReport {
    /// The instances, in an order that is kept as stable as possible.
    pub members: Vec<Member>,
    /// Why the cluster cannot be read. If set, `members` is from the last successful read.
    pub error: Option<String>,
}

/// An allocation or a pod.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub id: String,
    /// The member's index within its cluster. A replacement may briefly share it with the member
    /// that it replaces.
    pub rank: u32,
    pub state: ProcessState,
    pub endpoint: Option<SocketAddr>,
    pub restarts: u32,
    /// Why the member is not healthy.
    pub reason: Option<String>,
}

impl Member {
    /// Returns a short name: the start of an allocation's id, or a pod's name.
    pub fn handle(&self) -> String {
        let id = &self.id;
        let is_uuid = id.len() == 36 && id.bytes().all(|it| it == b'-' || it.is_ascii_hexdigit());
        if is_uuid { format!("{id:.8}") } else { id.clone() }
    }
}
