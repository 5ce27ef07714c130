//! Secret values, which are never stored in plain text. A [`Vault`] substitutes them for the
//! duration of one call, and a [`Mask`] removes them from whatever the call returns.

pub mod applied;
pub mod dotenv;
pub mod encrypted;
pub mod expansion;
pub mod keys;
pub mod likely;
mod mask;
mod outputs;
pub mod source;
mod spelling;
mod urls;

use std::{borrow::Cow, collections::BTreeMap, io, sync::OnceLock};

use serde_json::Value;

use self::{applied::Versions, source::Provided};
pub use self::{keys::Keys, mask::Mask};
use crate::{
    model::{
        Fields, SecretSource, fields,
        quoting::{Composer, Syntax, percent_encoded},
        secret_ref::{self, Form, SecretRef},
        text,
    },
    os::{DOTENV, Folder},
};

/// Where a step runs, which determines where its secrets may come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reader {
    /// Reads `.env`, then the manifest's `[secrets]`.
    Agent,
    /// Reads those, then the environment.
    Command,
}

/// The secret names that a stack has used, each with the fingerprints of its last few values.
pub type Used = BTreeMap<String, Vec<String>>;

/// The secret values as they were read at one point in time.
#[derive(Default)]
pub struct Vault {
    pub keys: Keys,
    /// The folder whose previously applied values are also masked.
    folder: Option<Folder>,
    file: BTreeMap<String, String>,
    /// Why `.env` could not be read. If set, no secret is served, because its value might not be
    /// the intended one.
    trouble: Option<String>,
    provided: Option<Provided>,
    environment: BTreeMap<String, String>,
    /// The names that count as secrets. Other variables in `.env` are ignored.
    used: Used,
    /// Former values, for the secret references that still point to them.
    earlier: BTreeMap<SecretRef, String>,
    traces: OnceLock<Vec<mask::SecretPatterns>>,
}

impl Vault {
    /// Loads the secrets. Reads nothing if no secret is `used`.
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

    /// Adds the values of the manifest's `[secrets]`.
    #[must_use]
    pub fn with_provided(self, provided: Option<Provided>) -> Self {
        Self { provided, traces: OnceLock::new(), ..self }
    }

    pub fn used(&self) -> &Used {
        &self.used
    }

    pub fn provided(&self) -> Option<&Provided> {
        self.provided.as_ref()
    }

    fn dotenv_name(&self) -> String {
        self.folder.as_ref().map_or(DOTENV.to_owned(), Folder::dotenv_name)
    }

    /// Also loads the values with which the secret references in `sealed` were applied in this
    /// folder.
    #[must_use]
    pub fn with_applied_values(mut self, sealed: &Fields) -> Self {
        for SecretRef { name, fingerprint, .. } in
            secret_ref::all_in(sealed).into_iter().filter(|it| it.encrypted.is_none())
        {
            let versions = self.folder.as_ref().map(|folder| Versions::of_secret(folder, &name));
            let value = versions.and_then(|it| it.recall(&fingerprint)?.remove(&name));
            self.earlier.extend(value.map(|value| (SecretRef::new(&name, &fingerprint), value)));
        }
        Self { traces: OnceLock::new(), ..self }
    }

    /// Saves a secret reference's value in the state folder, unless it came from the environment
    /// and so is not already on disk.
    pub fn remember(&self, secret: &SecretRef) -> io::Result<()> {
        let is_on_disk =
            secret.encrypted.is_some() || self.value(&secret.name, Reader::Agent).is_ok();
        let value = self.value_of(secret).ok().filter(|_| is_on_disk && self.knows(secret));
        let Some((folder, value)) = self.folder.as_ref().zip(value) else { return Ok(()) };
        Versions::of_secret(folder, &secret.name)
            .remember(&secret.fingerprint, &[(secret.name.clone(), value.into_owned())].into())
    }

    /// Keeps serving the values of `former` for the secret references that were created from them.
    #[must_use]
    pub fn with_values_from(mut self, former: &Self) -> Self {
        self.earlier.clone_from(&former.earlier);
        self.earlier.extend(former.known().map(|(secret, value)| (secret, value.to_owned())));
        Self { traces: OnceLock::new(), ..self }
    }

