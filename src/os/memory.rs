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
    let mappings = fs::read_to_string("/proc/self/smaps").map(|text| pristine(&text));
    // SAFETY: it touches only what has been freed.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
    for Range { start, end } in mappings.unwrap_or_default() {
        let address = std::ptr::without_provenance_mut(start);
        // SAFETY: these pages equal their file's and cannot be written, so they come back the same.
        unsafe { libc::madvise(address, end - start, libc::MADV_DONTNEED) };
    }
}

/// This binary's read-only mappings in which the loader has changed nothing.
fn pristine(smaps: &str) -> Vec<Range<usize>> {
    let (mut all, mut heading) = (Vec::new(), None);
    for line in smaps.lines() {
        match line.split_whitespace().take(5).collect::<Vec<_>>()[..] {
            ["Anonymous:", size, _] => all.extend(heading.take().filter(|_| size == "0")),
            [span, "r--p" | "r-xp", _, device, inode] if inode != "0" => {
                heading = addresses(span).map(|span| (span, (device, inode)));
            }
            _ => {}
        }
    }
    // A library may be unloaded meanwhile, and its place taken by something else.
    let here = (pristine as *const ()).addr();
    let own = all.iter().find(|(span, _)| span.contains(&here)).map(|(_, file)| *file);
    all.into_iter().filter(|(_, file)| Some(*file) == own).map(|(span, _)| span).collect()
}

fn addresses(span: &str) -> Option<Range<usize>> {
    let (start, end) = span.split_once('-')?;
    Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_is_let_go_of_and_no_data_is() {
        static RELOCATED: &[&str] = &["kept"];
        let found = pristine(&fs::read_to_string("/proc/self/smaps").unwrap());
        let is_found = |address: usize| found.iter().any(|span| span.contains(&address));
        assert!(is_found((release as *const ()).addr()));
        assert!(!is_found(RELOCATED.as_ptr().addr()) && !is_found(found.as_ptr().addr()));
        release();
        assert_eq!(std::hint::black_box(RELOCATED), ["kept"]);
    }
}
