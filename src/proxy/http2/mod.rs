//! The bodies of HTTP/2, and the connections to instances that speak it.

pub mod body;
pub mod instance;

/// How much a peer may send ahead on one stream. A connection has room for all its streams, so that
/// one that is not being read holds up no other.
pub const STREAM_WINDOW: u32 = 256 << 10;
/// The most that waits to be written for one stream.
pub const SEND_BUFFER: usize = 64 << 10;
#[expect(clippy::cast_possible_truncation, reason = "it is 64 KiB")]
pub const LARGEST_HEAD: u32 = super::stream::LARGEST_HEAD as u32;
