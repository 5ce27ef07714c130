//! Clients for the outside systems that trueup configures.

pub mod balancer;
pub mod tofu;
