//! What an operator found after checking the resource of an interrupted step.

use crate::model::Fields;

/// What the operator found when checking the resource.
#[derive(Clone, Debug, PartialEq)]
pub enum Finding {
    /// The resource exists, with the outputs that its create would have returned.
    Exists(Fields),
    Absent,
}
