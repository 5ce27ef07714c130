//! Secret references, which are stored wherever a secret's value would otherwise be: `${{
//! secret.NAME#FINGERPRINT }}`. A new value gives a new fingerprint, and so different inputs.

use std::fmt;

use serde_json::Value;

use super::{Difference, Fields, fields, quoting::percent_encoded};

const OPEN: &str = "${{ secret.";
const CLOSE: &str = " }}";
const FORMS: [(Form, &str); 2] = [(Form::Url, "|url"), (Form::Partial, "|partial")];
const PINNED: &str = "|pinned";
const ENCRYPTED: &str = "|encrypted:";
/// In hexadecimal digits.
pub const FINGERPRINT_LENGTH: usize = 16;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SecretRef {
    pub name: String,
    pub fingerprint: String,
    pub form: Form,
    /// Whether the reference means exactly this value, and never a later one.
    pub pinned: bool,
    /// The encrypted value, if a script or a server generated it and it is not in any `.env`.
    pub encrypted: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Form {
    Plain,
    /// Percent-encoded.
    Url,
    /// A part or an encoding of the value that cannot be reproduced.
    Partial,
}

impl SecretRef {
    pub fn new(name: &str, fingerprint: &str) -> Self {
        let (name, fingerprint) = (name.to_owned(), fingerprint.to_owned());
        Self { name, fingerprint, form: Form::Plain, pinned: false, encrypted: None }
    }

    /// Parses the secret reference at the start of `text`. Returns it with the remaining text.
    fn leading(text: &str) -> Option<(Self, &str)> {
        let text = text.strip_prefix(OPEN)?;
        let (name, rest) = text.split_at(text.find(|c| !super::is_name_character(c))?);
        let (fingerprint, rest) = rest.strip_prefix('#')?.split_at_checked(FINGERPRINT_LENGTH)?;
        let formed = FORMS.iter().find_map(|&(form, mark)| Some((form, rest.strip_prefix(mark)?)));
        let (form, rest) = formed.unwrap_or((Form::Plain, rest));
        let (pinned, rest) = rest.strip_prefix(PINNED).map_or((false, rest), |rest| (true, rest));
        let (encrypted, rest) = match rest.strip_prefix(ENCRYPTED) {
            Some(rest) => {
                let (encrypted, rest) = rest.split_at(rest.find(|c| !super::is_name_character(c))?);
                (Some(encrypted.to_owned()), rest)
            }
            None => (None, rest),
        };
        let secret = Self { form, pinned, encrypted, ..Self::new(name, fingerprint) };
        fingerprint.bytes().all(|byte| byte.is_ascii_hexdigit()).then_some(())?;
        Some((secret, rest.strip_prefix(CLOSE)?))
    }
}

impl fmt::Display for SecretRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, fingerprint, form, pinned, encrypted } = self;
        let encrypted = encrypted.as_ref().map(|it| format!("{ENCRYPTED}{it}")).unwrap_or_default();
        let form = FORMS.iter().find(|(known, _)| known == form).map_or("", |(_, mark)| mark);
        write!(
            f,
            "{OPEN}{name}#{fingerprint}{form}{}{encrypted}{CLOSE}",
            if *pinned { PINNED } else { "" }
        )
    }
}

/// Splits `text` into runs of plain text, each with the secret reference that follows it. The last
/// run has none.
pub fn split(mut text: &str) -> Vec<(&str, Option<SecretRef>)> {
    let mut pieces = Vec::new();
    let first = |text: &str| {
        text.match_indices(OPEN).find_map(|(at, _)| {
            SecretRef::leading(&text[at..]).map(|(secret, rest)| (at, secret, rest.len()))
        })
    };
    while let Some((at, secret, left)) = first(text) {
        pieces.push((&text[..at], Some(secret)));
        text = &text[text.len() - left..];
    }
    pieces.push((text, None));
    pieces
}

