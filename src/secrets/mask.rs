//! Masks secret values in the output of servers and scripts, including their common encodings.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
};

use base64::{
    Engine,
    engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD},
};
use parking_lot::Mutex;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::{
    Vault, applied, likely,
    spelling::{Haystack, Needle},
};
use crate::model::{
    Fields, fields,
    secret_ref::{self, Form, SecretRef},
};

/// A shorter value would match almost anywhere, so it is masked only as a whole word.
const SHORTEST: usize = 4;
/// The minimum length at which a value's Base64 form is masked.
const SHORTEST_BASE64: usize = 8;
/// The minimum length at which one line of a multi-line value is masked. Shorter lines may be as
/// common as a certificate's first line.
const SHORTEST_LINE: usize = 40;
/// The minimum length of such a line when output is masked one line at a time.
const SHORTEST_ALONE: usize = 8;
/// The minimum length at which a value is matched regardless of whitespace.
const SHORTEST_LOOSE: usize = 16;
/// A shorter lower-case word or number may appear in an output by coincidence, like `postgres` in
/// an id. Replacing it with a secret reference would corrupt that id at the next rotation.
const SHORTEST_UNMISTAKABLE: usize = 10;

pub struct Mask<'a> {
    pub(super) vault: &'a Vault,
    /// The names of the secrets that were passed to the call.
    given: BTreeSet<String>,
    /// The fingerprints of former values, which are no longer known and can be recognised only by
    /// these.
    stale: BTreeMap<String, BTreeSet<String>>,
    /// Values discovered during the call that are not in any `.env`.
    learned: Mutex<Vec<Arc<SecretPatterns>>>,
}

/// One secret's value, and the patterns that reveal it.
pub(super) struct SecretPatterns {
    name: String,
    /// Without a fingerprint, the value cannot be replaced by a secret reference.
    fingerprint: Option<String>,
    value: String,
    needles: Vec<Needle>,
}

impl Vault {
    /// Returns a mask for a call that involves these secret references.
    pub fn mask(&self, secret_refs: Vec<SecretRef>) -> Mask<'_> {
        let given = secret_refs
            .iter()
            .filter(|secret| !secret.pinned)
            .map(|secret| secret.name.clone())
            .collect();
        let past = self
            .used
            .iter()
            .flat_map(|(name, all)| all.iter().map(|one| SecretRef::new(name, one)));
        let mut stale: BTreeMap<_, BTreeSet<_>> = BTreeMap::new();
        let decrypted = |secret: &SecretRef| {
            Some(
                SecretPatterns::unsealed(
                    &secret.name,
                    &self.keys.decrypt(secret.encrypted.as_ref()?)?,
                )
                .into(),
            )
        };
        let learned = Mutex::new(secret_refs.iter().filter_map(decrypted).collect());
        for secret in secret_refs.into_iter().chain(past).filter(|secret| !self.knows(secret)) {
            stale.entry(secret.name).or_default().insert(secret.fingerprint);
        }
        Mask { vault: self, given, stale, learned }
    }

    fn traces(&self) -> &[SecretPatterns] {
        self.traces.get_or_init(|| {
            let earlier =
                self.earlier.iter().map(|(secret, value)| (secret.clone(), value.as_str()));
            let mut all: Vec<_> = self
                .known()
                .chain(earlier)
                .map(|(secret, value)| SecretPatterns::of(secret, value))
                .collect();
            let mut seen: BTreeSet<_> = all.iter().map(|it| it.value.clone()).collect();
            for (is_secret, id, variables) in self.folder.iter().flat_map(applied::all) {
                let variables =
                    if is_secret { variables } else { super::expansion::alone(variables) };
                let values = if is_secret {
                    variables.iter().map(|(name, it)| (&**name, it.clone())).collect()
                } else {
                    likely::among(&variables)
                };
                for (name, value) in values.into_iter().filter(|(_, it)| seen.insert(it.clone())) {
                    let fingerprint =
                        (is_secret && self.used.contains_key(name)).then(|| id.clone());
                    all.push(SecretPatterns {
                        fingerprint,
                        ..SecretPatterns::unsealed(name, &value)
                    });
                }
            }
            all
        })
    }
}

