//! The keys for a stack's fingerprints and encrypted values. They never appear in the store or in
//! an export.
//!
//! A stack has one key, unless folders that lacked it have generated others. New values use the
//! current key; the others only match old fingerprints and decrypt.

use std::{
    collections::BTreeSet,
    fs,
    io::{self, Write},
};

use aws_lc_rs::{
    aead::{AES_256_GCM_SIV, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey},
    agreement::{self, PrivateKey, UnparsedPublicKey, X25519},
};
use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD as BASE64};
use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};

use super::dotenv;
use crate::{
    model::{Hash, secret_ref::FINGERPRINT_LENGTH},
    os::{Folder, files, log_file},
};

/// The environment variable that provides keys in addition to those in the state folder, in the
/// format that `state key` prints.
pub const VARIABLE: &str = "TRUEUP_KEY";
/// The closing part of error messages about a missing key.
pub const KEY_MISSING: &str = "this folder lacks the stack's key; set TRUEUP_KEY to what `trueup state key` prints in a folder that has it";
/// The length of a key in hexadecimal digits.
const LENGTH: usize = 64;

#[derive(Clone, Default)]
pub struct Keys {
    /// All known keys, oldest first.
    all: Vec<String>,
    current: Current,
}

#[derive(Clone, Default, PartialEq)]
enum Current {
    /// The store does not name a key.
    #[default]
    Unset,
    /// The store names a key that this folder does not have.
    Missing,
    Held(String),
}

pub fn fresh() -> io::Result<String> {
    let mut random = [0; 32];
    getrandom::fill(&mut random).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(Hash::of_bytes(&random).to_string())
}

/// Returns the id by which the store refers to a key.
pub fn id_of(key: &str) -> String {
    format!("{:.16}", Hash::of_bytes(format!("id of {key}").as_bytes()))
}

/// Returns the key in `TRUEUP_KEY` that a new stack should use.
pub fn given(folder: &Folder) -> Option<String> {
    listed_in(&variable(folder)).next_back()
}

fn variable(folder: &Folder) -> String {
    dotenv::setting(&dotenv::read(folder).unwrap_or_default(), VARIABLE).unwrap_or_default()
}

fn listed_in(text: &str) -> impl DoubleEndedIterator<Item = String> {
    text.split(|c: char| !c.is_ascii_hexdigit()).filter(|it| it.len() == LENGTH).map(str::to_owned)
}

impl Keys {
    /// Reads the keys in the state folder and in `TRUEUP_KEY`.
    pub fn read(folder: &Folder) -> Self {
        let saved = fs::read_to_string(folder.key()).unwrap_or_default();
        Self::default().with(listed_in(&saved).chain(listed_in(&variable(folder))))
    }

    #[must_use]
    pub fn with(mut self, more: impl IntoIterator<Item = String>) -> Self {
        for key in more {
            if !self.all.contains(&key) {
                self.all.push(key);
            }
        }
        self
    }

    /// Makes the key with this id the current one.
    #[must_use]
    pub fn using(mut self, id: Option<&str>) -> Self {
        let held = |id| self.all.iter().find(|key| id_of(key) == id).cloned();
        self.current =
            id.map_or(Current::Unset, |id| held(id).map_or(Current::Missing, Current::Held));
        self
    }

    pub fn all(&self) -> &[String] {
        &self.all
    }

    pub fn ids(&self) -> BTreeSet<String> {
        self.all.iter().map(|key| id_of(key)).collect()
    }

    pub fn is_missing(&self) -> bool {
        self.current == Current::Missing
    }

    pub fn current(&self) -> Option<&str> {
        if let Current::Held(key) = &self.current { Some(key) } else { None }
    }

    /// Saves the keys to the state folder. It appends, so that keys saved concurrently by another
    /// process are not lost.
    pub fn save(&self, folder: &Folder) -> io::Result<()> {
        let saved = fs::read_to_string(folder.key()).unwrap_or_default();
        let new: Vec<_> = self.all.iter().filter(|key| !saved.contains(*key)).cloned().collect();
        if new.is_empty() {
            return Ok(());
        }
        let gap = if saved.is_empty() || saved.ends_with('\n') { "" } else { "\n" };
        let mut file = log_file::open(&folder.key())?;
        file.write_all(format!("{gap}{}\n", new.join("\n")).as_bytes())?;
        file.sync_all()?;
        files::sync_folder(&folder.state())
    }

