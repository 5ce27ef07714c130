//! Progress bars: lines that a program redraws repeatedly using carriage returns.

use std::borrow::Cow;

use memchr::{memchr, memrchr};

/// An unfinished line longer than this many bytes is not buffered.
const MAX_BUFFERED: usize = 64 << 10;

/// Returns the offset of a line's last redraw: just after the last carriage return that is followed
/// by text.
pub fn last_state_at(line: &[u8]) -> usize {
    memrchr(b'\r', line.trim_ascii_end()).map_or(0, |at| at + 1)
}

/// Returns the text of a line's last redraw.
pub fn last_state(line: &[u8]) -> &[u8] {
    let state = &line[last_state_at(line)..];
    &state[..memchr(b'\r', state).unwrap_or(state.len())]
}

/// Replaces each escape sequence that moves to the first column with a carriage return. Node's
/// progress bars use these.
fn with_returns(bytes: &[u8]) -> Cow<'_, [u8]> {
    let (mut changed, mut from) = (Vec::new(), 0);
    for at in memchr::memchr_iter(0x1b, bytes) {
        if let Some(found) = ["\x1b[G", "\x1b[0G", "\x1b[1G"]
            .iter()
            .find(|it| bytes[at..].starts_with(it.as_bytes()))
        {
            changed.extend(&bytes[from..at]);
            changed.push(b'\r');
            from = at + found.len();
        }
    }
    if from == 0 { bytes.into() } else { [&changed, &bytes[from..]].concat().into() }
}

/// Drops redraws that are superseded before they are written to the log.
#[derive(Default)]
pub struct Throttle {
    /// The latest redraw of the unfinished line, starting at its carriage return.
    held: Vec<u8>,
}

impl Throttle {
    pub fn is_holding(&self) -> bool {
        !self.held.is_empty()
    }

    /// Returns the bytes to write now.
    pub fn pass<'a>(&mut self, bytes: &'a [u8]) -> Cow<'a, [u8]> {
        let bytes = with_returns(bytes);
        if self.held.is_empty() && memchr(b'\r', &bytes).is_none() {
            return bytes;
        }
        let (all, mut passed) = ([&self.release(), &*bytes].concat(), Vec::new());
        for line in all.split_inclusive(|&byte| byte == b'\n') {
            let (start, redrawn) = line.split_at(memchr(b'\r', line).unwrap_or(line.len()));
            let newest = &redrawn[last_state_at(redrawn).saturating_sub(1)..];
            let is_held = !line.ends_with(b"\n") && newest.len() <= MAX_BUFFERED;
            passed.extend(start);
            if is_held { &mut self.held } else { &mut passed }.extend(newest);
        }
        passed.into()
    }

    pub fn release(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn throttled(text: &str, chunk: usize) -> String {
        let mut throttle = Throttle::default();
        let pieces = text.as_bytes().chunks(chunk).map(|it| throttle.pass(it).into_owned());
        let passed = pieces.collect::<Vec<_>>().concat();
        String::from_utf8([passed, throttle.release()].concat()).unwrap()
    }

    #[test]
    fn only_the_first_and_the_last_state_of_a_line_are_written() {
        for chunk in 1..30 {
            let text = "a\r\n1%\r2%\r3%\r\nb\n\r4%\r5%";
            assert_eq!(throttled(text, chunk), "a\r\n1%\r3%\r\nb\n\r5%");
        }
    }

    #[test]
    fn a_move_to_the_first_column_counts_as_a_carriage_return() {
        assert_eq!(throttled("\x1b[1G1%\x1b[G2%\x1b[0G\x1b[1m3%\n", 99), "\r\x1b[1m3%\n");
    }

    #[test]
    fn a_bar_that_is_wiped_at_its_end_keeps_its_last_state() {
        assert_eq!(last_state(b"\r50%\r100%\r    \r"), b"100%");
    }

    proptest! {
        #[test]
        fn every_line_reads_the_same_with_and_without_the_throttle(text in "[ab \r\n]{0,30}", chunk in 1..9_usize) {
            let shown = |text: &str| -> Vec<_> {
                text.split('\n').map(|line| last_state(line.as_bytes()).to_vec()).collect()
            };
            prop_assert_eq!(shown(&throttled(&text, chunk)), shown(&text));
        }
    }
}
