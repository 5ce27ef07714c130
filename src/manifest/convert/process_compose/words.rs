//! Approximates how process-compose expands `$NAME` and `{{.NAME}}` before it parses its file.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::Project;
use crate::{
    manifest::convert::{
        dollars::{self, Piece},
        is_always_set,
    },
    model::template,
};

const REPLICA: &str = "PC_REPLICA_NUM";

pub struct Expander<'a> {
    pub project: &'a Project<'a>,
    /// The process's own `vars`, which override the project's.
    pub vars: BTreeMap<String, String>,
}

impl Expander<'_> {
    /// Expands text for a shell, leaving `$NAME` for the shell to expand.
    pub fn script(&self, text: &str) -> String {
        let text = self.with_vars(text).replace("{{.PC_REPLICA_NUM}}", "${INSTANCE}");
        let text = if self.project.expands { text.replace("$$", "$") } else { text };
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
        let renamed = text.split_inclusive(|c| !is_in_name(c)).map(|word| {
            let after = word.strip_prefix(REPLICA).filter(|after| !after.starts_with(is_in_name));
            after.map_or_else(|| word.to_owned(), |after| format!("INSTANCE{after}"))
        });
        renamed.collect::<String>().trim().to_owned()
    }

    /// Builds the `command` field. The default shell of process-compose is bash, but a command of
    /// only plain words runs the same under sh.
    pub fn command(&self, script: &str) -> Value {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || " _-./:=,@%+".contains(c);
        let escaped = template::escaped(script);
        match &self.project.shell {
            Some([shell, argument]) => json!([shell, argument, escaped]),
            None if script.chars().all(is_plain) && !script.starts_with("source ") => script.into(),
            None => json!(["bash", "-c", escaped]),
        }
    }

    /// Expands text that no shell will read. A variable from `.env` becomes a secret reference, so
    /// that its value is not copied.
    pub fn field(&self, text: &str) -> Result<String, String> {
        let context = self.project.context;
        if let Some(name) =
            dollars::names(text).find(|it| self.project.expands && context.composed.contains(*it))
        {
            return Err(format!(
                "${name} contains references in .env, which are not expanded in a secret"
            ));
        }
        let is_projects = context.dir.as_os_str().is_empty();
        self.fill(text, template::escaped, |name, _| {
            is_projects.then(|| format!("${{{{ secret.{name} }}}}"))
        })
    }

    /// Returns the value quoted for a shell if it uses variables that only a running instance has,
    /// such as `$PATH`.
    pub fn exported(&self, text: &str) -> Option<String> {
        let text = self.with_vars(text).replace("{{.PC_REPLICA_NUM}}", "${INSTANCE}");
        let is_known = |name| is_always_set(name) || self.project.context.variable(name).is_some();
        let quoted = |piece| match piece {
            Piece::Text(text) => Some(
                ["\\", "\"", "`", "$"]
                    .iter()
                    .fold(text.to_owned(), |text, mark| text.replace(mark, &format!("\\{mark}"))),
            ),
            Piece::Variable { name, rest } => {
                (rest.is_empty() && is_known(name)).then(|| format!("${{{name}}}"))
            }
        };
        let needs_shell = self.project.expands
            && !has_template(&text)
            && dollars::names(&text)
                .any(|it| is_always_set(it) || self.project.context.composed.contains(it));
        let inside: Option<String> = dollars::pieces(&text).into_iter().map(quoted).collect();
        inside.filter(|_| needs_shell).map(|inside| format!("\"{inside}\""))
    }

    /// Expands text whose value is needed during conversion, such as a number.
    pub fn setting(&self, text: &str) -> Result<String, String> {
        self.fill(text, str::to_owned, |_, value| Some(value.to_owned()))
    }

    fn fill(
        &self,
        text: &str,
        literal: fn(&str) -> String,
        known: impl Fn(&str, &str) -> Option<String>,
    ) -> Result<String, String> {
        let text = self.with_vars(text);
        if has_template(&text) {
            return Err("its `{{ }}` template cannot be expanded".to_owned());
        }
        let (mut filled, mut plain) = (String::new(), String::new());
        let whole = vec![Piece::Text(&text)];
        for piece in if self.project.expands { dollars::pieces(&text) } else { whole } {
            let (name, rest) = match piece {
                Piece::Text(text) => {
                    plain += text;
                    continue;
                }
                Piece::Variable { name, rest } => (name, rest),
            };
            let default = dollars::default_in(rest).filter(|it| !it.contains('$'));
            match (self.project.context.variable(name), default) {
                _ if !rest.is_empty() && default.is_none() => {
                    return Err(format!("trueup cannot compute a value from ${name}"));
                }
                (None | Some(""), Some(default)) => plain += default,
                (Some(""), None) => {}
                (Some(value), _) => {
                    let value = known(name, value).filter(|_| !plain.ends_with('$'));
                    let elsewhere = || format!("${name} is not in the .env beside the manifest");
                    filled += &literal(&std::mem::take(&mut plain));
                    filled += &value.ok_or_else(elsewhere)?;
                }
                (None, None) => return Err(format!("${name} is not in .env")),
            }
        }
        Ok(filled + &literal(&plain))
    }

    /// Expands `{{.NAME}}`. Stops once the project's size limit is used up, which fails the
    /// conversion.
    fn with_vars(&self, mut text: &str) -> String {
        let (mut filled, room) = (String::new(), &self.project.room);
        while let Some((before, after)) =
            text.split_once("{{").filter(|_| filled.len() < room.get())
        {
            let Some((inside, rest)) = after.split_once("}}") else { break };
            let name = inside.trim().strip_prefix('.').unwrap_or_default();
            filled += before;
            match self.vars.get(name).or(self.project.vars.get(name)) {
                Some(value) => filled += value,
                None => filled.extend([
                    "{{",
                    if name == REPLICA { inside.trim() } else { inside },
                    "}}",
                ]),
            }
            text = rest;
        }
        filled += text;
        room.set(room.get().saturating_sub(filled.len()));
        if room.get() == 0 { String::new() } else { filled }
    }
}

pub fn has_template(text: &str) -> bool {
    text.split_once("{{").is_some_and(|(_, after)| after.contains("}}"))
}
