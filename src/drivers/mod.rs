//! Clients for the outside systems that trueup configures.

pub mod balancer;
