//! Instance counts of services: the count that the operator sees, staged counts, and their limits.

use super::Console;
use crate::{
    kinds::service,
    model::{Address, Record},
    ops::{Count, Edit, Request},
};

/// An uncommitted instance count, and the count that the operator saw before changing it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Staged {
    pub seen: u32,
    pub count: u32,
}

impl Console {
    /// Returns the count that the service will have once this console's pending scale requests are
    /// stored.
    pub fn expected_count(&self, record: &Record) -> u32 {
        let sent = self.running_jobs().filter_map(|(_, job)| match &job.request {
            Request::Change { name, edit: Edit::Merge(draft), .. }
                if name == record.address.as_str() =>
            {
                draft.as_count()
            }
            _ => None,
        });
        sent.fold(
            service::count(&record.spec),
            |count, (from, to)| if count == from { to } else { count },
        )
    }

    pub fn within_bounds(&self, address: &Address, wanted: i64) -> Result<u32, String> {
        let record =
            self.store.records.get(address).ok_or_else(|| format!("{address} no longer exists"))?;
        let bounds = service::bounds(&record.spec);
        u32::try_from(wanted).ok().filter(|wanted| bounds.contains(wanted)).ok_or_else(|| {
            format!("{address} must have from {} to {} instances", bounds.start(), bounds.end())
        })
    }

    /// Returns each service's new count for the typed input (`N`, `+N` or `-N`).
    pub fn typed_counts(
        &self,
        services: &[(Address, u32)],
        typed: &str,
    ) -> Result<Vec<(Address, Staged)>, String> {
        let count: Count = typed.trim().parse()?;
        let one = |&(ref address, seen): &(Address, u32)| {
            let wanted = match count {
                Count::To(count) => count.into(),
                Count::By(step) => i64::from(seen) + step,
                Count::Auto => return Err("`auto` is not a count".to_owned()),
            };
            Ok((address.clone(), Staged { seen, count: self.within_bounds(address, wanted)? }))
        };
        services.iter().map(one).collect()
    }
}
