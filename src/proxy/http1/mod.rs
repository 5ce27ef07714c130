//! The bodies of HTTP/1.0 and 1.1, and the replies of instances that speak them.

pub mod body;
mod instance;
