//! Decides which write, if any, brings a job or Deployment to its assignment.

use crate::runtime::cluster::{Assignment, Observed};

#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    Put,
    Scale,
    Remove,
}

/// The reasons for a write, which determine what it may overwrite.
#[derive(Clone, Copy)]
pub struct WriteReasons {
    pub count: bool,
    pub version: bool,
    pub adopts: bool,
}

/// Returns the write that is needed, if any.
pub fn next(
    noun: &str,
    wanted: &Assignment,
    found: Option<&Observed>,
    reasons: WriteReasons,
) -> Result<Option<Write>, String> {
    let name = &wanted.name;
    let Some(found) = found else {
        return match wanted.workload {
            Some(_) => Ok(Some(Write::Put)),
            None => Err(format!("there is no {noun} {name} to attach to")),
        };
    };
    if wanted.workload.is_some() {
        let is_foreign = found.owner.as_ref().is_none_or(|owner| owner.stack != wanted.owner.stack);
        if is_foreign && !reasons.adopts {
            return Err(format!(
                "{noun} {name} exists but was not created by this stack; set `attach = \"{name}\"` to manage only its instance count, or `adopt = true` to overwrite it"
            ));
        }
        let is_outdated = found.version != wanted.version();
        // It may have been created under another name for this cluster. Take ownership, so that the
        // old placement does not delete it.
        let is_taken_over = found.owner.as_ref() != Some(&wanted.owner);
        if is_taken_over || found.version.is_none() || (reasons.version && is_outdated) {
            return Ok(Some(Write::Put));
        }
    }
    Ok((reasons.count && found.count != wanted.instances).then_some(Write::Scale))
}
