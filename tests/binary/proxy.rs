//! The built-in balancer at the wire level, with the test acting as both client and instance.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::mpsc,
};

use serde_json::json;

use crate::harness::{
    http::{self, Connection},
    proxy::{Proxy, accept},
    wait_until,
};

#[test]
fn connections_are_kept_alive_on_both_sides() {
    let (listener, member) = http::listen();
    let (accepted, connections) = mpsc::channel();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            accepted.send(()).unwrap();
            std::thread::spawn(move || -> std::io::Result<()> {
                let mut instance = Connection::over(stream)?;
                loop {
                    let request = instance.receive()?;
                    instance.answer(200, request.word(1))?;
                }
            });
        }
    });
    let proxy = Proxy::before(&[member]);
    let mut client = Connection::to(proxy.port).unwrap();
    for n in 0..100 {
        client.ask(&format!("/{n}?q=%20")).unwrap();
        assert_eq!(client.receive().unwrap().body, format!("/{n}?q=%20"));
    }
    assert!(connections.try_iter().count() < 50);
}

#[test]
fn bodies_stream_both_ways_and_hop_by_hop_headers_are_stripped() {
    let (listener, member) = http::listen();
    let proxy = Proxy::before(&[member]);
    let mut client = Connection::to(proxy.port).unwrap();
    let head = "POST / HTTP/1.1\r\nHost: shop.test\r\nConnection: x-hop\r\nX-Hop: 1\r\nTransfer-Encoding: chunked\r\n\r\n";
    client.send(&format!("{head}3\r\nup\n\r\n")).unwrap();
    let mut instance = accept(&listener);
    let head = instance.receive().unwrap().head;
    assert!(
        head.contains("host: shop.test")
            && head.contains("x-forwarded-for: 127.0.0.1")
            && !head.contains("x-hop"),
        "{head}"
    );
    // Each side receives its first chunk before the other has written its last.
    instance.read_through("up\n").unwrap();
    instance.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n5\r\ndown\n\r\n").unwrap();
    client.read_through("down\n").unwrap();
    assert_eq!(proxy.change(&[], &[member]), json!([format!("127.0.0.1:{member}")]));
    client.send("0\r\n\r\n").unwrap();
    instance.read_through("0\r\n\r\n").unwrap();
    instance.send("0\r\n\r\n").unwrap();
    client.read_through("0\r\n\r\n").unwrap();
    wait_until("the member has drained", || proxy.change(&[], &[]) == json!([]));
}

#[test]
fn a_websocket_passes_through_and_keeps_its_member_draining_until_closed() {
    let (listener, member) = http::listen();
    let proxy = Proxy::before(&[member]);
    std::thread::spawn(move || {
        let mut socket = tungstenite::accept(listener.accept().unwrap().0).unwrap();
        while let Ok(message) = socket.read() {
            let _ = socket.send(message.to_string().to_uppercase().into());
        }
    });
    let stream = Connection::to(proxy.port).unwrap().0.into_inner();
    let (mut socket, _) =
        tungstenite::client(format!("ws://127.0.0.1:{}/chat", proxy.port), stream).unwrap();
    assert_eq!(proxy.change(&[], &[member]).as_array().unwrap().len(), 1);
    socket.send("hello".into()).unwrap();
    assert_eq!(socket.read().unwrap().to_string(), "HELLO");
    drop(socket);
    wait_until("the member has drained", || proxy.change(&[], &[]) == json!([]));
}

#[test]
fn a_dead_member_is_skipped_even_for_a_post() {
    let ((listener, member), (dead, _reserved)) = (http::listen(), http::fixed_ports());
    let proxy = Proxy::before(&[dead, member]);
    let mut client = Connection::to(proxy.port).unwrap();
    for _ in 0..2 {
        client.send("POST / HTTP/1.1\r\nHost: t\r\nContent-Length: 4\r\n\r\nbody").unwrap();
        let mut instance = accept(&listener);
        assert_eq!(instance.receive().unwrap().body, "body");
        instance.send("HTTP/1.0 201 Created\r\nContent-Length: 0\r\n\r\n").unwrap();
        assert_eq!(client.receive().unwrap().status(), 201);
    }
    proxy.change(&[], &[member]);
    assert_eq!(http::get(proxy.port, "/").unwrap().status(), 502);
    proxy.change(&[], &[dead]);
    assert_eq!(http::get(proxy.port, "/").unwrap().status(), 503);
}

