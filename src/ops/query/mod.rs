//! Read-only views of a stack: status, history and logs.

pub mod autoscalers;
pub mod condition;
pub mod events;
pub mod history;
pub mod instances;
pub mod interruption;
pub mod logs;
pub mod observer;
pub mod overrides;
pub mod places;
pub mod rollouts;
pub mod status;
pub mod targets;
pub mod tasks;
pub mod verdict;
