//! Routes a provider call to the hosts of its entry. The process that requested a step plans and
//! journals it; only the provider call runs on the other machine, with that machine's secrets.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    call::Before,
    caller::Caller,
    progress::Progress,
    provider::{Applied, Fault},
    provider_call::{Left, ProviderAction, ProviderCall, Reply},
    resolve,
};
use crate::{
    model::{Address, Difference, Entry, Fields, Observation, Place, fields, place::ON},
    store::State,
};

#[async_trait]
pub trait Remote: Sync {
    /// Whether this process makes the calls for that place itself.
    async fn is_here(&self, place: &Place) -> bool;

    /// Whether an operator has forgotten the place, and with it all its resources.
    async fn is_forgotten(&self, place: &Place) -> bool;

    async fn send(
        &self,
        place: &Place,
        provider_call: ProviderCall,
        progress: Option<&Progress>,
    ) -> Result<Reply, Fault>;
}

/// The private state of a resource with a copy on each of several hosts, after a partial failure.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Copies {
    /// The hosts on which the last step failed.
    behind: BTreeSet<Place>,
    /// The hosts in `behind` on which no step has ever succeeded, so anything found there is not
    /// managed by trueup.
    unmade: BTreeSet<Place>,
}

impl Copies {
    fn of(entry: &Entry) -> Self {
        fields::parse(&entry.private).unwrap_or_default()
    }
}

/// Whether a partly failed record was applied on `place`, and failed only on other hosts.
pub fn is_ready_on(state: &State, address: &Address, place: &Place) -> bool {
    let found = state.records.get(address).zip(resolve::settled(state, address));
    found.is_some_and(|(record, entry)| {
        let behind = Copies::of(entry).behind;
        record.is_applied_in(entry)
            && !entry.doubtful
            && !behind.is_empty()
            && !behind.contains(place)
    })
}

/// The result of reading each place just before a create.
pub type PreCreateReads = BTreeMap<Place, Before>;

pub struct Dispatcher<'a> {
    pub caller: Caller<'a>,
    /// `None` runs every call locally.
    pub remote: Option<&'a dyn Remote>,
    /// Whether the record sets `adopt`.
    pub adopts: bool,
}