/// Returns every secret reference in the value, at any depth.
pub fn within(value: &Value) -> Vec<SecretRef> {
    match value {
        Value::String(text) if text.contains(OPEN) => {
            split(text).into_iter().filter_map(|(_, secret)| secret).collect()
        }
        Value::Array(items) => items.iter().flat_map(within).collect(),
        Value::Object(inner) => inner.values().flat_map(within).collect(),
        _ => Vec::new(),
    }
}

pub fn all_in(fields: &Fields) -> Vec<SecretRef> {
    fields.values().flat_map(within).collect()
}

/// Returns the secrets that are on both sides of a difference, with different values.
pub fn rotated(difference: &Difference) -> Vec<String> {
    let [old, new] = [&difference.from, &difference.to]
        .map(|side| side.as_ref().map(within).unwrap_or_default());
    let has_changed = |secret: &SecretRef| {
        old.iter().any(|old| old.name == secret.name && old.fingerprint != secret.fingerprint)
    };
    new.into_iter().filter(has_changed).map(|secret| secret.name).collect()
}

fn rewritten(text: &str, write: &impl Fn(SecretRef) -> String) -> String {
    let join = |(text, secret): (&str, Option<SecretRef>)| {
        [text, &secret.map(write).unwrap_or_default()].concat()
    };
    split(text).into_iter().map(join).collect()
}

fn all_rewritten(fields: &Fields, write: &impl Fn(SecretRef) -> String) -> Fields {
    if !fields::mention(fields, OPEN) {
        return fields.clone();
    }
    fields::map_all_text(fields, &|text| rewritten(text, write))
}

/// Rewrites each secret reference as `${{ secret.NAME }}`, which identifies no particular value.
pub fn bare(text: &str) -> String {
    rewritten(text, &|secret| format!("{OPEN}{}{CLOSE}", secret.name))
}

pub fn bare_value(value: &Value) -> Value {
    fields::map_text(value, &bare)
}

/// Percent-encodes the text, and marks each secret reference to resolve to its percent-encoded
/// value.
pub fn url_encoded(text: &str) -> String {
    let encode = |(text, secret): (&str, Option<SecretRef>)| {
        let secret = secret.map(|it| SecretRef {
            form: if it.form == Form::Plain { Form::Url } else { it.form },
            ..it
        });
        percent_encoded(text) + &secret.map(|it| it.to_string()).unwrap_or_default()
    };
    split(text).into_iter().map(encode).collect()
}

/// Replaces each secret reference with a plain word, which a rotation changes only if the reference
/// is pinned.
pub fn as_words(fields: &Fields) -> Fields {
    all_rewritten(fields, &|SecretRef { name, fingerprint, pinned, .. }| {
        if pinned { format!("secret-{name}-{fingerprint}") } else { format!("secret-{name}") }
    })
}

/// Updates the secret references in `outputs` to the fingerprints in `inputs`, so that outputs
/// follow a rotation.
pub fn following(outputs: &Fields, inputs: &Fields) -> Fields {
    let given = all_in(inputs);
    all_rewritten(outputs, &|secret| {
        let now = given.iter().find(|given| {
            given.name == secret.name && !secret.pinned && secret.encrypted.is_none()
        });
        let fingerprint = now.unwrap_or(&secret).fingerprint.clone();
        SecretRef { fingerprint, ..secret }.to_string()
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_reference_without_a_fingerprint_is_plain_text() {
        let secret = SecretRef::new("A", "0123456789abcdef");
        let text = format!("${{{{ secret.B }}}}${secret}!");
        assert_eq!(split(&text), [("${{ secret.B }}$", Some(secret)), ("!", None)]);
        assert_eq!(bare(&text), "${{ secret.B }}$${{ secret.A }}!");
    }

    proptest! {
        #[test]
        fn splitting_loses_nothing(text in r"(\$\{\{ secret\.|A|#|01234567|é|\|url|\|pinned| \}\}){0,12}") {
            let written = |(text, secret): (&str, Option<SecretRef>)| {
                format!("{text}{}", secret.map(|secret| secret.to_string()).unwrap_or_default())
            };
            prop_assert_eq!(split(&text).into_iter().map(written).collect::<String>(), text);
        }
    }
}
