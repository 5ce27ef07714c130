//! The errors that stop an operation. The variant determines the exit code.

use super::draft::Collision;
use crate::{engine::PlanError, manifest::ManifestErrors, store::StoreError};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// Bad input. Nothing was changed.
    #[error("{0}")]
    Invalid(String),
    /// Bad input that names something that does not exist.
    #[error("{0}")]
    Missing(String),
    #[error(transparent)]
    Manifest(#[from] ManifestErrors),
    /// The operator declined the prompt.
    #[error("cancelled; nothing was changed")]
    Declined,
    /// A record is not what the caller expected. Nothing was changed.
    #[error("conflict: {0}; nothing was changed")]
    Conflict(String),
    #[error(transparent)]
    Collision(#[from] Box<Collision>),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("{0}")]
    Failed(String),
}

impl From<PlanError> for Error {
    fn from(error: PlanError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl Error {
    /// Wraps an error that happened after records were written, when "nothing was changed" would be
    /// false.
    pub fn after_commit(error: impl std::fmt::Display) -> Self {
        Self::Failed(format!("the change was stored, but could not be applied: {error}"))
    }
}
