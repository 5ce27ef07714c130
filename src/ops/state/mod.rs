//! The `state` operations. They change records and the snapshot, never the resources.

mod check;
mod document;
mod forget;
mod import;
mod key;
mod moving;
mod runs;
mod settle;

pub use self::{
    check::{HIGHEST_COUNT, Report, verify, verify_text},
    document::{Export, LARGEST_EXPORT, export},
    forget::forget,
    import::{checked, import, refuse_if_foreign},
    key::key,
    settle::{Finding, output, resolve},
};
