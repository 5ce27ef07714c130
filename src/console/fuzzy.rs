//! Fuzzy matching, for the filter and the palette.

use std::cell::RefCell;

use nucleo_matcher::{
    Config, Matcher, Utf32Str,
    pattern::{Atom, AtomKind, CaseMatching, Normalization},
};

thread_local! {
    /// Reused, because its scratch memory is too large to allocate for each match.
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

    /// Returns the match score (higher is better), or `None` if `text` does not match.
    pub fn score(&self, text: &str) -> Option<u16> {
        MATCHER
            .with_borrow_mut(|matcher| self.0.score(Utf32Str::new(text, &mut Vec::new()), matcher))
    }

    /// Returns the indices of the matching characters in `text`.
    pub fn hits(&self, text: &str) -> Vec<u32> {
        let mut hits = Vec::new();
        MATCHER.with_borrow_mut(|matcher| {
            self.0.indices(Utf32Str::new(text, &mut Vec::new()), matcher, &mut hits)
        });
        hits
    }
}
