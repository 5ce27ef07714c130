//! HTTP/2 at the wire level, with the test acting as both client and instance.

use h2::Reason;
use http::{HeaderMap, Response};
use serde_json::json;

use crate::harness::{
    http::{Connection, listen},
    http2::{self, Http2, Instance, block_on},
    proxy::{Proxy, accept},
    wait_until,
};

fn trailers(name: &'static str, value: &str) -> HeaderMap {
    [(name.parse().unwrap(), value.parse().unwrap())].into_iter().collect::<HeaderMap>()
}

#[test]
fn a_request_reaches_an_http1_instance_with_its_cookies_joined_and_its_body_framed() {
    let (listener, member) = listen();
    let (_proxy, client) = Proxy::secure(json!({}), &[member]);
    let headers = [("cookie", "a=1"), ("cookie", "b=2"), ("x-forwarded-for", "6.6.6.6")];
    let (mut reply, mut body) =
        client.http2("test").unwrap().start("POST /a?b", &headers, true).unwrap();
    body.send_data("up\n".into(), false).unwrap();
    let mut instance = accept(&listener);
    let head = instance.receive().unwrap();
    assert!(head.head.starts_with("post /a?b http/1.1\r\nhost: test\r\n"), "{}", head.head);
    assert_eq!(
        ["cookie", "x-forwarded-for", "via", "transfer-encoding"]
            .map(|it| head.header(it).unwrap()),
        ["a=1; b=2", "127.0.0.1", "2 trueup", "chunked"]
    );
    body.send_trailers(trailers("sum", "1")).unwrap();
    assert_eq!(instance.read_through("\r\n\r\n").unwrap(), "3\r\nup\n\r\n0\r\nsum: 1\r\n\r\n");

    instance.send("HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\n\r\n").unwrap();
    let hints = block_on(std::future::poll_fn(|cx| reply.poll_informational(cx)));
    assert_eq!(hints.unwrap().unwrap().headers()["link"], "</a.css>");
    let long = "x".repeat(3 << 20);
    let sent = format!(
        "HTTP/1.1 200 OK\r\nKeep-Alive: 5\r\nTransfer-Encoding: chunked\r\n\r\n300000\r\n{long}\r\n0\r\nSum: 2\r\n\r\n"
    );
    std::thread::spawn(move || instance.send(&sent));
    let reply = http2::receive(reply).unwrap();
    assert_eq!(
        (reply.body == long, reply.header("sum"), reply.header("keep-alive")),
        (true, Some("2"), None)
    );
}

#[test]
fn a_body_that_differs_from_its_length_never_reaches_an_instance_whole() {
    let (listener, member) = listen();
    let proxy = Proxy::before(&[member]);
    let client = Http2::to(proxy.port);
    for (length, sent) in [("1", "a\r\nGET /admin HTTP/1.1\r\n\r\n"), ("9", "short")] {
        let (reply, mut body) =
            client.start("POST /", &[("content-length", length)], true).unwrap();
        body.send_data(sent.into(), true).unwrap();
        assert!(!http2::receive(reply).is_ok_and(|it| it.status() != 400));
    }
    let (reply, _) = client.start("GET /last", &[], false).unwrap();
    loop {
        let mut instance = accept(&listener);
        match instance.receive() {
            Ok(request) if request.word(1) == "/last" => break instance.answer(200, "").unwrap(),
            Ok(request) => assert!(request.word(0) == "post" && instance.receive().is_err()),
            Err(_) => {}
        }
    }
    assert_eq!(http2::receive(reply).unwrap().status(), 200);
}

#[test]
fn a_reply_that_breaks_off_is_reset_and_a_cancelled_request_lets_its_instance_drain() {
    let (listener, member) = listen();
    let proxy = Proxy::before(&[member]);
    let client = Http2::to(proxy.port);
    let (reply, _) = client.start("GET /", &[], false).unwrap();
    let mut instance = accept(&listener);
    instance
        .receive()
        .and_then(|_| instance.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab"))
        .unwrap();
    drop(instance);
    assert_eq!(
        http2::receive(reply).err().and_then(|it| it.reason()),
        Some(Reason::INTERNAL_ERROR)
    );

    let (_reply, mut request) = client.start("GET /", &[], false).unwrap();
    let mut instance = accept(&listener);
    instance.receive().unwrap();
    assert_eq!(proxy.change(&[], &[member]), json!([format!("127.0.0.1:{member}")]));
    request.send_reset(Reason::CANCEL);
    wait_until("it has drained", || proxy.change(&[], &[]) == json!([]));
}

#[test]
fn an_h2c_instance_gets_streams_in_both_directions_and_sends_trailers() {
    let mut instance = Instance::new();
    let proxy = Proxy::with(json!({ "protocol": "h2c" }), &[instance.port]);
    let grpc = [("content-type", "application/grpc"), ("te", "trailers")];
    let client = Http2::to(proxy.port);
    let (reply, mut up) = client.start("POST /Chat/Talk", &grpc, true).unwrap();
    let (mut request, mut respond) = instance.accept();
    assert_eq!(
        (request.uri().to_string(), &request.headers()["te"]),
        ("http://test/Chat/Talk".to_owned(), &"trailers".parse().unwrap())
    );
    let mut down = respond.send_response(Response::new(()), false).unwrap();
    let mut reply = block_on(reply).unwrap().into_body();
    for word in ["one", "two"] {
        up.send_data(word.into(), false).unwrap();
        down.send_data(http2::read_some(request.body_mut()).unwrap().unwrap(), false).unwrap();
        assert_eq!(http2::read_some(&mut reply).unwrap().unwrap(), word);
    }
    down.send_trailers(trailers("grpc-status", "0")).unwrap();
    assert_eq!(http2::read_to_end(&mut reply).unwrap().1["grpc-status"], "0");

    // gRPC reports most errors in a head that ends the stream.
    let (reply, _up) = client.start("POST /Chat/Talk", &grpc, true).unwrap();
    let failure = Response::builder().header("grpc-status", "13").body(()).unwrap();
    instance.accept().1.send_response(failure, true).unwrap();
    assert!(block_on(reply).unwrap().body().is_end_stream());
    let mut errors = 0;
    wait_until("it is counted as an error", || {
        errors += proxy.order(&json!({ "order": "traffic" }))[1]["p"]["total"]["counts"]["errors"]
            .as_u64()
            .unwrap_or(0);
        errors == 1
    });
}

#[test]
fn a_post_is_sent_again_only_if_the_h2c_instance_refused_it() {
    let mut instance = Instance::new();
    let proxy = Proxy::with(json!({ "protocol": "h2c" }), &[instance.port]);
    let mut client = Connection::to(proxy.port).unwrap();
    let post = "POST / HTTP/1.1\r\nHost: test\r\nContent-Length: 3\r\n\r\nabc";
    client.send(post).unwrap();
    instance.accept().1.send_response(Response::new(()), true).unwrap();
    assert_eq!(client.read_through("0\r\n\r\n").unwrap().split(' ').nth(1), Some("200"));

    client.send(post).unwrap();
    instance.accept().1.send_reset(Reason::REFUSED_STREAM);
    let (mut request, mut respond) = instance.accept();
    assert_eq!(http2::read_to_end(request.body_mut()).unwrap().0, "abc");
    respond.send_reset(Reason::INTERNAL_ERROR);
    assert_eq!(client.receive().unwrap().status(), 502);
}
