//! Works out what a change would do, without making it.

pub mod preview;
pub mod proposal;
pub mod reads;
pub mod restarts;
pub mod scaling;
mod traffic;
pub mod validate;
mod volumes;
