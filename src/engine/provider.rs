//! The traits that a resource kind implements for the engine.
//!
//! `read`, `create`, `update` and `delete` receive entries with secret values substituted, and the
//! engine masks what they return. The other methods never see a secret value.

use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::{call::Call, consult::ResourcePlanner};
use crate::model::{
    Address, Difference, Entry, FieldFlags, Fields, Observation, Planned, quoting::Syntax,
};

pub trait Providers: Send + Sync {
    fn provider(&self, kind: &str) -> &dyn Provider;

    fn runs_once(&self, address: &Address) -> bool {
        self.provider(address.kind()).editor().is_some_and(Editor::runs_once)
    }
}

#[async_trait]
pub trait Provider: Send + Sync {
    /// Returns the part of a spec that describes the resource, with its references unresolved.
    fn inputs(&self, spec: &Fields) -> Fields;

    /// Returns how values must be quoted in the input with this dotted name.
    fn syntax(&self, _field: &str) -> Syntax {
        Syntax::Plain
    }

    /// Returns another resource's output as a resource with this spec has to use it.
    fn localise(&self, _spec: &Fields, output: serde_json::Value) -> serde_json::Value {
        output
    }

    /// Reads the resource without changing it.
    async fn read(&self, entry: &Entry, call: &Call) -> Observation;

    /// Returns the timeout of a step or a read when neither the record nor the operator sets one.
    fn default_timeout(&self) -> Duration {
        Duration::from_secs(30)
    }

    /// Returns how long a call may continue past its deadline, to stop what it has started.
    fn grace(&self) -> Duration {
        Duration::ZERO
    }

    /// For a kind that the agent manages: whether the edits that lead to `inputs` leave its outputs
    /// unchanged.
    fn keeps_outputs(&self, _inputs: &Fields, _edits: &[Difference]) -> bool {
        false
    }

    /// Whether these edits make the agent delete resources and recreate them elsewhere.
    fn recreates(&self, _edits: &[Difference]) -> bool {
        false
    }

    /// Returns `None` for kinds that only the agent changes.
    fn editor(&self) -> Option<&dyn Editor>;
}

/// Creates, updates and deletes resources, in the process of the operator who requested the change.
#[async_trait]
pub trait Editor: Send + Sync {
    /// Returns the resource's name, if the inputs alone determine it. With `None`, each create
    /// produces a new resource.
    fn identity(&self, inputs: &Fields) -> Option<String>;

    /// Like `identity`, but resolves aliases, such as symbolic links, that give one resource two
    /// names.
    async fn locate(&self, inputs: &Fields) -> Option<String> {
        self.identity(inputs)
    }

    /// For a resource that is named on creation: returns inputs that would name it, based on its
    /// outputs.
    fn found_at(&self, _outputs: &Fields) -> Option<Fields> {
        None
    }

    /// Returns how to take a resource from one set of inputs to another. For a repair the two are
    /// equal.
    fn method(&self, from: &Fields, to: &Fields) -> Method {
        if self.identity(from) == self.identity(to) { Method::Update } else { Method::CreateFirst }
    }

    /// Returns how the engine treats the input with this dotted name.
    fn field_flags(&self, _field: &str) -> FieldFlags {
        FieldFlags::default()
    }

    /// Whether the resource stays on the machine that created it, so that a move is a delete and a
    /// create.
    fn is_bound_to_place(&self) -> bool {
        false
    }

    /// Whether a read with these inputs can detect, before a create, that the resource already
    /// exists.
    fn can_read_before_create(&self, inputs: &Fields) -> bool {
        self.identity(inputs).is_some()
    }

    /// Whether a change to the resource is quick, puts no load on a server, and can always be
    /// resolved by a read.
    fn is_light(&self, _spec: &Fields) -> bool {
        false
    }

    /// Returns the planner of a kind that works out its own changes, in place of `method` and
    /// `predict`. Its `create` and `update` carry out [`Call::saved_plan`].
    fn planner(&self) -> Option<&dyn ResourcePlanner> {
        None
    }

    /// Whether other entries are reached through this kind's, which they name. Such an entry is
    /// never taken over under a new name.
    fn gives_access(&self) -> bool {
        false
    }

    /// Whether a create or an update is a run, under the rules of [`super::once`].
    fn runs_once(&self) -> bool {
        false
    }

    /// For a run-once kind: whether the agent runs these inputs later, so that a step only stores
    /// them.
    fn is_scheduled(&self, _inputs: &Fields) -> bool {
        false
    }

    /// Returns how much a read of this entry can determine.
    fn read_capability(&self, _entry: &Entry) -> ReadCapability {
        ReadCapability::Content
    }

    /// Returns the outputs that follow from the inputs and, if the resource is kept, from its
    /// current outputs. The rest are unknown until apply.
    fn predict(&self, inputs: &Fields, kept: &Fields) -> Fields;

    /// Like `predict`, for a plan in which some inputs are only known after apply.
    fn predict_partial(&self, _inputs: &Planned, _kept: &Fields) -> Option<Planned> {
        None
    }

    /// Creates the resource, or reuses an identical one that already exists. Fails if a different
    /// one exists, unless the call may overwrite it.
    async fn create(&self, new: &Entry, call: &Call) -> Result<Applied, Fault>;

    /// Updates the resource. `new` starts with the outputs and the private state of `old`, and
    /// keeps any output that this call does not return.
    async fn update(&self, old: &Entry, new: &Entry, call: &Call) -> Result<Applied, Fault>;

    /// Deletes the resource. Succeeds if it is already missing.
    async fn delete(&self, entry: &Entry, call: &Call) -> Result<(), Fault>;

    /// Stops and cleans up whatever the dead owner of this entry's step left behind.
    async fn abandon(&self, _entry: &Entry) {}

    /// Describes what that owner left running, if anything. The step's outcome is unknown until
    /// that has exited.
    fn leftover_process(&self, _entry: &Entry) -> Option<String> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Update,
    /// A replacement in which the old and the new resource can exist together.
    CreateFirst,
    DeleteFirst,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadCapability {
    /// A read shows whether the resource exists and whether it matches the inputs.
    Content,
    Existence,
    None {
        why: &'static str,
        /// The output that is needed to find the resource again.
        needs: Option<&'static str>,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Applied {
    pub outputs: Fields,
    pub private: Fields,
    /// A partial failure: the resource exists, but is not healthy.
    pub problems: Vec<String>,
    /// For a create: the resource already existed, or may have.
    #[serde(default)]
    pub found: bool,
    /// From [`Call::warn`].
    #[serde(default)]
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// The change did not happen.
    Failed(String),
    /// The change may have happened. The step stays in flight until a read can resolve it.
    Unknown(String),
    /// A create failed, but may have created the resource first. This step also stays in flight.
    Partway(String),
}

impl Fault {
    pub fn cause(self) -> String {
        let (Self::Failed(cause) | Self::Unknown(cause) | Self::Partway(cause)) = self;
        cause
    }
}

impl From<String> for Fault {
    fn from(cause: String) -> Self {
        Self::Failed(cause)
    }
}
