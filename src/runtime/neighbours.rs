//! What the containers on a machine may reach outside their network.

use std::{collections::BTreeSet, net::SocketAddr};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Neighbours {
    pub stack: String,
    /// The services that run on the machine's own network.
    pub names: BTreeSet<String>,
    /// The ports of the stack's instances, balancers and routes that are up.
    pub endpoints: BTreeSet<SocketAddr>,
}
