use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, duplex},
    time::Instant,
};

use super::{
    body::{Fault, Progress, Sink, relay},
    headers::Framing,
    http1::body::{BodyReader, BodyWriter},
    request::{Peer, Request},
    stream::{Reader, STALL},
};
use crate::drivers::balancer::Rule;

const PEER: Peer =
    Peer { ip: std::net::IpAddr::V4(std::net::Ipv4Addr::LOCALHOST), uses_tls: false };

/// Returns a chunked body as it is re-encoded, and the input left after it.
fn rechunked(body: &str) -> Result<(String, Vec<u8>), Fault> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (from, to) = (&mut Reader::new(body.as_bytes()), &mut Vec::new());
    let mut sink = BodyWriter { to, out: Vec::new(), framing: Framing::Chunked, stall: STALL };
    runtime.block_on(async {
        let (mut body, progress) =
            (BodyReader::new(from, Framing::Chunked), Progress::since(Instant::now()));
        relay(&mut body, &mut sink, &progress).await.and(sink.flush().await)
    })?;
    Ok((String::from_utf8_lossy(to).into_owned(), from.buffer.to_vec()))
}

#[test]
fn a_stripped_path_loses_as_many_segments_as_its_route_has() {
    for (target, prefix, rest) in [
        ("/api/users?a=/b", "/api", "/users?a=/b"),
        ("/api", "/api", "/"),
        ("/api?a=/b", "/api", "/?a=/b"),
        ("/%61pi/v1/x", "/api/v1", "/x"),
        ("http://a?q", "/api", "/?q"),
    ] {
        let head = format!("GET {target} HTTP/1.1\r\nHost: a\r\n\r\n");
        assert_eq!(
            Request::parse(head.as_bytes(), PEER).unwrap().target_without(Some(prefix)),
            rest
        );
    }
}

#[test]
fn chunks_are_reencoded_with_only_safe_trailers() {
    let body =
        "2;x=y\r\nab\r\n01 \r\nc\r\n0\r\nSum: 1\r\nHost: b\r\nX-Real-IP: 6.6.6.6\r\n\r\nnext";
    let plain = "2\r\nab\r\n1\r\nc\r\n0\r\nsum: 1\r\n\r\n";
    assert_eq!(rechunked(body), Ok((plain.to_owned(), b"next".to_vec())));
}

#[test]
fn chunks_that_two_servers_could_read_differently_are_refused() {
    for body in [
        "2\nab\r\n0\r\n\r\n",
        "2\r\nabc\r\n0\r\n\r\n",
        "2\r\nab\n0\r\n\r\n",
        "\r\n\r\n",
        "-0\r\n\r\n",
        "0x2\r\nab\r\n0\r\n\r\n",
        "10000000000000002\r\nab\r\n0\r\n\r\n",
        "0\r\nGET / HTTP/1.1\r\n\r\n",
        "2\r\na",
    ] {
        assert_eq!(rechunked(body), Err(Fault::Sender), "{body:?}");
    }
}

#[test]
fn fuzzed_chunks_are_refused_or_come_to_a_body_that_reads_the_same_again() {
    crate::fuzz::run(&["2;x=y\r\nab\r\n1\r\nc\r\n0\r\nSum: 1\r\n\r\n", "0\r\n\r\n"], |text| {
        let Some((once, _)) = rechunked(text).ok().filter(|_| text.is_ascii()) else {
            return false;
        };
        assert_eq!(rechunked(&once), Ok((once, Vec::new())));
        true
    });
}

#[test]
fn fuzzed_heads_are_refused_or_passed_on_with_the_same_host_path_and_body() {
    let samples = [
        "POST /a?b=\"c\" HTTP/1.1\r\nHost: a.test:80\r\nContent-Length: 3\r\nConnection: host, x\r\nX: 1\r\n\r\n",
        "GET http://[::1]?q HTTP/1.1\r\nHost: b\r\nTransfer-Encoding: chunked\r\nTE: trailers\r\n\r\n",
    ];
    crate::fuzz::run(&samples, |text| {
        let Ok(request) = Request::parse(text.as_bytes(), PEER) else { return false };
        let instance: std::net::SocketAddr = "127.0.0.1:1".parse().unwrap();
        let head = request.head_for(instance, &Rule::default());
        let Ok(passed) = Request::parse(&head, PEER) else { panic!("{text:?} became invalid") };
        assert_eq!((passed.path(), passed.body), (request.path(), request.body));
        assert!(request.host.is_empty() || passed.host == request.host);
        true
    });
}

#[tokio::test(start_paused = true)]
async fn a_stalled_client_times_out_and_a_slow_one_does_not() {
    let (body, progress) = (vec![0; 64], &Progress::since(Instant::now()));
    for (pause, outcome) in [(STALL / 2, Ok(())), (STALL * 2, Err(Fault::Receiver))] {
        let (mut to, mut client) = duplex(16);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(pause).await;
                let _ = client.read(&mut [0; 16]).await;
            }
        });
        let (from, began) = (&mut Reader::new(&body[..]), Instant::now());
        let framing = Framing::UntilClose;
        let mut sink = BodyWriter { to: &mut to, out: Vec::new(), framing, stall: STALL };
        relay(&mut BodyReader::new(from, framing), &mut sink, progress).await.unwrap();
        assert_eq!(sink.flush().await, outcome);
        assert!(began.elapsed() >= Duration::from_mins(1));
    }
}
