//! Parses `$NAME`, `${NAME}` and `${NAME:-default}` in another tool's text.

#[derive(Debug, PartialEq)]
pub enum Piece<'a> {
    Text(&'a str),
    /// A variable. `rest` is what follows the name inside braces, such as `:-default`.
    Variable {
        name: &'a str,
        rest: &'a str,
    },
}

/// Splits text into literals and variables. `$$` is a literal `$`, and so is a `$` that is not
/// followed by a name.
pub fn pieces(mut text: &str) -> Vec<Piece<'_>> {
    let mut found = Vec::new();
    while let Some((before, after)) = text.split_once('$') {
        found.push(Piece::Text(before));
        let braced = after.strip_prefix('{').and_then(|inside| inside.split_once('}'));
        let (name, rest) = name_in(braced.map_or(after, |(inside, _)| inside));
        let piece;
        (piece, text) = match braced {
            _ if name.is_empty() => (Piece::Text("$"), after.strip_prefix('$').unwrap_or(after)),
            Some((_, following)) => (Piece::Variable { name, rest }, following),
            None => (Piece::Variable { name, rest: "" }, rest),
        };
        found.push(piece);
    }
    found.push(Piece::Text(text));
    found
}

fn name_in(text: &str) -> (&str, &str) {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    text.split_at(if text.starts_with(|c: char| c.is_ascii_digit()) { 0 } else { end })
}

/// Returns the default that `rest` gives an unset variable.
pub fn default_in(rest: &str) -> Option<&str> {
    rest.strip_prefix(':').unwrap_or(rest).strip_prefix(['-', '='])
}

fn variables(text: &str) -> impl Iterator<Item = (&str, &str)> {
    pieces(text).into_iter().filter_map(|piece| match piece {
        Piece::Variable { name, rest } => Some((name, rest)),
        Piece::Text(_) => None,
    })
}

pub fn names(text: &str) -> impl Iterator<Item = &str> {
    variables(text).map(|(name, _)| name)
}

/// Returns the names of the variables that have no default.
pub fn required(text: &str) -> impl Iterator<Item = &str> {
    variables(text).filter(|(_, rest)| default_in(rest).is_none()).map(|(name, _)| name)
}
