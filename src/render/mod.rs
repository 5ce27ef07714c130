//! Text that the console and the command line share.

pub mod diff;
pub mod plan;
mod severity;
pub use self::severity::{Tone, process_tone, step_style};
