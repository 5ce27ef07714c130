//! Reads certificates, and explains TLS certificate errors to an operator.

use std::{error::Error, io, iter, net::IpAddr, path::Path, sync::Arc};

use rustls::{
    AlertDescription as Alert, CertificateError as Flaw, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, UnixTime, pem::PemObject},
    server::WebPkiClientVerifier,
};

use x509_parser::prelude::{FromDer, GeneralName, X509Certificate};

use crate::model::{
    Timestamp,
    text::{brief, root_cause, shorten},
};

/// What a certificate says about itself.
pub struct Details {
    /// Its host names, wildcards and IP addresses.
    pub names: Vec<String>,
    pub issuer: String,
    pub starts: Timestamp,
    pub expires: Timestamp,
}

impl Details {
    pub fn of(certificate: &[u8]) -> Option<Self> {
        let (_, certificate) = X509Certificate::from_der(certificate).ok()?;
        let name = |name: &GeneralName| match *name {
            GeneralName::DNSName(name) => Some(name.to_ascii_lowercase()),
            GeneralName::IPAddress(bytes) => {
                let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
                Some(v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?.to_string())
            }
            _ => None,
        };
        let names = certificate.subject_alternative_name().ok()?;
        let (issuer, validity) = (certificate.issuer(), certificate.validity());
        let issuer = issuer.iter_organization().chain(issuer.iter_common_name()).next();
        let [starts, expires] = [validity.not_before, validity.not_after]
            .map(|time| Timestamp(u64::try_from(time.timestamp()).unwrap_or(0) * 1000));
        Some(Self {
            names: names.iter().flat_map(|it| &it.value.general_names).filter_map(name).collect(),
            issuer: shorten(issuer.and_then(|it| it.as_str().ok()).unwrap_or("unknown"), 60),
            starts,
            expires,
        })
    }

    /// Returns whether it is for this host or wildcard. Clients differ on one that lists no names.
    pub fn covers(&self, host: &str) -> bool {
        let parent = host.split_once('.').map(|(_, parent)| parent);
        let is_for =
            |name: &String| name == host || (parent.is_some() && name.strip_prefix("*.") == parent);
        self.names.is_empty() || self.names.iter().any(is_for)
    }

    pub fn has_ip_address(&self) -> bool {
        self.names.iter().any(|name| name.parse::<IpAddr>().is_ok())
    }
}

/// Finds the rustls error in a chain of causes. An `io::Error` needs special handling, because its
/// `source` skips the error that it wraps.
fn within<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a rustls::Error> {
    let inner = |cause: &&'a (dyn Error + 'static)| match cause.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|it| it as &dyn Error),
        None => (*cause).source(),
    };
    iter::successors(Some(error), inner).find_map(<dyn Error>::downcast_ref)
}

fn out_of_date(flaw: &Flaw) -> Option<String> {
    let between = |a: &UnixTime, b: &UnixTime| {
        brief(std::time::Duration::from_secs(a.as_secs().abs_diff(b.as_secs())))
    };
    match flaw {
        Flaw::Expired => Some("has expired".to_owned()),
        Flaw::ExpiredContext { time, not_after } => {
            Some(format!("expired {} ago", between(time, not_after)))
        }
        Flaw::NotValidYetContext { time, not_before } => {
            Some(format!("is not valid for another {}; check the clock", between(time, not_before)))
        }
        _ => None,
    }
}

/// Explains why the server's certificate was rejected, if that is what the error is about.
pub fn server_fault(error: &(dyn Error + 'static)) -> Option<String> {
    let rustls::Error::InvalidCertificate(flaw) = within(error)? else { return None };
    let what = out_of_date(flaw).unwrap_or_else(|| match flaw {
        Flaw::UnknownIssuer | Flaw::BadSignature => {
            "is not signed by an authority that is trusted here".to_owned()
        }
        Flaw::NotValidForNameContext { expected, presented } => {
            format!("is not for {}, but for [{}]", expected.to_str(), presented.join(", "))
        }
        other => format!("cannot be used: {other}"),
    });
    Some(format!("the server's certificate {what}"))
}

/// Explains why the client's certificate was rejected, if that is what the error is about.
pub fn client_fault(error: &(dyn Error + 'static)) -> Option<String> {
    let message = root_cause(error);
    let is = |alert: Alert| message.contains(&format!("fatal alert: {alert:?}"));
    let what = if is(Alert::CertificateRequired) {
        "asks for a client certificate that its authority has signed"
    } else if is(Alert::CertificateExpired) {
        "says that the client certificate has expired"
    } else if [Alert::BadCertificate, Alert::UnknownCA, Alert::DecryptError].into_iter().any(is) {
        "refuses the client certificate, which is missing, expired or not signed by its authority"
    } else {
        return None;
    };
    Some(format!("the server {what}"))
}

/// Like [`root_cause`], for the error of a connection that may use TLS.
pub fn cause(error: &(dyn Error + 'static)) -> String {
    server_fault(error).or_else(|| client_fault(error)).unwrap_or_else(|| root_cause(error))
}

/// Returns a message if the client certificate in this file is expired or not valid yet, which few
/// servers report.
pub fn outdated(path: &Path) -> Option<String> {
    let certificate = CertificateDer::from_pem_file(path).ok()?;
    // The dates are checked before the issuer, so any root will do.
    let mut roots = RootCertStore::empty();
    roots.add(certificate.clone()).ok()?;
    let provider = Arc::new(aws_lc_rs::default_provider());
    let verifier =
        WebPkiClientVerifier::builder_with_provider(roots.into(), provider).build().ok()?;
    let verdict = verifier.verify_client_cert(&certificate, &[], UnixTime::now());
    let Err(rustls::Error::InvalidCertificate(flaw)) = verdict else { return None };
    Some(format!("the client certificate {} {}", path.display(), out_of_date(&flaw)?))
}
