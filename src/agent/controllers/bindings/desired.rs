//! The desired state of a route binding.

use std::time::Duration;

use crate::{
    kinds::route::RouteBinding,
    model::{Address, Place, ProcessId, Revision},
};

/// Any change to it starts a new job.
#[derive(Clone, Debug, PartialEq)]
pub struct Desired {
    /// `None` if the binding should be removed.
    pub binding: Option<RouteBinding>,
    /// The bindings that take over a pool that this one leaves.
    pub successors: Vec<RouteBinding>,
    /// The revision of the route's record, or of a later request for it.
    pub asked: Revision,
    /// The balancer's process. A restarted balancer has lost its pools.
    pub process: Option<ProcessId>,
    /// Whether the balancer may have open requests. One that trueup runs has none once it is down.
    pub may_be_up: bool,
    /// Whether to delay the job because the balancer, or more members, are still starting.
    pub starting: bool,
    /// The balancer's address, once the snapshot has it.
    pub balancer: Option<Address>,
    pub timeout: Duration,
    pub home: Option<Place>,
}
