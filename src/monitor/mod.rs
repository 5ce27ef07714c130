//! What the agent observes: traffic, resource use, events and the causes of trouble.
//!
//! None of it is in the store, and none of it is needed for serving. The agent answers for the
//! present over a socket, with a [`Report`], and keeps the past in the [`Archive`].

mod archive;
mod cause;
mod event;
mod report;
mod sample;

pub use self::{
    archive::{Archive, Batch, Chart, FINE_STEP, Moment},
    cause::{Cause, Incident, Remedy},
    event::{Event, EventFilter, EventKind},
    report::{Contact, Load, Report, ReportRequest, socket},
    sample::{Figures, Sample, Stall, Subject, Traffic, WINDOW},
};
pub use crate::model::Level;
