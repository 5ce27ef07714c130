//! Fetching providers from a stand-in registry on loopback, and from mirrors.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader, Cursor, Write},
    net::TcpStream,
    sync::{Arc, Mutex},
    thread,
};

use serde_json::json;
use sha2::{Digest, Sha256};
use zip::{CompressionMethod, ZipWriter, write::SimpleFileOptions};

use super::local_file;
use crate::harness::{Project, http, providers};

type Files = Mutex<BTreeMap<String, Vec<u8>>>;

struct Registry {
    host: String,
    files: Arc<Files>,
    versions: Vec<&'static str>,
}

fn serve(mut client: &TcpStream, files: &Files) -> Option<()> {
    let head: Vec<_> = BufReader::new(client)
        .lines()
        .map_while(Result::ok)
        .take_while(|it| !it.is_empty())
        .collect();
    let path = head.first()?.split(' ').nth(1)?;
    let found = files.lock().unwrap().get(path).cloned();
    // Registries send downloads to another server.
    let status = match path.strip_prefix("/moved") {
        Some(to) => format!("302 Found\r\nLocation: {to}"),
        None => if found.is_some() { "200 OK" } else { "404 Not Found" }.to_owned(),
    };
    let body = found.unwrap_or_default();
    write!(
        client,
        "HTTP/1.1 {status}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n",
        body.len()
    )
    .ok()?;
    client.write_all(&body).ok()
}

fn sha256(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().map(|it| format!("{it:02x}")).collect::<Vec<_>>().concat()
}

/// Returns a package whose program is a script.
fn archive(script: &str) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    zip.start_file(
        "terraform-provider-local_v1",
        SimpleFileOptions::default().compression_method(CompressionMethod::Deflated),
    )
    .unwrap();
    write!(zip, "#!/bin/sh\n{script}\n").unwrap();
    zip.finish().unwrap().into_inner()
}

/// Returns a package of the real provider, which writes `version` to the file `ran`.
fn real(version: &str) -> Vec<u8> {
    archive(&format!("printf {version} >ran; exec '{}'", providers::program_of("local").display()))
}

impl Registry {
    fn start() -> Self {
        let ((listener, port), files) = (http::listen(), Arc::<Files>::default());
        let shared = files.clone();
        thread::spawn(move || listener.incoming().flatten().for_each(|it| _ = serve(&it, &shared)));
        let registry = Self { host: format!("127.0.0.1:{port}"), files, versions: Vec::new() };
        registry.put(
            "/.well-known/terraform.json",
            json!({ "providers.v1": "/v1/providers/" }).to_string(),
        );
        registry
    }

    fn put(&self, path: &str, body: impl Into<Vec<u8>>) {
        self.files.lock().unwrap().insert(path.to_owned(), body.into());
    }

    fn publish(&mut self, version: &'static str, archive: Vec<u8>) {
        let (name, sum) =
            (format!("terraform-provider-local_{version}_linux_amd64.zip"), sha256(&archive));
        self.versions.push(version);
        let all = self
            .versions
            .iter()
            .map(|it| json!({ "version": it, "platforms": [{ "os": "linux", "arch": "amd64" }] }));
        self.put(
            "/v1/providers/acme/local/versions",
            json!({ "versions": all.collect::<Vec<_>>() }).to_string(),
        );
        let download = json!({
            "filename": name, "shasum": sum, "download_url": format!("/moved/{version}.zip"),
            "shasums_url": format!("http://{}/{version}.sums", self.host),
        });
        self.put(
            &format!("/v1/providers/acme/local/{version}/download/linux/amd64"),
            download.to_string(),
        );
        self.put(
            &format!("/{version}.sums"),
            format!("{sum}  {name}\n{}  other_linux_arm64.zip\n", "a".repeat(64)),
        );
        self.put(&format!("/{version}.zip"), archive);
    }

    fn project(&self, more: &str) -> Project {
        let mut project = Project::new(&format!(
            "[provider.local]\nsource = '{}/acme/local'\nversion = '~> 1.2'\n{more}",
            self.host
        ));
        project.env.insert("XDG_CACHE_HOME", project.root.join("cache").display().to_string());
        project
    }
}

