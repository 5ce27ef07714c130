//! The `secret` commands, which edit the encrypted file. They need no store.

use std::{collections::BTreeSet, fs::File, path::PathBuf};

use serde::Serialize;

use crate::{
    manifest::secrets::Settings,
    model::{is_name_character, text},
    ops::stack::error::{Error, Result},
    os::{Folder, MANIFEST, files},
    secrets::{
        dotenv::{self, Variables},
        encrypted,
        source::Provided,
    },
};

pub use crate::secrets::encrypted::LARGEST;

#[derive(Serialize)]
pub struct Listed {
    pub name: String,
    /// Where the value that an apply would use comes from.
    pub source: String,
}

pub struct Edited {
    pub file: String,
    pub recipients: usize,
    pub warnings: Vec<String>,
}

/// Lists the names in `.env` and in the manifest's `[secrets]`.
pub async fn list(folder: &Folder) -> Result<Vec<Listed>> {
    let plain = dotenv::read(folder).map_err(Error::Invalid)?;
    let (mut values, mut origin) = (Variables::new(), String::new());
    if let Some(settings) = Settings::load(folder)? {
        let provided =
            Provided::fresh(folder, &settings.source(folder).map_err(Error::Invalid)?).await;
        provided.error.clone().map_or(Ok(()), |why| Err(Error::Failed(why)))?;
        (origin, values) = (provided.name().to_owned(), provided.values);
    }
    let listed = |name: &String| {
        let is_plain =
            plain.get(name).is_some_and(|it| !it.is_empty() || !values.contains_key(name));
        Listed {
            name: name.clone(),
            source: if is_plain { folder.dotenv_name() } else { origin.clone() },
        }
    };
    Ok(plain.keys().chain(values.keys()).collect::<BTreeSet<_>>().into_iter().map(listed).collect())
}

/// Returns this machine's public key, and a warning if it has just been made.
pub fn key(folder: &Folder) -> Result<(String, Option<String>)> {
    let (keys, made) = encrypted::own_recipients(folder).map_err(Error::Failed)?;
    Ok((keys.join("\n"), made.map(new_key_warning)))
}

#[expect(clippy::needless_pass_by_value, reason = "passed to `map`")]
fn new_key_warning(path: PathBuf) -> String {
    format!("made this machine's private key, {}; keep a copy of it", path.display())
}

/// Sets a secret. `value` is called only once the name and the settings are known to be good.
pub fn set(folder: &Folder, name: &str, value: impl FnOnce() -> Result<String>) -> Result<Edited> {
    if name.is_empty() || !name.chars().all(is_name_character) {
        let why = "a secret's name has only letters, digits, `_` and `-`; its value comes from standard input or a prompt";
        return Err(Error::Invalid(why.to_owned()));
    }
    file_settings(folder)?;
    let value = value()?;
    if value.is_empty() || value.contains('\0') {
        return Err(Error::Invalid(
            "a secret cannot be empty, or contain a NUL character".to_owned(),
        ));
    }
    let mut edited = edit(folder, |values| {
        values.insert(name.to_owned(), value);
        Ok(())
    })?;
    if dotenv::read(folder).is_ok_and(|plain| plain.get(name).is_some_and(|it| !it.is_empty())) {
        edited.warnings.push(format!("{} also sets {name}, and wins", folder.dotenv_name()));
    }
    Ok(edited)
}

pub fn remove(folder: &Folder, name: &str) -> Result<Edited> {
    edit(folder, |values| {
        values.remove(name).map(drop).ok_or_else(|| {
            let names: Vec<_> = values.keys().map(String::as_str).collect();
            Error::Missing(format!(
                "the file has no secret {name}{}",
                text::suggestion(name, &names)
            ))
        })
    })
}

/// Encrypts the file for the manifest's current recipients.
pub fn rekey(folder: &Folder) -> Result<Edited> {
    edit(folder, |_| Ok(()))
}

fn file_settings(folder: &Folder) -> Result<(String, Vec<String>)> {
    let settings = Settings::load(folder)?;
    settings.iter().try_for_each(|it| it.check_own(folder)).map_err(Error::Invalid)?;
    match settings {
        Some(Settings::File { file, recipients }) => Ok((file, recipients)),
        Some(Settings::Command { .. }) => Err(Error::Invalid(
            "the secrets come from a command, so change them where that command reads them"
                .to_owned(),
        )),
        None => Err(Error::Invalid(format!(
            "there is no encrypted file; add [secrets] with file = \"secrets.age\" to {MANIFEST}"
        ))),
    }
}

fn edit(folder: &Folder, change: impl FnOnce(&mut Variables) -> Result<()>) -> Result<Edited> {
    let (file, mut recipients) = file_settings(folder)?;
    let failed =
        |error| Error::Failed(format!("cannot write {file}: {}", text::root_cause(&error)));
    // The file itself is replaced, so concurrent edits lock its project's folder.
    let _turn = File::open(folder.root()).and_then(|it| it.lock().map(|()| it)).map_err(failed)?;
    let old = encrypted::read(folder, &file).map_err(Error::Invalid)?;
    let values = old.as_ref().map(|text| encrypted::decrypt(folder, &file, text)).transpose();
    let mut values = values.map_err(Error::Failed)?.unwrap_or_default();
    change(&mut values)?;
    let (own, made) = encrypted::own_recipients(folder).map_err(Error::Failed)?;
    if recipients.is_empty() {
        if let Some(count @ 2..) =
            old.as_deref().map(encrypted::recipient_count).filter(|&it| it > own.len())
        {
            return Err(Error::Invalid(format!(
                "{file} is encrypted for {count} keys; list them in `recipients`, or the others could no longer read it"
            )));
        }
        recipients = own;
    } else if !own.iter().any(|key| recipients.contains(key)) {
        return Err(Error::Invalid(format!(
            "this machine could not read the result; add its key to `recipients`: {}",
            text::listed(own)
        )));
    }
    let text = encrypted::encrypt(&values, &recipients).map_err(Error::Invalid)?;
    let path = folder.root().join(&file);
    files::write_durably(&path.canonicalize().unwrap_or(path), text.as_bytes(), None)
        .map_err(failed)?;
    Ok(Edited {
        file,
        recipients: recipients.len(),
        warnings: made.map(new_key_warning).into_iter().collect(),
    })
}
