//! One log and its index. A position counts from the first byte ever written, so a cut moves none.
//!
//! The index is a [`Head`] and then [`Mark`]s, all as little-endian numbers of 8 bytes. Without it
//! the lines are still there, and only their times are lost.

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
/// At this many, every other one of the older half goes.
const MOST_MARKS: usize = 4096;
/// For which a reader waits for a cut to end, in case that its agent has died.
const CUT_TAKES: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default, PartialEq)]
struct Head {
    /// The position of the file's offset 0.
    base: u64,
    /// The position of the first byte that is left.
    first: u64,
    /// Set while the file's offsets are moving.
    cutting: bool,
}

/// The log had reached `end` at this time.
#[derive(Clone, Copy)]
pub struct Mark {
    pub end: u64,
    pub at: Timestamp,
}

/// What a log holds at one moment.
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
        // It is shorter than its hole only once someone has emptied it.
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

    /// Looks at the file between two cuts. A reader takes no lock, so it can hold up nobody.
    fn steadily<T>(&self, look: impl Fn(Head, &File) -> io::Result<T>) -> io::Result<T> {
        let began = std::time::Instant::now();
        loop {
            let head = self.head();
            let seen = look(head, &File::open(&self.path)?)?;
            if self.head() == head && (!head.cutting || began.elapsed() > CUT_TAKES) {
                return Ok(seen);
            }
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    pub fn extent(&self) -> io::Result<Extent> {
        self.steadily(Head::extent)
    }

    /// The bytes from `from` to `to`, as far as they are left, and the position of their first.
    pub fn read(&self, from: u64, to: u64) -> io::Result<(u64, Vec<u8>)> {
        self.steadily(|head, file| {
            let from = from.max(head.extent(file)?.first);
            let mut bytes = vec![0; usize::try_from(to.saturating_sub(from)).unwrap_or(0)];
            let length = file.read_at(&mut bytes, from - head.base)?;
            bytes.truncate(length);
            Ok((from, bytes))
        })
    }

    /// As the agent has last said, for a writer that an earlier agent may have started.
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

    /// Notes how far the log has come, and cuts it to three quarters of `limit` once it is past that.
    pub fn tend(&self, limit: u64) -> io::Result<()> {
        let log = OpenOptions::new().write(true).open(&self.path)?;
        // An agent that is leaving may still be at it.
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
            // Someone has emptied it.
            (head.base, head.first) = (noted, noted);
        }
        let Extent { end, written, .. } = head.extent(&log)?;
        // A full disk may refuse the index, and is the best of reasons to go on to the cut.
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
                Ok(Cut::Hollowed(length)) => head.first = head.base + length,
                // The next write brings the next try.
                Err(_) => {}
            }
        }
        head.cutting = false;
        if head != Head::read(&index) {
            index.write_all_at(&head.bytes(), 0)?;
        }
        if marks >= MOST_MARKS { self.thin(head) } else { Ok(()) }
    }

    fn thin(&self, head: Head) -> io::Result<()> {
        let marks = self.marks().into_iter().filter(|mark| mark.end > head.first).enumerate();
        let kept = marks.filter(|(at, _)| at % 2 == 1 || *at >= MOST_MARKS / 2);
        let marks = bytes(kept.flat_map(|(_, mark)| [mark.end, mark.at.0]));
        let staged = self.index.with_extension("new");
        fs::write(&staged, [head.bytes(), marks].concat())?;
        fs::rename(staged, &self.index)
    }
}
