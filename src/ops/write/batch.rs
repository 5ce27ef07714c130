//! Writes a change to many records. It is one commit if the store allows that size, and otherwise
//! several, ordered so that the state is valid after each.

use std::collections::{BTreeMap, BTreeSet};

use super::history_writer::Written;
use crate::{
    model::{
        Address, Planned, Record, Revision,
        quoting::Syntax,
        template::{self, Reference},
        text,
    },
    ops::stack::error::{Error, Result},
    store::{Commit, Compare, Session, Store, StoreError, Txn, keys},
};

/// The writes that must go in the same commit.
#[derive(Default)]
pub struct Part {
    pub txn: Txn,
    /// The record that this part changes, if any.
    pub written: Option<Written>,
    /// The records that it newly references and that earlier parts write.
    pub needs: Vec<Address>,
}

impl From<Txn> for Part {
    fn from(txn: Txn) -> Self {
        Self { txn, ..Self::default() }
    }
}

#[derive(Default)]
pub struct Batch {
    /// Writes that go in the first commit.
    pub txn: Txn,
    pub parts: Vec<Part>,
    /// Writes that are added to the first commit only if the change takes several.
    pub if_split: Txn,
}

impl From<Txn> for Batch {
    fn from(txn: Txn) -> Self {
        Self { txn, ..Self::default() }
    }
}

/// The revision at which each record was stored.
#[derive(Default)]
pub struct Committed(BTreeMap<Address, Revision>);

impl Committed {
    pub fn revision(&self, address: &Address) -> Revision {
        self.0.get(address).copied().unwrap_or_default()
    }
}

/// Refuses a record that exceeds its size limit once its variables are substituted. On etcd, a
/// record must also fit in one commit with its history copy, and in one remote call with its old
/// entry.
pub fn refuse_if_oversized(store: &dyn Store, changes: &Changes) -> Result<()> {
    for record in changes.values().flatten().filter(|record| !record.vars.is_empty()) {
        let lookup = |reference: &Reference| match reference {
            Reference::Var(var) if record.vars.contains_key(var.name()) => {
                Planned::Known(record.vars[var.name()].as_str().into())
            }
            _ => Planned::unknown(),
        };
        template::fill(&record.spec, |_| Syntax::Plain, lookup)
            .map_err(|why| Error::Invalid(format!("{}.{why}", record.address)))?;
    }
    let most = store.capacity() / 5 * 2;
    for record in changes.values().flatten().filter(|_| store.capacity() < usize::MAX) {
        let size = serde_json::to_vec(record).map_or(0, |bytes| bytes.len());
        if size > most {
            let [size, most] = [size, most].map(|bytes| text::size(bytes as u64));
            return Err(Error::Invalid(format!(
                "{} is too large for this store: its spec and manifest values take {size}, and the limit is {most}; nothing was changed",
                record.address
            )));
        }
    }
    Ok(())
}

impl Batch {
    pub fn is_empty(&self) -> bool {
        self.txn.is_empty() && self.parts.is_empty()
    }

    pub fn written(&self) -> impl Iterator<Item = &Written> {
        self.parts.iter().filter_map(|part| part.written.as_ref())
    }

    /// Splits the batch into commits. The first has the compares of all, so a stale change writes
    /// nothing.
    fn commits(self, capacity: usize) -> Result<Vec<(Txn, Vec<Address>)>, StoreError> {
        let Self { mut txn, parts, if_split } = self;
        let sizes: Vec<_> = parts.iter().map(|part| part.txn.size()).collect();
        if txn.size() + sizes.iter().sum::<usize>() > capacity {
            txn.append(if_split);
        }
        let mut room = capacity.saturating_sub(txn.size());
        let (mut commits, mut own) = (vec![(txn, Vec::new())], BTreeSet::new());
        for (Part { txn, written, needs }, size) in parts.into_iter().zip(sizes) {
            if size > capacity {
                return Err(StoreError::TooLarge { size, most: capacity });
            }
            if size > room {
                commits.push(Default::default());
                (room, own) = (capacity, BTreeSet::new());
            }
            room -= size;
            let last = commits.len() - 1;
            if last > 0 {
                commits[0].0.compares.extend(txn.compares.iter().cloned());
                let earlier = needs.iter().filter(|need| !own.contains(*need));
                commits[last]
                    .0
                    .compares
                    .extend(earlier.map(|it| Compare::Exists(keys::record(it))));
                own.extend(written.as_ref().map(|written| written.address.clone()));
            }
            commits[last].0.append(txn);
            commits[last].1.extend(written.map(|written| written.address));
        }
        Ok(commits)
    }

    /// Commits the batch. Returns `None` if the store had changed and nothing was written.
    pub async fn commit(self, session: &Session) -> Result<Option<Committed>> {
        let commits = self.commits(session.store().capacity())?;
        let (count, mut committed) = (commits.len(), Committed::default());
        for (done, (txn, addresses)) in commits.into_iter().enumerate() {
            let why = match session.commit(txn).await.map(Commit::revision) {
                Ok(Some(revision)) => {
                    committed.0.extend(addresses.into_iter().map(|address| (address, revision)));
                    continue;
                }
                Ok(None) if done == 0 => return Ok(None),
                Err(error) if done == 0 => return Err(error.into()),
                Err(StoreError::Unconfirmed(why)) => {
                    let which =
                        format!("{why}; this was commit {} of {count} for this change", done + 1);
                    return Err(StoreError::Unconfirmed(which).into());
                }
                Ok(None) => "someone else changed a record in the next commit".to_owned(),
                Err(error) => error.to_string(),
            };
            return Err(Error::Failed(format!(
                "this change takes {count} commits, of which {done} are stored: {why}. The stored state is valid; run the command again to store the rest"
            )));
        }
        Ok(Some(committed))
    }
}

/// The new value of each changed record, or `None` for a deleted one.
pub type Changes = BTreeMap<Address, Option<Record>>;
