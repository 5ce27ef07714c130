//! Serves clients' connections.

pub mod http1;
mod http2;
