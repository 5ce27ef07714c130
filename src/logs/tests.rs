use std::{
    fs::{self, File},
    io::Write,
    ops::ControlFlow,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    time::{Duration, UNIX_EPOCH},
};

use super::{Content, Merge, cursor::LONGEST_LINE, file::Log};
use crate::os::log_file;

const LIMIT: u64 = 64 << 10;

struct Writer {
    path: PathBuf,
    file: File,
}

impl Writer {
    fn new(folder: &Path, name: &str) -> Self {
        let path = folder.join(name);
        Self { file: log_file::open(&path).unwrap(), path }
    }

    /// Writes `text` with the given modification time, then indexes and trims the log.
    fn say(&mut self, second: u64, text: impl AsRef<[u8]>) {
        self.file.write_all(text.as_ref()).unwrap();
        self.file.set_modified(UNIX_EPOCH + Duration::from_secs(second)).unwrap();
        Log::at(&self.path).index_and_trim(LIMIT).unwrap();
    }
}

fn merged(writers: &[&Writer], tail: Option<usize>, following: bool) -> Merge<usize> {
    let mut merge = Merge::new(tail, following);
    writers.iter().enumerate().for_each(|(at, writer)| merge.add(&at, &writer.path).unwrap());
    merge
}

fn contents(merge: &mut Merge<usize>) -> Vec<Content> {
    let mut all = Vec::new();
    let keep = |_: &usize, line: super::Line| {
        all.push(line.content);
        ControlFlow::Continue(())
    };
    assert!(merge.round(keep).unwrap().is_continue());
    all
}

fn texts(merge: &mut Merge<usize>) -> Vec<String> {
    let shown = |content| match content {
        Content::Text { headless: true, .. } => "…".to_owned(),
        Content::Text { bytes, .. } => String::from_utf8(bytes).unwrap(),
        Content::Lost(_) => "lost".to_owned(),
    };
    contents(merge).into_iter().map(shown).collect()
}

fn numbered(numbers: std::ops::Range<u32>) -> String {
    numbers.map(|number| number.to_string() + "\n").collect()
}

#[test]
fn lines_are_merged_by_write_time_and_the_tail_spans_all_logs() {
    let folder = tempfile::tempdir().unwrap();
    let [mut a, mut b] = ["a", "b"].map(|name| Writer::new(folder.path(), name));
    a.say(1, "1\n\n");
    b.say(2, "2\n");
    a.say(3, "3\n");
    b.say(4, "4\n5");
    let all = ["1", "", "2", "3", "4", "5"];
    assert_eq!(texts(&mut merged(&[&a, &b], None, false)), all);
    for tail in 0..8 {
        let last = &all[all.len().saturating_sub(tail)..];
        assert_eq!(texts(&mut merged(&[&a, &b], Some(tail), false)), last);
    }
}

/// Also runs on tmpfs, which cannot remove the front of a file, so a hole is punched instead.
#[test]
fn a_follower_that_keeps_up_loses_no_line_to_any_kind_of_cut() {
    for parent in [std::env::temp_dir(), "/dev/shm".into()] {
        let folder = tempfile::tempdir_in(parent).unwrap();
        let mut log = Writer::new(folder.path(), "log");
        let (mut merge, mut seen) = (merged(&[&log], None, true), Vec::new());
        for thousand in 0..100 {
            log.say(1, numbered(thousand * 1000..(thousand + 1) * 1000));
            merge.poll().unwrap();
            seen.extend(texts(&mut merge));
        }
        assert_eq!(seen.join("\n") + "\n", numbered(0..100_000));
        assert!(fs::metadata(&log.path).unwrap().blocks() * 512 <= LIMIT + 8192);
        let left = texts(&mut merged(&[&log], None, false));
        assert!(left.len() > 7000 && left[0] == "…" && seen.ends_with(&left[1..]));
    }
}

#[test]
fn a_slow_follower_is_notified_of_lost_output() {
    let folder = tempfile::tempdir().unwrap();
    let mut log = Writer::new(folder.path(), "log");
    let mut merge = merged(&[&log], None, true);
    log.say(1, numbered(0..100_000));
    merge.poll().unwrap();
    let seen = texts(&mut merge);
    assert_eq!([&seen[0], &seen[1], &seen[seen.len() - 1]], ["lost", "…", "99999"]);
}

#[test]
fn a_follower_continues_after_the_log_is_truncated() {
    let folder = tempfile::tempdir().unwrap();
    let mut log = Writer::new(folder.path(), "log");
    log.say(1, "a long line\n");
    let mut merge = merged(&[&log], None, true);
    assert_eq!(texts(&mut merge), ["a long line"]);
    log.file.set_len(0).unwrap();
    merge.poll().unwrap();
    log.say(2, "new\n");
    merge.poll().unwrap();
    assert_eq!(texts(&mut merge), ["new"]);
}

#[test]
fn only_the_beginning_of_a_long_line_is_held() {
    let folder = tempfile::tempdir().unwrap();
    let mut log = Writer::new(folder.path(), "log");
    log.file.write_all(&[vec![0xff; LONGEST_LINE + 500_000], b"\nend\n".into()].concat()).unwrap();
    let text = |bytes, more| Content::Text { bytes, headless: false, more };
    assert_eq!(
        contents(&mut merged(&[&log], Some(2), false)),
        [text(vec![0xff; LONGEST_LINE], 500_000), text(b"end".into(), 0)]
    );
}

#[test]
fn the_index_stays_small_and_keeps_the_newest_times_exact() {
    let folder = tempfile::tempdir().unwrap();
    let mut log = Writer::new(folder.path(), "log");
    (1..=10_000).for_each(|second| log.say(second, "x\n"));
    let marks = Log::at(&log.path).marks();
    assert!(marks.len() <= 4097 && marks.is_sorted_by_key(|mark| mark.end));
    assert_eq!(marks[marks.len() - 1000].at.0, 9_001_000);
}
