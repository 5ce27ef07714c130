//! A log file and its index. Positions count from the first byte ever written, so trimming the log
//! does not change them.
//!
//! The index is a [`Head`] followed by [`Mark`]s, all as little-endian 8-byte numbers. If the index
//! is lost, the lines remain readable and only their timestamps are lost.

use std::{
    fs::{self, File, OpenOptions},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use crate::{
    model::Timestamp,
    os::log_file::{self, Cut},
};

const WORD: usize = 8;
const HEAD: usize = 3 * WORD;
const MARK: usize = 2 * WORD;
/// When the index reaches this many marks, every second mark in the older half is dropped.
const MAX_MARKS: usize = 4096;
/// How long a reader waits for a trim to finish. The process that was trimming may have died.
const TRIM_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq)]
struct Head {
    /// The position that corresponds to offset 0 of the file.
    base: u64,
    /// The position of the first byte that has not been trimmed.
    first: u64,
    /// Set during a trim, which shifts the file's offsets.
    cutting: bool,
}

/// Records that the log had reached position `end` at time `at`.
#[derive(Clone, Copy)]
pub struct Mark {
    pub end: u64,
    pub at: Timestamp,
}

/// The range of positions that a log contains, and the time of its last write.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Extent {
    pub first: u64,
    pub end: u64,
    pub written: Timestamp,
}

pub struct Log {
    path: PathBuf,
    index: PathBuf,
}

fn words<const N: usize>(bytes: &[u8]) -> [u64; N] {
    let (chunks, _) = bytes.as_chunks::<WORD>();
    std::array::from_fn(|at| chunks.get(at).copied().map_or(0, u64::from_le_bytes))
}

fn bytes(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

impl Head {
    fn read(index: &File) -> Self {
        let mut bytes = [0; HEAD];
        let _ = index.read_exact_at(&mut bytes, 0);
        let [base, first, cutting] = words(&bytes);
        let is_sound = base <= first && first < 1 << 62;
        if is_sound { Self { base, first, cutting: cutting != 0 } } else { Self::default() }
    }

    fn bytes(self) -> Vec<u8> {
        bytes([self.base, self.first, self.cutting.into()])
    }

    fn extent(self, log: &File) -> io::Result<Extent> {
        let meta = log.metadata()?;
        let age = meta.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        let end = self.base + meta.len();
        // The file ends before its hole does only if something else has truncated it.
        let first = if self.first <= end { self.first } else { self.base };
        Ok(Extent { first, end, written: Timestamp(0) + age })
    }
}

fn mark_in(bytes: &[u8]) -> Mark {
    let [end, at] = words(bytes);
    Mark { end, at: Timestamp(at) }
}

impl Log {
    pub fn at(path: &Path) -> Self {
        let index = path.with_file_name(".index").join(path.file_name().unwrap_or_default());
        Self { path: path.to_owned(), index }
    }

    fn head(&self) -> Head {
        File::open(&self.index).map(|index| Head::read(&index)).unwrap_or_default()
    }

    /// Runs `look` on the file, and retries if a trim overlapped it. Readers take no lock, so they
    /// never block a writer.
    fn read_consistently<T>(&self, look: impl Fn(Head, &File) -> io::Result<T>) -> io::Result<T> {
        let began = std::time::Instant::now();
        loop {
            let head = self.head();
            let seen = look(head, &File::open(&self.path)?)?;
            if self.head() == head && (!head.cutting || began.elapsed() > TRIM_TIMEOUT) {
                return Ok(seen);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn extent(&self) -> io::Result<Extent> {
        self.read_consistently(Head::extent)
    }

    /// Reads the bytes between `from` and `to` that have not been trimmed. Also returns the
    /// position of the first of them.
    pub fn read(&self, from: u64, to: u64) -> io::Result<(u64, Vec<u8>)> {
        self.read_consistently(|head, file| {
            let from = from.max(head.extent(file)?.first);
            let mut bytes = vec![0; usize::try_from(to.saturating_sub(from)).unwrap_or(0)];
            let length = file.read_at(&mut bytes, from - head.base)?;
            bytes.truncate(length);
            Ok((from, bytes))
        })
    }

    /// Returns the size limit that the agent last set. It is kept in a file because the writer may
    /// have been started by an earlier agent.
    pub fn limit(&self) -> Option<u64> {
        fs::read_to_string(self.index.with_extension("limit")).ok()?.parse().ok()
    }

    pub fn set_limit(&self, limit: u64) -> io::Result<()> {
        if self.limit().unwrap_or(super::LIMIT) == limit {
            return Ok(());
        }
        self.index.parent().map(fs::create_dir_all).transpose()?;
        let staged = self.index.with_extension("limit-new");
        fs::write(&staged, limit.to_string())?;
        fs::rename(staged, self.index.with_extension("limit"))
    }

    pub fn marks(&self) -> Vec<Mark> {
        let index = fs::read(&self.index).unwrap_or_default();
        index.get(HEAD..).unwrap_or_default().chunks_exact(MARK).map(mark_in).collect()
    }

    /// Records the log's length in the index. If the log exceeds `limit`, trims it to three
    /// quarters of that.
    pub fn index_and_trim(&self, limit: u64) -> io::Result<()> {
        let log = OpenOptions::new().write(true).open(&self.path)?;
        // An agent that is shutting down may still be trimming this log.
        if log.try_lock().is_err() {
            return Ok(());
        }
        self.index.parent().map(fs::create_dir_all).transpose()?;
        let index = OpenOptions::new()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&self.index)?;
        let mut head = Head::read(&index);
        let marks =
            usize::try_from(index.metadata()?.len()).unwrap_or(0).saturating_sub(HEAD) / MARK;
        let place = |mark: usize| (HEAD + mark * MARK) as u64;
        let mut last = [0; MARK];
        marks.checked_sub(1).map(|at| index.read_exact_at(&mut last, place(at))).transpose()?;
        let noted = mark_in(&last).end.min(1 << 62).max(head.first);
        if head.extent(&log)?.end < noted {
            // Something else has truncated the log.
            (head.base, head.first) = (noted, noted);
        }
        let Extent { end, written, .. } = head.extent(&log)?;
        // Ignore errors: writing the index fails on a full disk, which is when trimming matters
        // most.
        if end > noted {
            let _ = index.write_all_at(&bytes([end, written.0]), place(marks));
        }
        if end - head.first > limit {
            let _ = index.write_all_at(&Head { cutting: true, ..head }.bytes(), 0);
            match log_file::cut_front(&log, end - head.base - limit / 4 * 3) {
                Ok(Cut::Removed(length)) => {
                    head.base += length;
                    head.first = head.first.max(head.base);
                }
                Ok(Cut::HolePunched(length)) => head.first = head.base + length,
                // The next write triggers a retry.
                Err(_) => {}
            }
        }
        head.cutting = false;
        if head != Head::read(&index) {
            index.write_all_at(&head.bytes(), 0)?;
        }
        if marks >= MAX_MARKS { self.thin(head) } else { Ok(()) }
    }

    fn thin(&self, head: Head) -> io::Result<()> {
        let marks = self.marks().into_iter().filter(|mark| mark.end > head.first).enumerate();
        let kept = marks.filter(|(at, _)| at % 2 == 1 || *at >= MAX_MARKS / 2);
        let marks = bytes(kept.flat_map(|(_, mark)| [mark.end, mark.at.0]));
        let staged = self.index.with_extension("new");
        fs::write(&staged, [head.bytes(), marks].concat())?;
        fs::rename(staged, &self.index)
    }
}
