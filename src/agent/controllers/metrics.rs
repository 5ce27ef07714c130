//! Reconciles the `metrics` record: has the monitor listen at its address.

use super::{
    Controller,
    context::{Context, Reconciled},
};
use crate::{
    kinds::{metrics, placement},
    model::{Address, Phase},
    os,
};

pub struct Metrics;

impl Controller for Metrics {
    fn kind(&self) -> &str {
        metrics::KIND
    }

    fn reconcile(&mut self, cx: &mut Context, address: &Address, out: &mut Reconciled) {
        let record = cx.state.records.get(address);
        let listen = record.and_then(|record| {
            let own = record.places().into_iter().find(|place| cx.here.serves(place))?;
            metrics::listen(&record.spec, placement::address(cx.state, &own))
        });
        match (cx.processes.context.system.serve_metrics(listen, cx.state.revision), listen) {
            (Err(error), Some(listen)) => {
                return out.report((Phase::Failed, os::port::refusal(listen, &error)));
            }
            (Ok(true), _) => {}
            _ => return,
        }
        let Some(record) = record else { return cx.remove_group(out, address) };
        match cx.inputs(record) {
            Err(blocker) => out.report(blocker),
            Ok(inputs) => {
                let mut group = cx.group(address);
                cx.mark_record_applied(&mut group, record, inputs);
                cx.save(out, &group);
                out.phase = Phase::Settled;
            }
        }
    }
}
