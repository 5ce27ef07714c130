//! Text that the console and the command line share.

pub mod diff;
pub mod json_line;
pub mod plan;
mod severity;
pub mod traffic;
pub use self::severity::{Severity, event_style, level_severity, process_severity, step_style};
