//! Gathers what all of a stack's agents have observed.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;
use serde::de::DeserializeOwned;

use crate::{
    engine::within,
    kinds::{host, placement},
    model::{Place, Timestamp},
    monitor::{Cause, Chart, Event, EventFilter, Figures, Moment, Report, ReportRequest, Sample},
    ops::{
        remote::{
            Relay, RemoteRequest,
            monitor::{self, Query, TIMEOUT},
        },
        stack::{
            Stack,
            error::{Error, Result},
        },
    },
    store::{State, keys},
};

/// What the agents that answered gave, and why any other's part is missing.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Gathered<T> {
    pub value: T,
    pub missing: Option<String>,
}

/// It writes to the store only to call an agent on another machine.
pub struct Observer {
    stack: Stack,
    relay: Relay,
}

/// The agents in other folders.
#[derive(Default)]
struct Others {
    /// Each one's host, or its machine if it is no host.
    running: Vec<Place>,
    unreachable: Option<String>,
    has_own_agent: bool,
}

impl Observer {
    pub fn new(stack: &Stack) -> Self {
        Self { stack: stack.clone(), relay: Relay::new(stack) }
    }

    pub async fn close(self) {
        self.relay.close().await;
    }

    async fn others(&self) -> Result<Others, String> {
        let Stack { here, store, .. } = &self.stack;
        if !here.shared {
            return Ok(Others::default());
        }
        let ranges = [keys::of_kinds([host::KIND].into_iter()), keys::under(&[keys::PRESENCES])];
        let state = within(TIMEOUT, State::load(&**store, &ranges.concat())).await?;
        let state = state.map_err(|error| error.to_string())?;
        // Hosts sort before machines, so an agent that is both is named by its host.
        let mut folders = BTreeSet::new();
        let present = state.presences.iter().filter(|(_, it)| folders.insert(&it.value.machine));
        let (own, running): (Vec<_>, _) =
            present.filter_map(|(at, _)| Place::at(at)).partition(|place| here.serves(place));
        let hosts = state.records_of(host::KIND).filter_map(|record| Place::at(&record.address));
        let mut needed = hosts.filter(|it| !here.serves(it) && !placement::is_drained(&state, it));
        let unreachable = needed.find_map(|host| placement::unreachable_reason(&state, &host));
        Ok(Others { running, unreachable, has_own_agent: !own.is_empty() })
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        place: Option<&Place>,
        query: Query,
    ) -> Result<Option<T>, String> {
        let Some(place) = place else {
            return monitor::decode(monitor::answer(&self.stack.folder, query, false).await?);
        };
        let call = self.relay.ask(place, RemoteRequest::Monitor(query), TIMEOUT);
        within(2 * TIMEOUT, call)
            .await
            .flatten()
            .map_err(|why| format!("{place} gives no figures: {why}"))
    }

    /// Asks this folder's archive and every other agent at once.
    async fn gather<T: DeserializeOwned>(&self, query: Query) -> Gathered<Vec<T>> {
        let others = self.others().await;
        let Others { running, unreachable: mut missing, .. } =
            others.unwrap_or_else(|why| Others { unreachable: Some(why), ..Others::default() });
        let places = [None].into_iter().chain(running.iter().map(Some));
        let answers = join_all(places.map(|place| self.ask(place, query.clone()))).await;
        let answers = answers.into_iter().map(|it| it.map_err(|why| missing = Some(why)));
        Gathered { value: answers.flatten().flatten().collect(), missing }
    }

    /// Returns the agents' combined report. A host that is unreachable is not counted as missing,
    /// because the state already shows that.
    pub async fn report(&self, request: ReportRequest) -> Report {
        let others = match self.others().await {
            Ok(others) => others,
            Err(why) => return Report::missing(why),
        };
        let remote = others.running.iter().map(|it| self.ask(Some(it), Query::Report(request)));
        let (own, remote) =
            tokio::join!(monitor::report(&self.stack.folder, request), join_all(remote));
        let own = Some(own).filter(|_| others.has_own_agent || !self.stack.here.shared);
        let older =
            || "the agent gives no figures; if it is an older trueup, run `trueup reconcile`";
        let mut all = Report::default();
        for answer in own.into_iter().chain(remote) {
            all.merge(
                answer.and_then(|it| it.ok_or(older().to_owned())).unwrap_or_else(Report::missing),
            );
        }
        all
    }

    /// Returns the figures of the last `count` steps before `until`, by their start.
    pub async fn steps(&self, until: Timestamp, count: u32) -> BTreeMap<Timestamp, Figures> {
        let answers = self.gather::<Vec<(Timestamp, Figures)>>(Query::Steps { until, count }).await;
        let mut steps = BTreeMap::<_, Figures>::new();
        for (at, figures) in answers.value.into_iter().flatten() {
            steps.entry(at).or_default().merge(figures);
        }
        steps
    }

    pub async fn chart(&self, chart: &Chart) -> Gathered<Vec<Sample>> {
        let Gathered { value: answers, missing } =
            self.gather::<Vec<Sample>>(Query::Chart(chart.clone())).await;
        let mut columns = vec![Sample::default(); chart.columns as usize];
        for answer in answers {
            columns.iter_mut().zip(&answer).for_each(|(column, theirs)| column.add(theirs));
        }
        Gathered { value: columns, missing }
    }

    /// Returns the events that each agent has recorded.
    pub async fn events(&self, filter: &EventFilter) -> Gathered<Vec<Vec<Event>>> {
        let Gathered { value, missing } =
            self.gather::<(Vec<Event>, bool)>(Query::Events(filter.clone())).await;
        let (value, are_cut): (Vec<Vec<Event>>, Vec<bool>) = value.into_iter().unzip();
        let is_cut = are_cut.contains(&true) && filter.limit.is_none();
        let cut =
            is_cut.then(|| "a host sent only its newest ones; ask for a shorter time".to_owned());
        Gathered { value, missing: missing.or(cut) }
    }

    /// Returns the stack as it was at this time. The state comes from one agent, and the figures
    /// and causes from all of them.
    pub async fn moment(&self, at: Timestamp) -> Result<Moment> {
        let Others { running, unreachable: mut missing, .. } =
            self.others().await.map_err(Error::Failed)?;
        let mut all = Moment::default();
        for place in [None].into_iter().chain(running.iter().map(Some)) {
            let query = Query::Moment { at, with_state: all.causes.is_none() };
            let answer = self.ask::<Moment>(place, query).await;
            let Ok(Some(own)) = answer.map_err(|why| missing = Some(why)) else { continue };
            if !own.items.is_empty() && (all.items.is_empty() || own.causes.is_some()) {
                all.items = own.items;
            }
            all.figures.merge(own.figures);
            all.starts_at = all.starts_at.into_iter().chain(own.starts_at).min();
            if let Some(causes) = own.causes {
                all.causes.get_or_insert_default().extend(causes);
            }
        }
        if all.items.is_empty() {
            let start = all.starts_at.map(|start| format!("the record starts at {start} UTC"));
            let why = missing
                .or(start)
                .unwrap_or_else(|| "the agent records the stack while it runs".into());
            return Err(Error::Failed(format!("nothing was recorded at {at} UTC; {why}")));
        }
        if let Some(causes) = &mut all.causes {
            causes.extend(
                missing.map(|why| Cause::unknown(format!("some figures are missing: {why}"))),
            );
            Cause::sort(causes);
            let mut seen = BTreeSet::new();
            causes.retain(|cause| seen.insert(cause.address.clone()));
        }
        Ok(all)
    }
}
