//! A stack's location in etcd, and the credentials for it:
//! `etcd://USER@HOST:PORT,HOST:PORT/PREFIX?OPTIONS`.

use std::{fmt, path::PathBuf, time::Duration};

use percent_encoding::percent_decode_str;
use tonic::transport::Uri;

use crate::model::{Span, text::suggestion};

const OPTIONS: [&str; 5] = ["cacert", "cert", "key", "lease", "compact"];
const LEASE: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq)]
pub struct Access {
    /// The endpoints, each as `host:port`.
    pub endpoints: Vec<String>,
    pub secure: bool,
    /// The key prefix, with a slash at both ends. Empty until it is known.
    pub prefix: String,
    /// Whether the prefix came from neither the URL nor a stack name, so that an unrelated manifest
    /// may share it.
    pub is_unnamed: bool,
    pub user: Option<String>,
    pub password: Option<String>,
    pub cacert: Option<PathBuf>,
    pub cert: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// How long a process may be disconnected before it loses its claims.
    pub lease: Duration,
    /// Whether to compact etcd. That drops the old values of every key in the cluster, not only
    /// trueup's.
    pub compact: bool,
    /// The options as they were written.
    options: String,
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

fn endpoint(text: &str) -> Result<String, String> {
    let uri = format!("http://{}", text.trim()).parse::<Uri>().ok();
    let host = uri.as_ref().and_then(Uri::host).filter(|host| !host.is_empty());
    match (host, uri.as_ref().and_then(Uri::port_u16)) {
        (Some(host), Some(port)) => Ok(format!("{host}:{port}")),
        (Some(host), None) if host == text.trim() => Ok(format!("{host}:2379")),
        _ => {
            Err("each endpoint must be HOST:PORT, as in etcd://10.0.0.1:2379,10.0.0.2:2379".into())
        }
    }
}

impl Access {
    /// Parses a store URL. Errors never include the URL, which may contain a password.
    pub fn parse(url: &str) -> Result<Self, String> {
        let (secure, rest) = match url.split_once("://") {
            Some(("etcd", rest)) => (false, rest),
            Some(("etcds", rest)) => (true, rest),
            _ => return Err("must be etcd://HOST:PORT, etcds://HOST:PORT or `embedded`".into()),
        };
        if rest.contains("://") {
            return Err(
                "must have only one scheme, as in etcd://10.0.0.1:2379,10.0.0.2:2379".into()
            );
        }
        let (rest, options) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
        let (login, hosts) = authority.rsplit_once('@').unwrap_or(("", authority));
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let filled = |text: &str| Some(decoded(text)).filter(|text| !text.is_empty());
        let mut access = Self {
            endpoints: hosts.split(',').map(endpoint).collect::<Result<_, _>>()?,
            secure,
            prefix: filled(path.trim_matches('/')).map(|it| format!("/{it}/")).unwrap_or_default(),
            is_unnamed: false,
            user: filled(user),
            password: filled(password),
            cacert: None,
            cert: None,
            key: None,
            lease: LEASE,
            compact: false,
            options: options.to_owned(),
        };
        for option in options.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            access.set(name, &decoded(value))?;
        }
        Ok(access)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "cacert" | "cert" | "key" if !self.secure => {
                return Err(format!("`{name}` is a TLS option, and requires etcds://"));
            }
            "cacert" => self.cacert = Some(value.into()),
            "cert" => self.cert = Some(value.into()),
            "key" => self.key = Some(value.into()),
            "lease" => {
                let lease = value.parse::<Span>().ok().map(|span| span.0);
                self.lease = (lease.filter(|lease| (2..=600).contains(&lease.as_secs())))
                    .ok_or("`lease` must be a duration from 2s to 10m")?;
            }
            "compact" => {
                self.compact = value.parse().map_err(|_| "`compact` must be true or false")?;
            }
            _ => return Err(format!("has no option `{name}`{}", suggestion(name, &OPTIONS))),
        }
        Ok(())
    }

    /// Returns the full URL without the password.
    pub fn url(&self) -> String {
        let encoded = |text: &str| {
            text.replace('%', "%25").replace('?', "%3F").replace('@', "%40").replace(':', "%3A")
        };
        let scheme = if self.secure { "etcds" } else { "etcd" };
        let user = self.user.as_ref().map(|user| encoded(user).replace('/', "%2F") + "@");
        let (hosts, path) = (self.endpoints.join(","), encoded(self.prefix.trim_end_matches('/')));
        let url = format!("{scheme}://{}{hosts}{path}?{}", user.unwrap_or_default(), self.options);
        url.trim_end_matches('?').to_owned()
    }
}

impl fmt::Display for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.url().split('?').next().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_comes_back_without_its_password() {
        let access =
            Access::parse("etcds://ana:s%40t@a,[::1]:7/x/y/?cacert=ca.pem&lease=5s").unwrap();
        assert_eq!(access.endpoints, ["a:2379", "[::1]:7"]);
        assert_eq!((&*access.prefix, access.password.as_deref()), ("/x/y/", Some("s@t")));
        assert_eq!(access.url(), "etcds://ana@a:2379,[::1]:7/x/y?cacert=ca.pem&lease=5s");
        assert!(Access::parse(&access.url()).unwrap() == Access { password: None, ..access });
    }

    #[test]
    fn a_mistake_is_named() {
        for (url, word) in [
            ("http://a:1", "etcd://"),
            ("etcd://", "HOST:PORT"),
            ("etcd://a:port", "HOST:PORT"),
            ("etcd://a:99999", "HOST:PORT"),
            ("etcd://a:1,etcd://b:1", "one scheme"),
            ("etcd://a?cert=x", "etcds://"),
            ("etcd://a?lease=1ms", "2s"),
            ("etcd://a?compat=false", "`compact`"),
        ] {
            let error = Access::parse(url).err().unwrap();
            assert!(error.contains(word), "{url}: {error}");
        }
    }
}
