//! Tests that drive the real binary, with real processes and servers on loopback.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod agent;
mod balancer;
mod console;
mod crashes;
mod demo;
mod deploys;
mod disk;
mod documents;
mod etcd;
mod files;
mod first_minutes;
mod guards;
mod harness;
mod health;
mod history;
mod hosts;
mod kubernetes;
mod logs;
mod members_file;
mod nomad;
mod outside;
mod placing;
mod plans;
mod proxy;
mod renames;
mod rollouts;
mod saved_files;
mod scaling;
mod scripts;
mod secrets;
mod services;
mod state;
mod tasks;
mod undoing;
mod variables;
