//! The `state key` operation, which lets an operator back up the stack's key.

use crate::{
    ops::stack::{
        Stack,
        error::{Error, Result},
    },
    secrets::keys::KEY_MISSING,
};

/// Returns the key and any earlier ones that the folder has, in the format of `TRUEUP_KEY`.
pub async fn key(stack: &Stack) -> Result<String> {
    let keys = stack.fetch_keys().await?;
    if keys.is_missing() {
        return Err(Error::Failed(KEY_MISSING.to_owned()));
    }
    let key = Some(keys.all().join(",")).filter(|key| !key.is_empty());
    key.ok_or_else(|| {
        Error::Missing("the stack has no key yet; `trueup apply` creates it".to_owned())
    })
}
