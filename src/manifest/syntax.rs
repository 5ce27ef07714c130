//! TOML's own syntax.

use toml::{Spanned, de::DeTable};
use toml_parser::{Source, lexer::TokenKind};

use crate::model::text::look_alike_at;

const OPENING: usize = 64 << 10;
/// Cutting a manifest off at the end of a line makes a few errors at most.
const HOPELESS: usize = 200;
/// More of them would tell nobody anything.
const MOST_ERRORS: usize = 1000;

/// The parser takes about 60 bytes for each piece of syntax, and 1 KiB for each table.
const MOST_TOKENS: usize = 20_000_000;
const MOST_TABLES: usize = 1_000_000;
/// In one list or inline table, with all that is inside it.
const MOST_ITEMS: usize = 1_000_000;

pub struct SyntaxError {
    pub offset: Option<usize>,
    pub message: String,
}

/// As much as can be read, and the errors. A large file that is plainly no manifest is not read to its end.
pub fn read(text: &str) -> (Spanned<DeTable<'_>>, Vec<SyntaxError>) {
    let cut = memchr::memrchr(b'\n', &text.as_bytes()[..text.len().min(OPENING)]);
    let is_large = text.len() > 16 * OPENING;
    let tried = cut.filter(|_| is_large).map(|end| DeTable::parse_recoverable(&text[..end]));
    let tried = tried.filter(|(_, errors)| errors.len() > HOPELESS);
    if let Some(excess) = (is_large && tried.is_none()).then(|| excess(text)).flatten() {
        return (Spanned::new(0..0, DeTable::new()), vec![excess]);
    }
    let (document, errors) = tried.unwrap_or_else(|| DeTable::parse_recoverable(text));
    let explained = errors.iter().take(MOST_ERRORS).map(|error| {
        let offset = error.span().map(|span| span.start);
        let cause = offset.map(|at| look_alike_at(text, at)).unwrap_or_default();
        SyntaxError { offset, message: [error.message(), &cause].concat() }
    });
    (document, explained.collect())
}

/// The first place at which parsing would take too much memory. Counting takes none.
fn excess(text: &str) -> Option<SyntaxError> {
    let (mut tables, mut items, mut depth) = (0, 0, 0_usize);
    Source::new(text).lex().enumerate().find_map(|(count, token)| {
        match token.kind() {
            TokenKind::LeftSquareBracket | TokenKind::LeftCurlyBracket => {
                tables += usize::from(token.kind() == TokenKind::LeftCurlyBracket);
                (items, depth) = (if depth == 0 { 0 } else { items + 1 }, depth + 1);
            }
            TokenKind::RightSquareBracket | TokenKind::RightCurlyBracket => {
                depth = depth.saturating_sub(1);
            }
            TokenKind::Dot => tables += 1,
            TokenKind::Comma => items += 1,
            _ => {}
        }
        let message = if items > MOST_ITEMS {
            "this value has more than 1 million items, which is the limit"
        } else if tables > MOST_TABLES {
            "by here it has more than 1 million tables and fractions, which is the limit"
        } else if count > MOST_TOKENS {
            "by here it has more than 20 million words, signs and spaces, which is the limit"
        } else {
            return None;
        };
        Some(SyntaxError { offset: Some(token.span().start()), message: message.to_owned() })
    })
}
