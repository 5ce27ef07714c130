//! Support for seeded tests: the two simulations, and fuzzing of the parsers.

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake},
    thread::Thread,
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

/// Tries the seeds on all cores, and returns the first few failures.
pub fn in_parallel(
    seeds: Range<u64>,
    failure: impl Fn(u64) -> Option<String> + Sync,
) -> Vec<String> {
    on_all_cores(seeds, |own| own.filter_map(&failure).take(5).collect())
}

/// Gives each core its part of the seeds, and returns all their results.
pub fn on_all_cores<T: Send>(
    seeds: Range<u64>,
    work: impl Fn(&mut dyn Iterator<Item = u64>) -> Vec<T> + Sync,
) -> Vec<T> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let part = |first| work(&mut seeds.clone().skip(first).step_by(threads));
    std::thread::scope(|scope| {
        let running: Vec<_> = (0..threads).map(|at| scope.spawn(move || part(at))).collect();
        running.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

/// Fuzzes a parser with samples that have a few random edits. `check` asserts what must be true for
/// any input, and returns whether the parser accepted it.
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

/// Runs a future to its end on this thread, without letting any other task run meanwhile.
pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    struct Unpark(Thread);
    impl Wake for Unpark {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }
    let waker = Arc::new(Unpark(std::thread::current())).into();
    let mut work = pin!(tokio::task::unconstrained(work));
    loop {
        match work.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(done) => return done,
            Poll::Pending => std::thread::park(),
        }
    }
}
