//! The control socket, which only the state folder's owner can reach.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
};

use super::pools::Pools;
use crate::providers::balancer::builtin::Order;

const LARGEST_ORDER: u64 = 4 << 20;

pub async fn serve(listener: UnixListener, pools: Arc<Pools>) {
    loop {
        match listener.accept().await {
            // One at a time and in the order of arrival, so an order that was given up on cannot
            // overtake the one that corrects it.
            Ok((stream, _)) => {
                drop(tokio::time::timeout(Duration::from_secs(1), obey(stream, &pools)).await);
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn obey(mut stream: UnixStream, pools: &Pools) -> io::Result<()> {
    let mut order = Vec::new();
    (&mut stream).take(LARGEST_ORDER).read_to_end(&mut order).await?;
    let pool = match serde_json::from_slice(&order)? {
        Order::Read { pool } => pool,
        Order::Change { pool, change } => {
            pools.change(&pool, change);
            pool
        }
        Order::Release { pool } => {
            pools.release(&pool);
            pool
        }
    };
    stream.write_all(&serde_json::to_vec(&pools.read(&pool))?).await
}
