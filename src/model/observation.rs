//! The result of reading a resource.

use serde::{Deserialize, Serialize};

use super::{Difference, Fields, Generation, Timestamp, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "seen", rename_all = "snake_case")]
pub enum Observation {
    Present {
        /// The differences from the applied values to the observed ones. Fields not listed are as
        /// applied.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        drift: Vec<Difference>,
        #[serde(default, skip_serializing_if = "Fields::is_empty")]
        outputs: Fields,
        /// Why the resource is not healthy.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        problems: Vec<String>,
        /// The kind's private state, if the read has changed it. `outputs` then has all outputs.
        #[serde(default, skip_serializing_if = "Fields::is_empty")]
        private: Fields,
    },
    Absent,
    /// The read failed or was inconclusive. Nothing may be concluded from this.
    Unknown {
        reason: String,
    },
}

impl Observation {
    pub fn present(drift: Vec<Difference>, outputs: Fields) -> Self {
        Self::Present { drift, outputs, problems: Vec::new(), private: Fields::new() }
    }

    pub fn unhealthy(problem: impl Into<String>) -> Self {
        Self::Present {
            drift: Vec::new(),
            outputs: Fields::new(),
            problems: vec![problem.into()],
            private: Fields::new(),
        }
    }

    pub fn unknown(reason: impl Into<String>) -> Self {
        Self::Unknown { reason: reason.into() }
    }

    pub fn drift(&self) -> &[Difference] {
        match self {
            Self::Present { drift, .. } => drift,
            _ => &[],
        }
    }

    pub fn problems(&self) -> &[String] {
        match self {
            Self::Present { problems, .. } => problems,
            _ => &[],
        }
    }

    /// Returns the message for the operator, if there is anything to report.
    pub fn finding(&self) -> Option<String> {
        match self {
            Self::Absent => Some("drifted: missing".to_owned()),
            Self::Unknown { reason } => Some(reason.clone()),
            Self::Present { drift, .. } if !drift.is_empty() => {
                Some(format!("drifted: {}", text::listed(drift.iter().map(|d| &d.field))))
            }
            Self::Present { problems, .. } if !problems.is_empty() => {
                Some(format!("unhealthy: {}", problems.join("; ")))
            }
            Self::Present { .. } => None,
        }
    }
}

/// An observation of one copy of an address, with the time of the read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredObservation {
    pub generation: Generation,
    pub at: Timestamp,
    pub observation: Observation,
    /// If `observation` is unknown, the last observation that was not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier: Option<Observation>,
}

impl StoredObservation {
    /// Returns the latest conclusive observation. An inconclusive read does not override it.
    pub fn known(&self) -> Option<&Observation> {
        match &self.observation {
            Observation::Unknown { .. } => self.earlier.as_ref(),
            known => Some(known),
        }
    }
}
