//! Takes secrets' values out of what servers and scripts say, however they have encoded them.

use std::cmp::Reverse;

use base64::{
    Engine,
    engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD},
};
use serde_json::Value;

use super::Vault;
use crate::model::{
    Fields, fields,
    quoting::percent_encoded,
    seal::{self, Seal},
};

/// A shorter value would be found everywhere.
const SHORTEST: usize = 4;
/// The same for a part of a value, such as one of its lines.
const SHORTEST_PART: usize = 8;

pub struct Mask<'a> {
    vault: &'a Vault,
    /// Longest first.
    forms: Vec<Form>,
    /// Of values that are no longer known, and can only be recognised.
    stale: Vec<Seal>,
}

struct Form {
    text: String,
    seal: Seal,
    /// Whether revealing the seal gives this very text back.
    exact: bool,
}

impl Vault {
    /// For a call that has to do with `seals`.
    pub fn mask(&self, mut seals: Vec<Seal>) -> Mask<'_> {
        let earlier = self.earlier.iter().map(|(seal, value)| (seal.clone(), value.as_str()));
        let mut forms: Vec<_> =
            self.known().chain(earlier).flat_map(|(seal, value)| forms(&seal, value)).collect();
        forms.sort_by_key(|form| Reverse(form.text.len()));
        seals.retain(|seal| self.is_stale(seal));
        Mask { vault: self, forms, stale: seals }
    }
}

fn forms(seal: &Seal, value: &str) -> Vec<Form> {
    if value.len() < SHORTEST {
        return Vec::new();
    }
    let form = |text, encoded, exact| Form { text, seal: Seal { encoded, ..seal.clone() }, exact };
    let url = percent_encoded(value);
    let quoted = Value::from(value).to_string();
    let json = &quoted[1..quoted.len() - 1];
    let escape = |c: char, also: &str| match c {
        _ if c.is_ascii() && !also.contains(c) => c.to_string(),
        _ => c
            .encode_utf16(&mut [0; 2])
            .iter()
            .fold(String::new(), |all, unit| format!("{all}\\u{unit:04x}")),
    };
    let html = value.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    let mut others = vec![
        url.replace("%20", "+"),
        url.replace("%2F", "/"),
        json.to_owned(),
        json.replace('/', "\\/"),
        json.chars().map(|c| escape(c, "")).collect(),
        json.chars().map(|c| escape(c, "<>&")).collect(),
        value.replace('\'', r"'\''"),
        html.replace('"', "&quot;").replace('\'', "&#39;"),
        html.replace('"', "&quot;").replace('\'', "&#x27;"),
        html,
    ];
    let mut parts: Vec<_> = value.lines().map(|line| line.trim().to_owned()).collect();
    // Inside longer Base64 text a value starts at any of three places, and shares its end digits.
    for skip in 0..3 {
        let bytes = &value.as_bytes()[skip..];
        let whole = &bytes[..bytes.len() / 3 * 3];
        parts.extend([STANDARD_NO_PAD, URL_SAFE_NO_PAD].map(|alphabet| alphabet.encode(whole)));
    }
    others.extend(parts.into_iter().filter(|part| part.len() >= SHORTEST_PART));
    others.retain(|other| other != value && *other != url);
    others.sort();
    others.dedup();
    let exact = [form(value.to_owned(), false, true), form(url, true, true)];
    exact.into_iter().chain(others.into_iter().map(|other| form(other, false, false))).collect()
}

