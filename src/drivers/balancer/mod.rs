//! Load balancer drivers. To add one, implement [`BalancerDriver`] and add a variant to [`Spec`].
//! Its fields are defined in `kinds/balancer.rs`.

pub mod builtin;
pub mod caddy;
pub mod certificate_files;
pub mod config_file;
pub mod driver;
pub mod file;
pub mod haproxy;
pub mod rule;
pub mod socket;
pub mod spec;
pub mod weights;

pub use self::{
    driver::{BalancerDriver, BalancerError, Measured, Pool, PoolChange, Pools},
    rule::Rule,
    spec::Spec,
};
