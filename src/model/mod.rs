//! Plain types and their rules. Nothing here does I/O.

mod address;
pub mod alert;
pub mod certificate;
mod cluster_report;
mod entry;
mod field_map;
pub mod fields;
mod history;
mod ids;
mod level;
pub mod limits;
mod observation;
mod operation;
pub mod place;
mod planned;
pub mod quoting;
mod record;
mod report;
pub mod rollout;
pub mod secret_ref;
mod secret_source;
mod serving;
pub mod task_runs;
pub mod template;
pub mod text;
mod time;
pub mod traffic;

pub use self::{
    address::{Address, is_name_character},
    cluster_report::{ClusterReport, Member},
    entry::{Entry, EntryId, FailedRun, Generation, InFlight, Owner, Runs, StepStatus},
    field_map::{FieldFlags, Fields},
    fields::Difference,
    history::{Author, Change, OperationEvent, Verdict},
    ids::{Hash, Id, Revision},
    level::Level,
    observation::{Observation, StoredObservation},
    operation::{Action, Ending, Operation, Outcome, Stage, StepReport, StepState, Verb},
    place::{Here, Place},
    planned::Planned,
    record::{PINNED, RESOLVED_IMAGE, Record, RolledBack, Signature},
    report::{
        AgentReport, Ask, Convergence, Phase, Presence, ProcessId, ProcessReport, ProcessState,
        ReloadReport, SlowCrashes, TargetReport,
    },
    secret_source::SecretSource,
    serving::{Endpoints, Merged, merge},
    time::{Span, Timestamp},
};
