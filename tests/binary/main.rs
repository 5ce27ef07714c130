//! Tests that drive the real binary, with real processes and servers on loopback.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod agent;
mod balancer;
mod console;
mod demo;
mod documents;
mod files;
mod guards;
mod harness;
mod proxy;
mod renames;
mod scaling;
mod services;