impl Dispatcher<'_> {
    async fn at(&self, place: &Place, act: ProviderAction, entry: &Entry) -> Result<Reply, Fault> {
        match self.remote {
            Some(remote) if !remote.is_here(place).await => {
                let provider_call =
                    ProviderCall { act, entry: entry.clone(), limit: self.caller.limit };
                remote.send(place, provider_call, self.caller.progress).await
            }
            _ => self.caller.run(act, entry).await,
        }
    }

    async fn change(
        &self,
        place: &Place,
        act: ProviderAction,
        entry: &Entry,
    ) -> Result<Applied, Fault> {
        match self.at(place, act, entry).await? {
            Reply::Applied(applied) => {
                for (progress, warning) in
                    self.caller.progress.iter().cycle().zip(&applied.warnings)
                {
                    progress.warn(format!("{}: {}", entry.address, named(place, warning)));
                }
                Ok(applied)
            }
            _ => Err(Fault::Unknown(format!("{place} sent an unexpected reply"))),
        }
    }

    /// Reads the resource in all its places, each of which must answer. It is absent only if it is
    /// absent from all of them.
    pub async fn read(&self, entry: &Entry) -> Observation {
        let places = entry.places();
        let reads =
            join_all(places.iter().map(|place| self.at(place, ProviderAction::Read, entry))).await;
        let (mut present, mut all) = (Vec::new(), None);
        for (place, read) in places.iter().zip(reads) {
            let (drift, outputs, problems) = match read {
                Ok(Reply::Seen(seen)) if places.len() == 1 => return seen,
                Ok(Reply::Seen(Observation::Absent)) => continue,
                Ok(Reply::Seen(Observation::Present { drift, outputs, problems, .. })) => {
                    (drift, outputs, problems)
                }
                Ok(Reply::Seen(Observation::Unknown { reason })) => {
                    return Observation::unknown(named(place, &reason));
                }
                Ok(_) => {
                    return Observation::unknown(format!("{place} sent an unexpected reply"));
                }
                Err(fault) => return Observation::unknown(fault.cause()),
            };
            present.push(place);
            let (all_drift, first, all_problems): &mut (Vec<Difference>, Fields, Vec<String>) =
                all.get_or_insert_with(|| (Vec::new(), outputs.clone(), Vec::new()));
            let known: BTreeSet<_> = all_drift.iter().map(|it| it.field.clone()).collect();
            all_drift.extend(drift.into_iter().filter(|it| !known.contains(&it.field)));
            all_problems.extend(problems.iter().map(|problem| named(place, problem)));
            // Include this host's outputs, so that a change on any host changes the digest.
            if entry.external && outputs.iter().any(|(name, it)| first.get(name) != Some(it)) {
                first.insert(place.address().name().to_owned(), outputs.into());
            }
        }
        let Some((mut drift, outputs, mut problems)) = all else { return Observation::Absent };
        let lacking = places.iter().filter(|place| !present.contains(place));
        if entry.external {
            problems.extend(lacking.map(|place| format!("not found on {place}")));
        } else if present.len() < places.len() {
            let [from, to] = [json!(places), json!(present)].map(Some);
            drift.push(Difference { field: ON.to_owned(), from, to });
        }
        Observation::Present { drift, outputs, problems, private: Fields::new() }
    }

    /// Reads each place where `new` is to be created and `old` does not exist. Fails if a named
    /// resource with a single place cannot be read, because its create would fail on the same read.
    pub async fn read_before_create(
        &self,
        old: Option<&Entry>,
        new: &Entry,
    ) -> Result<PreCreateReads, String> {
        let editor =
            self.caller.provider.editor().filter(|it| it.can_read_before_create(&new.inputs));
        let Some(editor) = editor.filter(|it| old.is_none() || !it.field_flags(ON).access) else {
            return Ok(PreCreateReads::new());
        };
        let (had, mut places) = (old.map(made).unwrap_or_default(), new.places());
        let is_decisive = places.len() == 1 && editor.identity(&new.inputs).is_some();
        places.retain(|place| !had.contains(place));
        let reads =
            join_all(places.iter().map(|place| self.at(place, ProviderAction::Read, new))).await;
        let look = |(place, read): (Place, Result<Reply, Fault>)| {
            let why = match read {
                Ok(Reply::Seen(Observation::Absent)) => return Ok((place, Before::Absent)),
                Ok(Reply::Seen(Observation::Present { .. })) => {
                    return Ok((place, Before::Present));
                }
                Ok(Reply::Seen(Observation::Unknown { reason })) => reason,
                Ok(_) => "unexpected reply".to_owned(),
                Err(fault) => fault.cause(),
            };
            if is_decisive { Err(named(&place, &why)) } else { Ok((place, Before::Unknown)) }
        };
        places.into_iter().zip(reads).map(look).collect()
    }

    pub async fn create(
        &self,
        new: &Entry,
        overwrite: bool,
        pre_reads: &PreCreateReads,
    ) -> Result<Applied, Fault> {
        let before = |place: &Place| pre_reads.get(place).copied().unwrap_or_default();
        self.run_in_each_place(new, |place| ProviderAction::Create {
            overwrite,
            before: before(place),
        })
        .await
    }

    pub async fn update(
        &self,
        old: &Entry,
        drift: &[Difference],
        new: &Entry,
    ) -> Result<Applied, Fault> {
        let update = || ProviderAction::Update { old: old.clone().into(), drift: drift.to_vec() };
        // If `on` only says how to reach the resource, it is the same resource from every host.
        if self.caller.provider.editor().is_some_and(|editor| editor.field_flags(ON).access) {
            return self.run_in_each_place(new, |_| update()).await;
        }
        let (had, wanted) = (made(old), new.places());
        // Two host names may refer to the same folder, so delete before creating.
        self.remove(old, had.iter().filter(|place| !wanted.contains(place))).await?;
        let create = || ProviderAction::Create { overwrite: self.adopts, before: Before::Unknown };
        self.run_in_each_place(new, |place| if had.contains(place) { update() } else { create() })
            .await
    }

    /// Runs the call in each of the entry's places. If only some of them fail, the result is a
    /// partial failure.
    async fn run_in_each_place(
        &self,
        new: &Entry,
        act: impl Fn(&Place) -> ProviderAction,
    ) -> Result<Applied, Fault> {
        let places = new.places();
        let results =
            join_all(places.iter().map(|place| self.change(place, act(place), new))).await;
        let (mut done, mut problems, mut copies) = (None, Vec::new(), Copies::default());
        for (place, result) in places.iter().zip(results) {
            match result {
                Ok(applied) => {
                    let found = applied.found && !new.is_found_on(place);
                    done.get_or_insert(Applied { found: false, ..applied }).found |= found;
                }
                Err(Fault::Partway(why)) => return Err(Fault::Partway(named(place, &why))),
                Err(Fault::Unknown(why)) => return Err(Fault::Unknown(named(place, &why))),
                Err(Fault::Failed(why)) => {
                    problems.push(named(place, &why));
                    copies.behind.insert(place.clone());
                    let is_create = matches!(act(place), ProviderAction::Create { .. });
                    copies.unmade.extend(is_create.then(|| place.clone()));
                }
            }
        }
        match done {
            None => Err(Fault::Failed(problems.join("; "))),
            Some(applied) if problems.is_empty() => Ok(applied),
            Some(applied) => Ok(Applied { problems, private: fields::of(&copies), ..applied }),
        }
    }

    pub async fn delete(&self, entry: &Entry) -> Result<(), Fault> {
        self.remove(entry, made(entry).iter()).await
    }

    async fn remove(
        &self,
        entry: &Entry,
        places: impl Iterator<Item = &Place>,
    ) -> Result<(), Fault> {
        let removals: Vec<_> = places
            .filter(|place| !entry.is_found_on(place))
            .map(|place| async move {
                match self.change(place, ProviderAction::Delete, entry).await {
                    Ok(_) => Ok(()),
                    Err(Fault::Unknown(why) | Fault::Partway(why)) => {
                        Err(Fault::Unknown(named(place, &why)))
                    }
                    Err(Fault::Failed(why)) => match self.remote {
                        Some(remote) if remote.is_forgotten(place).await => Ok(()),
                        _ => Err(Fault::Failed(named(place, &why))),
                    },
                }
            })
            .collect();
        let mut faults: Vec<_> =
            join_all(removals).await.into_iter().filter_map(Result::err).collect();
        faults.sort_by_key(|fault| matches!(fault, Fault::Unknown(_)));
        faults.pop().map_or(Ok(()), Err)
    }

    /// Cleans up, as far as possible, after the dead owner of this entry's step.
    pub async fn abandon(&self, entry: &Entry) -> Left {
        let places = entry.places();
        let replies =
            join_all(places.iter().map(|place| self.at(place, ProviderAction::Abandon, entry)))
                .await;
        let left = places.iter().zip(replies).find_map(|(place, reply)| match reply {
            Ok(Reply::Left(Left::Running(what))) => Some(Left::Running(named(place, &what))),
            Ok(Reply::Left(done @ Left::Succeeded(_))) => Some(done),
            Ok(_) => None,
            Err(fault) => Some(Left::Unreachable(fault.cause())),
        });
        left.unwrap_or(Left::Nothing)
    }
}

fn made(entry: &Entry) -> Vec<Place> {
    let unmade = Copies::of(entry).unmade;
    entry.places().into_iter().filter(|place| !unmade.contains(place)).collect()
}

fn named(place: &Place, text: &str) -> String {
    let is_plain = !place.is_host() || text.starts_with(place.address().as_str());
    if is_plain { text.to_owned() } else { format!("{place}: {text}") }
}