impl SecretPatterns {
    fn of(secret: SecretRef, value: &str) -> Self {
        Self { fingerprint: Some(secret.fingerprint), ..Self::unsealed(&secret.name, value) }
    }

    fn unsealed(name: &str, value: &str) -> Self {
        let lines = value.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE);
        let mut parts: Vec<_> = [value].into_iter().chain(lines).map(str::to_owned).collect();
        // Within longer Base64 text, a value can start at any of three alignments, and shares its
        // first and last digits with its neighbours.
        for bytes in (0..3).filter_map(|skip| value.as_bytes().get(skip..)) {
            let whole = &bytes[..bytes.len() / 3 * 3];
            let encoded = [STANDARD_NO_PAD, URL_SAFE_NO_PAD].map(|alphabet| alphabet.encode(whole));
            parts.extend(encoded.into_iter().filter(|part| part.len() >= SHORTEST_BASE64));
        }
        parts.dedup();
        let is_long =
            |part: &&String| part.split_whitespace().map(str::len).sum::<usize>() >= SHORTEST_LOOSE;
        let loose = parts.iter().filter(is_long).map(|part| Needle::loose(part));
        let needles = parts.iter().map(|part| Needle::new(part)).chain(loose).collect();
        Self { name: name.to_owned(), fingerprint: None, value: value.to_owned(), needles }
    }

    fn places(&self, text: &str, haystack: &Haystack, only_words: bool) -> Vec<Range<usize>> {
        let is_word = |place: &Range<usize>| {
            let around =
                [text[..place.start].chars().next_back(), text[place.end..].chars().next()];
            !around.into_iter().flatten().any(char::is_alphanumeric)
        };
        let all = self.needles.iter().flat_map(|needle| needle.find_in(haystack));
        all.filter(|place| !(only_words || self.value.len() < SHORTEST) || is_word(place)).collect()
    }

    fn is_mistakable(&self) -> bool {
        let all = |test: fn(&u8) -> bool| self.value.as_bytes().iter().all(test);
        self.value.len() < SHORTEST
            || (self.value.len() < SHORTEST_UNMISTAKABLE
                && (all(u8::is_ascii_lowercase) || all(u8::is_ascii_digit)))
    }

    fn form_of(&self, found: &str) -> Form {
        if found == self.value {
            Form::Plain
        } else if percent_decode_str(found).decode_utf8_lossy() == self.value {
            Form::Url
        } else {
            Form::Partial
        }
    }
}

