//! Makes outputs safe to store. A known secret becomes a secret reference, and a secret generated
//! by the script or server is encrypted. References to the output still get its full value.

use serde_json::Value;

use super::{Keys, Mask, keys::KEY_MISSING, likely};
use crate::model::{
    Fields, Hash, fields, is_name_character,
    secret_ref::{self, Form, SecretRef},
    template,
};

/// The output that identifies a resource, which must stay readable without the key.
const ID: &str = "id";

/// Collects each string and number in a value, with its name and whether that name or an enclosing
/// one suggests a secret.
fn leaves<'a>(
    name: &'a str,
    value: &'a Value,
    is_named: bool,
    found: &mut Vec<(&'a str, String, bool)>,
) {
    let is_named = is_secret_name(name, is_named);
    match value {
        Value::Object(inner) => {
            inner.iter().for_each(|(name, it)| leaves(name, it, is_named, found));
        }
        Value::Array(items) => items.iter().for_each(|it| leaves(name, it, is_named, found)),
        Value::String(_) | Value::Number(_) => found.push((name, fields::show(value), is_named)),
        _ => {}
    }
}

fn is_secret_name(name: &str, is_inside_one: bool) -> bool {
    name != ID
        && (likely::is_secret_name(name) || (is_inside_one && !likely::has_non_secret_suffix(name)))
}

/// Returns the name under which an encrypted input or output is masked.
fn secret_name(side: &str, field: &str) -> String {
    format!("{side}-{:.60}", field.replace(|c| !is_name_character(c), "-"))
}

impl Keys {
    /// Returns a reference that carries `text` encrypted, or `None` without a key.
    fn reference(&self, name: &str, text: &str) -> Option<SecretRef> {
        let encrypted = self.encrypt(text)?;
        let fingerprint = format!("{:.16}", Hash::of_bytes(encrypted.as_bytes()));
        Some(SecretRef { encrypted: Some(encrypted), ..SecretRef::new(name, &fingerprint) })
    }

    /// Returns the template that a spec has in place of `text`, which is the value of `field`.
    pub fn encrypted_input(&self, field: &str, text: &str) -> Option<String> {
        Some(template::escaped(&self.reference(&secret_name("input", field), text)?.to_string()))
    }
}

