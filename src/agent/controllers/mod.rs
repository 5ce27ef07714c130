//! Controllers: one for each kind that the agent manages.

pub mod balancers;
pub mod bindings;
pub mod clusters;
pub mod context;
pub mod dependencies;
pub mod placements;
pub mod routes;
pub mod services;
