//! Plain types and their rules. Nothing here does I/O.

mod address;
mod entry;
mod field_map;
pub mod fields;
mod fleet;
mod history;
mod ids;
pub mod limits;
mod observation;
mod operation;
pub mod place;
pub mod quoting;
mod record;
mod report;
pub mod seal;
mod serving;
pub mod template;
pub mod text;
mod time;

pub use address::{Address, is_name_character};
pub use entry::{Entry, EntryId, FailedRun, Generation, InFlight, Owner, Runs, StepStatus};
pub use field_map::Fields;
pub use fields::Difference;
pub use fleet::{Fleet, Member};
pub use history::{Author, Change, Deed, Verdict};
pub use ids::{Hash, Id, Revision};
pub use observation::{Observation, Sighting};
pub use operation::{Action, Ending, Operation, Outcome, Stage, StepReport, StepState, Verb};
pub use place::{Here, Place};
pub use record::{Record, RolledBack, Signature};
pub use report::{
    AgentReport, Ask, Convergence, Phase, Presence, ProcessId, ProcessReport, ProcessState,
    TargetReport,
};
pub use serving::{Endpoints, Merged, merge};
pub use time::{Span, Timestamp};
