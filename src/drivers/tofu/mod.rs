//! A client for OpenTofu's provider plug-ins: fetches them, starts them, and speaks protocols 5
//! and 6 to them. It knows nothing about records or entries.
//!
//! | module | job |
//! | --- | --- |
//! | [`install`] | finds or downloads a provider's program, and pins it |
//! | [`plugin`], [`wire`] | one running provider, and the messages that it takes |
//! | [`pool`] | one process for each configured provider, for as long as an operation runs |
//! | [`catalog`], [`schema`] | a provider's types, cached on disk; the attributes of one type |
//! | [`value`], [`config`], [`proposed`] | typed values; inputs as such values; their merge with a state |

pub mod catalog;
pub mod config;
pub mod install;
pub mod plugin;
pub mod pool;
pub mod proposed;
pub mod schema;
pub mod value;
mod wire;
