//! Service logs: size-limited on disk, and merged when read.
//!
//! A process writes to a pipe, so it cannot truncate its log or keep a deleted one growing. A
//! [`LogWriter`] copies the pipe into the log and trims the front of a log that is too long. It
//! runs in its own process and needs no agent. The agent's [`LogTrimmer`] records each log's length
//! over time in an index, which [`Merge`] uses to order the lines. It also trims logs that are
//! written directly.

pub mod copy;
mod cursor;
mod file;
mod merge;
mod progress;
#[cfg(test)]
mod tests;
mod trimmer;
mod writer;

pub use self::{
    cursor::{Content, Line},
    file::Log,
    merge::Merge,
    progress::last_state,
    trimmer::LogTrimmer,
    writer::{LogWriter, Output},
};

/// The default size limit of a log, in bytes.
pub const LIMIT: u64 = 10 << 20;
