//! What the engine needs from a kind of resource.
//!
//! `read`, `create`, `update` and `delete` get entries with the secrets' values in them, and the
//! engine masks what they return. The other methods never see a value.

use std::time::Duration;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use super::Call;
use crate::model::{Address, Difference, Entry, Fields, Observation, quoting::Syntax};

pub trait Providers: Send + Sync {
    fn provider(&self, kind: &str) -> &dyn Provider;

    fn runs_once(&self, address: &Address) -> bool {
        self.provider(address.kind()).editor().is_some_and(Editor::runs_once)
    }
}

#[async_trait]
pub trait Provider: Send + Sync {
    /// The part of a spec that describes the real thing, with its references still in it.
    fn inputs(&self, spec: &Fields) -> Fields;

    /// How values are to be quoted in the input with this dotted name.
    fn syntax(&self, _field: &str) -> Syntax {
        Syntax::Plain
    }

    /// Looks at the real thing, and never changes it.
    async fn read(&self, entry: &Entry, call: &Call) -> Observation;

    /// For a step or a read, where neither the record nor the operator gives one.
    fn default_timeout(&self) -> Duration {
        Duration::from_secs(30)
    }

    /// For how long past its deadline a call may go on, to end what it has started.
    fn grace(&self) -> Duration {
        Duration::ZERO
    }

    /// Of a kind that the agent changes: whether the edits that lead to `inputs` leave its outputs
    /// as they are.
    fn keeps_outputs(&self, _inputs: &Fields, _edits: &[Difference]) -> bool {
        false
    }

    /// Whether these edits have the agent delete things, to make them anew elsewhere.
    fn remakes(&self, _edits: &[Difference]) -> bool {
        false
    }

    /// `None` for kinds that only the agent changes.
    fn editor(&self) -> Option<&dyn Editor>;
}

/// Changes real things, in the process of the operator who asked.
#[async_trait]
pub trait Editor: Send + Sync {
    /// Names the real thing, where the inputs alone do. With `None`, each create makes another.
    fn identity(&self, inputs: &Fields) -> Option<String>;

    /// The same, after looking through whatever lets one thing go by two identities, such as links.
    async fn locate(&self, inputs: &Fields) -> Option<String> {
        self.identity(inputs)
    }

    /// For a thing that gets its name when it is made: inputs that would name it, from its outputs.
    fn found_at(&self, _outputs: &Fields) -> Option<Fields> {
        None
    }

    /// How a thing gets from one set of inputs to another. For a repair the two are equal.
    fn method(&self, from: &Fields, to: &Fields) -> Method {
        if self.identity(from) == self.identity(to) { Method::Update } else { Method::CreateFirst }
    }

    /// The inputs that say how to reach the thing, and not what it is. Changing them takes no step.
    fn means(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether the thing stays on the machine that made it, so that a move is a delete and a create.
    fn is_bound_to_place(&self) -> bool {
        false
    }

    /// Whether a read by these inputs can tell, before a create, that the thing is there already.
    fn can_look_first(&self, inputs: &Fields) -> bool {
        self.identity(inputs).is_some()
    }

    /// The inputs in which a secret only gives access. Rotating it takes no step.
    fn credentials(&self) -> &'static [&'static str] {
        &[]
    }

    /// The inputs that a delete has no use for, so that it does not need their secrets.
    fn payload(&self) -> &'static [&'static str] {
        &[]
    }

    /// Whether a change to it is quick, loads no server, and can always be settled by a read.
    fn is_light(&self, _spec: &Fields) -> bool {
        false
    }

    /// Whether a create or an update is a run, under the rules of [`super::once`].
    fn runs_once(&self) -> bool {
        false
    }

    /// How much a read of this entry can tell.
    fn insight(&self, _entry: &Entry) -> Insight {
        Insight::Content
    }

    /// The outputs that follow from the inputs, and from the outputs of the thing so far where it
    /// stays. The rest are unknown until apply.
    fn predict(&self, inputs: &Fields, kept: &Fields) -> Fields;

    /// Uses a thing that is already there and equal. One that differs is a failure, unless the
    /// call may overwrite it.
    async fn create(&self, new: &Entry, call: &Call) -> Result<Applied, Fault>;

    /// `new` starts with the outputs and the private state of `old`, and keeps the outputs that
    /// this does not give anew.
    async fn update(&self, old: &Entry, new: &Entry, call: &Call) -> Result<Applied, Fault>;

    /// Succeeds where the thing is already gone.
    async fn delete(&self, entry: &Entry, call: &Call) -> Result<(), Fault>;

    /// Ends and clears away whatever the dead owner of this entry's step left behind.
    async fn abandon(&self, _entry: &Entry) {}

    /// What of that it has left running. Nobody can say how the step went until that has ended.
    fn straggler(&self, _entry: &Entry) -> Option<String> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Update,
    /// A replacement in which old and new can be there together.
    CreateFirst,
    DeleteFirst,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Insight {
    /// Whether it is there, and whether it is as the inputs say.
    Content,
    Existence,
    None {
        why: &'static str,
        /// The output without which the thing cannot be found again.
        needs: Option<&'static str>,
    },
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Applied {
    pub outputs: Fields,
    pub private: Fields,
    /// A partial failure: it exists, but is not healthy.
    pub problems: Vec<String>,
    /// Of a create: the thing was there already, or may have been.
    #[serde(default)]
    pub found: bool,
    /// From [`Call::warn`].
    #[serde(default)]
    pub warnings: Vec<String>,
}

/// What a read just before a create has shown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Before {
    #[default]
    Unknown,
    Absent,
    Present,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fault {
    /// The change did not happen.
    Failed(String),
    /// It may have happened. The step stays in the snapshot until a read can tell.
    Unknown(String),
    /// A create has failed, and may have made its thing first. It stays in the snapshot likewise.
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
