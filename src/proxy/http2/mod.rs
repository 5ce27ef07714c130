//! HTTP/2, towards clients and instances.

mod body;
pub mod client;
pub mod instance;

/// How much a peer may send ahead on one stream. A connection has room for all its streams, so that
/// one that is not being read holds up no other.
const STREAM_WINDOW: u32 = 256 << 10;
/// The most that waits to be written for one stream.
const SEND_BUFFER: usize = 64 << 10;
#[expect(clippy::cast_possible_truncation, reason = "it is 64 KiB")]
const LARGEST_HEAD: u32 = super::stream::LARGEST_HEAD as u32;
