//! How large records may get.

/// Of a spec's names and values together, and again of what its references come to. History keeps up
/// to 50 specs for each record.
pub const LARGEST_RECORD: u64 = 8 << 20;
/// Of what all records take from `source` files, and again from references.
pub const LARGEST_STACK: u64 = 256 << 20;

pub const RECORD_TOO_LARGE: &str =
    "with its references filled in, it is above the limit of 8 MiB for a record";

pub fn stack_too_large() -> String {
    format!(
        "takes the stack above the limit of {} MiB for `source` files and references",
        LARGEST_STACK >> 20
    )
}
