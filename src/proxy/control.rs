//! Serves the control socket, which only the state folder's owner can access.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
};

use super::Proxy;
use crate::providers::balancer::{Pool, builtin::Order};

const LARGEST_ORDER: u64 = 32 << 20;

pub async fn serve(listener: UnixListener, proxy: Arc<Proxy>) {
    loop {
        match listener.accept().await {
            // Handle requests one at a time in arrival order, so that an abandoned request cannot
            // overtake the one that corrects it.
            Ok((stream, _)) => {
                drop(tokio::time::timeout(Duration::from_secs(1), obey(stream, &proxy)).await);
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn obey(
    mut stream: UnixStream,
    Proxy { pools, idle, capacity, .. }: &Proxy,
) -> io::Result<()> {
    let mut order = Vec::new();
    (&mut stream).take(LARGEST_ORDER).read_to_end(&mut order).await?;
    let reply = match serde_json::from_slice(&order)? {
        Order::Read { pool } if pool.is_empty() => {
            serde_json::to_vec(&Pool { complaint: capacity.warning(), ..Pool::default() })
        }
        Order::Read { pool } => serde_json::to_vec(&pools.read(&pool)),
        Order::ReadAll { pools: names } => {
            serde_json::to_vec(&names.iter().map(|name| pools.read(name)).collect::<Vec<_>>())
        }
        Order::Change { pool, change } => {
            change.drain.iter().for_each(|&member| idle.close_to(member));
            pools.change(&pool, change);
            serde_json::to_vec(&pools.read(&pool))
        }
        Order::Release { pool } => {
            pools.release(&pool);
            serde_json::to_vec(&pools.read(&pool))
        }
    };
    stream.write_all(&reply?).await
}
