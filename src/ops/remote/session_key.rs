//! Encrypts what a remote command and its operator send each other through the store.

#![expect(deprecated, reason = "X25519 keys are short, and one is sent with each command")]

use age::x25519;

/// A temporary key, with which one side of a remote command receives the other's messages.
pub struct SessionKey(x25519::Identity);

impl SessionKey {
    pub fn generate() -> Self {
        Self(x25519::Identity::generate())
    }

    pub fn public(&self) -> String {
        self.0.to_public().to_string()
    }

    pub fn encrypt_for(public: &str, message: &[u8]) -> Result<String, String> {
        let key: x25519::Recipient =
            public.parse().map_err(|_| "the other side's key is not valid")?;
        age::encrypt_and_armor(&key, message).map_err(|error| error.to_string())
    }

    pub fn decrypt(&self, message: &str) -> Result<Vec<u8>, String> {
        age::decrypt(&self.0, message.as_bytes()).map_err(|error| error.to_string())
    }
}
