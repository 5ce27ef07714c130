//! The replies that need no instance: redirects, the maintenance page and ACME's challenges.

use bytes::Bytes;
use http::StatusCode;

use super::{
    Proxy, files,
    own_reply::{Answer, redirect, text, with},
    pool::Pool,
    request::Request,
};
use crate::{
    drivers::balancer::{
        Rule,
        rule::{Maintenance, wildcard_for},
    },
    os::{self, text_file},
};

const CHALLENGES: &str = "/.well-known/acme-challenge/";
const LARGEST_PAGE: u64 = 4 << 20;
const PLAIN_PAGE: &str = "<!doctype html>\n<meta charset=\"utf-8\">\n<title>Down for maintenance</title>\n\
    <h1>Down for maintenance</h1>\n<p>Please try again in a few minutes.</p>\n";

/// Answers an HTTP-01 challenge. The answer needs only the account's thumbprint, so every balancer
/// can give it, whichever agent placed the order.
pub fn challenge(proxy: &Proxy, request: &Request) -> Option<Answer> {
    let token = request.path().strip_prefix(CHALLENGES)?;
    let is_token = !token.is_empty()
        && token.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_".contains(&it));
    let thumbprint = proxy.certificates.thumbprint_for(request.host).filter(|_| is_token)?;
    Some(with(StatusCode::OK, &[("Content-Type", "text/plain")], format!("{token}.{thumbprint}")))
}

/// Redirects a plain request for a route with `tls`. A host that has just been given `tls` goes on
/// without it until its certificate and the port for it are there.
pub fn to_https(proxy: &Proxy, request: &Request, (pool, rule): (&Pool, &Rule)) -> Option<Answer> {
    if rule.tls.is_none() || request.is_secure(rule) {
        return None;
    }
    let name = request.host.to_ascii_lowercase();
    let spellings = [Some(String::new()), wildcard_for(&name), Some(name)];
    let was_plain = pool.plain_hosts().into_iter().any(|host| spellings.contains(&Some(host)));
    if was_plain && !(proxy.tls_port.is_some() && proxy.certificates.can_serve(request.host)) {
        return None;
    }
    let Some(port) = proxy.tls_port.filter(|_| !request.host.is_empty()) else {
        return Some(text(StatusCode::FORBIDDEN, "this site is served only over HTTPS"));
    };
    let port = if port == 443 { String::new() } else { format!(":{port}") };
    let target = request.target_without(None);
    Some(redirect(
        request.method,
        &format!("https://{}{port}{}", request.host, target.trim_start_matches('*')),
    ))
}

/// Answers for a route that is in maintenance, redirects or serves files.
pub async fn of_route(proxy: &Proxy, request: &Request<'_>, rule: &Rule) -> Answer {
    let target = request.target_without(rule.prefix());
    match (&rule.maintenance, &rule.redirect, &rule.files) {
        (Some(maintenance), ..) => maintenance_page(proxy, maintenance).await,
        (_, Some(url), _)
            if url.contains(['?', '#']) || (target == "/" && rule.prefix().is_some()) =>
        {
            redirect(request.method, url)
        }
        (_, Some(url), _) => {
            redirect(request.method, &format!("{}{target}", url.trim_end_matches('/')))
        }
        (.., folder) => {
            files::serve(proxy, request, folder.as_deref().unwrap_or_default(), &target).await
        }
    }
}

pub fn read_page(proxy: &Proxy, path: &str) -> std::io::Result<Vec<u8>> {
    text_file::read_bytes(&proxy.folder().root().join(path), LARGEST_PAGE)
}

async fn maintenance_page(proxy: &Proxy, maintenance: &Maintenance) -> Answer {
    let mut page = None;
    if let Some(path) = maintenance.page() {
        let path = proxy.folder().root().join(path);
        page = os::blocking(move || text_file::read_bytes(&path, LARGEST_PAGE)).await.ok();
    }
    let page = page.map_or(Bytes::from_static(PLAIN_PAGE.as_bytes()), Bytes::from);
    let media_type =
        if str::from_utf8(&page).is_ok() { "text/html; charset=utf-8" } else { "text/html" };
    let headers =
        [("Content-Type", media_type), ("Cache-Control", "no-store"), ("Retry-After", "60")];
    with(StatusCode::SERVICE_UNAVAILABLE, &headers, page)
}
