//! Controllers: one for each kind that the agent manages. To add one, write a module that
//! implements [`Controller`], and list it in [`all`].
//!
//! [`balancers`], [`routes`], [`services`], [`metrics`] and [`tasks`] are the controllers. Routes
//! hand their I/O to [`bindings`], and services hand their placements in a cluster to [`clusters`].

mod balancers;
pub mod bindings;
mod clusters;
pub mod context;
pub mod dependencies;
mod metrics;
pub mod routes;
mod services;
mod tasks;

use std::{collections::BTreeSet, sync::Arc};

use self::context::{Context, Reconciled};
use super::{supervisor::SupervisorContext, workers::WorkerSet, writer::Writer};
use crate::{
    kinds::placement,
    model::{Address, Place},
    store::{State, Txn},
};

pub trait Controller: Send {
    /// Returns the kind whose records this controller reconciles.
    fn kind(&self) -> &str;

    /// Called once in each round, for work that does not belong to a record in one of this agent's
    /// places.
    fn begin_round(&mut self, _cx: &Context) {}

    /// Returns the addresses to reconcile in a full round.
    fn addresses(&self, state: &State) -> BTreeSet<Address> {
        let recorded = state.records_of(self.kind()).map(|record| record.address.clone());
        recorded.chain(state.entries_of(self.kind()).map(|entry| entry.address.root())).collect()
    }

    /// Returns this agent's places in which to reconcile the address.
    fn places(&self, cx: &Context, address: &Address) -> Vec<Place> {
        let all = placement::all(cx.state, address).into_iter();
        all.filter(|place| placement::is_ours(cx.state, cx.here, place)).collect()
    }

    /// Decides the next moves for one record in one place, and adds them to `out`. The record may
    /// have been deleted. This never blocks: slow I/O goes to a worker.
    fn reconcile(&mut self, cx: &mut Context, address: &Address, out: &mut Reconciled);

    /// Adds the controller's own reports to `txn`, where they differ from the stored ones.
    fn publish(&self, _cx: &Context, _txn: &mut Txn) {}

    /// Whether to keep reconciling against the last known state while the store is unreachable.
    /// The moves in `out` are then not committed.
    fn runs_without_store(&self) -> bool {
        false
    }

    fn workers(&mut self) -> Vec<&mut dyn WorkerSet> {
        Vec::new()
    }
}

/// Returns the controllers in the order in which they run. Routes need their balancers' status,
/// and services need their routes' members.
pub fn all(context: &Arc<SupervisorContext>, writer: &Arc<Writer>) -> Vec<Box<dyn Controller>> {
    vec![
        Box::new(balancers::Balancers::default()),
        Box::new(routes::Routes::new(context, writer)),
        Box::new(services::Services::new(context, writer)),
        Box::new(metrics::Metrics),
        Box::new(tasks::Tasks::new(context)),
    ]
}
