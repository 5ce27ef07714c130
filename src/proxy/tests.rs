use std::time::Duration;

use tokio::{
    io::{AsyncReadExt, duplex},
    time::Instant,
};

use super::{
    body::{Fault, Progress, Relay},
    headers::Framing,
    request::Request,
    stream::{Reader, STALL},
};

/// Returns a chunked body as it is re-encoded, and the input left after it.
fn rechunked(body: &str) -> Result<(String, Vec<u8>), Fault> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let (from, to, progress) =
        (&mut Reader::new(body.as_bytes()), &mut Vec::new(), &Progress::new());
    let mut relay =
        Relay { from, to, out: Vec::new(), writes_chunks: true, stall: STALL, progress };
    runtime.block_on(async { relay.read_body(Framing::Chunked).await.and(relay.flush().await) })?;
    Ok((String::from_utf8_lossy(to).into_owned(), from.buffer.to_vec()))
}

#[test]
fn chunks_are_reencoded_with_only_safe_trailers() {
    let body =
        "2;x=y\r\nab\r\n01 \r\nc\r\n0\r\nSum: 1\r\nHost: b\r\nX-Real-IP: 6.6.6.6\r\n\r\nnext";
    let plain = "2\r\nab\r\n1\r\nc\r\n0\r\nSum: 1\r\n\r\n";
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
        let Ok(request) = Request::parse(text.as_bytes()) else { return false };
        let instance: std::net::SocketAddr = "127.0.0.1:1".parse().unwrap();
        let head = request.head_for(instance, instance.ip(), &[]);
        let Ok(passed) = Request::parse(&head) else { panic!("{text:?} became invalid") };
        assert_eq!((passed.path(), passed.body), (request.path(), request.body));
        assert!(request.host.is_empty() || passed.host == request.host);
        true
    });
}

#[tokio::test(start_paused = true)]
async fn a_stalled_client_times_out_and_a_slow_one_does_not() {
    let (body, progress) = (vec![0; 64], &Progress::new());
    for (pause, outcome) in [(STALL / 2, Ok(())), (STALL * 2, Err(Fault::Receiver))] {
        let (mut to, mut client) = duplex(16);
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(pause).await;
                let _ = client.read(&mut [0; 16]).await;
            }
        });
        let (from, began) = (&mut Reader::new(&body[..]), Instant::now());
        let mut relay = Relay {
            from,
            to: &mut to,
            out: Vec::new(),
            writes_chunks: false,
            stall: STALL,
            progress,
        };
        assert_eq!(relay.read_body(Framing::UntilClose).await, outcome);
        assert!(began.elapsed() >= Duration::from_mins(1));
    }
}
