//! Which records the list shows. Every word has to hold.

use crate::{console::fuzzy::Pattern, model::Address};

/// A bare word of this length also finds the states that begin with it.
const STATE_FROM: usize = 4;

#[derive(Default)]
pub struct Filter {
    pub text: String,
    /// Each with whether it has to hold, or must not.
    terms: Vec<(bool, Term)>,
}

enum Term {
    /// Beginnings, of which one has to fit.
    Kind(Vec<String>),
    State(Vec<String>),
    Word(String, Pattern),
    Exact(String),
}

fn begins(name: &str, beginning: &str) -> bool {
    let plain = |text: &str| text.replace([' ', '-', '_'], "");
    name.starts_with(beginning) || (name.contains(' ') && plain(name).contains(&plain(beginning)))
}

impl Filter {
    pub fn new(text: &str) -> Self {
        let term = |word: &str| {
            let (wanted, word) = word.strip_prefix('!').map_or((true, word), |rest| (false, rest));
            let listed = |list: &str| {
                list.split(',').filter(|it| !it.is_empty()).map(str::to_owned).collect()
            };
            let term = match word.split_once(':') {
                _ if word.is_empty() || word.ends_with(':') => return None,
                Some(("kind" | "k", kinds)) => Term::Kind(listed(kinds)),
                Some(("state" | "s" | "is", states)) => Term::State(listed(states)),
                _ if word.starts_with('\'') => Term::Exact(word.trim_matches('\'').to_owned()),
                _ => Term::Word(word.to_owned(), Pattern::new(word)),
            };
            Some((wanted, term))
        };
        let terms = text.to_lowercase().split_whitespace().filter_map(term).collect();
        Self { text: text.trim().to_owned(), terms }
    }

    /// Higher is better, and `None` is no match.
    pub fn score(&self, address: &Address, state: &str) -> Option<u16> {
        self.terms.iter().try_fold(0_u16, |sum, (wanted, term)| {
            let found = match term {
                Term::Kind(kinds) => kinds.iter().any(|it| begins(address.kind(), it)).then_some(0),
                Term::State(states) => states.iter().any(|it| begins(state, it)).then_some(0),
                Term::Word(word, _) if word.len() >= STATE_FROM && begins(state, word) => {
                    Some(u16::MAX / 2)
                }
                Term::Word(_, pattern) if *wanted => pattern.score(address.as_str()),
                // Left out by a fuzzy match, rows would vanish for no reason that can be seen.
                Term::Word(word, _) | Term::Exact(word) => {
                    address.as_str().to_lowercase().contains(word).then_some(0)
                }
            };
            (found.is_some() == *wanted).then(|| sum.saturating_add(found.unwrap_or(0)))
        })
    }

    /// Which characters of the address have matched.
    pub fn hits(&self, address: &Address) -> Vec<u32> {
        let hits = self.terms.iter().map(|term| match term {
            (true, Term::Word(_, pattern)) => pattern.hits(address.as_str()),
            _ => Vec::new(),
        });
        hits.flatten().collect()
    }
}
