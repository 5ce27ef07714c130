//! This process's own limits, name and session.

use std::{ffi::CStr, sync::OnceLock};

use rustix::process::{self as sys, Resource};

static FIRST_FILE_LIMIT: OnceLock<Option<u64>> = OnceLock::new();

/// Allows this process as many open files as it may have. What it launches gets the old limit.
pub fn raise_file_limit() {
    let limit = sys::getrlimit(Resource::Nofile);
    FIRST_FILE_LIMIT.get_or_init(|| limit.current);
    set_file_limit(limit.maximum);
}

pub(super) fn first_file_limit() -> Option<u64> {
    FIRST_FILE_LIMIT.get().copied().flatten()
}

pub(super) fn set_file_limit(current: Option<u64>) {
    let _ = sys::setrlimit(
        Resource::Nofile,
        sys::Rlimit { current, ..sys::getrlimit(Resource::Nofile) },
    );
}

/// A process started through `/proc/self/exe` would be listed as `exe`.
pub fn show_as(name: &CStr) {
    let _ = rustix::thread::set_name(name);
}

/// Leaves the terminal's session, so that neither Ctrl-C nor a hang-up reaches this process.
pub fn detach() {
    let _ = rustix::process::setsid();
}
