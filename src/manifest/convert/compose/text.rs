//! Text that remembers which of its parts came from variables, so that a password can be replaced
//! by a reference exactly where it was filled in.

use std::{mem, ops::Range};

/// Ends each argument of a command that is held as one text. No value can contain it.
pub const END_OF_WORD: char = '\0';

#[derive(Clone, Debug, Default)]
pub struct Text {
    pub value: String,
    /// In order, and never overlapping.
    pub spans: Vec<Span>,
}

#[derive(Clone, Debug)]
pub struct Span {
    pub range: Range<usize>,
    pub variable: String,
    pub is_secret: bool,
}

impl From<&str> for Text {
    fn from(value: &str) -> Self {
        Self { value: value.to_owned(), spans: Vec::new() }
    }
}

impl Text {
    /// Marks all of the text as the value of `variable`.
    pub fn of_variable(value: &str, variable: &str, is_secret: bool) -> Self {
        let span = Span { range: 0..value.len(), variable: variable.to_owned(), is_secret };
        Self { value: value.to_owned(), spans: Vec::from_iter((!value.is_empty()).then_some(span)) }
    }

    /// Joins the arguments of a command.
    pub fn of_words<'a>(words: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut joined = Self::default();
        for word in words {
            joined.append(word);
            joined.value.push(END_OF_WORD);
        }
        joined
    }

    /// Returns roughly how much memory the text takes.
    pub fn size(&self) -> usize {
        let spans = self.spans.iter().map(|span| size_of::<Span>() + span.variable.len());
        self.value.len() + spans.sum::<usize>()
    }

    pub fn has_secret(&self) -> bool {
        self.spans.iter().any(|span| span.is_secret)
    }

    pub fn append(&mut self, other: &Self) {
        let start = self.value.len();
        self.spans.extend(other.moved_spans(|at| start + at));
        self.value += &other.value;
    }

    /// Splits `NAME=value`. A name alone has no value.
    pub fn assignment(&self) -> (&str, Option<Self>) {
        let Some((name, value)) = self.value.split_once('=') else { return (&self.value, None) };
        let spans = self.moved_spans(|at| at.saturating_sub(name.len() + 1));
        (name, Some(Self { value: value.to_owned(), spans }))
    }

    fn moved_spans(&self, moved: impl Fn(usize) -> usize) -> Vec<Span> {
        let all = self.spans.iter();
        all.map(|it| Span { range: moved(it.range.start)..moved(it.range.end), ..it.clone() })
            .filter(|span| !span.range.is_empty())
            .collect()
    }

    /// Splits a command as Compose does, with quotes and backslashes but no shell. Also returns
    /// whether an operator such as `&&` ended it early. Returns `None` if a quote is never closed.
    pub fn words(&self) -> Option<(Self, bool)> {
        let mut splitter = Splitter::default();
        let mut offsets = Vec::with_capacity(self.value.len() + 1);
        let mut is_cut = false;
        for c in self.value.chars() {
            offsets.resize(offsets.len() + c.len_utf8(), splitter.words.len());
            is_cut = is_cut || !splitter.take(c);
        }
        offsets.push(splitter.words.len());
        if splitter.quote.is_some() || splitter.is_escaped {
            return None;
        }
        splitter.end_word();
        let spans = self.moved_spans(|at| offsets[at].min(splitter.words.len()));
        Some((Self { value: splitter.words, spans }, is_cut))
    }
}

#[derive(Default)]
struct Splitter {
    words: String,
    /// The character that closes the current quote or substitution.
    quote: Option<char>,
    is_escaped: bool,
    is_in_word: bool,
}

impl Splitter {
    /// Returns false at a shell operator.
    fn take(&mut self, c: char) -> bool {
        match (self.quote, c) {
            _ if mem::take(&mut self.is_escaped) => self.push(match c {
                'n' => '\n',
                't' => '\t',
                other => other,
            }),
            (quote, '\\') if quote != Some('\'') => self.is_escaped = true,
            (None, '"' | '\'') => (self.quote, self.is_in_word) = (Some(c), true),
            (Some(quote @ ('"' | '\'')), _) if c == quote => self.quote = None,
            (Some(quote), _) => {
                self.quote = (c != quote).then_some(quote);
                self.push(c);
            }
            (None, ' ' | '\t' | '\n' | '\r') => self.end_word(),
            (None, ';' | '&' | '|' | '<' | '>') => {
                // The 2 of `2>log` belongs to the operator.
                let start = self.words.rfind(END_OF_WORD).map_or(0, |at| at + 1);
                if c == '>' && self.words[start..].starts_with(|c: char| c.is_ascii_digit()) {
                    self.words.truncate(start);
                    self.is_in_word = false;
                }
                return false;
            }
            (None, _) => {
                let opens = c == '(' && self.words.ends_with('$');
                self.quote = if opens { Some(')') } else { (c == '`').then_some(c) };
                self.push(c);
            }
        }
        true
    }

    fn push(&mut self, c: char) {
        self.words.push(c);
        self.is_in_word = true;
    }

    fn end_word(&mut self) {
        if mem::take(&mut self.is_in_word) {
            self.words.push(END_OF_WORD);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_split_without_a_shell() {
        for (command, words, is_cut) in [
            (r#"a 'b "c' "d\" e" '' f\ g"#, r#"a|b "c|d" e||f g|"#, false),
            ("a #b $(c d) `e f`", "a|#b|$(c d)|`e f`|", false),
            ("a 'b && c' && d", "a|b && c|", true),
            ("a 2>log", "a|", true),
        ] {
            let (text, cut) = Text::from(command).words().unwrap();
            assert_eq!((&*text.value.replace(END_OF_WORD, "|"), cut), (words, is_cut));
        }
        assert!(Text::from("a 'b").words().is_none());
    }

    #[test]
    fn a_variable_keeps_its_place_in_the_words() {
        let mut text = Text::from("é  --pass=\"");
        text.append(&Text::of_variable("a b", "PW", true));
        text.append(&"\" x".into());
        let (words, _) = text.words().unwrap();
        assert_eq!(&words.value[words.spans[0].range.clone()], "a b");
    }
}
