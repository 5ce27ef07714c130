//! Runtimes: the places where instances run.

pub mod cluster;
pub mod command;
pub mod process;
pub mod spec;
