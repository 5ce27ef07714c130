//! Reads `.env` and `env_file`s by Compose's rules. They differ from trueup's own: `$$` is one `$`,
//! a `$NAME` that nothing sets is empty, and the shell's variables come first.

use std::{path::Path, rc::Rc};

use super::{
    node::{File, Line},
    text::Text,
    variables::{self, Interpolator, Lookup, Variables},
};
use crate::{
    model::text::{look_alike_in, root_cause},
    os::text_file,
    secrets::dotenv,
};

pub struct Reader<'a> {
    pub interpolator: &'a Interpolator,
    /// The variables that a reference finds before those of earlier lines.
    pub outer: Lookup<'a>,
    /// Whether values are taken as they are, with their quotes and `$`.
    pub is_raw: bool,
}

impl Reader<'_> {
    /// Adds the file's variables to `into`. `name` is its path for messages.
    pub fn read(&self, path: &Path, name: String, into: &mut Variables) -> Result<(), String> {
        let text = text_file::read(path, dotenv::LARGEST)
            .map_err(|error| format!("cannot read {name}: {}", root_cause(&error)))?;
        let mut at = Line { file: Rc::new(File { name, dir: path.to_owned() }), number: 1 };
        self.interpolator.budget.spend(text.len(), &at)?;
        if text.contains('\0') {
            return Err(at.error("the file has a NUL byte; save it as UTF-8"));
        }
        let mut rest = text.as_str();
        while !rest.is_empty() {
            let next = self.statement(rest, &at, into)?;
            at.number += rest[..rest.len() - next.len()].matches('\n').count();
            rest = next;
        }
        Ok(())
    }

    /// Reads one line, or several for a quoted value, and returns the text after it.
    fn statement<'t>(
        &self,
        text: &'t str,
        at: &Line,
        into: &mut Variables,
    ) -> Result<&'t str, String> {
        let (line, after) = text.split_once('\n').unwrap_or((text, ""));
        if line.trim().is_empty() || line.trim_start().starts_with('#') {
            return Ok(after);
        }
        let sign = line.find(['=', ':']);
        let left = line[..sign.unwrap_or(line.len())].trim();
        let name = left.strip_prefix("export ").unwrap_or(left).trim_start();
        if name.is_empty() || !name.chars().all(|c| c.is_alphanumeric() || "_.-[]".contains(c)) {
            return Err(at.error([dotenv::NO_ASSIGNMENT, &look_alike_in(left)].concat()));
        }
        let Some(sign) = sign else {
            let value = self.interpolator.passed_on(name, self.outer, at)?;
            into.extend(value.map(|value| (name.to_owned(), value)));
            return Ok(after);
        };
        let written = &line[sign + 1..];
        let start = &text[line.len() - written.trim_start().len()..];
        let lookup = |name: &str| (self.outer)(name).or_else(|| into.get(name).cloned());
        let fill = |text: &str| self.interpolator.fill(text, &lookup, at);
        let unclosed = || at.error("a quote is never closed");
        let (value, rest) = match start.chars().next() {
            _ if self.is_raw => (written.into(), after),
            Some('\'') => {
                let (inside, rest) = quoted(&start[1..], '\'').ok_or_else(unclosed)?;
                (Text::from(&*inside.replace(r"\'", "'")), rest)
            }
            Some('"') => {
                let (inside, rest) = quoted(&start[1..], '"').ok_or_else(unclosed)?;
                (fill(&unescaped(inside))?, rest)
            }
            _ => (fill(written.trim().split(" #").next().unwrap_or_default().trim_end())?, after),
        };
        self.interpolator.budget.spend(name.len(), at)?;
        into.insert(name.to_owned(), variables::value_of(name, value));
        Ok(rest)
    }
}

fn quoted(text: &str, quote: char) -> Option<(&str, &str)> {
    let mut is_escaped = false;
    text.split_once(|c| {
        let ends = c == quote && !is_escaped;
        is_escaped = c == '\\' && !is_escaped;
        ends
    })
}

/// Replaces the escapes of a value in double quotes. `\$` becomes `$$`, because variables are filled
/// in afterwards.
fn unescaped(text: &str) -> String {
    let (mut value, mut chars) = (String::new(), text.chars());
    while let Some(c) = chars.next() {
        match (c == '\\').then(|| chars.next()).flatten() {
            None => value.push(c),
            Some('n') => value.push('\n'),
            Some('r') => value.push('\r'),
            Some('t') => value.push('\t'),
            Some('$') => value += "$$",
            Some(own @ ('"' | '\\')) => value.push(own),
            Some(other) => value.extend([c, other]),
        }
    }
    value
}
