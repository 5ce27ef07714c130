//! Secrets' values, which are never stored. A [`Vault`] puts them in for the length of one call,
//! and a [`Mask`] takes them out of whatever comes back.

pub mod dotenv;
mod mask;
mod spelling;

use std::{collections::BTreeMap, io, sync::OnceLock};

use hmac::{Hmac, KeyInit, Mac};
pub use mask::Mask;
use serde_json::Value;
use sha2::Sha256;

use crate::{
    model::{
        Fields, Hash, fields,
        quoting::{Composer, Syntax, percent_encoded},
        seal::{self, FINGERPRINT_LENGTH, Form, Seal},
        text,
    },
    os::Folder,
};

/// Where a step runs, which decides where its secrets may come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// `.env` alone.
    Agent,
    /// `.env`, and else the environment.
    Command,
}

/// The names that a stack has used, each with the fingerprints of its last few values.
pub type Used = BTreeMap<String, Vec<String>>;

/// The secrets as they were at one moment.
#[derive(Default)]
pub struct Vault {
    key: String,
    file: BTreeMap<String, String>,
    /// Why `.env` could not be read. Then no secret can be trusted to be the one that was meant.
    trouble: Option<String>,
    environment: BTreeMap<String, String>,
    /// Whatever else `.env` holds is no secret of trueup's.
    used: Used,
    /// Values that have been replaced, for the seals that still stand for them.
    earlier: BTreeMap<Seal, String>,
    traces: OnceLock<Vec<mask::Traces>>,
}

pub fn fresh_key() -> io::Result<String> {
    let mut random = [0; 32];
    getrandom::fill(&mut random).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(Hash::of_bytes(&random).to_string())
}

impl Vault {
    /// Reads nothing where no secret is `used`.
    pub fn open(folder: &Folder, reader: Reader, key: &str, used: Used) -> Self {
        if used.is_empty() {
            return Self::default();
        }
        let (file, trouble) = match dotenv::read(folder) {
            Ok(file) => (file, None),
            Err(trouble) => (BTreeMap::new(), Some(trouble)),
        };
        let variable = |name: &String| Some((name.clone(), std::env::var(name).ok()?));
        let environment =
            used.keys().filter(|_| reader == Reader::Command).filter_map(variable).collect();
        Self { key: key.to_owned(), file, trouble, environment, used, ..Self::default() }
    }

    /// Goes on serving the values that `former` had, to the seals that were made of them.
    #[must_use]
    pub fn succeeding(mut self, former: &Self) -> Self {
        self.earlier.clone_from(&former.earlier);
        self.earlier.extend(former.known().map(|(seal, value)| (seal, value.to_owned())));
        Self { traces: OnceLock::new(), ..self }
    }

    fn known(&self) -> impl Iterator<Item = (Seal, &str)> {
        self.used.keys().filter_map(|name| {
            let value = self.value(name, Reader::Command).ok()?;
            Some((self.seal_of(name, value), value))
        })
    }

    fn value(&self, name: &str, reader: Reader) -> Result<&str, String> {
        self.trouble.clone().map_or(Ok(()), Err)?;
        let filled = |value: &&String| !value.is_empty();
        let ambient = self.environment.get(name).filter(filled);
        match (self.file.get(name).filter(filled), ambient) {
            (Some(value), _) => Ok(value),
            (None, Some(value)) if reader == Reader::Command => Ok(value),
            (None, Some(_)) => Err(format!(
                "the secret {name} is not in .env, and the agent reads nothing else; add it there"
            )),
            (None, None) => {
                let near = text::nearest(name, self.file.keys().map(String::as_str));
                Err(match near.filter(|&near| near != name) {
                    Some(near) => format!("the secret {name} is not set; .env has `{near}`"),
                    None => format!("the secret {name} is not set; add {name}=… to .env"),
                })
            }
        }
    }

    fn seal_of(&self, name: &str, value: &str) -> Seal {
        let signed = Hmac::<Sha256>::new_from_slice(self.key.as_bytes()).map(|mac| {
            mac.chain_update(name).chain_update("=").chain_update(value).finalize().into_bytes()
        });
        let digits = Hash::of_bytes(&signed.unwrap_or_default());
        Seal::new(name, &digits.as_str()[..FINGERPRINT_LENGTH])
    }

    pub fn fingerprint(&self, name: &str, reader: Reader) -> Result<String, String> {
        Ok(self.seal_of(name, self.value(name, reader)?).fingerprint)
    }

