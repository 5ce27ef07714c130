//! Syncs a batch of files, with one `syncfs` where that is safe. With an `fsync` for each file,
//! `apply` misses its target in the `files` benchmark.

use std::{
    fs::{self, File},
    io,
    sync::LazyLock,
};

use super::side_by_side;

/// The magic numbers of ext4, XFS and Btrfs. On others, such as FUSE, `syncfs` may do nothing.
const RELIABLE_FILE_SYSTEMS: [u32; 3] = [0xEF53, 0x5846_5342, 0x9123_683E];
/// The first Linux version in which `syncfs` reports errors.
const MIN_KERNEL: [u32; 2] = [5, 8];
/// With more unwritten data than this on the machine, `syncfs` would wait for other programs'.
const MAX_DIRTY_KIB: u64 = 16 << 10;
/// The number of files that one thread syncs in turn.
const PER_THREAD: usize = 4;

/// Syncs files that are on one file system, and returns a result for each.
pub fn all(files: &[&File]) -> Vec<io::Result<()>> {
    match files {
        [first, _, ..] if can_use_syncfs(first) && rustix::fs::syncfs(first).is_ok() => {
            // Without a journal, ext4 writes its last blocks after it has flushed the disk's cache.
            let flushed = rustix::fs::fsync(first);
            files.iter().map(|_| Ok(flushed?)).collect()
        }
        _ => each(files),
    }
}

/// Syncs that wait at the same time share the disk's flushes.
fn each(files: &[&File]) -> Vec<io::Result<()>> {
    if files.len() <= PER_THREAD {
        return files.iter().map(|file| file.sync_all()).collect();
    }
    let (front, back) = files.split_at(files.len() / 2);
    let (front, back) = side_by_side(true, || each(front), || each(back));
    front.into_iter().chain(back).collect()
}

fn can_use_syncfs(file: &File) -> bool {
    static IS_RECENT: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/proc/sys/kernel/osrelease").is_ok_and(|it| reports_errors(&it))
    });
    let kind = rustix::fs::fstatfs(file).ok().and_then(|it| u32::try_from(it.f_type).ok());
    *IS_RECENT
        && kind.is_some_and(|kind| RELIABLE_FILE_SYSTEMS.contains(&kind))
        && fs::read_to_string("/proc/meminfo").is_ok_and(|it| has_little_dirty_data(&it))
}

fn reports_errors(release: &str) -> bool {
    release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).ge(MIN_KERNEL)
}

fn has_little_dirty_data(meminfo: &str) -> bool {
    let size = |name| -> Option<u64> {
        meminfo
            .lines()
            .find_map(|it| it.strip_prefix(name)?.split_whitespace().next())?
            .parse()
            .ok()
    };
    size("Dirty:")
        .zip(size("Writeback:"))
        .is_some_and(|(dirty, writeback)| dirty + writeback <= MAX_DIRTY_KIB)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn syncfs_is_used_only_on_a_recent_kernel_with_little_else_to_write() {
        for (release, tells) in [("5.4.0-216", false), ("5.10.1", true), ("7.0", true), ("", false)]
        {
            assert_eq!(reports_errors(release), tells, "{release}");
        }
        assert!(has_little_dirty_data("Dirty:  900 kB\nWriteback: 0 kB\nWritebackTmp: 0 kB\n"));
        assert!(!has_little_dirty_data("Dirty:  900 kB\nWriteback: 90000 kB\n"));
        assert!(!has_little_dirty_data("MemTotal: 1 kB\n"));
    }

    #[test]
    fn a_file_that_cannot_be_synced_fails_alone() {
        let (good, bad) = (tempfile::tempfile().unwrap(), File::open("/dev/null").unwrap());
        let files: Vec<_> = (0..20).map(|at| if at == 13 { &bad } else { &good }).collect();
        let failed: Vec<_> = each(&files).iter().map(Result::is_err).collect();
        assert_eq!(failed, (0..20).map(|at| at == 13).collect::<Vec<_>>());
    }
}
