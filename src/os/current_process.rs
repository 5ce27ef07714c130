//! This process's own limits, name, session and build.

use std::{ffi::CStr, fs::File, io::Read, os::fd::AsRawFd, sync::OnceLock};

use rustix::process::{self as sys, Resource};

use crate::model::Hash;

static FIRST_FILE_LIMIT: OnceLock<Option<u64>> = OnceLock::new();

/// Raises this process's open file limit to the maximum. Programs that it launches get the original
/// limit.
pub fn raise_file_limit() {
    let limit = sys::getrlimit(Resource::Nofile);
    FIRST_FILE_LIMIT.get_or_init(|| limit.current);
    set_file_limit(limit.maximum);
}

pub fn file_limit() -> u64 {
    sys::getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// Returns an upper bound on how many more files this process may open. Relies on a new file
/// getting the lowest free number.
pub fn files_left() -> u64 {
    let next = File::open("/dev/null").map(|file| file.as_raw_fd().cast_unsigned());
    next.map_or(0, |next| file_limit().saturating_sub(next.into()))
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

/// Sets the process name. Otherwise a process started through `/proc/self/exe` is listed as `exe`.
pub fn show_as(name: &CStr) {
    let _ = rustix::thread::set_name(name);
}

/// Leaves the terminal's session, so that neither Ctrl-C nor a hang-up reaches this process.
pub fn detach() {
    let _ = rustix::process::setsid();
}

/// Identifies the running binary by its size and its first page, where the linker puts the build id.
pub fn build() -> &'static str {
    static BUILD: OnceLock<String> = OnceLock::new();
    let read = || {
        let file = File::open("/proc/self/exe").ok()?;
        let mut start = file.metadata().ok()?.len().to_be_bytes().to_vec();
        file.take(4096).read_to_end(&mut start).ok()?;
        Some(format!("{} {:.16}", env!("CARGO_PKG_VERSION"), Hash::of_bytes(&start)))
    };
    BUILD.get_or_init(|| read().unwrap_or_default())
}
