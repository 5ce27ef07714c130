//! The worker that reconciles one service in one cluster.
//!
//! It watches the cluster continuously, but writes only when the record has changed or an operator
//! requests it. An instance count changed outside trueup is reported, not reverted.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};

use super::writes::{Write, WriteReasons, next};
use crate::{
    agent::{
        supervisor::SupervisorContext,
        workers::{self, Next},
        writer::{Step, Success, Writer},
    },
    engine::within,
    model::{Address, Entry, Fields, Place, Revision, StepStatus, StoredObservation, fields, text},
    os::retry::{RetryPolicy, retry_on_conflict},
    runtime::cluster::{
        Assignment, ClusterRuntime, Connection, Connections, Observed, RuntimeError, Workload,
    },
    store::{Range, State, Stored, Txn, keys},
};

/// The minimum pause between two reads, however often the cluster changes.
const MIN_READ_INTERVAL: Duration = Duration::from_millis(100);
const FIRST_RETRY: Duration = Duration::from_millis(500);
const SLOWEST_RETRY: Duration = Duration::from_secs(10);
/// How long a conflicting write is retried, and how long a removal is waited for.
const CONFLICT_RETRY_TIMEOUT: Duration = Duration::from_mins(1);
const RETRY: RetryPolicy = RetryPolicy {
    tries: u32::MAX,
    within: CONFLICT_RETRY_TIMEOUT,
    first: Duration::from_millis(10),
    longest: FIRST_RETRY,
    adapts: false,
};
const LONGEST_REASON: usize = 300;

#[derive(Clone, PartialEq)]
#[expect(clippy::struct_excessive_bools, reason = "the flags are independent")]
pub struct Desired {
    /// The desired assignment, or the recorded one if it is no longer wanted.
    pub assignment: Assignment,
    pub is_wanted: bool,
    /// Whether to leave the job or Deployment running once it is no longer wanted.
    pub keeps_workload: bool,
    /// Whether the snapshot differs from the desired state.
    pub is_due: bool,
    pub adopts: bool,
    pub asked: Revision,
    /// The latest request to repair the instance count, and the latest to retry the version.
    pub repair: Option<Revision>,
    pub resume: Option<Revision>,
    pub timeout: Duration,
}

#[derive(Clone)]
pub struct Status {
    assignment: Assignment,
    pub noun: &'static str,
    /// The result of the last successful read.
    pub found: Option<Arc<Observed>>,
    pub read_error: Option<String>,
    /// Why the cluster could not be read or written.
    pub error: Option<String>,
    /// When the rollout last made progress, or a retry was last requested.
    pub since: Instant,
}

/// A service in one cluster, between two jobs.
pub struct Placement {
    worker: Arc<Mutex<ClusterWorker>>,
    pub last: Option<Status>,
}

impl Placement {
    pub fn new(worker: ClusterWorker) -> Self {
        Self { worker: Arc::new(worker.into()), last: None }
    }

    pub fn job(&self, desired: Desired) -> impl Future<Output = (Status, Next)> + use<> {
        let (worker, last) = (self.worker.clone(), self.last.clone());
        async move { worker.lock().await.work(&desired, last).await }
    }
}

impl workers::Status<Desired> for Placement {
    type Outcome = (Status, Next);
    const WRITES: bool = true;

    fn record(&mut self, _: &Desired, (status, next): Self::Outcome) -> Next {
        self.last = Some(status);
        next
    }
}

pub struct ClusterWorker {
    context: Arc<SupervisorContext>,
    writer: Arc<Writer>,
    placement: Address,
    place: Place,
    connections: Arc<Connections>,
    /// Held between reads, because `connections` does not keep connections alive.
    connection: Option<Arc<Connection>>,
    /// The shared client, if the last read with it failed.
    failed: Option<Arc<dyn ClusterRuntime>>,
    /// The latest request that has been handled.
    repaired: Option<Revision>,
}

impl ClusterWorker {
    pub fn new(
        (context, writer, connections): (Arc<SupervisorContext>, Arc<Writer>, Arc<Connections>),
        placement: &Address,
        place: &Place,
    ) -> Self {
        let (placement, place) = (placement.clone(), place.clone());
        Self {
            context,
            writer,
            placement,
            place,
            connections,
            connection: None,
            failed: None,
            repaired: None,
        }
    }

