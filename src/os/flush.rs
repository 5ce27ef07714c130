//! Putting many files' content on disk in the least time.

use std::{
    fs::{self, File},
    io,
    sync::LazyLock,
};

use super::side_by_side;

/// ext4, XFS and Btrfs. On others, as FUSE, a sync of the whole may succeed and do nothing.
const THOROUGH: [u32; 3] = [0xEF53, 0x5846_5342, 0x9123_683E];
/// Before this version, a sync of the whole tells of no error.
const TELLS_OF_ERRORS: [u32; 2] = [5, 8];
/// In KiB. With more than this waiting to be written, a sync of the whole would wait for others.
const LITTLE: u64 = 16 << 10;
/// So many take turns in one thread, where each is synced by itself.
const PER_THREAD: usize = 4;

/// Syncs files that are on one file system, and tells how it went for each.
pub fn all(files: &[&File]) -> Vec<io::Result<()>> {
    match files {
        [first, _, ..] if is_whole_better(first) && rustix::fs::syncfs(first).is_ok() => {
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

fn is_whole_better(file: &File) -> bool {
    static IS_RECENT: LazyLock<bool> = LazyLock::new(|| {
        fs::read_to_string("/proc/sys/kernel/osrelease").is_ok_and(|it| tells_of_errors(&it))
    });
    let kind = rustix::fs::fstatfs(file).ok().and_then(|it| u32::try_from(it.f_type).ok());
    *IS_RECENT
        && kind.is_some_and(|kind| THOROUGH.contains(&kind))
        && fs::read_to_string("/proc/meminfo").is_ok_and(|it| has_little_unwritten(&it))
}

fn tells_of_errors(release: &str) -> bool {
    release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).ge(TELLS_OF_ERRORS)
}

fn has_little_unwritten(meminfo: &str) -> bool {
    let size = |name| -> Option<u64> {
        meminfo
            .lines()
            .find_map(|it| it.strip_prefix(name)?.split_whitespace().next())?
            .parse()
            .ok()
    };
    size("Dirty:")
        .zip(size("Writeback:"))
        .is_some_and(|(dirty, under_way)| dirty + under_way <= LITTLE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_whole_is_synced_only_on_a_recent_kernel_with_little_else_to_write() {
        for (release, tells) in [("5.4.0-216", false), ("5.10.1", true), ("7.0", true), ("", false)]
        {
            assert_eq!(tells_of_errors(release), tells, "{release}");
        }
        assert!(has_little_unwritten("Dirty:  900 kB\nWriteback: 0 kB\nWritebackTmp: 0 kB\n"));
        assert!(!has_little_unwritten("Dirty:  900 kB\nWriteback: 90000 kB\n"));
        assert!(!has_little_unwritten("MemTotal: 1 kB\n"));
    }

    #[test]
    fn a_file_that_cannot_be_synced_fails_alone() {
        let (good, bad) = (tempfile::tempfile().unwrap(), File::open("/dev/null").unwrap());
        let files: Vec<_> = (0..20).map(|at| if at == 13 { &bad } else { &good }).collect();
        let failed: Vec<_> = each(&files).iter().map(Result::is_err).collect();
        assert_eq!(failed, (0..20).map(|at| at == 13).collect::<Vec<_>>());
    }
}