    fn known(&self) -> impl Iterator<Item = (SecretRef, &str)> {
        self.used.keys().filter_map(|name| {
            let value = self.value(name, Reader::Command).ok()?;
            Some((self.ref_of(name, value), value))
        })
    }

    fn value(&self, name: &str, reader: Reader) -> Result<&str, String> {
        self.trouble.clone().map_or(Ok(()), Err)?;
        let filled = |value: &&String| !value.is_empty();
        let ambient = self.environment.get(name).filter(filled);
        let provided = self.provided.as_ref();
        let stored = self.file.get(name).filter(filled);
        let stored = stored.or_else(|| provided?.values.get(name).filter(filled));
        match (stored, provided.and_then(|it| it.error.as_ref()), ambient) {
            (Some(value), ..) => Ok(value),
            (None, Some(why), _) => Err(format!("cannot get the secret {name}: {why}")),
            (None, None, Some(value)) if reader == Reader::Command => Ok(value),
            (None, None, _) => Err(self.unset_message(name, ambient.is_some())),
        }
    }

    fn unset_message(&self, name: &str, is_ambient: bool) -> String {
        let (dotenv, provided) = (self.dotenv_name(), self.provided.as_ref());
        let places =
            provided.map(|it| (it.name(), &it.values)).into_iter().chain([(&*dotenv, &self.file)]);
        let near = places.into_iter().find_map(|(place, values)| {
            let near = text::nearest(name, values.keys().map(String::as_str));
            near.filter(|&near| near != name).map(|near| format!("{place} has `{near}`"))
        });
        let advice = match provided.map(|it| &it.source) {
            None if is_ambient => {
                return format!(
                    "the secret {name} is not in {dotenv}, the only place that the agent reads secrets from; add it there"
                );
            }
            None => format!("add {name}=… to {dotenv}"),
            Some(SecretSource::File { .. }) => {
                format!("run `trueup secret set {name}`, then apply")
            }
            Some(SecretSource::Command { .. }) => {
                "the secrets command does not print it".to_owned()
            }
        };
        format!("the secret {name} is not set; {}", near.unwrap_or(advice))
    }

    /// Returns the secret reference for a value. A value keeps the fingerprint that the stack
    /// already uses for it, whichever key produced that.
    fn ref_of(&self, name: &str, value: &str) -> SecretRef {
        let possible: Vec<_> = self.keys.fingerprints(name, value).collect();
        let known = self.used.get(name).into_iter().flatten().find(|it| possible.contains(it));
        SecretRef::new(name, known.or(possible.first()).map_or("", String::as_str))
    }

    pub fn fingerprint(&self, name: &str, reader: Reader) -> Result<String, String> {
        Ok(self.ref_of(name, self.value(name, reader)?).fingerprint)
    }

    /// Returns whether the reference points to a value that the secret no longer has.
    pub fn is_stale(&self, secret: &SecretRef) -> bool {
        match (&secret.encrypted, self.value(&secret.name, Reader::Command)) {
            (Some(encrypted), _) => self.keys.decrypt(encrypted).is_none(),
            (None, Ok(value)) => {
                self.keys.fingerprints(&secret.name, value).all(|it| it != secret.fingerprint)
            }
            (None, Err(_)) => true,
        }
    }

    pub fn knows(&self, secret: &SecretRef) -> bool {
        self.earlier.contains_key(&SecretRef::new(&secret.name, &secret.fingerprint))
            || !self.is_stale(secret)
    }

    /// Fails if this host's `.env` has a different value from the one applied elsewhere. Otherwise
    /// a rotation would appear to succeed but change nothing. A host that does not have the key yet
    /// cannot check this.
    pub fn check_matches_applied(&self, sealed: &Fields) -> Result<(), String> {
        let is_other = |secret: &SecretRef| {
            self.value(&secret.name, Reader::Agent).is_ok()
                && !self.knows(secret)
                && !self.keys.is_missing()
        };
        match secret_ref::all_in(sealed).into_iter().find(is_other) {
            Some(SecretRef { name, .. }) => {
                let place = match self.provided.as_ref().filter(|_| !self.file.contains_key(&name))
                {
                    Some(provided) => format!("{} on this host", provided.name()),
                    None => format!("this host's {}", self.dotenv_name()),
                };
                Err(format!("the secret {name} in {place} differs from the applied value"))
            }
            None => Ok(()),
        }
    }

