//! What the agents have observed, now or at the time that the console has been scrubbed back to.

use std::time::Duration;

use super::{ConnectionState, Console, Gauges};
use crate::{
    model::{Address, Timestamp, text},
    monitor::{Cause, Contact, Report, Sample, Subject, Traffic},
    ops::Verdict,
    store::State,
};

/// A report is stale after this long: with the embedded store, and with a shared one, whose agents
/// are asked less often.
const STALE_AFTER: [Duration; 2] = [Duration::from_secs(4), Duration::from_secs(15)];

#[derive(Default)]
pub struct Observed {
    pub report: Report,
    /// When the report arrived. `None` until the first one has.
    pub received: Option<Timestamp>,
    pub gauges: Gauges,
    pub verdict: Verdict,
    /// When the verdict was worked out, and whether the state has changed since.
    pub assessed: Timestamp,
    pub is_outdated: bool,
}

impl Observed {
    /// Drops the figures if they are too old to show, and returns the verdict for now.
    pub fn assess(console: &mut Console) -> Verdict {
        let (now, own) = (console.now, &mut console.live);
        match own.received.map(|at| now.since(at)) {
            None => own.report = Report::missing("waiting for the agent's figures".to_owned()),
            Some(age)
                if (own.report.missing.is_none() || console.here.shared)
                    && age > STALE_AFTER[usize::from(console.here.shared)] =>
            {
                own.report =
                    Report::missing(format!("no figures from the agent for {}", text::age(age)));
                own.gauges.add(now, &own.report.figures);
            }
            Some(_) => {}
        }
        match &console.link {
            ConnectionState::Broken { cause, since } => {
                Verdict::unknown(format!("the state cannot be read: {cause}"), Some(*since))
            }
            _ => Verdict::of(&console.kinds, &console.store, &own.report, now),
        }
    }
}

/// The console's view of the past. While there is one, nothing can be changed.
pub struct Rewind {
    /// The time that the operator has chosen.
    pub at: Timestamp,
    /// The time that the panes show. It lags behind `at` until that has been read.
    pub shown: Timestamp,
    pub is_loading: bool,
    /// The present state, which is kept up to date for the return. `None` until the first past
    /// state has been read.
    pub present: Option<State>,
    pub observed: Observed,
}

impl Console {
    /// Returns the past, once the panes show it.
    pub fn shown_past(&self) -> Option<&Rewind> {
        self.rewind.as_ref().filter(|rewind| rewind.present.is_some())
    }

    /// Returns the time that the panes show.
    pub fn time(&self) -> Timestamp {
        self.shown_past().map_or(self.now, |rewind| rewind.shown)
    }

    pub fn observed(&self) -> &Observed {
        self.shown_past().map_or(&self.live, |rewind| &rewind.observed)
    }

    pub fn verdict(&self) -> &Verdict {
        &self.observed().verdict
    }

    pub fn is_read_only(&self) -> bool {
        self.settings.read_only || self.rewind.is_some()
    }

    pub fn sample(&self, subject: &Subject) -> Option<&Sample> {
        self.observed().report.figures.get(subject)
    }

    pub fn traffic(&self, address: &Address) -> Option<Traffic> {
        self.sample(&Subject::of(address))?.traffic()
    }

    /// Returns the worst cause that mentions this record or instance.
    pub fn cause_of(&self, address: &Address) -> Option<&Cause> {
        self.verdict().causes.iter().find(|cause| cause.involved().any(|it| it == address))
    }

    /// Whether this record or instance has a part in what users suffer from.
    pub fn is_blamed(&self, address: &Address) -> bool {
        self.cause_of(address).is_some_and(|cause| cause.level.affects_users())
    }

    /// Returns why a balancer does not answer its agent, if it does not.
    pub fn silence_of(&self, balancer: &Address) -> Option<&str> {
        match self.observed().report.balancers.get(balancer)? {
            Contact::Dead(why) | Contact::Doubtful(why) => Some(why),
            Contact::Answers | Contact::NoFigures(_) => None,
        }
    }
}
