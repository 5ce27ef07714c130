//! Quotes a value for a shell command or a URL, so that it stays a single piece of text.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
/// Leaves `:`, `[` and `]` unencoded, because a value may be a host with its port.
const RESERVED_IN_HOST: &AsciiSet = &RESERVED.remove(b':').remove(b'[').remove(b']');

/// How a field's text is interpreted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syntax {
    Plain,
    /// Like plain text, but a reference that stands alone keeps its value's type.
    Json,
    Shell,
    /// Plain text that identifies a resource's location.
    Path,
    Url,
    /// A URL that identifies a resource's location.
    Locator,
}

impl Syntax {
    pub fn is_url(self) -> bool {
        matches!(self, Self::Url | Self::Locator)
    }
}

pub fn percent_encoded(text: &str) -> String {
    utf8_percent_encode(text, RESERVED).to_string()
}

/// Builds a text from literals that its author wrote and from untrusted values.
pub struct Composer {
    syntax: Syntax,
    pub text: String,
    shell: Shell,
    /// The URL so far, with a placeholder for each value that is not known yet.
    url: String,
}

impl Composer {
    pub fn new(syntax: Syntax) -> Self {
        Self { syntax, text: String::new(), shell: Shell::default(), url: String::new() }
    }

    /// Whether the next value starts a URL, and so is a base URL itself.
    pub fn wants_base(&self) -> bool {
        self.syntax.is_url() && self.text.is_empty()
    }

    fn is_in_host(&self) -> bool {
        self.url.split_once("://").is_some_and(|(_, rest)| !rest.contains(['/', '?']))
    }

    /// Whether a different value here, followed by the text `ahead`, would identify a different
    /// resource. A URL's query, user and password are assumed to identify only the caller.
    pub fn locates(&self, ahead: &str) -> bool {
        let is_user =
            || self.is_in_host() && ahead.split(['/', '?']).take(1).any(|rest| rest.contains('@'));
        match self.syntax {
            Syntax::Path => true,
            Syntax::Locator => !self.url.contains('?') && !is_user(),
            _ => false,
        }
    }

    pub fn literal(&mut self, text: &str) {
        match self.syntax {
            Syntax::Shell => text.chars().for_each(|c| self.shell.read(c)),
            Syntax::Url | Syntax::Locator => self.url.push_str(text),
            Syntax::Plain | Syntax::Json | Syntax::Path => {}
        }
        self.text.push_str(text);
    }

    /// Appends an unquoted placeholder for a value.
    pub fn placeholder(&mut self, text: &str) {
        self.url.push_str(if self.wants_base() { "http://host" } else { "x" });
        self.shell.pass_value();
        self.text.push_str(text);
    }

