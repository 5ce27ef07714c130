//! Resolves the names that an operator types to addresses.

use std::collections::BTreeSet;

use super::{
    Stack,
    error::{Error, Result},
    guard::RecordView,
};
use crate::{
    model::{Address, text},
    store::{Range, State, keys},
};

/// Returns the one address in `known` that matches `name`.
pub fn pick(name: &str, known: &BTreeSet<Address>) -> Result<Address> {
    let matching: Vec<_> = match name.parse::<Address>() {
        Ok(address) if address.part().is_some() => {
            return Err(Error::Invalid(format!(
                "{address} is a part of {}; name the record",
                address.root()
            )));
        }
        Ok(address) => known.get(&address).into_iter().collect(),
        Err(_) => known.iter().filter(|address| address.name() == name).collect(),
    };
    match matching[..] {
        [only] => Ok(only.clone()),
        [] if known.is_empty() => Err(Error::Missing(format!(
            "there is no `{name}`: nothing is applied here; run `trueup apply` to apply the manifest"
        ))),
        [] => {
            let spelled = known
                .iter()
                .map(|address| if name.contains('.') { address.as_str() } else { address.name() });
            Err(Error::Missing(format!(
                "there is no `{name}`{}",
                text::suggestion(name, &spelled.collect::<Vec<_>>())
            )))
        }
        _ => Err(Error::Invalid(format!(
            "`{name}` could be {}; give the full address",
            text::listed(matching)
        ))),
    }
}

/// Splits `web[2]` into a record name and an instance index.
pub fn split_index(name: &str) -> Result<(&str, Option<u32>)> {
    let Some((record, rest)) = name.split_once('[') else { return Ok((name, None)) };
    let index = rest.strip_suffix(']').and_then(|digits| digits.parse().ok());
    let wrong =
        || Error::Invalid(format!("`{name}` is not a valid instance; write it like {record}[0]"));
    Ok((record, Some(index.ok_or_else(wrong)?)))
}

/// Resolves each name, or returns all of `known` if there are no names.
pub fn pick_all(names: &[String], known: BTreeSet<Address>) -> Result<BTreeSet<Address>> {
    if names.is_empty() { Ok(known) } else { names.iter().map(|name| pick(name, &known)).collect() }
}

/// Finds a record without listing the others. If a bare name matches several, the one of `kind` is
/// chosen.
pub async fn find(stack: &Stack, name: &str, kind: Option<&str>) -> Result<Address> {
    let candidates =
        stack.kinds.names().into_iter().filter_map(|kind| Address::new(kind, name).ok());
    let ranges: Vec<_> =
        candidates.chain(name.parse()).map(|address| Range::Key(keys::record(&address))).collect();
    let mut found = State::load(&*stack.store, &ranges).await?;
    if found.records.is_empty() {
        found = State::load(&*stack.store, &[Range::prefix(keys::RECORDS)]).await?;
    } else if let Some(preferred) =
        found.records.keys().find(|address| Some(address.kind()) == kind)
    {
        return Ok(preferred.clone());
    }
    pick(name, &found.records.into_keys().collect())
}

/// Like [`find`], and also finds a deleted record whose history is kept.
pub async fn find_any(stack: &Stack, name: &str, kind: Option<&str>) -> Result<Address> {
    let present = find(stack, name, kind).await;
    if !matches!(present, Err(Error::Missing(_))) {
        return present;
    }
    let deleted =
        State::load(&*stack.store, &[Range::prefix(keys::DELETED_RECORDS)]).await?.deleted;
    match pick(name, &deleted.into_keys().collect()) {
        Err(Error::Missing(_)) => present,
        past => past,
    }
}

/// Returns the named record, or all records.
pub async fn get(stack: &Stack, name: Option<&str>) -> Result<Vec<RecordView>> {
    let range = match name {
        Some(name) => Range::Key(keys::record(&find(stack, name, None).await?)),
        None => Range::prefix(keys::RECORDS),
    };
    let mut records: Vec<_> = State::load(&*stack.store, &[range])
        .await?
        .records
        .values()
        .map(RecordView::from)
        .collect();
    records.sort_by_key(|record| stack.kinds.rank(&record.address));
    Ok(records)
}