impl Mask<'_> {
    /// Masks text for display to an operator.
    pub fn text(&self, text: &str) -> String {
        self.replace(text, false)
    }

    /// Adds a value to be masked from now on.
    pub fn learn(&self, name: &str, value: &str) {
        let mut learned = self.learned.lock();
        let mut known = self.vault.traces().iter().chain(learned.iter().map(|it| &**it));
        if !value.is_empty() && known.all(|it| it.value != value) {
            learned.push(SecretPatterns::unsealed(name, value).into());
        }
    }

    /// Returns the names and values of everything that is masked, for another process to
    /// [`Self::learn`].
    pub fn values(&self) -> Vec<(String, String)> {
        let learned = self.learned.lock();
        let all = self.vault.traces().iter().chain(learned.iter().map(|it| &**it));
        all.map(|it| (it.name.clone(), it.value.clone())).collect()
    }

    /// Masks a single line of text, including any individual line of a multi-line secret.
    pub fn line(&self, text: &str) -> String {
        let learned = self.learned.lock().clone();
        let all = self.vault.traces().iter().chain(learned.iter().map(|it| &**it));
        all.filter(|traces| traces.value.contains('\n')).fold(self.text(text), |text, traces| {
            let lines =
                traces.value.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_ALONE);
            lines.fold(text, |text, line| {
                if text.contains(line) {
                    text.replace(line, &self.text(&traces.value))
                } else {
                    text
                }
            })
        })
    }

    /// Masks a file's content, which need not be valid UTF-8.
    pub fn bytes(&self, content: &[u8]) -> Vec<u8> {
        let mut masked = Vec::with_capacity(content.len());
        for chunk in content.utf8_chunks() {
            masked.extend(self.line(chunk.valid()).as_bytes());
            masked.extend(chunk.invalid());
        }
        masked
    }

    /// Masks an output's name, but only if it contains a value that cannot be there by coincidence.
    pub(super) fn output_name(&self, name: &str) -> String {
        let sealed = self.replace(name, true);
        if sealed == name { sealed } else { self.text(name) }
    }

    /// Returns whether a literal piece of a stored output still contains a secret: a generated one,
    /// or one of the call's that was too ambiguous to replace.
    pub(super) fn still_contains_secret(&self, piece: &str) -> bool {
        let (haystack, learned) = (Haystack::new(piece), self.learned.lock().clone());
        let is_ours =
            |it: &&SecretPatterns| it.fingerprint.is_none() || self.given.contains(&it.name);
        let mut all =
            self.vault.traces().iter().filter(is_ours).chain(learned.iter().map(|it| &**it));
        all.any(|it| !it.places(piece, &haystack, it.is_mistakable()).is_empty())
    }

    /// Returns whether all of a secret is in `text`, in any encoding. One line is not enough,
    /// because a public key can share a line with its private key.
    pub(super) fn contains_whole_secret(&self, text: &str) -> bool {
        let (haystack, learned) = (Haystack::new(text), self.learned.lock().clone());
        let own = self
            .vault
            .traces()
            .iter()
            .filter(|it| !it.is_mistakable() || self.given.contains(&it.name));
        let mut all = own.chain(learned.iter().map(|it| &**it));
        all.any(|it| {
            let least = it.value.split_whitespace().map(str::len).sum::<usize>() * 3 / 4;
            it.places(text, &haystack, it.is_mistakable()).iter().any(|place| place.len() >= least)
        })
    }

    /// Masks a JSON value. With `secret`, known secrets become secret references instead.
    pub fn value(&self, value: &Value, secret: bool) -> Value {
        match value {
            Value::Array(items) => items.iter().map(|item| self.value(item, secret)).collect(),
            Value::Object(inner) => {
                let masked =
                    |(key, value): (&String, _)| (self.text(key), self.value(value, secret));
                inner.iter().map(masked).collect::<Fields>().into()
            }
            Value::String(_) | Value::Number(_) => {
                let text = fields::show(value);
                let masked = self.replace(&text, secret);
                if masked == text { value.clone() } else { masked.into() }
            }
            _ => value.clone(),
        }
    }

    fn replace(&self, text: &str, secret: bool) -> String {
        // Neutralise anything in outside text that looks like a secret reference. Otherwise it
        // could be expanded to a real secret wherever the text is sent.
        let text = secret_ref::bare(text);
        let recognised = self.recognised(&text);
        let mut found = Vec::new();
        let (haystack, learned) = (Haystack::new(&text), self.learned.lock().clone());
        let all =
            self.vault.traces().iter().chain(&recognised).chain(learned.iter().map(|it| &**it));
        for traces in all.filter(|it| !(secret && (it.is_mistakable() || it.fingerprint.is_none())))
        {
            found.extend(
                traces.places(&text, &haystack, false).into_iter().map(|place| (place, traces)),
            );
        }
        found.sort_by_key(|(place, _)| (place.start, Reverse(place.end)));
        let (mut masked, mut done) = (String::new(), 0);
        for (place, traces) in found {
            if place.start >= done {
                masked.push_str(&text[done..place.start]);
                let stand_in = if secret {
                    self.ref_for(traces, &text[place.clone()]).to_string()
                } else {
                    format!("(secret {})", traces.name)
                };
                masked.push_str(&stand_in);
            }
            done = done.max(place.end);
        }
        masked + &text[done..]
    }

    /// Returns the secret reference for a match. It is pinned to this value, and so does not follow
    /// a rotation, unless the output certainly echoes a secret passed to the call.
    fn ref_for(&self, traces: &SecretPatterns, found: &str) -> SecretRef {
        let secret =
            SecretRef::new(&traces.name, traces.fingerprint.as_deref().unwrap_or_default());
        let is_echo = self.given.contains(&secret.name) && !self.vault.is_stale(&secret);
        SecretRef { form: traces.form_of(found), pinned: !is_echo, ..secret }
    }

    /// Finds former secret values by their fingerprints, where they appear as whole words.
    fn recognised(&self, text: &str) -> Vec<SecretPatterns> {
        let mut found = Vec::new();
        for (name, fingerprints) in &self.stale {
            let apart = |c: char| c.is_whitespace() || "\"'`,;<>(){}[]&\\".contains(c);
            let words = text.split(apart).flat_map(|word| {
                let assigned = word.split_once('=').map(|(_, value)| value);
                word.split(['=', ':', '@', '/'])
                    .chain([word, word.trim_end_matches('.')])
                    .chain(assigned)
            });
            let words: BTreeSet<_> =
                words.chain([text]).filter(|word| word.len() >= SHORTEST).collect();
            let sealed = words.into_iter().map(|word| (self.vault.ref_of(name, word), word));
            let old = sealed.filter(|(secret, _)| fingerprints.contains(&secret.fingerprint));
            found.extend(old.map(|(secret, word)| SecretPatterns::of(secret, word)));
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use base64::engine::general_purpose::STANDARD;
    use serde_json::json;

    use super::*;
    use crate::model::quoting::{Syntax, percent_encoded};

    const VALUE: &str = "p@ss/wörd <\"1234567\">";

    #[test]
    fn a_value_is_found_in_its_usual_encodings() {
        let vault = Vault::holding(&[("A", VALUE)]);
        for echo in [
            VALUE,
            "p%40ss%2Fw%C3%B6rd%20%3C%221234567%22%3E",
            r#"p@ss\/wörd <\"1234567\">"#,
            r#"p@ss/w\u00f6rd <\"1234567\">"#,
            "p%40ss/w%c3%b6rd+<%221234567%22>",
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
        let sealed = vault.mask(Vec::new()).sealed(&outputs, &Fields::new());
        assert!(!json!(sealed).to_string().contains("1234567"));
        assert_eq!(vault.reveal(&sealed, |_| Some(Syntax::Plain)).unwrap(), outputs);
    }

    #[test]
    fn a_value_is_found_where_it_is_wrapped_or_its_lines_are_joined() {
        let vault = Vault::holding(&[("A", "the first line\n  and the second")]);
        let encoded = STANDARD.encode("the first line\n  and the second");
        let wrapped = format!("{}\r\n{}", &encoded[..20], &encoded[20..]);
        assert_eq!(vault.mask(Vec::new()).text("the first line and the second"), "(secret A)");
        assert!(vault.mask(Vec::new()).text(&wrapped).replace("(secret A)", "").len() <= 4);
    }

    #[test]
    fn only_a_certain_echo_of_a_secret_follows_a_rotation() {
        let old = Vault::holding(&[("A", VALUE), ("B", "postgres"), ("C", "not given")]);
        let new = Vault::holding(&[("A", "new"), ("B", "new"), ("C", "new")]);
        let mask = old.mask(vec![old.ref_of("A", VALUE), old.ref_of("B", "postgres")]);
        let revealed = |vault: &Vault, output: &str| {
            vault.reveal_text(&fields::show(&mask.value(&output.into(), true)), Syntax::Plain).ok()
        };
        assert_eq!(revealed(&new, VALUE).unwrap(), "new");
        assert_eq!(revealed(&new, "postgres-1").unwrap(), "postgres-1");
        assert_eq!(revealed(&old, "not given").unwrap(), "not given");
        assert_eq!(
            (revealed(&new, "not given"), revealed(&old, &STANDARD.encode(VALUE))),
            (None, None)
        );
    }

    #[test]
    fn a_short_value_is_masked_where_it_is_a_word() {
        let vault = Vault::holding(&[("PIN", "q7Z")]);
        assert_eq!(vault.mask(Vec::new()).text("pin=q7Z, in aq7Zb"), "pin=(secret PIN), in aq7Zb");
    }

    #[test]
    fn a_forged_secret_reference_is_ignored() {
        let vault = Vault::holding(&[("A", VALUE)]);
        let forged = fields::of(&json!({ "x": vault.ref_of("A", VALUE).to_string() }));
        assert_eq!(secret_ref::all_in(&vault.mask(Vec::new()).sealed(&forged, &Fields::new())), []);
    }

    #[test]
    fn a_replaced_value_is_recognised_by_its_fingerprint() {
        let vault = Vault::holding(&[("A", "the-new-one")]);
        let mask = vault.mask(vec![vault.ref_of("A", "the-old-one")]);
        assert_eq!(mask.text(r#"{"was":"k=the-old-one"}"#), r#"{"was":"k=(secret A)"}"#);
    }
}
