//! Secrets' values, which are never in the store as they are. A [`Vault`] puts them in for the length of one call,
//! and a [`Mask`] takes them out of whatever comes back.

pub mod applied;
pub mod dotenv;
pub mod expansion;
pub mod keys;
pub mod likely;
mod mask;
mod outputs;
mod spelling;
mod urls;

use std::{borrow::Cow, collections::BTreeMap, io, sync::OnceLock};

pub use keys::Keys;
pub use mask::Mask;
use serde_json::Value;

use self::applied::Versions;
use crate::{
    model::{
        Fields, fields,
        quoting::{Composer, Syntax, percent_encoded},
        seal::{self, Form, Seal},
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
    pub keys: Keys,
    /// Whose applied values are masked too.
    folder: Option<Folder>,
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

impl Vault {
    /// Reads nothing where no secret is `used`.
    pub fn open(folder: &Folder, reader: Reader, keys: Keys, used: Used) -> Self {
        let blank = Self { keys, folder: Some(folder.clone()), ..Self::default() };
        if used.is_empty() {
            return blank;
        }
        let (file, trouble) = match dotenv::read(folder) {
            Ok(file) => (file, None),
            Err(trouble) => (BTreeMap::new(), Some(trouble)),
        };
        let variable = |name: &String| Some((name.clone(), std::env::var(name).ok()?));
        let environment =
            used.keys().filter(|_| reader == Reader::Command).filter_map(variable).collect();
        Self { file, trouble, environment, used, ..blank }
    }

    /// Also serves, to the seals in `sealed`, the values that they were applied with in this folder.
    #[must_use]
    pub fn recalling(mut self, sealed: &Fields) -> Self {
        for Seal { name, fingerprint, .. } in
            seal::all_in(sealed).into_iter().filter(|it| it.encrypted.is_none())
        {
            let versions = self.folder.as_ref().map(|folder| Versions::of_secret(folder, &name));
            let value = versions.and_then(|it| it.recall(&fingerprint)?.remove(&name));
            self.earlier.extend(value.map(|value| (Seal::new(&name, &fingerprint), value)));
        }
        Self { traces: OnceLock::new(), ..self }
    }

    /// Keeps the value behind a seal in the state folder, unless it is from the environment, and so on
    /// no disk.
    pub fn remember(&self, seal: &Seal) -> io::Result<()> {
        let is_on_disk = seal.encrypted.is_some() || self.value(&seal.name, Reader::Agent).is_ok();
        let value = self.behind(seal).ok().filter(|_| is_on_disk && self.knows(seal));
        let Some((folder, value)) = self.folder.as_ref().zip(value) else { return Ok(()) };
        Versions::of_secret(folder, &seal.name)
            .remember(&seal.fingerprint, &[(seal.name.clone(), value.into_owned())].into())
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

    /// A value keeps the fingerprint that the stack knows it by, whichever key has made that.
    fn seal_of(&self, name: &str, value: &str) -> Seal {
        let possible: Vec<_> = self.keys.fingerprints(name, value).collect();
        let known = self.used.get(name).into_iter().flatten().find(|it| possible.contains(it));
        Seal::new(name, known.or(possible.first()).map_or("", String::as_str))
    }

    pub fn fingerprint(&self, name: &str, reader: Reader) -> Result<String, String> {
        Ok(self.seal_of(name, self.value(name, reader)?).fingerprint)
    }

    /// Whether the seal was made of a value that the secret no longer has.
    pub fn is_stale(&self, seal: &Seal) -> bool {
        match (&seal.encrypted, self.value(&seal.name, Reader::Command)) {
            (Some(encrypted), _) => self.keys.decrypt(encrypted).is_none(),
            (None, Ok(value)) => {
                self.keys.fingerprints(&seal.name, value).all(|it| it != seal.fingerprint)
            }
            (None, Err(_)) => true,
        }
    }

    pub fn knows(&self, seal: &Seal) -> bool {
        self.earlier.contains_key(&Seal::new(&seal.name, &seal.fingerprint)) || !self.is_stale(seal)
    }

    /// A host's `.env` is not the one that was applied from. With another value in it, a rotation
    /// would pass for done and change nothing. A host that has yet to get the key cannot tell.
    pub fn refuse_others(&self, sealed: &Fields) -> Result<(), String> {
        let is_other = |seal: &Seal| {
            self.value(&seal.name, Reader::Agent).is_ok()
                && !self.knows(seal)
                && !self.keys.is_missing()
        };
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
    fn behind(&self, seal: &Seal) -> Result<Cow<'_, str>, String> {
        let name = &seal.name;
        if seal.form == Form::Partial {
            return Err(format!(
                "it needs an output in which the secret {name} was encoded or cut, and which therefore was not kept"
            ));
        }
        if let Some(encrypted) = &seal.encrypted {
            return self
                .keys
                .decrypt(encrypted)
                .map(Cow::Owned)
                .ok_or_else(|| format!("it needs the encrypted {name}, and {}", keys::LACKING));
        }
        if let Some(value) = self.earlier.get(&Seal::new(name, &seal.fingerprint)) {
            return Ok(value.into());
        }
        let value = self.value(name, Reader::Command)?;
        if seal.pinned && self.is_stale(seal) {
            return Err(format!(
                "it needs the value that the secret {name} had before; put that back"
            ));
        }
        Ok(value.into())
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
                composer.value(&percent_encoded(&value))
            } else {
                composer.value(&value)
            };
            inserted.map_err(|why| format!("the secret {} {why}", seal.name))?;
        }
        Ok(composer.text)
    }

    /// Whether `text` is what `sealed` comes to. A value that is no longer known may be anything.
    pub fn could_be(&self, sealed: &str, text: &str) -> bool {
        let pieces = seal::split(sealed);
        if pieces.iter().filter_map(|(_, seal)| seal.as_ref()).all(|seal| self.knows(seal)) {
            return self.reveal_text(sealed, Syntax::Plain).is_ok_and(|it| it == text);
        }
        let [(first, _), between @ .., (last, _)] = &pieces[..] else { return false };
        let inside = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
        let after = |rest, (piece, _): &(&str, _)| Some(str::split_once(rest, piece)?.1);
        inside.and_then(|inside| between.iter().try_fold(inside, after)).is_some()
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
            keys: Keys::default().with(["key".to_owned()]).using(Some(&keys::id_of("key"))),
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
            Vault { keys: Keys::default().with(["other".to_owned()]), ..Vault::default() }
                .seal_of("A", "one"),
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
