//! The record list's filter. A record must match every word.

use crate::{console::fuzzy::Pattern, model::Address};

/// A plain word at least this long also matches states that start with it.
const STATE_FROM: usize = 4;

#[derive(Default)]
pub struct Filter {
    pub text: String,
    /// Each term, with `true` if it must match and `false` if it must not.
    terms: Vec<(bool, Term)>,
}

enum Term {
    /// Prefixes, one of which must match.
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

    /// Returns the match score (higher is better), or `None` if the record does not match.
    pub fn score(&self, address: &Address, state: &str) -> Option<u16> {
        self.terms.iter().try_fold(0_u16, |sum, (wanted, term)| {
            let found = match term {
                Term::Kind(kinds) => kinds.iter().any(|it| begins(address.kind(), it)).then_some(0),
                Term::State(states) => states.iter().any(|it| begins(state, it)).then_some(0),
                Term::Word(word, _) if word.len() >= STATE_FROM && begins(state, word) => {
                    Some(u16::MAX / 2)
                }
                Term::Word(_, pattern) if *wanted => pattern.score(address.as_str()),
                // Exclude by substring only: a fuzzy exclusion would hide rows for no visible
                // reason.
                Term::Word(word, _) | Term::Exact(word) => {
                    address.as_str().to_lowercase().contains(word).then_some(0)
                }
            };
            (found.is_some() == *wanted).then(|| sum.saturating_add(found.unwrap_or(0)))
        })
    }

    /// Returns the indices of the matching characters in the address.
    pub fn hits(&self, address: &Address) -> Vec<u32> {
        let hits = self.terms.iter().map(|term| match term {
            (true, Term::Word(_, pattern)) => pattern.hits(address.as_str()),
            _ => Vec::new(),
        });
        hits.flatten().collect()
    }
}