#[test]
fn a_post_that_may_have_been_received_is_not_retried_and_a_get_is() {
    let (first, second) = (http::listen(), http::listen());
    for (method, status) in [("POST", 502), ("GET", 200)] {
        let proxy = Proxy::before(&[first.1]);
        proxy.change(&[second.1], &[]);
        let mut client = Connection::to(proxy.port).unwrap();
        client.send(&format!("{method} / HTTP/1.1\r\nHost: t\r\n\r\n")).unwrap();
        accept(&first.0).receive().unwrap();
        if method == "GET" {
            let mut instance = accept(&second.0);
            instance.receive().and_then(|_| instance.answer(200, "")).unwrap();
        }
        assert_eq!(client.receive().unwrap().status(), status);
    }
}

#[test]
fn a_malformed_request_gets_a_400_and_the_proxy_keeps_serving() {
    let proxy = Proxy::before(&[]);
    let (mut stream, mut reply) = (TcpStream::connect(("127.0.0.1", proxy.port)).unwrap(), [0; 12]);
    stream
        .write_all(b"\x00\xff nonsense\r\n\r\n")
        .and_then(|()| stream.read_exact(&mut reply))
        .unwrap();
    assert_eq!((&reply, http::get(proxy.port, "/").unwrap().status()), (b"HTTP/1.1 400", 503));
}

#[test]
fn forwarding_headers_are_accepted_only_from_trusted_proxies() {
    let forged = "GET / HTTP/1.1\r\nHost: shop.test\r\nX-Forwarded-For: 6.6.6.6\r\nX-Forwarded-Host: bank.test\r\n\
                  X-Forwarded-Proto: https\r\nX-Forwarded-Port: 443\r\nForwarded: for=6.6.6.6\r\nX-Real-IP: 6.6.6.6\r\n\r\n";
    let passed_on = |trusted: &str| {
        let ((listener, member), proxy) = (http::listen(), Proxy::before(&[]));
        proxy.change_with(&json!({ "path": "/", "trusted_proxies": [trusted] }), &[member], &[]);
        let mut client = Connection::to(proxy.port).unwrap();
        client.send(forged).unwrap();
        let request = accept(&listener).receive().unwrap();
        [
            "x-forwarded-for",
            "x-forwarded-host",
            "x-forwarded-proto",
            "x-forwarded-port",
            "forwarded",
            "x-real-ip",
        ]
        .map(|name| request.header(name).unwrap_or_default().to_owned())
    };
    assert_eq!(passed_on("10.0.0.0/8"), ["127.0.0.1", "shop.test", "http", "", "", ""]);
    assert_eq!(
        passed_on("127.0.0.0/8"),
        ["6.6.6.6, 127.0.0.1", "bank.test", "https", "443", "for=6.6.6.6", "6.6.6.6"]
    );
}

#[test]
fn an_instance_that_never_answers_is_timed_out_and_a_stream_is_not() {
    let ((listener, member), proxy) = (http::listen(), Proxy::before(&[]));
    proxy.change_with(&json!({ "path": "/", "reply_timeout": "2s" }), &[member], &[]);
    let [mut streaming, mut waiting] = [(); 2].map(|()| Connection::to(proxy.port).unwrap());
    streaming.ask("/stream").unwrap();
    let mut stream = accept(&listener);
    stream.receive().unwrap();
    stream.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n").unwrap();
    assert_eq!(streaming.receive().unwrap().status(), 200);

    waiting.ask("/silent").unwrap();
    let _silent = accept(&listener);
    assert_eq!(waiting.receive().unwrap().status(), 504);
    stream.send("5\r\nlate\n\r\n").unwrap();
    streaming.read_through("late\n").unwrap();
}

#[test]
fn a_reply_that_breaks_off_is_an_error_and_an_abandoned_request_is_no_success() {
    let (listener, member) = http::listen();
    let proxy = Proxy::before(&[member]);
    let take = || proxy.order(&json!({ "order": "traffic" }))[1]["p"].take();
    let mut client = Connection::to(proxy.port).unwrap();
    client.ask("/").unwrap();
    let mut instance = accept(&listener);
    instance.receive().unwrap();
    instance.send("HTTP/1.1 200 OK\r\nContent-Length: 1000\r\n\r\nx").unwrap();
    drop(instance);
    assert_eq!(client.receive().unwrap().body, "x");
    let counts = take()["total"]["counts"].take();
    assert_eq!([&counts["requests"], &counts["errors"]], [1, 1]);

    let mut client = Connection::to(proxy.port).unwrap();
    client.ask("/").unwrap();
    let mut instance = accept(&listener);
    instance.receive().unwrap();
    let waiting = || take()["members"][format!("127.0.0.1:{member}")]["backlog"]["waiting"].take();
    assert_eq!([waiting(), waiting()], [1, 1]);
    rustix::net::sockopt::set_socket_linger(client.0.get_ref(), Some(std::time::Duration::ZERO))
        .unwrap();
    drop(client);
    wait_until("the pool is idle", || {
        let pool = take();
        assert!(pool.is_null() || pool["total"]["counts"]["requests"] == 0, "{pool}");
        pool.is_null()
    });
}