    /// Writes to the cluster if needed, and reads it.
    async fn work(&mut self, desired: &Desired, last: Option<Status>) -> (Status, Next) {
        let (assignment, latest) = (desired.assignment.clone(), desired.repair.max(desired.resume));
        let is_asked = latest > self.repaired;
        let error =
            if desired.is_due || is_asked { self.converge(desired).await.err() } else { None };
        if error.is_none() {
            self.repaired = self.repaired.max(latest);
        }
        let read = self.read(&assignment, desired.timeout).await;
        let (found, read_error) = match &read {
            Ok((_, found)) => (found.clone().map(Arc::new), None),
            Err(why) => (last.as_ref().and_then(|it| it.found.clone()), Some(why.clone())),
        };
        let progress = |it: &Option<Arc<Observed>>| {
            it.as_ref().map(|it| (it.healthy(), it.count, it.is_rolled_out))
        };
        let unchanged = last.filter(|last| {
            !is_asked && last.assignment == assignment && progress(&last.found) == progress(&found)
        });
        let status = Status {
            assignment: assignment.clone(),
            noun: read.as_ref().map_or("", |(cluster, _)| cluster.noun()),
            error: error.or(read_error.clone().filter(|_| desired.is_wanted)),
            since: unchanged.map_or_else(Instant::now, |last| last.since),
            found,
            read_error,
        };
        let next = match read {
            _ if status.error.is_some() => {
                Next::BackOff { first: 2 * FIRST_RETRY, longest: SLOWEST_RETRY }
            }
            Ok((cluster, Some(found))) => Next::When(Box::pin(async move {
                sleep(MIN_READ_INTERVAL).await;
                cluster.changed(&assignment, &found).await;
            })),
            _ => Next::After(FIRST_RETRY),
        };
        (status, next)
    }

    async fn read(
        &mut self,
        assignment: &Assignment,
        limit: Duration,
    ) -> Result<(Arc<dyn ClusterRuntime>, Option<Observed>), String> {
        let connection = self.connection.insert(self.connections.to(&assignment.cluster));
        let vault = self.context.secrets.vault_for(&assignment.cluster);
        let (folder, failed) = (&self.context.folder, &mut self.failed);
        let read = async {
            let shared = connection.client(folder, &vault).await?;
            let last = failed.replace(shared.clone());
            if last.is_none_or(|it| !Arc::ptr_eq(&it, &shared)) {
                return Ok((shared.clone(), shared.read(assignment).await?));
            }
            // The failure may affect only this service, so replace the shared client only after a
            // new one has worked.
            let new = connection.reconnect(folder, &vault).await?;
            let found = new.read(assignment).await?;
            Ok((connection.replace(&shared, new).await, found))
        };
        let (cluster, mut found) =
            within(limit, read).await.flatten().map_err(|why| self.masked(&why))?;
        self.failed = None;
        // A health check's output may quote its URL, which can contain a secret.
        if let Some(Observed { members, failure, .. }) = &mut found {
            let vault = self.context.secrets.vault_for(&fields::of(assignment));
            let mask = vault.mask(Vec::new());
            for value in members.iter_mut().filter_map(|it| it.reason.as_mut()).chain(failure) {
                *value = text::shorten(&mask.text(value), LONGEST_REASON);
            }
        }
        Ok((cluster, found))
    }

    fn masked(&self, text: &str) -> String {
        self.context.secrets.vault_for(&Fields::new()).mask(Vec::new()).text(text)
    }

    async fn load(&self) -> Result<State, String> {
        let cluster = Range::Prefix(keys::copies(self.place.address()));
        let ranges = [&keys::about(&self.placement)[..], &[cluster]].concat();
        State::load(&**self.writer.session.store(), &ranges)
            .await
            .map_err(|error| error.to_string())
    }

    async fn converge(&mut self, desired: &Desired) -> Result<(), String> {
        let (wanted, mut state) = (&desired.assignment, self.load().await?);
        // An earlier step could not commit its result. Releasing its claim marks it as interrupted.
        if let Some(claim) = state.claims.get(&self.placement) {
            self.writer.release(Txn::default(), &self.placement, claim.revision).await?;
            state = self.load().await?;
        }
        let recorded: Vec<_> =
            state.copies(&self.placement).filter_map(|it| Assignment::recorded(it)).collect();
        if let Some(newest) = state.entry(&self.placement)
            && (!desired.is_wanted || recorded.iter().any(|old| !old.shares_object(wanted)))
        {
            let made =
                recorded.iter().filter(|old| old.workload.is_some() && !desired.keeps_workload);
            let removals = made.map(|old| (old.clone(), None)).collect();
            self.step(&state, (newest.value.clone(), StepStatus::Deleting), removals, desired)
                .await?;
            state = self.load().await?;
        }
        if !desired.is_wanted {
            return Ok(());
        }
        let last = state
            .entry(&self.placement)
            .filter(|it| it.step.is_none())
            .and_then(|it| Assignment::recorded(it));
        let last = last.as_ref();

        let is_made = state.copies(&self.placement).any(|copy| copy.step.is_none());
        let (cluster, found) = self.read(wanted, desired.timeout).await?;
        // A count of 1 may be just the default, so it must not scale down an adopted workload.
        let keeps_count = wanted.workload.is_some()
            && wanted.instances == 1
            && found.as_ref().is_some_and(|found| found.count > 1);
        let reasons = WriteReasons {
            count: desired.repair > self.repaired
                || (!is_made && !keeps_count)
                || recorded.iter().any(|it| it.instances != wanted.instances),
            version: desired.resume > self.repaired
                || last.is_none_or(|it| it.version() != wanted.version()),
            adopts: desired.adopts,
        };
        if next(cluster.noun(), wanted, found.as_ref(), reasons)?.is_none() && last == Some(wanted)
        {
            return if reasons.count { self.forget_drift(&state).await } else { Ok(()) };
        }
        let entry = Entry {
            home: self.place.home(),
            dependencies: [self.place.address().clone()].into(),
            ..Entry::new(
                self.placement.clone(),
                state.next_generation(&self.placement),
                fields::of(wanted),
            )
        };
        let status = if is_made { StepStatus::Updating } else { StepStatus::Creating };
        self.step(&state, (entry, status), vec![(wanted.clone(), Some(reasons))], desired).await
    }

