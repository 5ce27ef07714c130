//! HTTP/1.0 and 1.1, towards clients and instances.

pub mod body;
pub mod client;
pub mod instance;