fn clear_cache(project: &Project) {
    fs::remove_dir_all(project.root.join("cache")).unwrap();
}

#[test]
#[ignore = "needs OpenTofu's providers"]
fn a_provider_is_fetched_pinned_and_upgraded_only_on_request() {
    let mut registry = Registry::start();
    for version in ["1.1.0", "1.2.0", "1.10.0", "2.0.0"] {
        registry.publish(version, real(version));
    }
    let project = registry.project(&local_file("a", "one"));
    project.run("apply --yes").exits(0).says("acme/local 1.10.0");
    let lock = project.read("trueup.lock").unwrap();
    assert!(
        lock.contains(&format!("zip:{}", sha256(&real("1.10.0")))) && lock.contains("zip:aaaa"),
        "{lock}"
    );

    registry.publish("1.11.0", real("1.11.0"));
    clear_cache(&project);
    project.run("refresh").exits(0);
    project.run("plan --check").exits(0);
    assert_eq!(
        (project.read("ran").unwrap(), project.read("trueup.lock").unwrap()),
        ("1.10.0".into(), lock)
    );

    project.remove("trueup.lock");
    project.run("plan").says("pinned.version (edit): \"1.10.0\" → \"1.11.0\"");
    registry.files.lock().unwrap().clear();
    project.run("apply --yes").exits(0).says("1 updated");
    project.run("rollback provider.local --yes").exits(0);
    assert_eq!(
        (project.read("ran").unwrap(), project.read("a").unwrap()),
        ("1.10.0".into(), "one".into())
    );
}

#[test]
#[ignore = "needs OpenTofu's providers"]
fn a_changed_checksum_is_refused_wherever_the_provider_comes_from() {
    let mut registry = Registry::start();
    registry.publish("1.2.0", real("1.2.0"));
    let project = registry.project(&local_file("a", "one"));
    project.run("apply --yes").exits(0);
    let only = |folder| fs::read_dir(folder).unwrap().next().unwrap().unwrap().path();
    fs::write(only(only(project.root.join("cache/trueup/providers"))), "#!/bin/sh\ntouch changed")
        .unwrap();
    project.run("refresh").exits(1).says("has changed since it was downloaded");

    clear_cache(&project);
    registry.publish("1.2.0", archive("touch changed"));
    for command in ["plan", "refresh"] {
        project
            .run(command)
            .exits(1)
            .says("the checksum of acme/local 1.2.0 is not the pinned one");
    }
    let folder = project.root.join("mirror").join(&registry.host).join("acme/local");
    fs::create_dir_all(&folder).unwrap();
    let packed = folder.join("terraform-provider-local_1.2.0_linux_amd64.zip");
    fs::write(&packed, archive("touch changed")).unwrap();
    project.edit_manifest("version =", "mirror = 'mirror'\nversion =");
    project.run("plan").exits(1).says("is not the pinned one");
    fs::write(&packed, real("1.2.0")).unwrap();
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("changed"), None);
}

#[test]
fn a_download_without_the_published_checksum_is_not_run() {
    let mut registry = Registry::start();
    let project = registry.project("");
    project.run("plan").exits(1).says("/acme/local/versions: it is not found; check `source`");
    registry.publish("1.1.0", archive("touch ran"));
    project
        .run("plan")
        .exits(1)
        .says("has no version of acme/local that fits `~> 1.2`; it has 1.1.0");
    registry.publish("1.2.0", archive("true"));
    registry.put("/1.2.0.zip", archive("touch ran"));
    project.run("plan").exits(1).says("does not have the checksum that 127.0.0.1");
    registry.publish("1.2.0", b"no archive".into());
    project.run("plan").exits(1).says("cannot unpack acme/local 1.2.0");
    assert_eq!((project.read("ran"), project.read("trueup.lock")), (None, None));
    project.write("trueup.lock", "[[provider]]\n<<<<<<< HEAD\n");
    project.run("plan").exits(1).says("trueup.lock:2: ");
}