    /// Clears the drift stored by a refresh when the count has become correct by itself. A step
    /// would normally clear it, but none is needed in that case.
    async fn forget_drift(&self, state: &State) -> Result<(), String> {
        let has_drift = |seen: &&Stored<StoredObservation>| {
            seen.known().is_some_and(|it| !it.drift().is_empty())
        };
        let Some(seen) = state.observations.get(&self.placement).filter(has_drift) else {
            return Ok(());
        };
        let (mut txn, key) = (Txn::default(), keys::stored_observation(&self.placement));
        txn.expect(key.clone(), Some(seen.revision)).remove(key);
        self.writer.commit(txn).await.map(drop)
    }

    /// Makes the `writes` in one journaled step. One without reasons is a removal.
    async fn step(
        &mut self,
        state: &State,
        (entry, status): (Entry, StepStatus),
        writes: Vec<(Assignment, Option<WriteReasons>)>,
        desired: &Desired,
    ) -> Result<(), String> {
        let sets_count = writes.iter().any(|(_, reasons)| reasons.is_some_and(|it| it.count));
        let note = if status == StepStatus::Deleting && writes.is_empty() {
            Some("no longer managed; still running".to_owned())
        } else {
            sets_count.then(|| format!("instances = {}", desired.assignment.instances))
        };
        let journal = self.writer.clone();
        let effect = Box::pin(async {
            let mut result = Ok(());
            for (assignment, reasons) in &writes {
                result = result.and(self.write(assignment, *reasons, desired.timeout).await);
            }
            result.map(|()| Success { note, ..Success::default() }).map_err(|why| self.masked(&why))
        });
        let done =
            journal.run_step(Step { state, entry, status, is_covered: false }, effect).await?;
        done.ok_or_else(|| "another process changed its state; retrying".to_owned())
    }

    /// Writes to the cluster, retrying on conflict. Each attempt reads first, and succeeds only if
    /// nobody has written since that read.
    async fn write(
        &mut self,
        assignment: &Assignment,
        reasons: Option<WriteReasons>,
        limit: Duration,
    ) -> Result<(), String> {
        let (mut attempts, mut busy) = (retry_on_conflict(RETRY), None);
        while attempts.next().await {
            let (cluster, found) = self.read(assignment, limit).await?;
            let is_own = |found: &Observed| found.owner.as_ref() == Some(&assignment.owner);
            let write = match reasons {
                Some(reasons) => next(cluster.noun(), assignment, found.as_ref(), reasons)?,
                None => found.iter().all(is_own).then_some(Write::Remove),
            };
            let written = match (write, &found) {
                (Some(Write::Scale), Some(found)) => {
                    within(limit, cluster.scale(assignment, found)).await?
                }
                (Some(Write::Remove), found) => {
                    within(
                        limit + CONFLICT_RETRY_TIMEOUT,
                        cluster.remove(assignment, found.as_ref()),
                    )
                    .await?
                }
                (Some(_), found) => {
                    let vault = self.context.secrets.vault_for(&fields::of(assignment));
                    let workload = Workload::reveal(assignment, &self.context.folder, &vault)?;
                    let sets_count = reasons.is_some_and(|it| it.count);
                    within(limit, cluster.apply(assignment, &workload, found.as_ref(), sets_count))
                        .await?
                }
                (None, _) => Ok(()),
            };
            busy = match written {
                Ok(()) => return Ok(()),
                Err(RuntimeError::Failed(why)) => return Err(why),
                Err(RuntimeError::Busy(why)) => Some(why),
                Err(RuntimeError::Conflict) => None,
            };
        }
        let name = &assignment.name;
        Err(busy.unwrap_or(format!("{name} keeps being changed outside trueup; try again later")))
    }
}
