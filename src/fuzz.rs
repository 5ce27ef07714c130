//! Seeded fuzzing of the parsers, for tests: each input is a sample with a few random edits.

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
};

const SEEDS: u64 = 2000;

/// Strings that are significant in most grammars, or that parsers often mishandle.
const MARKS: &[&str] = &[
    "\n",
    "\r\n",
    "\t",
    " ",
    "\"",
    "'",
    "\\",
    "#",
    "$",
    "${{",
    "}}",
    "{",
    "[",
    "]",
    ".",
    ",",
    ":",
    "=",
    "-",
    "\0",
    "\x1b",
    "\x1b[",
    "\u{9b}",
    "\u{202e}",
    "\u{feff}",
    "é",
    "👩‍🔧",
    "0",
    "65536",
    "99999999999999999999",
];

/// Returns the seeds to run. `TRUEUP_SEEDS=5000` selects that many, and `TRUEUP_SEEDS=17..18` only
/// seed 17.
pub fn seeds(usual: u64) -> Range<u64> {
    let Ok(text) = std::env::var("TRUEUP_SEEDS") else { return 0..usual };
    let (first, end) = text.split_once("..").unwrap_or(("0", &text));
    first.parse().unwrap()..end.parse().unwrap()
}

/// Fuzzes a parser. `check` asserts what must be true for any input, and returns whether the parser
/// accepted it.
pub fn run(samples: &[&str], check: impl Fn(&str) -> bool) {
    assert!(samples.iter().all(|sample| check(sample)), "the parser rejects a sample");
    let try_seed = |&seed: &u64| {
        let input = damaged(samples, &mut fastrand::Rng::with_seed(seed));
        catch_unwind(AssertUnwindSafe(|| check(&input)))
            .unwrap_or_else(|_| panic!("TRUEUP_SEEDS={seed}..{} gives {input:?}", seed + 1))
    };
    let (taken, all) = (seeds(SEEDS).filter(try_seed).count(), seeds(SEEDS).count());
    assert!(all < 1000 || taken > all / 50, "only {taken} of {all} inputs get past the parser");
}

fn damaged(samples: &[&str], random: &mut fastrand::Rng) -> String {
    let stretch = |text: &str, longest: usize, random: &mut fastrand::Rng| {
        let start = random.usize(..=text.len());
        text.floor_char_boundary(start)..text.floor_char_boundary(start + random.usize(..=longest))
    };
    let mut text = random.choice(samples).unwrap().to_string();
    for _ in 0..1 << random.u8(0..4) {
        let other = random.choice(samples).unwrap();
        let piece = match random.u8(0..5) {
            0 => String::new(),
            1 => other[stretch(other, 40, random)].to_owned(),
            2 => char::from(random.u8(..)).into(),
            3 => random.choice(MARKS).unwrap().repeat(random.usize(1..150)),
            _ => random.choice(MARKS).unwrap().to_string(),
        };
        let longest = if random.bool() { 0 } else { 8 };
        text.replace_range(stretch(&text, longest, random), &piece);
    }
    text
}
