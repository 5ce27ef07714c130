//! Services' output: capped on disk, and read back merged.
//!
//! A process writes straight to its log, so nothing here can block it or lose a line of it. The
//! agent's [`Keeper`] cuts the front off a log that is too long, and notes in an index how long it
//! was at which time. That gives a [`Merge`] the order of the lines in different logs.

mod cursor;
mod file;
mod keeper;
mod merge;
#[cfg(test)]
mod tests;

pub use cursor::{Content, Line};
pub use file::Log;
pub use keeper::Keeper;
pub use merge::Merge;

/// In bytes, for a log whose service does not say.
pub const LIMIT: u64 = 10 << 20;