impl Mask<'_> {
    /// For an operator to read.
    pub fn text(&self, text: &str) -> String {
        self.replace(text, false)
    }

    /// For outputs. Values turn into seals, so that a reference to an output still gives all of it.
    pub fn sealed(&self, outputs: &Fields) -> Fields {
        match self.value(&outputs.clone().into(), true) {
            Value::Object(sealed) => sealed,
            _ => Fields::new(),
        }
    }

    pub fn value(&self, value: &Value, seal: bool) -> Value {
        match value {
            Value::Array(items) => items.iter().map(|item| self.value(item, seal)).collect(),
            Value::Object(inner) => {
                let masked = |(key, value): (&String, _)| (self.text(key), self.value(value, seal));
                inner.iter().map(masked).collect::<Fields>().into()
            }
            Value::String(_) | Value::Number(_) => {
                let text = fields::show(value);
                let masked = self.replace(&text, seal);
                if masked == text { value.clone() } else { masked.into() }
            }
            _ => value.clone(),
        }
    }

    fn replace(&self, text: &str, seal: bool) -> String {
        // Text from outside that passed for a seal could have a secret sent wherever it goes.
        let text = seal::bare(text);
        let recognised = self.recognised(&text);
        let mut found = Vec::new();
        for form in self.forms.iter().chain(&recognised) {
            found.extend(text.match_indices(&form.text).map(|(at, _)| (at, form)));
        }
        found.sort_by_key(|&(at, form)| (at, Reverse(form.text.len())));
        let (mut masked, mut done) = (String::new(), 0);
        for (at, form) in found {
            if at >= done {
                masked.push_str(&text[done..at]);
                masked += &if seal && form.exact {
                    form.seal.to_string()
                } else {
                    format!("(secret {})", form.seal.name)
                };
            }
            done = done.max(at + form.text.len());
        }
        masked + &text[done..]
    }

    /// Finds a replaced value by its fingerprint, where it stands as a word of its own.
    fn recognised(&self, text: &str) -> Vec<Form> {
        let mut forms = Vec::new();
        for seal in &self.stale {
            let apart = |c: char| c.is_whitespace() || "\"'`,;<>(){}[]&\\".contains(c);
            let words = text.split(apart).flat_map(|word| {
                let assigned = word.split_once('=').map(|(_, value)| value);
                word.split(['=', ':', '@', '/']).chain([word]).chain(assigned)
            });
            let is_it = |word: &&str| {
                word.len() >= SHORTEST
                    && self.vault.seal_of(&seal.name, word).fingerprint == seal.fingerprint
            };
            let seal = Seal::new(&seal.name, &seal.fingerprint);
            let word = [text].into_iter().chain(words).find(is_it);
            forms.extend(word.map(|word| Form { text: word.to_owned(), seal, exact: true }));
        }
        forms
    }
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::STANDARD;
    use serde_json::json;

    use super::*;
    use crate::model::quoting::Syntax;

    const VALUE: &str = "p@ss/wörd <\"1234567\">";

    #[test]
    fn a_value_is_found_in_its_usual_encodings() {
        let vault = Vault::holding(&[("A", VALUE)]);
        for echo in [
            VALUE,
            "p%40ss%2Fw%C3%B6rd%20%3C%221234567%22%3E",
            r#"p@ss\/wörd <\"1234567\">"#,
            r#"p@ss/w\u00f6rd <\"1234567\">"#,
            "p@ss/wörd &lt;&quot;1234567&quot;&gt;",
        ] {
            assert_eq!(vault.mask(Vec::new()).text(&format!("[{echo}]")), "[(secret A)]");
        }
        for user in ["a:", "ab:", "abc:"] {
            let masked = vault.mask(Vec::new()).text(&STANDARD.encode(format!("{user}{VALUE}")));
            assert!(masked.replace("(secret A)", "").len() <= 12, "{masked}");
        }
    }

    #[test]
    fn sealed_outputs_can_be_revealed_again() {
        let vault = Vault::holding(&[("A", VALUE)]);
        let outputs =
            fields::of(&json!({ "plain": [VALUE], "dsn": percent_encoded(VALUE), "n": 1 }));
        let sealed = vault.mask(Vec::new()).sealed(&outputs);
        assert!(!json!(sealed).to_string().contains("1234567"));
        assert_eq!(vault.reveal(&sealed, |_| Some(Syntax::Plain)).unwrap(), outputs);
    }

    #[test]
    fn a_seal_from_outside_stands_for_nothing() {
        let vault = Vault::holding(&[("A", VALUE)]);
        let forged = fields::of(&json!({ "x": vault.seal_of("A", VALUE).to_string() }));
        assert_eq!(seal::all_in(&vault.mask(Vec::new()).sealed(&forged)), []);
    }

    #[test]
    fn a_replaced_value_is_recognised_by_its_fingerprint() {
        let vault = Vault::holding(&[("A", "the-new-one")]);
        let mask = vault.mask(vec![vault.seal_of("A", "the-old-one")]);
        assert_eq!(mask.text(r#"{"was":"k=the-old-one"}"#), r#"{"was":"k=(secret A)"}"#);
    }
}
