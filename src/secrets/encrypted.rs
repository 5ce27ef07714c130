//! The age-encrypted secrets file, and this machine's age key. The plain text is a `.env` file, so
//! the `age` tool can read and write it too.

#![expect(
    deprecated,
    reason = "X25519 keys are short, and every release of the `age` tool has them"
)]

use std::{
    fmt::Write as _,
    fs,
    io::{BufRead, BufReader, Read, Write},
    path::PathBuf,
};

use age::{
    DecryptError, Decryptor, Encryptor, Identity, Recipient,
    armor::{ArmoredReader, ArmoredWriter, Format},
    pq,
    secrecy::ExposeSecret,
    x25519,
};

use super::dotenv::{self, Variables};
use crate::{
    model::text::root_cause,
    os::{Folder, files, text_file, user},
};

/// The variable that holds a private key, as on a CI runner.
pub const KEY_VARIABLE: &str = "TRUEUP_AGE_KEY";
/// An apply stores the file, and etcd limits the size of a value.
pub const LARGEST: u64 = 512 << 10;
const PRIVATE_KEY_PREFIX: &str = "AGE-SECRET-KEY-";
const BINARY_PREFIX: &[u8] = b"age-encryption.org/";

pub fn recipient(key: &str) -> Result<Box<dyn Recipient>, String> {
    let classic = key.parse::<x25519::Recipient>().map(|it| Box::new(it) as Box<dyn Recipient>);
    let found = classic.ok().or_else(|| Some(Box::new(key.parse::<pq::Recipient>().ok()?)));
    found.ok_or_else(|| "must be a public age key, as `trueup secret key` prints it".to_owned())
}

fn key_file() -> Result<PathBuf, String> {
    let folder =
        user::config_folder().ok_or("HOME is not set, so there is no place for an age key")?;
    Ok(folder.join("age.key"))
}

/// A private key, and its public key.
type KeyPair = (Box<dyn Identity>, String);

fn key_pair(private: &str) -> Option<KeyPair> {
    if let Ok(key) = private.parse::<x25519::Identity>() {
        let public = key.to_public().to_string();
        return Some((Box::new(key), public));
    }
    let key = private.parse::<pq::Identity>().ok()?;
    let public = key.to_public().to_string();
    Some((Box::new(key), public))
}

/// Returns this machine's keys: those in the variable, or else those in the key file.
fn own_keys(folder: &Folder) -> Result<Vec<KeyPair>, String> {
    let (origin, text) = match dotenv::setting(&dotenv::read(folder)?, KEY_VARIABLE) {
        Some(text) => (KEY_VARIABLE.to_owned(), text),
        None => match key_file().map(|path| (text_file::read(&path, LARGEST), path)) {
            Ok((Ok(text), path)) => (path.display().to_string(), text),
            Ok((Err(error), path)) if !files::is_missing(&error) => {
                return Err(format!("cannot read {}: {}", path.display(), root_cause(&error)));
            }
            _ => return Ok(Vec::new()),
        },
    };
    let words = text.split_whitespace().filter(|it| it.starts_with(PRIVATE_KEY_PREFIX));
    let keys = words.map(key_pair).collect::<Option<Vec<_>>>().filter(|it| !it.is_empty());
    keys.ok_or_else(|| format!("{origin} does not hold a private age key ({PRIVATE_KEY_PREFIX}…)"))
}

/// Returns this machine's public keys, after making a key if it has none. The path is that of a new
/// key.
pub fn own_recipients(folder: &Folder) -> Result<(Vec<String>, Option<PathBuf>), String> {
    let mut made = None;
    if own_keys(folder)?.is_empty() {
        let (path, key) = (key_file()?, x25519::Identity::generate());
        let text =
            format!("# public key: {}\n{}\n", key.to_public(), key.to_string().expose_secret());
        let created = path
            .parent()
            .map_or(Ok(()), files::make_folders)
            .and_then(|()| files::create_private(&path, &text, false));
        created
            .map_err(|error| format!("cannot write {}: {}", path.display(), root_cause(&error)))?;
        made = Some(path);
    }
    Ok((own_keys(folder)?.into_iter().map(|(_, public)| public).collect(), made))
}

