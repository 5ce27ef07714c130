//! The `state` operations. They change records and the snapshot, never the resources.

mod check;
mod document;
pub mod finding;
mod forget;
mod import;
mod key;
mod recovery;
mod relocation;
mod resolution;
mod task_resolution;

pub use self::{
    check::{Report, verify, verify_text},
    document::{Export, LARGEST_EXPORT, export},
    finding::Finding,
    forget::forget,
    import::{checked, import},
    key::key,
    recovery::open_for_import,
    resolution::{output, resolve},
};
