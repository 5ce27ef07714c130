//! The `destroy` operation: deletes every record and, only if asked to, the containers' volumes.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use super::remove::{self, Removal};
use crate::{
    model::{Action, Address, Place, StepState},
    ops::{
        remote::RemoteRequest,
        run::{Run, summary::Summary},
        stack::error::{Error, Result},
    },
    runtime::{container::volumes::StackVolumes, container_spec::is_container},
};

/// The kind under which a volume's removal is reported.
const VOLUME: &str = "volume";
const TIMEOUT: Duration = Duration::from_mins(10);

/// Returns one place for each folder that may have volumes: this one, each with a running agent,
/// and each with a container in the records, which has to answer.
async fn places(run: &Run<'_>) -> Result<Vec<Place>> {
    let (state, here) = (run.stack.load().await?, &run.stack.here);
    let containers = state.records.values().filter(|it| is_container(&it.spec));
    let all =
        containers.flat_map(|it| it.places()).chain(state.presences.keys().filter_map(Place::at));
    let machine = |place: &Place| {
        state.presences.get(place.address()).map_or(place.clone(), |it| it.machine.clone())
    };
    let others: BTreeMap<_, _> =
        all.filter(|it| !here.serves(it)).map(|it| (machine(&it), it)).collect();
    Ok(here.places().take(1).chain(others.into_values()).collect())
}

fn names(
    run: &Run<'_>,
    all: &[(Place, StackVolumes)],
    of: fn(&StackVolumes) -> &Vec<String>,
) -> String {
    let named = all.iter().flat_map(|(place, volumes)| {
        let there =
            if run.stack.here.serves(place) { String::new() } else { format!(" on {place}") };
        of(volumes).iter().map(move |name| format!("{name}{there}"))
    });
    named.collect::<Vec<_>>().join(", ")
}

pub async fn destroy(run: &Run<'_>, with_volumes: bool) -> Result<Summary> {
    if !with_volumes {
        return remove::remove(run, Removal::Everything("")).await;
    }
    let mut all = Vec::new();
    for place in places(run).await? {
        let listed =
            run.relay.ask::<StackVolumes>(&place, RemoteRequest::ListVolumes, TIMEOUT).await;
        all.push((
            place,
            listed.map_err(|why| Error::Failed(format!("cannot list the volumes: {why}")))?,
        ));
    }
    let (made, found) = (names(run, &all, |it| &it.made), names(run, &all, |it| &it.found));
    let question = if made.is_empty() {
        String::new()
    } else {
        format!("Delete all data in the volumes {made}?")
    };
    let mut summary = remove::remove(run, Removal::Everything(&question)).await?;
    summary.warnings.extend((!found.is_empty()).then(|| {
        format!("{found} came from Compose, so trueup leaves it; `docker volume rm` removes it")
    }));
    if made.is_empty() {
        return Ok(summary);
    }
    if !summary.is_clean() || run.cancel.is_cancelled() {
        summary
            .warnings
            .push("the volumes are kept, because not everything was deleted".to_owned());
        return Ok(summary);
    }
    run.announce();
    for (place, StackVolumes { made, .. }) in all {
        for name in made {
            let address = Address::unused(VOLUME, &name, &mut BTreeSet::new())
                .map_err(|it| Error::Failed(it.to_string()))?;
            run.progress.start(&address, Action::Delete);
            let removed =
                run.relay.ask::<()>(&place, RemoteRequest::RemoveVolume(name), TIMEOUT).await;
            let state = if removed.is_ok() { StepState::Done } else { StepState::Failed };
            run.progress.finish(&address, Action::Delete, state, removed.clone().err());
            match removed {
                Ok(()) => summary.deleted += 1,
                Err(why) => summary.fail(&address, why),
            }
        }
    }
    Ok(summary)
}