    /// Returns whether the secret has had a value other than its current one.
    pub fn has_rotated(&self, name: &str) -> bool {
        self.used
            .get(name)
            .into_iter()
            .flatten()
            .any(|past| self.is_stale(&SecretRef::new(name, past)))
    }

    /// Returns the value that the reference was created from if that is known, or else the secret's
    /// current value.
    fn value_of(&self, secret: &SecretRef) -> Result<Cow<'_, str>, String> {
        let name = &secret.name;
        if secret.form == Form::Partial {
            return Err(format!(
                "needs an output that was not stored because it contained the secret {name} in encoded or truncated form"
            ));
        }
        if let Some(encrypted) = &secret.encrypted {
            return self
                .keys
                .decrypt(encrypted)
                .map(Cow::Owned)
                .ok_or_else(|| format!("needs the encrypted {name}, but {}", keys::KEY_MISSING));
        }
        if let Some(value) = self.earlier.get(&SecretRef::new(name, &secret.fingerprint)) {
            return Ok(value.into());
        }
        let value = self.value(name, Reader::Command)?;
        if secret.pinned && self.is_stale(secret) {
            return Err(format!(
                "needs the previous value of the secret {name}; restore that value"
            ));
        }
        Ok(value.into())
    }

    pub fn reveal_text(&self, text: &str, syntax: Syntax) -> Result<String, String> {
        let pieces = secret_ref::split(text);
        if pieces.len() == 1 {
            return Ok(text.to_owned());
        }
        let mut composer = Composer::new(syntax);
        for (text, secret) in pieces {
            composer.literal(text);
            let Some(secret) = secret else { continue };
            let value = self.value_of(&secret)?;
            let inserted = if secret.form == Form::Url && !syntax.is_url() {
                composer.value(&percent_encoded(&value))
            } else {
                composer.value(&value)
            };
            inserted.map_err(|why| format!("the secret {} {why}", secret.name))?;
        }
        Ok(composer.text)
    }

    /// Returns whether `sealed` could expand to `text`. A value that is no longer known matches
    /// anything.
    pub fn could_be(&self, sealed: &str, text: &str) -> bool {
        let pieces = secret_ref::split(sealed);
        if pieces.iter().filter_map(|(_, secret)| secret.as_ref()).all(|secret| self.knows(secret))
        {
            return self.reveal_text(sealed, Syntax::Plain).is_ok_and(|it| it == text);
        }
        let [(first, _), between @ .., (last, _)] = &pieces[..] else { return false };
        let inside = text.strip_prefix(first).and_then(|rest| rest.strip_suffix(last));
        let after = |rest, (piece, _): &(&str, _)| Some(str::split_once(rest, piece)?.1);
        inside.and_then(|inside| between.iter().try_fold(inside, after)).is_some()
    }

    /// Replaces secret references with their values. `syntax` returns `None` for a field that
    /// should be left unexpanded.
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
    fn a_fingerprint_depends_on_key_name_and_value() {
        let vault = Vault::holding(&[("A", "one"), ("B", "one")]);
        let others = [
            vault.ref_of("A", "two"),
            vault.ref_of("B", "one"),
            Vault { keys: Keys::default().with(["other".to_owned()]), ..Vault::default() }
                .ref_of("A", "one"),
        ];
        let own = vault.fingerprint("A", Reader::Agent).unwrap();
        assert!(others.iter().all(|other| other.fingerprint != own));
    }

    #[test]
    fn an_old_reference_gives_its_value_if_known_and_otherwise_the_new_one() {
        let (old, new) = (Vault::holding(&[("A", "it's")]), Vault::holding(&[("A", "new")]));
        let text = format!("run {}", old.ref_of("A", "it's"));
        assert_eq!(new.reveal_text(&text, Syntax::Shell).unwrap(), "run new");
        let both = new.with_values_from(&old);
        assert_eq!(both.reveal_text(&text, Syntax::Shell).unwrap(), r"run 'it'\''s'");
    }
}
