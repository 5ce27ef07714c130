//! What the engine needs from a kind of resource.

use std::time::Duration;

use async_trait::async_trait;

use crate::model::{Entry, Fields, Observation};

pub trait Providers: Send + Sync {
    fn provider(&self, kind: &str) -> &dyn Provider;
}

#[async_trait]
pub trait Provider: Send + Sync {
    /// The part of a spec that describes the real thing, with its references still in it.
    fn inputs(&self, spec: &Fields) -> Fields;

    /// Looks at the real thing, and never changes it.
    async fn read(&self, entry: &Entry) -> Observation;

    /// `None` for kinds that only the agent changes.
    fn editor(&self) -> Option<&dyn Editor>;
}

impl dyn Provider + '_ {
    pub(super) async fn read_within(&self, entry: &Entry, limit: Duration) -> Observation {
        super::within(limit, self.read(entry)).await.unwrap_or_else(Observation::unknown)
    }
}

/// Changes real things, in the process of the operator who asked.
#[async_trait]
pub trait Editor: Send + Sync {
    /// Names the real thing, from the inputs alone. Another identity means a replacement.
    fn identity(&self, inputs: &Fields) -> String;

    /// The same, after looking through whatever lets one thing go by two identities, such as links.
    async fn locate(&self, inputs: &Fields) -> String {
        self.identity(inputs)
    }

    /// The outputs that follow from the inputs alone. The rest are unknown until apply.
    fn predict(&self, inputs: &Fields) -> Fields;

    /// Adopts a thing that is already there and equal. One that differs is a failure, unless
    /// `overwrite` is set.
    async fn create(&self, new: &Entry, overwrite: bool) -> Result<Applied, Fault>;

    async fn update(&self, old: &Entry, new: &Entry) -> Result<Applied, Fault>;

    /// Succeeds where the thing is already gone.
    async fn delete(&self, entry: &Entry) -> Result<(), Fault>;
}

#[derive(Debug, Default)]
pub struct Applied {
    pub outputs: Fields,
    pub private: Fields,
    /// A partial failure: it exists, but is not healthy.
    pub problems: Vec<String>,
}

#[derive(Debug)]
pub enum Fault {
    /// The change did not happen.
    Failed(String),
    /// It may have happened. The step stays in the snapshot until a read can tell.
    Unknown(String),
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}
