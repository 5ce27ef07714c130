//! Text that the console and the command line share.

pub mod diff;
pub mod plan;
mod severity;
pub use self::severity::{Severity, process_severity, step_style};
