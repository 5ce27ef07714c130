//! Runs each autoscaled service's autoscaler: reads its load, lets [`autoscale`] decide, and writes
//! the new count with the same compare-and-swap as an operator.

use std::time::Duration;

use crate::{
    agent::{
        controllers::context::{Context, Reconciled},
        monitor::LoadQuery,
        workers::{Next, Status, Workers},
    },
    autoscale::{self, Decision, Readings},
    kinds::{
        placement,
        service::{
            self,
            autoscale::{Autoscale, Figure},
        },
    },
    model::{Address, Fields, Timestamp},
    ops,
};

pub type Autoscalers = Workers<Address, Wanted, Readings>;

#[derive(Clone, PartialEq)]
pub struct Wanted {
    query: LoadQuery,
    down_after: Duration,
}

impl Status<Wanted> for Readings {
    type Outcome = (Timestamp, Option<f64>);
    const WRITES: bool = false;

    fn record(&mut self, wanted: &Wanted, (at, load): Self::Outcome) -> Next {
        self.add(at, load, wanted.down_after);
        Next::After(autoscale::INTERVAL)
    }
}

/// Adds a change of the service's count to `out`, if one is due.
pub fn reconcile(
    cx: &Context,
    autoscalers: &mut Autoscalers,
    address: &Address,
    out: &mut Reconciled,
) {
    let state = cx.state;
    let Some(record) = state.records.get(address).filter(|it| !service::is_stopped(&it.spec))
    else {
        return;
    };
    let Some(mut settings) = Autoscale::active(record) else { return };
    // A canary needs an instance to run beside.
    if state.has_canary(address) {
        let (least, most) = settings.bounds.into_inner();
        settings.bounds = least.max(1).min(most)..=most;
    }
    // One agent decides. If two overlap for a moment, the compare-and-swap lets only one write.
    let decider = record.places().into_iter().find(|it| !placement::is_unreachable(state, it));
    if decider.as_ref() != Some(&cx.place) {
        return;
    }
    let query = match settings.figure {
        Figure::Requests => LoadQuery::Requests,
        Figure::Cpu => LoadQuery::Cpu,
        Figure::Command => {
            let mut inputs = state.entry(address).map_or_else(Fields::new, |it| it.inputs.clone());
            inputs.remove(service::COUNT);
            LoadQuery::Command(inputs)
        }
    };
    let wanted = Wanted { query, down_after: settings.down_after };
    if autoscalers.all.get(address).is_some_and(|worker| worker.desired != wanted) {
        autoscalers.all.remove(address);
    }
    let worker = autoscalers.want(address.clone(), wanted, Readings::default);
    worker.start_if_due(|Wanted { query, .. }, _| {
        let (system, service) = (cx.processes.context.system.clone(), address.clone());
        async move {
            let load = system.load(&service, &query).await;
            (system.now(), load)
        }
    });
    worker.status.set_count(service::count(&record.spec), cx.now);
    if let Some(Decision { count, reason }) = worker.status.decide(&settings, cx.now) {
        ops::write_autoscaled(&mut out.txn, record, count, reason, cx.now);
    }
}
