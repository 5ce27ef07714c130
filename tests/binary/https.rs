//! HTTPS with the stack's own authority, and with certificates from files.

use std::{io::Write, os::unix::fs::PermissionsExt};

use serde_json::json;
use tungstenite::Message;

use crate::harness::{
    Project, Terminal, http,
    load::Load,
    proxy::{Proxy, accept},
    tls::{self, Authority, Client, LOCAL_AUTHORITY},
    wait_until,
};

pub const EDGE: &str = r#"
[balancer.edge]
kind = "builtin"
listen = "127.0.0.1:0"
tls_listen = "127.0.0.1:0"
"#;

/// Ends in the route's table.
pub const WEB: &str = r#"
[service.web]
command = ["./trueup", "sample", "web"]
port = "auto"

[route.shop]
service = "web"
balancers = ["edge"]
"#;

pub fn local() -> Project {
    Project::applied(&format!("{EDGE}{WEB}host = ['test', '*.shop.test']\ntls = 'local'\n"))
}

fn with_files(file: &str) -> String {
    format!("tls = {{ cert = '{file}.pem', key = '{file}.key' }}\n")
}

#[test]
fn a_local_route_serves_https_once_it_is_applied_and_redirects_plain_requests() {
    let project = local();
    let (client, plain) = (Client::of(&project), project.balancers()[0].1);
    for name in ["test", "a.shop.test"] {
        assert!(client.get(name, "/").body.starts_with("Hello"));
        assert_eq!(client.http2(name).unwrap().request("GET /", &[]).unwrap().status(), 200);
    }
    assert!(client.connect("other.test").is_err());
    for (line, status) in [("GET /a?b", 301), ("POST /a?b", 308)] {
        let reply = http::request(plain, line, "test:80", "");
        let wanted = format!("https://test:{}/a?b", client.port);
        assert_eq!((reply.status(), reply.header("location")), (status, Some(&*wanted)));
    }
    // Only a trusted proxy can say that the user's own connection is encrypted.
    let claimed = || http::request(plain, "GET /", "test", "X-Forwarded-Proto: https\r\n").status();
    assert_eq!(claimed(), 301);
    project.run("set edge trusted_proxies=[\"127.0.0.1\"]").exits(0);
    assert_eq!(claimed(), 200);
    let route = &project.status()["routes"][0];
    assert_eq!(route["url"], format!("https://test:{}", client.port));
    assert_eq!(route["certificates"][1]["host"], "test");
    project.run("status --check").exits(0).says("trueup local authority");
}

#[test]
fn keys_are_private_files_and_certificates_outlive_a_reboot() {
    let project = local();
    let client = Client::of(&project);
    let served = client.certificate("test").unwrap();
    let (files, export) = (project.files_under(".trueup"), project.export().to_string());
    let keys = files.iter().filter(|(_, it)| it.starts_with(b"-----BEGIN PRIVATE KEY"));
    let mut count = 0;
    for (path, key) in keys {
        let line = std::str::from_utf8(key).unwrap().lines().nth(2).unwrap();
        let holders = files.values().filter(|it| String::from_utf8_lossy(it).contains(line));
        let mode = project.root.join(".trueup").join(path).metadata().unwrap().permissions().mode();
        assert_eq!((holders.count(), export.contains(line), mode & 0o777), (1, false, 0o600));
        count += 1;
    }
    assert_eq!(count, 3);

    project.kill_everything();
    std::fs::remove_dir_all(project.root.join(".trueup/tls")).unwrap();
    project.run("reconcile").exits(0);
    assert_eq!(client.certificate("test"), Some(served));
}

#[test]
fn the_local_authority_survives_a_lost_store() {
    let project = local();
    let (authority, export) = (project.read(LOCAL_AUTHORITY), project.export());
    project.kill_everything();
    for name in ["state.db", "state.db-wal", "state.db-shm", "state.revision"] {
        let _ = std::fs::remove_file(project.root.join(".trueup").join(name));
    }
    project.write("export.json", &export.to_string());
    project.run("state import export.json --yes").exits(0);
    project.run("reconcile").exits(0);
    assert_eq!(project.read(LOCAL_AUTHORITY), authority);
    assert_eq!(Client::of(&project).get("test", "/").status(), 200);
}

