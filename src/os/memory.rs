//! Giving back the memory that only a burst of work has needed.

use std::{fs, ops::Range};

use nix::libc;

/// Left to itself, glibc raises its limits with each large block that is freed, and a thread's heap
/// then never shrinks again.
#[cfg_attr(target_env = "gnu", expect(unsafe_code, reason = "the call has no safe wrapper"))]
pub fn keep_heaps_short() {
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [
        (libc::M_MXFAST, 0),
        (libc::M_TRIM_THRESHOLD, 256 << 10),
        (libc::M_MMAP_THRESHOLD, 1 << 20),
    ] {
        // SAFETY: it takes numbers, and the allocator's own lock.
        unsafe { libc::mallopt(setting, bytes) };
    }
}

/// Returns free heap to the system, and lets go of the code that has been run so far. That stays in
/// the page cache until the system has a better use for it, and comes back page by page.
#[expect(unsafe_code, reason = "neither call has a safe wrapper")]
pub fn release() {
    // SAFETY: it touches only what has been freed.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
    if let Some(Range { start, end }) = own_code() {
        let address = std::ptr::without_provenance_mut(start);
        // SAFETY: code equals its file's and cannot be written, so it comes back the same.
        unsafe { libc::madvise(address, end - start, libc::MADV_DONTNEED) };
    }
}

fn own_code() -> Option<Range<usize>> {
    let mapping = |line: &str| {
        let [span, "r-xp", _, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let (start, end) = span.split_once('-').filter(|_| inode != "0")?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    let (maps, here) = (fs::read_to_string("/proc/self/maps").ok()?, own_code as *const ());
    maps.lines().filter_map(mapping).find(|span| span.contains(&here.addr()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_is_let_go_of_and_no_data_is() {
        static RELOCATED: &[&str] = &["kept"];
        let code = own_code().unwrap();
        assert!(code.contains(&(release as *const ()).addr()));
        assert!(!code.contains(&RELOCATED.as_ptr().addr()));
        release();
        assert_eq!(std::hint::black_box(RELOCATED), ["kept"]);
    }
}
