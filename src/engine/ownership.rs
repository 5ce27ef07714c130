//! Ensures that no resource has two owners. An entry names the resource that it owns, and a key in
//! the store names that resource's owner; both are written before the create's side effect.
//! Ownership is transferred in one commit, which moves the entry to the other address.

use crate::{
    model::{Address, Entry},
    store::{self, Store, Txn, keys},
};

/// Returns the owner of the resource that `new` names, and makes `txn` fail if that changes.
pub async fn owner(
    store: &dyn Store,
    txn: &mut Txn,
    new: &Entry,
) -> store::Result<Option<Address>> {
    let Some(key) = keys::owner(new) else { return Ok(None) };
    let owner = store::read::<Address>(store, &key).await?;
    txn.expect(key, owner.as_ref().map(|owner| owner.revision));
    Ok(owner.map(|owner| owner.value))
}
