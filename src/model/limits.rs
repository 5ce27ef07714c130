//! Size limits for records.

/// The maximum size of a spec's names and values together, and separately of its resolved
/// references. History keeps up to 50 specs for each record.
pub const MAX_RECORD_BYTES: u64 = 8 << 20;
/// The maximum total that all records take from `source` files, and separately from references.
pub const MAX_STACK_BYTES: u64 = 256 << 20;

pub const RECORD_TOO_LARGE: &str =
    "with its references filled in, it is above the limit of 8 MiB for a record";

pub fn stack_too_large() -> String {
    format!(
        "takes the stack above the limit of {} MiB for `source` files and references",
        MAX_STACK_BYTES >> 20
    )
}
