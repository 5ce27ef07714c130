//! Validates changes to records, and writes them together with their history.

pub mod autoscaled;
pub mod batch;
pub mod edit;
pub mod environments;
pub mod history_writer;
pub mod images;
pub mod launch_check;
pub mod migration;
pub mod providers;
pub mod records;
pub mod relations;
pub mod secrets;
pub mod staging;
