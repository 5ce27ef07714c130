//! What a service's autoscaler is doing.

use serde::Serialize;

use crate::{
    kinds::service::{self, autoscale::Autoscale},
    model::{Record, Timestamp},
    monitor::Load,
    render::Severity,
};

#[derive(Clone, Debug, Serialize)]
pub struct AutoscalerView {
    /// `active`, `holding` while its figure is missing, `paused`, or `stopped` with its service.
    pub state: &'static str,
    pub message: String,
    /// The whole service's figure.
    pub load: Option<f64>,
    pub target: u32,
    pub min_instances: u32,
    pub max_instances: u32,
    pub paused_by: Option<String>,
    pub paused_at: Option<Timestamp>,
    #[serde(skip)]
    pub severity: Severity,
}

impl AutoscalerView {
    pub fn of(record: &Record, load: Option<&Load>) -> Option<Self> {
        let Autoscale { figure, target, bounds, .. } = Autoscale::of(&record.spec)?;
        let (paused, (least, most)) = (record.autoscaling.paused.as_ref(), bounds.into_inner());
        let mut known = None;
        let (state, severity, message) = match (paused, load) {
            (Some(paused), _) => {
                let command = format!("trueup scale {} auto", record.address.name());
                ("paused", Severity::Warning, format!("paused by {} until `{command}`", paused.by))
            }
            _ if service::is_stopped(&record.spec) => {
                ("stopped", Severity::Faint, "waits for the service to start".to_owned())
            }
            (_, Some(&Load::Known(load))) => {
                known = Some(load);
                let is_full = service::count(&record.spec) >= most
                    && load > f64::from(most) * f64::from(target);
                let (severity, range) = if is_full {
                    (Severity::Warning, format!("at max_instances, {most}"))
                } else {
                    (Severity::Plain, format!("{least} to {most} instances"))
                };
                ("active", severity, format!("{}; {target} for each, {range}", figure.show(load)))
            }
            (_, Some(Load::Missing { why, .. })) => {
                ("holding", Severity::Warning, format!("holds the count: {why}"))
            }
            (_, None) => ("holding", Severity::Faint, "its figure is not known".to_owned()),
        };
        Some(Self {
            state,
            message,
            load: known,
            target,
            min_instances: least,
            max_instances: most,
            paused_by: paused.map(|it| it.by.clone()),
            paused_at: paused.map(|it| it.at),
            severity,
        })
    }
}