/// Returns the file in its text form, or `None` if it does not exist yet.
pub fn read(folder: &Folder, name: &str) -> Result<Option<String>, String> {
    let path = folder.root().join(name);
    let read = || {
        let bytes = text_file::read_bytes(&path, LARGEST)?;
        if !bytes.starts_with(BINARY_PREFIX) {
            return Ok(format!("{}\n", text_file::read_stream(&*bytes, LARGEST)?.trim()));
        }
        let mut writer = ArmoredWriter::wrap_output(Vec::new(), Format::AsciiArmor)?;
        writer.write_all(&bytes)?;
        Ok(String::from_utf8_lossy(&writer.finish()?).into_owned())
    };
    let text = match read() {
        Ok(text) => text,
        Err(error) if files::is_missing(&error) && fs::symlink_metadata(&path).is_err() => {
            return Ok(None);
        }
        Err(error) => return Err(format!("cannot read {name}: {}", root_cause(&error))),
    };
    // The result is stored, so plain text must not pass.
    open(name, &text).map(drop).map(|()| Some(text))
}

fn open<'a>(
    name: &str,
    text: &'a str,
) -> Result<Decryptor<ArmoredReader<BufReader<&'a [u8]>>>, String> {
    if text.lines().any(|line| line.starts_with("<<<<<<<")) {
        return Err(format!(
            "{name} has a merge conflict; keep one side, and set the other side's secrets again"
        ));
    }
    Decryptor::new_buffered(ArmoredReader::new(text.as_bytes()))
        .map_err(|_| format!("{name} is not a file that age has encrypted, or it is damaged"))
}

pub fn decrypt(folder: &Folder, name: &str, text: &str) -> Result<Variables, String> {
    let keys = own_keys(folder)?;
    let opened = open(name, text)?.decrypt(keys.iter().map(|(key, _)| &**key));
    let damaged = |why: String| format!("{name} is damaged: {why}");
    let mut plain = Vec::new();
    match opened {
        Ok(mut reader) => {
            reader.read_to_end(&mut plain).map_err(|it| damaged(root_cause(&it)))?;
        }
        Err(DecryptError::NoMatchingKeys) => {
            let own = keys.first().map_or(
                "the key that `trueup secret key` prints here".to_owned(),
                |(_, public)| public.clone(),
            );
            return Err(format!(
                "this machine has no key for {name}; add {own} to `recipients`, and run `trueup secret rekey` where the file can be read"
            ));
        }
        Err(error) => return Err(damaged(error.to_string())),
    }
    let plain = text_file::read_stream(&*plain, LARGEST)
        .map_err(|it| format!("{name}: {}", root_cause(&it)))?;
    dotenv::parse(&plain).map_err(|mistake| format!("{name}:{mistake}"))
}

/// Returns for how many keys a file is encrypted.
pub fn recipient_count(text: &str) -> usize {
    let header = ArmoredReader::new(text.as_bytes()).lines().map_while(Result::ok);
    let header = header.take_while(|line| !line.starts_with("---"));
    // Some writers add a made-up recipient, to keep readers tolerant.
    header.filter(|line| line.starts_with("-> ") && !line.contains("-grease")).count()
}

pub fn encrypt(values: &Variables, recipients: &[String]) -> Result<String, String> {
    let mut plain = String::new();
    for (name, value) in values {
        let _ = writeln!(plain, "{name}={}", dotenv::written(value));
    }
    let keys = recipients.iter().map(|key| recipient(key)).collect::<Result<Vec<_>, _>>()?;
    let encryptor = Encryptor::with_recipients(keys.iter().map(|key| &**key));
    let encryptor = encryptor.map_err(|error| error.to_string())?;
    let write = || {
        let mut writer =
            encryptor.wrap_output(ArmoredWriter::wrap_output(Vec::new(), Format::AsciiArmor)?)?;
        writer.write_all(plain.as_bytes())?;
        writer.finish()?.finish()
    };
    let text = write().map_err(|error| root_cause(&error))?;
    if text.len() as u64 > LARGEST {
        return Err(format!(
            "the secrets would take more than {} KiB, which is the limit",
            LARGEST >> 10
        ));
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}
