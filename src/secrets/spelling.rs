//! Searches for text in which any character may be escaped for a URL, JSON, HTML or a shell.

use std::{cell::OnceCell, ops::Range};

/// Returns every way to write a character: the character itself first, then its escapes in lower
/// case.
fn spellings(c: char) -> Vec<String> {
    let mut all = vec![c.to_string()];
    if c.is_ascii_alphanumeric() {
        return all;
    }
    let code = u32::from(c);
    let bytes: Vec<_> = c.to_string().bytes().map(|byte| format!("%{byte:02x}")).collect();
    let units: Vec<_> =
        c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
    all.extend([bytes.concat(), units.concat(), format!("\\{c}")]);
    all.extend([format!("&#{code};"), format!("&#0{code};"), format!("&#x{code:x};")]);
    let named: &[&str] = match c {
        ' ' => &["+"],
        '\n' => &[r"\n"],
        '\r' => &[r"\r"],
        '\t' => &[r"\t"],
        '&' => &["&amp;"],
        '<' => &["&lt;"],
        '>' => &["&gt;"],
        '"' => &["&quot;"],
        '\'' => &["&apos;", r"'\''"],
        _ => &[],
    };
    all.extend(named.iter().map(|&name| name.to_owned()));
    all
}

pub struct Needle {
    characters: Vec<Vec<String>>,
    /// Whether whitespace may appear between any two characters.
    loose: bool,
    /// The longest run of letters and digits, which no escaping changes.
    anchor: String,
}

/// A text to search, with a cached copy that has no whitespace.
pub struct Haystack<'a> {
    text: &'a str,
    joined: OnceCell<String>,
}

impl<'a> Haystack<'a> {
    pub fn new(text: &'a str) -> Self {
        Self { text, joined: OnceCell::new() }
    }

    fn joined(&self) -> &str {
        self.joined.get_or_init(|| {
            let unescaped = [r"\n", r"\r", r"\t"]
                .iter()
                .fold(self.text.to_owned(), |text, it| text.replace(it, ""));
            unescaped.split_ascii_whitespace().collect()
        })
    }
}

/// Skips whitespace, including its JSON escapes.
fn after_space(text: &[u8], mut at: usize) -> usize {
    loop {
        match text.get(at..).unwrap_or_default() {
            [b'\\', b'n' | b'r' | b't', ..] => at += 2,
            [byte, ..] if byte.is_ascii_whitespace() => at += 1,
            _ => return at,
        }
    }
}

impl Needle {
    pub fn new(text: &str) -> Self {
        let anchor = text.split(|c: char| !c.is_ascii_alphanumeric()).max_by_key(|run| run.len());
        Self {
            characters: text.chars().map(spellings).collect(),
            loose: false,
            anchor: anchor.unwrap_or_default().to_owned(),
        }
    }

    /// Builds a needle that matches the text however it is wrapped or spaced.
    pub fn loose(text: &str) -> Self {
        Self { loose: true, ..Self::new(&text.split_ascii_whitespace().collect::<String>()) }
    }

    /// Returns the end of the match that starts at `start`. If several spellings match, prefers the
    /// unescaped text.
    fn end(&self, text: &[u8], start: usize) -> Option<usize> {
        let mut ends = vec![start];
        for spellings in &self.characters {
            let mut next = Vec::new();
            for end in ends
                .into_iter()
                .map(|end| if self.loose && end > start { after_space(text, end) } else { end })
            {
                for (nth, spelling) in spellings.iter().enumerate() {
                    let Some(found) = text.get(end..end + spelling.len()) else { continue };
                    let spelling = spelling.as_bytes();
                    let fits = if nth == 0 {
                        found == spelling
                    } else {
                        found.eq_ignore_ascii_case(spelling)
                    };
                    if fits && !next.contains(&(end + found.len())) {
                        next.push(end + found.len());
                    }
                }
            }
            if next.is_empty() {
                return None;
            }
            ends = next;
        }
        ends.first().copied()
    }

    pub fn find_in(&self, haystack: &Haystack) -> Vec<Range<usize>> {
        let text = haystack.text;
        if !(text.contains(&self.anchor)
            || (self.loose && haystack.joined().contains(&self.anchor)))
        {
            return Vec::new();
        }
        let firsts: Vec<u8> =
            self.characters.iter().take(1).flatten().map(|way| way.as_bytes()[0]).collect();
        let starts = text.bytes().enumerate().filter(move |(_, byte)| firsts.contains(byte));
        starts.filter_map(|(start, _)| Some(start..self.end(text.as_bytes(), start)?)).collect()
    }
}
