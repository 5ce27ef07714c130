//! Connections whose bytes are passed on as they are: upgraded ones, and those of TCP routes.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use tokio::{
    io::{ReadHalf, WriteHalf},
    net::TcpStream,
    time::{Instant, sleep, timeout},
};

use super::{
    Proxy,
    body::{Fault, Progress, Sink, relay},
    headers::Framing,
    http1::body::{BodyReader, BodyWriter},
    pool::{Hold, Pick},
    stream::{self, Reader, STALL, Socket, Stream},
};
use crate::model::Span;

/// Copies bytes in both directions. Once one end has closed its side, the other may pause for no
/// longer than `pause`.
pub async fn tunnel(client: &mut Stream, instance: &mut Stream, pause: Duration) {
    copy(client, instance, pause, STALL).await;
}

async fn copy(client: &mut Stream, instance: &mut Stream, pause: Duration, stall: Duration) {
    let (has_closed, progress) = (AtomicBool::new(false), Progress::since(Instant::now()));
    let pass = async |from: &mut Reader<ReadHalf<Socket>>, to: &mut WriteHalf<Socket>| {
        let mut to = BodyWriter { to, out: Vec::new(), framing: Framing::UntilClose, stall };
        let read = relay(&mut BodyReader::new(from, Framing::UntilClose), &mut to, &progress).await;
        if read != Err(Fault::Receiver) {
            to.flush().await?;
        }
        read?;
        has_closed.store(true, Relaxed);
        to.abort().await;
        Ok::<_, Fault>(())
    };
    let abandoned = async {
        while !has_closed.load(Relaxed) || progress.last().at.elapsed() < pause {
            sleep(pause).await;
        }
    };
    let up = pass(&mut client.reader, &mut instance.writer);
    let down = pass(&mut instance.reader, &mut client.writer);
    tokio::select! {
        _ = futures_util::future::try_join(up, down) => {}
        () = abandoned => {}
    }
}

/// Connects a client of the TCP route on `listen` to a member. The connection counts as one
/// request, which lasts until it is closed.
pub async fn serve_tcp(proxy: &Proxy, client: TcpStream, listen: SocketAddr) {
    let (arrived, mut tried, mut hold) = (Instant::now(), Vec::new(), Hold::default());
    while let Some((pool, _)) = proxy.pools.on_port(listen) {
        let Ok(file) = timeout(STALL, proxy.capacity.for_request()).await else {
            return pool.meter.count_unanswered();
        };
        let member = match pool.pick(&tried, &hold) {
            Pick::Member(member) => member,
            Pick::Wait(change) => {
                drop(file);
                tried.clear();
                match hold.wait(&pool, change).await {
                    Ok(()) => continue,
                    Err(_) => return pool.meter.count_unanswered(),
                }
            }
            Pick::Nothing => return pool.meter.count_unanswered(),
        };
        tried.push(*member);
        let began = Instant::now();
        let Ok(instance) = stream::connect(*member).await else {
            pool.meter.count_failed_attempt(*member);
            continue;
        };
        pool.meter.count(|tally| {
            tally.total.record(false, Some(arrived.elapsed()));
            tally.counts(*member).record(false, Some(began.elapsed()));
        });
        // A database client may stop reading for as long as it works on a batch of rows.
        let (mut client, mut instance) = (Stream::plain(client), Stream::plain(instance));
        return copy(&mut client, &mut instance, STALL, Span::LONGEST).await;
    }
}
