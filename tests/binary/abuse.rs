//! The built-in balancer's limits, against clients that are slow, idle or greedy.

use std::{io::Read, net::TcpStream};

use h2::Reason;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;

use crate::{
    harness::{
        Project,
        http::{self, Connection},
        http2::{self, Http2},
        load::Load,
        proxy::{Proxy, accept},
        tls::Client,
        wait_until,
    },
    https,
};

#[test]
fn a_body_over_max_body_is_refused_whether_or_not_its_length_is_declared() {
    let (listener, member) = http::listen();
    let proxy = Proxy::with(json!({ "max_body_bytes": 10 }), &[member]);
    let status = |headers: &str, body: &str| {
        let mut client = Connection::to(proxy.port).unwrap();
        client.send(&format!("POST / HTTP/1.1\r\nHost: a\r\n{headers}\r\n\r\n{body}")).unwrap();
        client
    };
    assert_eq!(
        status("Content-Length: 11\r\nExpect: 100-continue", "").receive().unwrap().status(),
        413
    );
    let mut chunked = status("Transfer-Encoding: chunked", "6\r\nabcde\n\r\n");
    let mut instance = accept(&listener);
    instance.read_through("abcde\n").unwrap();
    chunked.send("5\r\nfghij\r\n0\r\n\r\n").unwrap();
    assert_eq!(chunked.receive().unwrap().status(), 413);
    assert!(instance.read_through("0\r\n\r\n").is_err());

    let _fits = status("Content-Length: 10", "0123456789");
    assert_eq!(accept(&listener).receive().unwrap().body, "0123456789");
    let (reply, mut body) = Http2::to(proxy.port).start("POST /", &[], true).unwrap();
    body.send_data("01234567890".into(), true).unwrap();
    assert_eq!(http2::receive(reply).unwrap().status(), 413);
}

#[test]
fn short_bodies_are_read_whole_and_only_two_long_ones_wait_at_an_instance() {
    let (listener, member) = http::listen();
    let proxy = Proxy::before(&[member]);
    let begin = |path: usize, length: usize| {
        let mut client = Connection::to(proxy.port).unwrap();
        client
            .send(&format!(
                "POST /{path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\nab"
            ))
            .unwrap();
        client
    };
    let mut short: Vec<_> = (0..50).map(|path| begin(path, 4)).collect();
    let _first = [0, 1].map(|path| (begin(path, 20_000), accept(&listener)));
    let mut long: Vec<_> = (0..50).map(|path| begin(path, 20_000)).collect();
    for (clients, at, rest) in [(&mut short, 30, 2), (&mut long, 40, 19_998)] {
        clients[at].send(&"c".repeat(rest)).unwrap();
        let request = accept(&listener).receive().unwrap();
        assert_eq!((request.word(1), request.body.len()), (&*format!("/{at}"), rest + 2));
    }
}

#[test]
fn uploads_that_nobody_reads_hold_up_no_other_on_their_connection() {
    let (listener, member) = http::listen();
    let proxy = Proxy::with(json!({ "path": "/read" }), &[member]);
    let rule = json!({ "path": "/", "is_paused": true, "pause_timeout": "1h" });
    proxy.order(&json!({ "order": "change", "pool": "held", "change": { "rule": rule, "add": [], "drain": [] } }));
    let (client, body) = (Http2::to(proxy.port), "x".repeat(1 << 20));
    let upload = |line| {
        let (reply, mut stream) =
            client.start(line, &[("content-length", "1048576")], true).unwrap();
        stream.send_data(body.clone().into(), true).unwrap();
        reply
    };
    let _open =
        ["POST /held"; 20].into_iter().chain(["POST /read"]).map(upload).collect::<Vec<_>>();
    assert!(accept(&listener).receive().unwrap().body == body);
}

#[test]
fn streams_that_are_never_read_give_way_when_open_files_run_out() {
    let project = Project::new(&format!(
        "{}[route.site]\nfiles = 'public'\nbalancers = ['edge']",
        https::EDGE
    ));
    std::fs::create_dir(project.root.join("public")).unwrap();
    project.write("public/large", &"x".repeat(1 << 20));
    project.run_after("ulimit -n 256", "apply --yes").exits(0);
    let port = project.balancers()[0].1;
    let clients = [0, 1].map(|_| Http2::to(port));
    let start = |client: &Http2| client.start("GET /large", &[], false).unwrap();
    let _unread: Vec<_> = clients.iter().cycle().take(240).map(start).collect();
    wait_until("it is short of files", || project.run("status").out.contains("open files"));
    assert_eq!(http::get(port, "/large").unwrap().body.len(), 1 << 20);
}

#[test]
fn http2_limits_streams_and_header_size_and_closes_a_connection_that_keeps_resetting() {
    let (_listener, member) = http::listen();
    let proxy = Proxy::with(json!({ "path": "/held", "is_paused": true }), &[member]);
    let client = Http2::to(proxy.port);
    assert_eq!((client.request("GET /", &[]).unwrap().status(), client.max_streams()), (404, 128));
    let large = client.request("GET /", &[("x-large", &"a".repeat(70_000))]);
    assert!(!large.is_ok_and(|reply| reply.status() != 431));

    let client = Http2::to(proxy.port);
    // The second request shows that the first has arrived.
    let reset_one = || {
        let (_reply, mut held) = client.start("GET /held", &[], false)?;
        client.request("GET /", &[])?;
        held.send_reset(Reason::CANCEL);
        Ok::<_, h2::Error>(())
    };
    let (count, error) = (0..5000).find_map(|count| Some((count, reset_one().err()?))).unwrap();
    assert!(count >= 500, "{count}: {error}");
    assert_eq!(Http2::to(proxy.port).request("GET /", &[]).unwrap().status(), 404);
}

#[test]
fn an_unfinished_head_or_handshake_is_given_up() {
    let (proxy, client) = Proxy::secure(json!({}), &[]);
    let (mut head, mut handshake) =
        (Connection::to(proxy.port).unwrap(), Connection::to(client.port).unwrap());
    head.send("GET / HTTP/1.1\r\nHost").unwrap();
    handshake.send("\x16\x03\x01").unwrap();
    assert_eq!(head.receive().unwrap().status(), 408);
    assert_eq!(handshake.0.read(&mut [0]).unwrap(), 0);
}

#[test]
#[ignore = "needs a limit of more than 10,000 open files, and all of the machine"]
fn alone_ten_thousand_idle_or_slow_connections_starve_no_one() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let project = https::local();
    project.run("set web open_files=256").exits(0);
    project.run("set edge trusted_proxies=[\"127.0.0.1\"]").exits(0);
    let (client, plain) = (Client::of(&project), project.balancers()[0].1);
    let post = "POST /slow/1h HTTP/1.1\r\nHost: test\r\nX-Forwarded-Proto: https\r\n";
    let openings = [
        (plain, String::new()),
        (plain, "GET / HTTP/1.1\r\nHost: te".to_owned()),
        (plain, format!("{post}Content-Length: 100\r\n\r\na")),
        (plain, format!("{post}Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n")),
        (client.port, "\x16\x03\x01".to_owned()),
    ];
    let open = |(port, text): &(u16, String)| {
        let mut connection = Connection::to(*port).unwrap();
        connection.send(text).unwrap();
        connection.0.into_inner()
    };
    let load = Load::secure(&client);
    let _held: Vec<TcpStream> = openings.iter().cycle().take(10_000).map(open).collect();
    for _ in 0..200 {
        assert_eq!(client.get("test", "/").status(), 200);
    }
    load.assert_none_failed();
}
