//! What both kinds of issuer produce.

use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};

/// A certificate chain and its private key, as PEM.
pub struct Signed {
    pub chain: String,
    pub key: String,
}

/// Returns a P-256 key. Every ACME server and TLS client accepts it, and its handshakes are quick.
pub fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}