#[test]
fn no_request_fails_over_https_or_http2_while_a_service_scales_and_rolls() {
    let project = local();
    let load = Load::secure(&Client::of(&project));
    for change in
        ["scale web 5", "scale web 2", "set web env.RELEASE=2", "restart web", "scale web 1"]
    {
        project.run(change).exits(0);
    }
    load.assert_none_failed();
}

#[test]
fn the_name_picks_a_certificate_and_a_changed_file_is_loaded_without_closing_a_connection() {
    let api = format!(
        "[route.api]\nservice = 'web'\nbalancers = ['edge']\nhost = '*.api.test'\n{}",
        with_files("api")
    );
    let project = Project::new(&format!("{EDGE}{WEB}host = 'test'\n{}{api}", with_files("shop")));
    let authority = Authority::new();
    let shop = authority.issue(&project, "shop", &["test"], 80);
    let api = authority.issue(&project, "api", &["*.api.test"], 80);
    // As an editor on Windows saves it.
    project.write(
        "api.pem",
        &format!("\u{feff}{}", project.read("api.pem").unwrap().replace('\n', "\r\n")),
    );
    project.run("apply --yes").exits(0);
    let client = Client::new(tls::port(&project), &authority.pem());
    assert_eq!(["test", "v1.api.test"].map(|it| client.certificate(it)), [Some(shop), Some(api)]);

    let (mut open, load) = (client.connect("test").unwrap(), Load::secure(&client));
    let renewed = Some(authority.issue(&project, "shop", &["test"], 89));
    wait_until("the new one is served", || client.certificate("test") == renewed);
    assert_eq!(open.request("GET /", "test", "").unwrap().status(), 200);
    load.assert_none_failed();

    project.write("shop.key", &project.read("api.key").unwrap());
    project.wait_for_verdict(
        "degraded",
        "shop.key is not the key of the first certificate in shop.pem",
    );
    project.run("restart edge");
    assert_eq!(client.certificate("test"), renewed);
    authority.issue(&project, "shop", &["test"], 3);
    project.wait_for_verdict("degraded", "the certificate for test expires in 2d");
}

#[test]
fn a_route_stays_on_plain_http_until_its_files_work_and_apply_says_what_is_wrong() {
    let project = Project::applied(&format!("{EDGE}{WEB}host = 'test'\n"));
    let (authority, load) = (Authority::new(), Load::on([project.balancers()[0].1]));
    project.edit_manifest("host = 'test'\n", &format!("host = 'test'\n{}", with_files("shop")));
    project.run("apply --yes").exits(1).says("cannot read shop.pem");
    project.run("restart edge");
    load.assert_none_failed();
    // A host that never had plain HTTP does not get it now.
    project.run("set shop host=test,new.test").exits(1);
    assert_eq!(http::request(project.balancers()[0].1, "GET /", "new.test", "").status(), 301);
    project.run("set shop host=test").exits(1);
    let fails_with = |why: &str| wait_until(why, || project.run("status").out.contains(why));
    project.write(
        "shop.key",
        "-----BEGIN ENCRYPTED PRIVATE KEY-----\nAA==\n-----END ENCRYPTED PRIVATE KEY-----\n",
    );
    project.write("shop.pem", "not a certificate");
    fails_with("shop.pem has no certificate in PEM form");
    project.write("shop.pem", &authority.pem());
    fails_with("shop.key needs a passphrase");
    std::fs::write(project.root.join("shop.pem"), authority.issue(&project, "shop", &["test"], 80))
        .unwrap();
    fails_with("shop.pem is not a PEM file");
    authority.issue(&project, "shop", &["test"], 80);
    project.write("shop.pem", &(authority.pem() + &project.read("shop.pem").unwrap()));
    fails_with("shop.pem is in the wrong order");
    authority.issue(&project, "shop", &["test"], -1);
    project.wait_for_verdict("down", "the certificate for test has expired");
    project.run("apply --yes").exits(1).says("expired");
    authority.issue(&project, "shop", &["other.test"], 80);
    fails_with("shop.pem is not for test, but for other.test");
    authority.issue(&project, "shop", &["test"], 80);
    project.wait_for_verdict("serving", "");
    project.run("apply --yes").exits(0);
    assert_eq!(Client::new(tls::port(&project), &authority.pem()).get("test", "/").status(), 200);
}

