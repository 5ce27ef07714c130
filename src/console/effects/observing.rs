//! Reads what the agents have observed: their report again and again, and the past on request.

use std::{sync::Arc, time::Duration};

use tokio::time::sleep;

use super::Context;
use crate::{
    console::{
        message::{Message, Past},
        state::{GAUGE_STEPS, Observation, Observed},
    },
    model::Timestamp,
    monitor::{EventFilter, Moment, Report, ReportRequest},
    ops::{self, Gathered, Observer, Result, Stack, Verdict},
    os::clock,
};

/// The pause between two reports: with the embedded store, and with a shared one, through which
/// each call to another machine's agent goes.
const REPORT_EVERY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
/// With more samples than this in a report, the pause is a second longer.
const MANY_SAMPLES: usize = 500;
/// The pause while there is no report, so that a new agent shows soon.
const RETRY_AFTER: Duration = Duration::from_millis(500);

/// Sends the agents' report for as long as the console is connected to this stack.
pub async fn reports(context: &Context, stack: &Stack) -> std::convert::Infallible {
    let (mut observer, mut last) = (Observer::new(stack), None);
    context
        .send(Message::Gauges(
            observer.steps(clock::now(), GAUGE_STEPS).await.into_iter().collect(),
        ))
        .await;
    loop {
        let report = observer.report(ReportRequest::default()).await;
        let (missing, is_shared) = (report.missing.clone(), stack.here.shared);
        let extra = Duration::from_secs((report.figures.0.len() > MANY_SAMPLES).into());
        // Where no agent is needed, an idle console is left alone.
        if missing.is_none() || missing != last || is_shared {
            context.send(Message::Report(report.into())).await;
        }
        if missing.is_some() && is_shared {
            // Its lease may have ended.
            std::mem::replace(&mut observer, Observer::new(stack)).close().await;
        }
        let is_quick = missing.is_some() && !is_shared;
        last = missing;
        sleep(if is_quick { RETRY_AFTER } else { REPORT_EVERY[usize::from(is_shared)] + extra })
            .await;
    }
}

async fn past(observer: &Observer, at: Timestamp) -> Result<Box<Past>> {
    let (moment, steps) = tokio::join!(observer.moment(at), observer.steps(at, GAUGE_STEPS));
    let moment = moment?;
    let (state, Moment { figures, causes, .. }) = (moment.state()?, moment);
    let verdict = Verdict::recorded(&state, &figures, causes);
    let gauges = steps.into_iter().chain([(at, figures.clone())]).collect();
    let report = Report { figures, ..Report::default() };
    Ok(Box::new((state, Observed { report, gauges, verdict, ..Observed::default() })))
}

/// Always answers, because the console waits for that before it asks again.
pub async fn observe(context: Arc<Context>, wanted: Observation) -> Result<Option<Message>> {
    fn failed<T: Default>(why: &ops::Error) -> Gathered<T> {
        Gathered { value: T::default(), missing: Some(why.to_string()) }
    }
    let stack = context.connection.stack().await;
    let observer = stack.as_ref().map(Observer::new);
    let answer = match (wanted, &observer) {
        (Observation::Chart(chart), Ok(observer)) => {
            Message::Chart(chart.clone(), observer.chart(&chart).await)
        }
        (Observation::Chart(chart), Err(why)) => Message::Chart(chart, failed(why)),
        (Observation::Events(filter, changes), Ok(observer)) => {
            Message::Events(ops::with_recorded(observer, &filter, changes).await)
        }
        (Observation::Events(..), Err(why)) => Message::Events(failed(why)),
        (Observation::Moment(at), Ok(observer)) => {
            Message::Moment(at, past(observer, at).await.map_err(|why| why.to_string()))
        }
        (Observation::Moment(at), Err(why)) => Message::Moment(at, Err(why.to_string())),
        (Observation::Changes { is_large }, _) => {
            let read = async {
                ops::changes(stack.as_ref().ok()?, &EventFilter::default(), is_large).await.ok()
            };
            Message::Changes(read.await.unwrap_or_default())
        }
    };
    if let Ok(observer) = observer {
        observer.close().await;
    }
    Ok(Some(answer))
}
