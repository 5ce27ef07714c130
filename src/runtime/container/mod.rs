//! Containers, run through the Docker Engine API, which Podman also serves.
//!
//! | module | job |
//! | --- | --- |
//! | [`engine`], [`owner`] | the connection; the labels that mark what is this folder's |
//! | [`image`], [`build`], [`build_context`], [`credentials`] | turn `image` or `build` into one exact image |
//! | [`network`], [`forwarder`], [`volumes`] | what containers are connected to |
//! | [`config`], [`shell`] | the request that creates a container |
//! | [`runtime`], [`instance`], [`output`], [`probe`] | a service's instances |
//! | [`one_off`], [`attach`] | tasks, `pre_start`, `run` and shells |
//! | [`upkeep`], [`cleanup`] | keep the network up; remove what a killed process has left behind |

mod attach;
mod build;
mod build_context;
pub mod cleanup;
mod config;
mod credentials;
mod engine;
pub mod forwarder;
pub mod image;
mod instance;
mod network;
pub mod one_off;
mod output;
mod owner;
mod probe;
mod runtime;
mod shell;
mod upkeep;
pub mod volumes;

pub use self::{probe::observe, runtime::ContainerRuntime};
