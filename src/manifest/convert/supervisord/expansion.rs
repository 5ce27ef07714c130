//! supervisord's `%(name)s` expressions. Some have a value only when an instance starts.

use std::collections::BTreeMap;

use crate::{model::template, os::launch};

/// Stands for a shell expression inside a text, until that has been split into words.
const MARK: char = '\0';

pub struct Expander {
    pub known: BTreeMap<String, String>,
    pub first_number: u32,
    /// The shell expressions, in the order of their marks' numbers.
    expressions: Vec<String>,
    /// The `ENV_` names that have become secrets.
    pub secrets: Vec<String>,
}

impl Expander {
    pub fn new(known: BTreeMap<String, String>) -> Self {
        Self { known, first_number: 0, expressions: Vec::new(), secrets: Vec::new() }
    }

    /// Returns the text as a template, with marks for what only a shell can fill in.
    pub fn expand(&mut self, mut text: &str) -> Result<String, String> {
        let mut expanded = String::new();
        while let Some((before, after)) = text.split_once('%') {
            expanded += &template::escaped(before);
            if let Some(rest) = after.strip_prefix('%') {
                (expanded, text) = (expanded + "%", rest);
                continue;
            }
            let parts = after.strip_prefix('(').and_then(|it| it.split_once(')'));
            let (name, rest) = parts.ok_or("has a `%` that supervisord rejects too; write `%%`")?;
            let end = rest
                .find(|c: char| !c.is_ascii_digit())
                .filter(|&at| rest[at..].starts_with(['s', 'd', 'i']));
            let end = end.ok_or_else(|| format!("has `%({name})` without `s` or `d` after it"))?;
            expanded += &self.value(name, &rest[..end])?;
            text = &rest[end + 1..];
        }
        Ok(expanded + &template::escaped(text))
    }

    fn value(&mut self, name: &str, width: &str) -> Result<String, String> {
        let number = match self.first_number {
            0 => "$INSTANCE".to_owned(),
            first => format!("$((INSTANCE + {first}))"),
        };
        let expression = match (self.known.get(name), name.strip_prefix("ENV_")) {
            (Some(value), _) => return Ok(value.clone()),
            (_, Some(variable)) if launch::INHERITED.contains(&variable) => format!("${variable}"),
            (_, Some(variable)) => {
                self.secrets.push(variable.to_owned());
                // Without spaces, so that it stays one word.
                return Ok(format!("${{{{secret.{variable}}}}}"));
            }
            _ if name == "process_num" && width.is_empty() => number,
            _ if name == "process_num" => format!("$(printf %{width}d {number})"),
            _ if name == "host_node_name" => "$(uname -n)".to_owned(),
            _ => return Err(format!("uses `%({name})`, which has no value")),
        };
        self.expressions.push(expression);
        Ok(format!("{MARK}{}{MARK}", self.expressions.len() - 1))
    }

    /// Returns one word for a shell.
    pub fn quoted(&self, word: &str) -> String {
        let piece = |(at, piece): (usize, &str)| match piece
            .parse::<usize>()
            .ok()
            .and_then(|it| self.expressions.get(it))
        {
            Some(expression) if at % 2 == 1 => format!("\"{expression}\""),
            _ if piece.is_empty() && !word.is_empty() => String::new(),
            _ => shell_words::quote(piece).into_owned(),
        };
        word.split(MARK).enumerate().map(piece).collect()
    }
}

pub fn needs_shell(text: &str) -> bool {
    text.contains(MARK)
}
