//! Orders a certificate from an ACME server, with the HTTP-01 challenge.

use std::time::Duration;

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD as BASE64};
use instant_acme::{
    Account, AuthorizationStatus, ChallengeType, Error, Identifier, Key, NewOrder, Order,
    OrderStatus, Problem, RetryPolicy,
};
use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use rustls::pki_types::{PrivatePkcs8KeyDer, pem::PemObject};
use sha2::{Digest, Sha256};

use super::{
    signed::{Signed, new_key},
    wanted::AcmeSettings,
};
use crate::{
    engine::within,
    os::{self, Folder},
};

const CONNECT_WITHIN: Duration = Duration::from_secs(20);
const POLLING: RetryPolicy = RetryPolicy::new().backoff(1.5).timeout(Duration::from_mins(1));

/// Returns the RFC 7638 thumbprint of a P-256 key.
pub fn thumbprint(key: &KeyPair) -> String {
    let (x, y) = key.public_key_raw()[1..].split_at(32);
    let [x, y] = [x, y].map(|it| BASE64.encode(it));
    BASE64.encode(Sha256::digest(format!(r#"{{"crv":"P-256","kty":"EC","x":"{x}","y":"{y}"}}"#)))
}

pub async fn issue(
    folder: &Folder,
    name: &str,
    (directory, settings): (&str, &AcmeSettings),
    key: &str,
) -> Result<Signed, String> {
    let builder = match &settings.ca {
        Some(path) => Account::builder_with_root(folder.root().join(path))
            .map_err(|error| format!("cannot read acme.ca, {path}: {error}"))?,
        None => Account::builder().map_err(|error| explain(&error, directory))?,
    };
    let key =
        PrivatePkcs8KeyDer::from_pem_slice(key.as_bytes()).map_err(|error| error.to_string())?;
    // For a key that it knows, the server returns the existing account.
    let account = async {
        let key = (Key::from_pkcs8_der(key.clone_key())?, key.into());
        let (account, _) = builder.create_from_key(key, directory.to_owned()).await?;
        if let Some(email) = &settings.email {
            account.update_contacts(&[&format!("mailto:{email}")]).await?;
        }
        Ok::<_, Error>(account)
    };
    let account =
        within(CONNECT_WITHIN, account).await.map_err(|why| format!("{directory}: {why}"))?;
    async { order(&account?, name).await }.await.map_err(|error| explain(&error, directory))
}

async fn order(account: &Account, name: &str) -> Result<Signed, Error> {
    let identifier = name.parse().map_or_else(|_| Identifier::Dns(name.to_owned()), Identifier::Ip);
    let mut order = account.new_order(&NewOrder::new(&[identifier])).await?;
    let mut authorizations = order.authorizations();
    while let Some(mut authorization) = authorizations.next().await.transpose()? {
        if authorization.status == AuthorizationStatus::Pending {
            let challenge = authorization.challenge(ChallengeType::Http01);
            challenge.ok_or(Error::Unsupported("the HTTP-01 challenge"))?.set_ready().await?;
        }
    }
    match order.poll_ready(&POLLING).await {
        Ok(OrderStatus::Ready) => {}
        failed => {
            let general = failed.err().unwrap_or(Error::Unsupported("this order"));
            return Err(challenge_problem(&mut order).await.map_or(general, Error::Api));
        }
    }
    let (request, key) = signing_request(name).map_err(|error| Error::Other(error.into()))?;
    order.finalize_csr(&request).await?;
    Ok(Signed { chain: order.poll_certificate(&POLLING).await?, key })
}

/// Returns a request for a certificate, and the PEM of its new key.
fn signing_request(name: &str) -> Result<(Vec<u8>, String), rcgen::Error> {
    let (mut own, key) = (CertificateParams::new([name.to_owned()])?, new_key()?);
    own.distinguished_name = DistinguishedName::new();
    Ok((own.serialize_request(&key)?.der().to_vec(), key.serialize_pem()))
}

/// Returns why the challenge failed, which the order itself may not say.
async fn challenge_problem(order: &mut Order) -> Option<Problem> {
    let mut authorizations = order.authorizations();
    let mut authorization = authorizations.next().await?.ok()?;
    authorization.refresh().await.ok()?.challenges.iter().find_map(|it| it.error.clone())
}

fn explain(error: &Error, directory: &str) -> String {
    match error {
        Error::Api(Problem { detail: Some(detail), r#type, .. }) => {
            let kind = r#type.as_deref().and_then(|it| it.rsplit(':').next()).unwrap_or_default();
            let is_about_challenge = ["connection", "dns", "unauthorized"].contains(&kind);
            let advice = "; the name has to lead to the balancer's `listen` on port 80";
            format!("the authority says: {detail}{}", if is_about_challenge { advice } else { "" })
        }
        Error::Json(_) => format!("{directory} did not answer as an ACME server does"),
        Error::Other(cause) => match os::tls::server_fault(&**cause) {
            Some(fault) => {
                format!("{directory}: {fault}; a private server needs its authority in `acme.ca`")
            }
            None => format!("{directory}: {}", os::tls::cause(&**cause)),
        },
        _ => format!("{directory}: {}", os::tls::cause(error)),
    }
}
