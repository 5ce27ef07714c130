//! Serves the control socket, which only the state folder's owner can access.

use std::{io, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
};

use super::Proxy;
use crate::drivers::balancer::{Pool, builtin::ControlRequest};

const LARGEST_REQUEST: u64 = 32 << 20;

pub async fn serve(listener: UnixListener, proxy: Arc<Proxy>) {
    loop {
        match listener.accept().await {
            // Handle requests one at a time in arrival order, so that an abandoned request cannot
            // overtake the one that corrects it.
            Ok((stream, _)) => {
                drop(
                    tokio::time::timeout(Duration::from_secs(1), handle_request(stream, &proxy))
                        .await,
                );
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn handle_request(
    mut stream: UnixStream,
    Proxy { pools, idle, capacity, access_log, .. }: &Proxy,
) -> io::Result<()> {
    let mut order = Vec::new();
    (&mut stream).take(LARGEST_REQUEST).read_to_end(&mut order).await?;
    let reply = match serde_json::from_slice(&order)? {
        ControlRequest::Read { pool } if pool.is_empty() => {
            serde_json::to_vec(&Pool { warning: capacity.warning(), ..Pool::default() })
        }
        ControlRequest::Read { pool } => serde_json::to_vec(&pools.read(&pool)),
        ControlRequest::ReadAll { pools: names } => {
            serde_json::to_vec(&names.iter().map(|name| pools.read(name)).collect::<Vec<_>>())
        }
        ControlRequest::Change { pool, change } => {
            change.drain.iter().for_each(|&member| idle.close_to(member));
            if let Some(rule) = &change.rule {
                access_log.switch(rule.access_log);
            }
            pools.change(&pool, change);
            serde_json::to_vec(&pools.read(&pool))
        }
        ControlRequest::Traffic => serde_json::to_vec(&pools.take_traffic()),
        ControlRequest::Release { pool } => {
            pools.release(&pool);
            serde_json::to_vec(&pools.read(&pool))
        }
    };
    stream.write_all(&reply?).await
}
