//! A stand-in image registry on loopback, which wants a password.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Write},
    net::TcpStream,
    sync::{Arc, Mutex},
    thread,
};

use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    docker::{self, Docker},
    http,
};

/// `deploy:hunter2hunter2` in Base64.
pub const LOGIN: &str = "ZGVwbG95Omh1bnRlcjJodW50ZXIy";
const MANIFEST: &str = "application/vnd.docker.distribution.manifest.v2+json";

/// Manifests and blobs, by the last part of their paths.
type Content = Mutex<BTreeMap<String, Vec<u8>>>;

pub struct Registry {
    /// Its address and port.
    pub host: String,
    content: Arc<Content>,
}

fn digest(bytes: &[u8]) -> String {
    let hex: Vec<_> = Sha256::digest(bytes).iter().map(|it| format!("{it:02x}")).collect();
    format!("sha256:{}", hex.concat())
}

fn serve(mut client: &TcpStream, content: &Content) -> Option<()> {
    let mut reader = BufReader::new(client);
    // The engine tries TLS first.
    reader.fill_buf().ok()?.first().filter(|it| it.is_ascii_uppercase())?;
    let head: Vec<_> =
        reader.lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let (method, path) = head.first()?.rsplit_once(' ')?.0.split_once(' ')?;
    let found = content.lock().unwrap().get(path.rsplit('/').next()?).cloned();
    let (status, body) = match found {
        _ if !head.iter().any(|it| it.ends_with(LOGIN)) => {
            (401, br#"{"errors":[{"code":"UNAUTHORIZED"}]}"#.into())
        }
        Some(body) => (200, body),
        None if path == "/v2/" => (200, b"{}".into()),
        None => (
            404,
            br#"{"errors":[{"code":"MANIFEST_UNKNOWN","message":"manifest unknown"}]}"#.into(),
        ),
    };
    let kind =
        if status == 200 && path.contains("/manifests/") { MANIFEST } else { "application/json" };
    let (length, digest) = (body.len(), digest(&body));
    write!(
        client,
        "HTTP/1.1 {status} -\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nDocker-Content-Digest: {digest}\r\n\
         WWW-Authenticate: Basic realm=\"test\"\r\nDocker-Distribution-Api-Version: registry/2.0\r\nConnection: close\r\n\r\n"
    )
    .ok()?;
    client.write_all(if method == "HEAD" { &[] } else { &body }).ok()
}

impl Registry {
    pub fn start() -> Self {
        let ((listener, port), content) = (http::listen(), Arc::<Content>::default());
        let shared = content.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let shared = shared.clone();
                thread::spawn(move || serve(&client, &shared));
            }
        });
        Self { host: format!("127.0.0.1:{port}"), content }
    }

    /// Publishes an image that serves `version`, and returns its id.
    pub fn push(&self, project: &Docker, tag: &str, version: &str) -> String {
        let layer = docker::archive(project.outer(), version);
        let config = json!({
            "architecture": if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" }, "os": "linux",
            "config": { "Cmd": ["httpd", "-f", "-p", "8000", "-h", "/www"], "Labels": { "test": project.name } },
            "rootfs": { "type": "layers", "diff_ids": [digest(&layer)] },
        });
        let config = config.to_string().into_bytes();
        let part = |kind: &str, bytes: &[u8]| json!({ "mediaType": format!("application/vnd.docker.{kind}"), "size": bytes.len(), "digest": digest(bytes) });
        let manifest = json!({
            "schemaVersion": 2, "mediaType": MANIFEST,
            "config": part("container.image.v1+json", &config), "layers": [part("image.rootfs.diff.tar.gzip", &layer)],
        });
        let (manifest, id) = (manifest.to_string().into_bytes(), digest(&config));
        let mut content = self.content.lock().unwrap();
        content.insert(tag.to_owned(), manifest.clone());
        content.extend([layer, config, manifest].map(|it| (digest(&it), it)));
        id
    }
}