#[test]
fn a_live_site_gets_its_https_port_and_its_certificate_in_one_apply() {
    let plain = EDGE.replace("tls_listen", "# tls_listen");
    let project = Project::applied(&format!("{plain}{WEB}host = 'test'\n"));
    let port = project.balancers()[0].1;
    project.write("trueup.toml", &format!("{EDGE}{WEB}host = 'test'\ntls = 'local'"));
    let (apply, mut status) = (project.start("apply --yes"), 200);
    wait_until("it is no longer served as before", || {
        status = http::get(port, "/").unwrap().status();
        status != 200
    });
    assert_eq!((status, apply.finish().code), (301, Some(0)));
    assert_eq!(Client::of(&project).get("test", "/").status(), 200);
}

#[test]
fn websockets_and_server_sent_events_pass_over_tls() {
    let (listener, member) = http::listen();
    let (_proxy, client) = Proxy::secure(json!({ "compress": true }), &[member]);
    let instance = std::thread::spawn(move || {
        let mut socket = tungstenite::accept(accept(&listener).0.into_inner()).unwrap();
        let message = socket.read().unwrap();
        socket.send(message).unwrap();
        listener
    });
    let stream = client.connect("test").unwrap().0.into_inner();
    let (mut socket, _) = tungstenite::client("wss://test/", stream).unwrap();
    let long = Message::text("ab".repeat(300_000));
    socket.send(long.clone()).unwrap();
    assert_eq!(socket.read().unwrap(), long);

    let (listener, mut events) = (instance.join().unwrap(), client.connect("test").unwrap());
    events.send("GET / HTTP/1.1\r\nHost: test\r\nAccept-Encoding: gzip\r\n\r\n").unwrap();
    let mut instance = accept(&listener);
    assert_eq!(instance.receive().unwrap().header("x-forwarded-proto"), Some("https"));
    instance.send("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n").unwrap();
    for event in ["data: 1\n", "data: 2\n"] {
        instance.0.get_mut().write_all(event.as_bytes()).unwrap();
        events.read_through(event).unwrap();
    }
}

#[test]
fn what_a_balancer_cannot_do_is_refused_before_anything_changes() {
    let plain = EDGE.replace("tls_listen", "# tls_listen");
    let nginx = "[balancer.edge]\nkind = 'file'\npath = 'pool'\nline = '{address}:{port}'\n";
    for (balancer, fields, why) in [
        (&*plain, "tls = 'local'", "balancer.edge needs `tls_listen`"),
        (nginx, "tls = 'local'", "balancer.edge cannot use `tls`"),
        (EDGE, "tls = 'auto'", "host: is required with tls"),
        (EDGE, "tls = 'auto'\nhost = 'localhost'", "issues none for localhost"),
        (EDGE, "tls = true", "must be \"auto\", \"local\" or { cert = …, key = … }"),
        (EDGE, "tls = { cert = 'a' }", "key: is required"),
        (EDGE, "tls = 'local'\nhost = 'a..test'", "not a name that a certificate can have"),
    ] {
        Project::new(&format!("{balancer}{WEB}{fields}")).run("validate").exits(2).says(why);
    }
    let project = local();
    project.run("set edge --unset tls_listen").exits(2).says("needs `tls_listen`");
}

#[test]
fn the_console_shows_when_a_certificate_expires() {
    let project = local();
    let mut terminal = Terminal::open(&project, &[], &[]);
    terminal.resize(60, 200);
    terminal.shows(&["route.shop", "tls 89d"]);
    terminal.press("/route.shop\r");
    terminal.shows(&["test, from trueup local authority", "expires in 89d"]);
    terminal.shows(&["clients have to trust .trueup/tls/ca.pem"]);
}