    /// Returns a value's fingerprint under each key, starting with the current one.
    pub fn fingerprints<'a>(
        &'a self,
        name: &'a str,
        value: &'a str,
    ) -> impl Iterator<Item = String> {
        let others =
            self.all.iter().rev().map(String::as_str).filter(|&it| Some(it) != self.current());
        self.current().into_iter().chain(others).map(move |key| {
            let signed = Hmac::<Sha256>::new_from_slice(key.as_bytes()).map(|mac| {
                mac.chain_update(name).chain_update("=").chain_update(value).finalize().into_bytes()
            });
            Hash::of_bytes(&signed.unwrap_or_default()).as_str()[..FINGERPRINT_LENGTH].to_owned()
        })
    }

    pub fn encrypt(&self, text: &str) -> Option<String> {
        encrypt(self.current()?.as_bytes(), text)
    }

    pub fn decrypt(&self, encrypted: &str) -> Option<String> {
        self.all.iter().find_map(|key| decrypt(key.as_bytes(), encrypted))
    }

    /// Returns all keys, encrypted so that only the [`Recipient`] with this public key can read
    /// them.
    pub fn encrypt_for(&self, public: &str) -> Option<String> {
        let sender = Recipient::new()?;
        let keys = encrypt(&sender.shared_with(public)?, &self.all.join(","))?;
        Some(format!("{}.{keys}", sender.public))
    }
}

/// A temporary key pair with which a process requests the keys from another folder.
pub struct Recipient {
    private: PrivateKey,
    pub public: String,
}

impl Recipient {
    pub fn new() -> Option<Self> {
        let private = PrivateKey::generate(&X25519).ok()?;
        Some(Self { public: BASE64.encode(private.compute_public_key().ok()?), private })
    }

    fn shared_with(&self, public: &str) -> Option<Vec<u8>> {
        let theirs = UnparsedPublicKey::new(&X25519, BASE64.decode(public).ok()?);
        agreement::agree(&self.private, theirs, (), |secret| Ok(secret.to_vec())).ok()
    }

    pub fn open(&self, parcel: &str) -> Option<Vec<String>> {
        let (sender, keys) = parcel.split_once('.')?;
        Some(listed_in(&decrypt(&self.shared_with(sender)?, keys)?).collect())
    }
}

/// AES-GCM-SIV tolerates a repeated nonce. Equal plaintexts then give equal ciphertexts, which lets
/// the planner compare them, and nothing else is revealed.
fn cipher(key: &[u8]) -> Option<(LessSafeKey, Nonce)> {
    let derived = Sha256::new().chain_update("encryption with ").chain_update(key).finalize();
    let cipher = LessSafeKey::new(UnboundKey::new(&AES_256_GCM_SIV, &derived).ok()?);
    Some((cipher, Nonce::assume_unique_for_key([0; NONCE_LEN])))
}

pub(super) fn encrypt(key: &[u8], text: &str) -> Option<String> {
    let ((cipher, nonce), mut bytes) = (cipher(key)?, text.as_bytes().to_vec());
    cipher.seal_in_place_append_tag(nonce, Aad::empty(), &mut bytes).ok()?;
    Some(BASE64.encode(bytes))
}

pub(super) fn decrypt(key: &[u8], encrypted: &str) -> Option<String> {
    let ((cipher, nonce), mut bytes) = (cipher(key)?, BASE64.decode(encrypted).ok()?);
    String::from_utf8(cipher.open_in_place(nonce, Aad::empty(), &mut bytes).ok()?.to_vec()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one() -> Keys {
        let key = fresh().unwrap();
        Keys::default().with([key.clone()]).using(Some(&id_of(&key)))
    }

    #[test]
    fn only_the_key_decrypts_and_only_the_recipient_gets_it() {
        let (ours, theirs) = (one(), one());
        let encrypted = ours.encrypt("pässword").unwrap();
        assert_eq!(
            (ours.decrypt(&encrypted).unwrap(), theirs.decrypt(&encrypted)),
            ("pässword".into(), None)
        );

        let [recipient, stranger] = [(); 2].map(|()| Recipient::new().unwrap());
        let parcel = ours.encrypt_for(&recipient.public).unwrap();
        assert!(!parcel.contains(&ours.all()[0]) && stranger.open(&parcel).is_none());
        assert_eq!(
            theirs.with(recipient.open(&parcel).unwrap()).decrypt(&encrypted).unwrap(),
            "pässword"
        );
    }
}
