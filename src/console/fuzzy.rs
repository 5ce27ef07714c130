//! Fuzzy matching, for the filter and the palette.

use std::cell::RefCell;

use nucleo_matcher::{
    Config, Matcher, Utf32Str,
    pattern::{Atom, AtomKind, CaseMatching, Normalization},
};

thread_local! {
    /// Its scratch memory is too large to make anew for each match.
    static MATCHER: RefCell<Matcher> = RefCell::new({
        let mut config = Config::DEFAULT;
        config.prefer_prefix = true;
        Matcher::new(config)
    });
}

pub struct Pattern(Atom);

impl Pattern {
    pub fn new(text: &str) -> Self {
        Self(Atom::new(text, CaseMatching::Ignore, Normalization::Smart, AtomKind::Fuzzy, false))
    }

    /// Higher is better, and `None` is no match.
    pub fn score(&self, text: &str) -> Option<u16> {
        MATCHER
            .with_borrow_mut(|matcher| self.0.score(Utf32Str::new(text, &mut Vec::new()), matcher))
    }

    /// Which characters of `text` match.
    pub fn hits(&self, text: &str) -> Vec<u32> {
        let mut hits = Vec::new();
        MATCHER.with_borrow_mut(|matcher| {
            self.0.indices(Utf32Str::new(text, &mut Vec::new()), matcher, &mut hits)
        });
        hits
    }
}