    /// Whether the seal was made of a value that the secret no longer has.
    pub fn is_stale(&self, seal: &Seal) -> bool {
        self.fingerprint(&seal.name, Reader::Command).ok().as_ref() != Some(&seal.fingerprint)
    }

    pub fn knows(&self, seal: &Seal) -> bool {
        self.earlier.contains_key(&Seal::new(&seal.name, &seal.fingerprint)) || !self.is_stale(seal)
    }

    /// A host's `.env` is not the one that was applied from. With another value in it, a rotation
    /// would pass for done and change nothing.
    pub fn refuse_others(&self, sealed: &Fields) -> Result<(), String> {
        let is_other =
            |seal: &Seal| self.value(&seal.name, Reader::Agent).is_ok() && !self.knows(seal);
        match seal::all_in(sealed).into_iter().find(is_other) {
            Some(Seal { name, .. }) => {
                Err(format!("its .env has another value of the secret {name} than was applied"))
            }
            None => Ok(()),
        }
    }

    /// Whether the secret has had another value than its present one.
    pub fn has_rotated(&self, name: &str) -> bool {
        self.used.get(name).into_iter().flatten().any(|past| self.is_stale(&Seal::new(name, past)))
    }

    /// The value that the seal was made of, where that is known, or else the secret's present one.
    fn behind(&self, seal: &Seal) -> Result<&str, String> {
        let name = &seal.name;
        if seal.form == Form::Partial {
            return Err(format!(
                "it needs an output in which the secret {name} was encoded or cut, and which therefore was not kept"
            ));
        }
        if let Some(value) = self.earlier.get(&Seal::new(name, &seal.fingerprint)) {
            return Ok(value);
        }
        let value = self.value(name, Reader::Command)?;
        if seal.pinned && self.is_stale(seal) {
            return Err(format!(
                "it needs the value that the secret {name} had before; put that back"
            ));
        }
        Ok(value)
    }

    pub fn reveal_text(&self, text: &str, syntax: Syntax) -> Result<String, String> {
        let pieces = seal::split(text);
        if pieces.len() == 1 {
            return Ok(text.to_owned());
        }
        let mut composer = Composer::new(syntax);
        for (text, seal) in pieces {
            composer.literal(text);
            let Some(seal) = seal else { continue };
            let value = self.behind(&seal)?;
            let inserted = if seal.form == Form::Url && !syntax.is_url() {
                composer.value(&percent_encoded(value))
            } else {
                composer.value(value)
            };
            inserted.map_err(|why| format!("the secret {} {why}", seal.name))?;
        }
        Ok(composer.text)
    }

    /// `syntax` gives `None` for a field that is to stay sealed.
    pub fn reveal(
        &self,
        fields: &Fields,
        syntax: impl Fn(&str) -> Option<Syntax>,
    ) -> Result<Fields, String> {
        fields::rewrite(fields, &mut |field, text| match syntax(field) {
            Some(syntax) => self.reveal_text(text, syntax).map(Value::from),
            None => Ok(text.into()),
        })
    }

    #[cfg(test)]
    pub fn holding(values: &[(&str, &str)]) -> Self {
        let file: BTreeMap<String, String> =
            values.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Self {
            key: "key".to_owned(),
            used: file.keys().map(|name| (name.clone(), Vec::new())).collect(),
            file,
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fingerprint_turns_on_key_name_and_value() {
        let vault = Vault::holding(&[("A", "one"), ("B", "one")]);
        let others = [
            vault.seal_of("A", "two"),
            vault.seal_of("B", "one"),
            Vault { key: "other".to_owned(), ..Vault::default() }.seal_of("A", "one"),
        ];
        let own = vault.fingerprint("A", Reader::Agent).unwrap();
        assert!(others.iter().all(|other| other.fingerprint != own));
    }

    #[test]
    fn an_old_seal_gives_its_own_value_while_that_is_known_and_else_the_new_one() {
        let (old, new) = (Vault::holding(&[("A", "it's")]), Vault::holding(&[("A", "new")]));
        let text = format!("run {}", old.seal_of("A", "it's"));
        assert_eq!(new.reveal_text(&text, Syntax::Shell).unwrap(), "run new");
        let both = new.succeeding(&old);
        assert_eq!(both.reveal_text(&text, Syntax::Shell).unwrap(), r"run 'it'\''s'");
    }
}
