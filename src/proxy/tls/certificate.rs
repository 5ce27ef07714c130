//! One certificate with its key, loaded from PEM files.

use std::{fs, io, os::unix::fs::MetadataExt, path::PathBuf, sync::Arc};

use rustls::{
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};
use serde::{Deserialize, Serialize};

use crate::{
    model::text::root_cause,
    os::{Folder, text_file, tls::Details},
};

const LARGEST_FILE: u64 = 1 << 20;

/// The text of a certificate chain and of its key.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pem {
    chain: String,
    key: String,
}

pub struct Certificate {
    pub key: Arc<CertifiedKey>,
    pub details: Details,
    pub pem: Pem,
}

/// The paths of a chain and of its key, as the route gives them. They may be one file.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Files {
    pub chain: PathBuf,
    pub key: PathBuf,
}

/// Changes whenever either file is written or replaced.
pub type Stamp = [Option<(u64, u64, i64, i64)>; 2];

impl Files {
    pub fn stamp(&self, folder: &Folder) -> Stamp {
        [&self.chain, &self.key].map(|path| {
            let meta = fs::metadata(folder.root().join(path)).ok()?;
            Some((meta.ino(), meta.len(), meta.ctime(), meta.ctime_nsec()))
        })
    }

    pub fn load(&self, folder: &Folder) -> Result<Certificate, String> {
        let [chain, key] = [&self.chain, &self.key].map(|path| {
            text_file::read(&folder.root().join(path), LARGEST_FILE).map_err(|error| {
                match error.kind() {
                    io::ErrorKind::InvalidData => {
                        format!("{} is not a PEM file; convert it with openssl", path.display())
                    }
                    _ => format!("cannot read {}: {}", path.display(), root_cause(&error)),
                }
            })
        });
        Pem { chain: chain?, key: key? }.parse(self)
    }
}

impl Pem {
    /// `files` names the two texts in an error.
    pub fn parse(self, files: &Files) -> Result<Certificate, String> {
        let (chain_file, key_file) = (files.chain.display(), files.key.display());
        let chain =
            CertificateDer::pem_slice_iter(self.chain.as_bytes()).collect::<Result<Vec<_>, _>>();
        let chain = chain.map_err(|_| format!("{chain_file} is cut short or is not valid PEM"))?;
        let details = chain.first().and_then(|first| Details::of(first));
        let details =
            details.ok_or_else(|| format!("{chain_file} has no certificate in PEM form"))?;
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes()).map_err(|_| {
            if self.key.contains("ENCRYPTED") {
                format!("{key_file} needs a passphrase; remove it with `openssl pkey`")
            } else {
                format!("{key_file} has no private key in PEM form")
            }
        })?;
        let provider = aws_lc_rs::default_provider();
        let key = provider.key_provider.load_private_key(key).map_err(|_| {
            format!(
                "{key_file} is not an RSA key of at least 2048 bits, an ECDSA key or an Ed25519 key"
            )
        })?;
        let fits = |at: usize| CertifiedKey::new(chain[at..].to_vec(), key.clone()).keys_match();
        match fits(0) {
            Ok(()) => {
                Ok(Certificate { key: CertifiedKey::new(chain, key).into(), details, pem: self })
            }
            Err(rustls::Error::InconsistentKeys(_))
                if (1..chain.len()).any(|at| fits(at).is_ok()) =>
            {
                Err(format!(
                    "{chain_file} is in the wrong order; put the certificate of {key_file} first"
                ))
            }
            Err(rustls::Error::InconsistentKeys(_)) => {
                Err(format!("{key_file} is not the key of the first certificate in {chain_file}"))
            }
            Err(_) => Err(format!(
                "{chain_file} has to be an X.509 version 3 certificate, with its names in subjectAltName"
            )),
        }
    }
}
