//! Finds what keeps requests from a route before any instance is involved: maintenance, a pause, a
//! port, a folder or a certificate.

use super::{Evidence, first_line};
use crate::{
    kinds::route::{self, certificates},
    model::Record,
    monitor::{Cause, Level},
};

pub(super) fn cause(Evidence { state, now, .. }: Evidence, record: &Record) -> Option<Cause> {
    let (address, name) = (&record.address, record.address.name());
    let cause =
        |level, what: &str| Cause::new(address, level, format!("{name}: {}", first_line(what)));
    if route::is_in_maintenance(&record.spec) {
        let end = format!("set {address} --unset maintenance");
        return Some(
            cause(Level::Down, "in maintenance, so every request gets 503")
                .with_remedy("end maintenance".to_owned(), end),
        );
    }
    let reports: Vec<_> = route::bindings(record).filter_map(|it| state.targets.get(&it)).collect();
    if let Some(problem) = reports.iter().find_map(|report| report.problem.as_ref()) {
        let is_everywhere = reports.iter().all(|report| report.problem.is_some());
        return Some(cause(if is_everywhere { Level::Down } else { Level::Degraded }, problem));
    }
    let all = certificates::reported(state, record);
    let serves_any = all.iter().any(|view| view.expires_at > Some(now));
    let worst = all
        .iter()
        .filter_map(|view| Some((view.trouble(now)?, view)))
        .max_by_key(|((level, _), _)| *level);
    let certificate = worst.map(|((level, what), view)| {
        let cause = cause(if serves_any { level.min(Level::Degraded) } else { level }, &what);
        match view.failures {
            0 => cause,
            _ => cause.with_remedy("try again".to_owned(), format!("reconcile {address}")),
        }
    });
    let paused = route::is_paused(&record.spec).then(|| {
        cause(Level::Degraded, "paused, so requests wait")
            .with_remedy(format!("resume {name}"), format!("resume {address}"))
    });
    certificate.into_iter().chain(paused).max_by_key(|cause| cause.level)
}
