//! Detects a full file system.

use std::path::Path;

/// Below this many free bytes a disk counts as full, because writes fail while a few blocks are
/// still free.
const MIN_FREE_BYTES: u64 = 256 << 10;

/// Whether the file system that contains `path` is out of blocks or inodes.
pub fn is_full(path: &Path) -> bool {
    rustix::fs::statvfs(path).is_ok_and(|disk| {
        let is_writable = !disk.f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY);
        let lacks_blocks =
            disk.f_blocks > 0 && disk.f_bavail.saturating_mul(disk.f_frsize) < MIN_FREE_BYTES;
        is_writable && (lacks_blocks || (disk.f_files > 0 && disk.f_favail == 0))
    })
}
