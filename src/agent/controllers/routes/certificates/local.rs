//! The stack's own certificate authority, for development.

use std::time::{Duration, UNIX_EPOCH};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};

use super::signed::{Signed, new_key};
use crate::{model::Timestamp, os::clock};

const AUTHORITY_LASTS: Duration = Duration::from_hours(20 * 365 * 24);
const CERTIFICATE_LASTS: Duration = Duration::from_hours(90 * 24);
/// A certificate is valid from this long ago, for clients whose clocks are behind.
const BACKDATED: Duration = Duration::from_hours(1);

fn parameters(
    names: &[&str],
    subject: &str,
    now: Timestamp,
    lasts: Duration,
) -> Result<CertificateParams, rcgen::Error> {
    let mut own =
        CertificateParams::new(names.iter().map(ToString::to_string).collect::<Vec<_>>())?;
    own.distinguished_name = DistinguishedName::new();
    own.distinguished_name.push(DnType::CommonName, subject);
    let now = UNIX_EPOCH + Duration::from_secs(now.0 / 1000);
    (own.not_before, own.not_after) = ((now - BACKDATED).into(), (now + lasts).into());
    Ok(own)
}

/// Returns a new authority's certificate.
pub fn authority(key: &KeyPair, now: Timestamp) -> Result<String, rcgen::Error> {
    // Browsers confuse two authorities of one name.
    let name = format!("trueup local authority {:.8}", clock::fresh_id().to_string());
    let mut own = parameters(&[], &name, now, AUTHORITY_LASTS)?;
    own.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    own.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    Ok(own.self_signed(key)?.pem())
}

/// Signs a certificate for `name` with the authority's certificate and key.
pub fn issue(name: &str, (authority, key): (&str, &str), now: Timestamp) -> Result<Signed, String> {
    let sign = || {
        let names: &[_] = if name == "localhost" { &[name, "127.0.0.1", "::1"] } else { &[name] };
        let mut own = parameters(names, &format!("{name:.64}"), now, CERTIFICATE_LASTS)?;
        (own.is_ca, own.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        own.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        own.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let (issuer, key) =
            (Issuer::from_ca_cert_pem(authority, KeyPair::from_pem(key)?)?, new_key()?);
        Ok(Signed { chain: own.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
    };
    sign().map_err(|error: rcgen::Error| error.to_string())
}