impl Mask<'_> {
    /// Masks the value of an output that its schema calls sensitive.
    pub fn learn_output(&self, name: &str, text: &str) {
        if !likely::is_plain_value(text) {
            self.learn(&secret_name("output", name), text);
        }
    }

    /// Returns an output in the form to store, for a kind whose schema says what is sensitive. A
    /// value that contains a secret is encrypted whole. An unchanged one keeps its `stored` form.
    pub fn sealed_by_schema(
        &self,
        (name, value): (&str, Value),
        is_sensitive: bool,
        stored: Option<&Value>,
    ) -> Result<Value, String> {
        let (text, keys) =
            (value.as_str().map_or_else(|| value.to_string(), str::to_owned), &self.vault.keys);
        let is_it = |it: &SecretRef| {
            it.encrypted.as_ref().and_then(|it| keys.decrypt(it)).as_ref() == Some(&text)
        };
        if let Some(stored) = stored.filter(|it| secret_ref::within(it).iter().any(is_it)) {
            return Ok(stored.clone());
        }
        // Text that looks like a reference to a secret must not be expanded as one.
        let holds_secret = || {
            secret_ref::split(&text).len() > 1
                || likely::is_private_key(&text)
                || !likely::credentials_in(&text).is_empty()
                || self.contains_whole_secret(&text)
        };
        if text.is_empty() || !(is_sensitive || holds_secret()) {
            return Ok(value);
        }
        let reference = keys.reference(&secret_name("output", name), &text);
        reference
            .map(|it| it.to_string().into())
            .ok_or_else(|| format!("cannot encrypt {name}: {KEY_MISSING}"))
    }

    /// Adds anything in these outputs that looks like a secret to the masked values.
    pub fn learn_from(&self, outputs: &Fields) {
        let mut found = Vec::new();
        outputs.iter().for_each(|(name, value)| leaves(name, value, false, &mut found));
        for (name, text, is_named) in
            found.iter().filter(|(_, text, _)| !likely::is_plain_value(text))
        {
            let whole = (*is_named || likely::is_private_key(text)).then(|| text.clone());
            for value in likely::credentials_in(text).into_iter().chain(whole) {
                self.learn(name, &value);
            }
        }
    }

    /// Returns the outputs in the form to store. `stored` is the previous outputs: an unchanged one
    /// keeps its stored form, so that nothing that refers to it changes.
    pub fn sealed(&self, outputs: &Fields, stored: &Fields) -> Fields {
        self.learn_from(outputs);
        let one = |(name, value): (&String, _)| {
            Some((self.output_name(name), self.output(name, value, stored.get(name), false)?))
        };
        outputs.iter().filter_map(one).collect()
    }

    fn output(
        &self,
        name: &str,
        value: &Value,
        stored: Option<&Value>,
        is_named: bool,
    ) -> Option<Value> {
        let is_named = is_secret_name(name, is_named);
        match value {
            Value::Object(inner) => {
                let one = |(name, value): (&String, _)| {
                    Some((
                        self.output_name(name),
                        self.output(name, value, stored.and_then(|it| it.get(name)), is_named)?,
                    ))
                };
                Some(inner.iter().filter_map(one).collect::<Fields>().into())
            }
            Value::Array(items) => {
                let one = |(at, item)| {
                    self.output(name, item, stored.and_then(|it| it.get::<usize>(at)), is_named)
                };
                items.iter().enumerate().map(one).collect()
            }
            Value::String(_) | Value::Number(_) => Some(self.leaf(name, value, stored, is_named)),
            _ => Some(value.clone()),
        }
    }

    fn leaf(&self, name: &str, value: &Value, stored: Option<&Value>, is_named: bool) -> Value {
        let (text, sealed, keys) = (fields::show(value), self.value(value, true), &self.vault.keys);
        let is_it = |secret: &SecretRef| {
            secret.encrypted.as_ref().and_then(|it| keys.decrypt(it)).is_some_and(|it| it == text)
        };
        if let Some(stored) =
            stored.filter(|it| **it == sealed || secret_ref::within(it).iter().any(is_it))
        {
            return stored.clone();
        }
        let shown = fields::show(&sealed);
        let pieces = secret_ref::split(&shown);
        let is_secret = (is_named && pieces.len() == 1 && !likely::is_plain_value(&text))
            || (name != ID && pieces.iter().any(|(piece, _)| self.still_contains_secret(piece)));
        let name = secret_name("output", name);
        match is_secret.then(|| keys.reference(&name, &text)) {
            Some(Some(reference)) => reference.to_string().into(),
            // Only reads get here, because a step first ensures that there is a key.
            Some(None) if keys.is_missing() => stored.cloned().unwrap_or_else(|| {
                let withheld = SecretRef::new(&name, &"0".repeat(secret_ref::FINGERPRINT_LENGTH));
                SecretRef { form: Form::Partial, ..withheld }.to_string().into()
            }),
            _ => sealed,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{model::quoting::Syntax, secrets::Vault};

    #[test]
    fn generated_secrets_are_encrypted_and_revealed_intact() {
        let vault = Vault::holding(&[("PIN", "4711")]);
        let outputs = fields::of(&json!({
            "id": 7, "host": "db-1", "password": "made-up", "note": "it is made-up", "echo": "4711",
            "url": "postgres://app:other@db/app", "credentials": { "user": "app", "value": "third" },
        }));
        let mask = vault.mask(vec![vault.ref_of("PIN", "4711")]);
        let sealed = mask.sealed(&outputs, &Fields::new());
        let stored = json!(sealed).to_string();
        assert!(
            !["made-up", "other", "third", "4711"].iter().any(|it| stored.contains(it)),
            "{stored}"
        );
        assert_eq!(
            [&sealed["id"], &sealed["host"], &sealed["credentials"]["user"]],
            [&json!(7), &json!("db-1"), &json!("app")]
        );
        assert_eq!(vault.reveal(&sealed, |_| Some(Syntax::Plain)).unwrap(), outputs);
        assert_eq!(
            vault.mask(secret_ref::all_in(&sealed)).text("[made-up]"),
            "[(secret output-password)]"
        );
    }
}
