//! TOML's own syntax.

use toml::{
    Spanned,
    de::{DeTable, Error},
};

const OPENING: usize = 64 << 10;
/// Cutting a manifest off at the end of a line makes a few errors at most.
const HOPELESS: usize = 200;

/// As much as can be read, and the errors. A large file that is plainly no manifest is not read to its end.
pub fn read(text: &str) -> (Spanned<DeTable<'_>>, Vec<Error>) {
    let cut = memchr::memrchr(b'\n', &text.as_bytes()[..text.len().min(OPENING)]);
    let opening = cut.filter(|_| text.len() > 16 * OPENING).map(|end| &text[..end]);
    let tried =
        opening.map(DeTable::parse_recoverable).filter(|(_, errors)| errors.len() > HOPELESS);
    tried.unwrap_or_else(|| DeTable::parse_recoverable(text))
}
