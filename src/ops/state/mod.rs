//! The `state` operations. They change records and the snapshot, never the resources.

mod check;
mod document;
mod forget;
mod import;
mod key;
mod moving;
mod runs;
mod settle;

pub use check::{HIGHEST_COUNT, Report, verify, verify_text};
pub use document::{Export, LARGEST_EXPORT, export};
pub use forget::forget;
pub use import::{checked, import, refuse_if_foreign};
pub use key::key;
pub use settle::{Finding, output, resolve};