    pub fn value(&mut self, value: &str) -> Result<(), &'static str> {
        match self.syntax {
            Syntax::Shell => {
                self.text += &self.shell.quoted(value)?;
                self.shell.pass_value();
            }
            Syntax::Url | Syntax::Locator if !self.wants_base() => {
                if matches!(value, "" | "." | "..")
                    && self.url.ends_with('/')
                    && !self.url.contains('?')
                {
                    return Err("is empty, `.` or `..`, which would change the URL's path");
                }
                let reserved = if self.is_in_host() { RESERVED_IN_HOST } else { RESERVED };
                self.literal(&utf8_percent_encode(value, reserved).to_string());
            }
            _ => self.literal(value),
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Within {
    Single,
    Double,
    /// `( … )` or `$( … )`.
    Brackets,
    /// `${ … }` or `$(( … ))`, until this character.
    Expansion(char),
    Comment,
}

/// Tracks a POSIX shell's quoting state, as far as possible without parsing commands.
#[derive(Default)]
struct Shell {
    nesting: Vec<Within>,
    /// The current word's characters since the last value, quote or escape.
    word: String,
    last: Option<char>,
    escaping: bool,
    /// Whether the state is unknown, after a construct such as a here-document whose end cannot be
    /// detected.
    lost: bool,
}

impl Shell {
    fn read(&mut self, c: char) {
        let (last, within) = (self.last.replace(c), self.nesting.last().copied());
        if std::mem::take(&mut self.escaping) {
            // The shell removes an escaped newline, so the preceding word continues.
            return if c == '\n' { self.continue_line() } else { self.pass_value() };
        }
        let after_dollar = last == Some('$');
        let opens_arithmetic = self.word.ends_with("$(");
        match (within, c) {
            (Some(Within::Single), '\'')
            | (Some(Within::Comment), '\n')
            | (Some(Within::Double), '"')
            | (Some(Within::Brackets), ')') => self.close(),
            (Some(Within::Single | Within::Comment), _) => return,
            (_, '\\') => return self.escaping = true,
            (_, '`') | (Some(Within::Expansion(_)), '\'' | '"') => self.lost = true,
            (Some(Within::Expansion(end)), _) if c == end => self.close(),
            (_, '{') if after_dollar => self.nesting.push(Within::Expansion('}')),
            (Some(Within::Expansion('}')), '(') => self.lost = true,
            (Some(Within::Expansion(_)), '(') => self.nesting.push(Within::Expansion(')')),
            (Some(Within::Double), '(') if after_dollar => self.nesting.push(Within::Brackets),
            (Some(Within::Double | Within::Expansion(_)), _) => {}
            (_, '(') if opens_arithmetic => self.nesting.push(Within::Expansion(')')),
            (_, '(') => self.nesting.push(Within::Brackets),
            (_, '\'') if after_dollar => self.lost = true,
            (_, '\'') => self.nesting.push(Within::Single),
            (_, '"') => self.nesting.push(Within::Double),
            (_, '<') if last == Some('<') => self.lost = true,
            // The `)` of a `case` pattern closes no bracket.
            (Some(Within::Brackets), _) if c.is_whitespace() && self.word.ends_with("case") => {
                self.lost = true;
            }
            (_, '#') if last == Some(')') => self.lost = true,
            (_, '#') if last.is_none_or(|last| " \t\n;&|(<>".contains(last)) => {
                self.nesting.push(Within::Comment);
            }
            _ => {}
        }
        if c.is_whitespace() { self.word.clear() } else { self.word.push(c) }
    }

    fn continue_line(&mut self) {
        self.lost |= !self.word.is_empty();
    }

    fn close(&mut self) {
        self.nesting.pop();
    }

    fn pass_value(&mut self) {
        self.word.clear();
        (self.last, self.escaping) = (Some('x'), false);
    }

    fn quoted(&self, value: &str) -> Result<String, &'static str> {
        let is_shell_safe = |c: char| c.is_ascii_alphanumeric() || "_-./:,@%+".contains(c);
        let within = self.nesting.last();
        let is_unsure = self.lost
            || self.escaping
            || self.nesting.iter().any(|at| matches!(at, Within::Expansion(_) | Within::Comment));
        let continues_name = self
            .word
            .trim_end_matches(|c: char| c.is_ascii_alphanumeric() || c == '_')
            .ends_with('$');
        // Unquoted digits before `>` would name a file descriptor, and an unquoted empty value
        // would not be a word.
        let needs_quotes = !is_unsure && value.chars().all(|c| c.is_ascii_digit());
        if value.chars().all(is_shell_safe) && !continues_name && !needs_quotes {
            return Ok(value.to_owned());
        }
        let inner = value.replace('\'', r"'\''");
        match within {
            _ if is_unsure => {
                Err("cannot be quoted at this position in a shell command; pass it in `env`")
            }
            Some(Within::Single) => Ok(inner),
            Some(Within::Double) => Ok(format!("\"'{inner}'\"")),
            _ => Ok(format!("'{inner}'")),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// `@` in the template stands for the value.
    fn composed(syntax: Syntax, template: &str, value: &str) -> Result<String, &'static str> {
        let mut composer = Composer::new(syntax);
        for (at, literal) in template.split('@').enumerate() {
            if at > 0 {
                composer.value(value)?;
            }
            composer.literal(literal);
        }
        Ok(composer.text)
    }

    const PRINTING: [&str; 9] = [
        "printf '[%s]' @",
        "printf %s '[@]'",
        "printf %s \"[@]\"",
        "printf %s \"[$UNSET@]\"",
        "printf '[%s]' $UNSET@",
        "printf %s \"$(printf '[%s]' @)\"",
        ": \\' \"it's\" ${UNSET:-a} $((1 + (2))) # don't\nprintf '[%s]' @",
        ": a#b; (printf '[%s]' \"@\")",
        "printf \\\n  '[%s]' @",
    ];

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn the_shell_reads_a_value_as_one_word(value in r#"[a '"$`\\;*#()\n{}é=~]{0,12}"#) {
            for template in PRINTING {
                let command = composed(Syntax::Shell, template, &value).unwrap();
                let ran = std::process::Command::new("/bin/sh").args(["-c", &command]).output();
                prop_assert_eq!(String::from_utf8(ran.unwrap().stdout).unwrap(), format!("[{value}]"));
            }
        }
    }

    #[test]
    fn only_a_safe_value_is_accepted_where_the_quoting_is_unknown() {
        for template in
            ["cat <<E\n@\nE", "`echo @`", "${A:-@}", "$((@))", "# @", "\\@", "$(case a in a) @"]
        {
            assert!(composed(Syntax::Shell, template, "a; b").is_err(), "{template}");
            assert_eq!(composed(Syntax::Shell, template, "a/1"), Ok(template.replace('@', "a/1")));
        }
    }

    #[test]
    fn a_safe_value_does_not_merge_with_the_surrounding_text() {
        assert_eq!(composed(Syntax::Shell, "echo @>f", "2").unwrap(), "echo '2'>f");
        assert!(composed(Syntax::Shell, "cat <<E\n$A@", "b").is_err());
    }

    #[test]
    fn a_value_stays_in_its_part_of_a_url() {
        let url = |template, value| composed(Syntax::Url, template, value);
        assert_eq!(url("@/a", "http://h:1/b").unwrap(), "http://h:1/b/a");
        assert_eq!(url("http://@/a", "h:1").unwrap(), "http://h:1/a");
        assert_eq!(url("http://@.h/a", "e/#").unwrap(), "http://e%2F%23.h/a");
        assert_eq!(url("http://h/@?q=@", "a/b?&").unwrap(), "http://h/a%2Fb%3F%26?q=a%2Fb%3F%26");
        assert!(url("http://h/a/@", "..").is_err() && url("http://h/a/@", "").is_err());
    }
}
