//! How a runtime's call can go wrong.

use std::fmt;

#[derive(Clone, Debug, PartialEq)]
pub enum Failure {
    Failed(String),
    /// What runs the instances did not answer, so nothing may be concluded about them.
    Unknown(String),
}

impl From<String> for Failure {
    fn from(why: String) -> Self {
        Self::Failed(why)
    }
}

impl From<Failure> for String {
    fn from((Failure::Failed(why) | Failure::Unknown(why)): Failure) -> Self {
        why
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Failed(why) | Self::Unknown(why)) = self;
        f.write_str(why)
    }
}

impl Failure {
    /// Changes the message of a definite failure.
    #[must_use]
    pub fn explained(self, explain: impl FnOnce(String) -> String) -> Self {
        match self {
            Self::Failed(why) => Self::Failed(explain(why)),
            unknown @ Self::Unknown(_) => unknown,
        }
    }
}
