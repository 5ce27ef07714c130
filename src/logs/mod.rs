//! Services' output: capped on disk, and read back merged.
//!
//! A process writes to a pipe, so it cannot empty its log or keep a removed one growing. A
//! [`LogWriter`] copies that into the log and cuts the front off one that is too long, in a process
//! that needs no agent. The agent's [`Keeper`] notes in an index how long each log was at which time,
//! which gives a [`Merge`] the order of their lines. It also cuts those that are written directly.

pub mod copy;
mod cursor;
mod file;
mod keeper;
mod merge;
mod progress;
#[cfg(test)]
mod tests;
mod writer;

pub use cursor::{Content, Line};
pub use file::Log;
pub use keeper::Keeper;
pub use merge::Merge;
pub use progress::last_state;
pub use writer::{LogWriter, Output};

/// In bytes, for a log whose service does not say.
pub const LIMIT: u64 = 10 << 20;
