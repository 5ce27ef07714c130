//! Runs one job at a time for each route on each balancer, so that a hung balancer delays no other.

mod access;
mod draining;
mod job;
mod of_service;
mod remote;
mod removal;
mod survey;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

pub use self::{draining::DrainingMembers, of_service::ServiceBindings};
use self::{
    job::{Job, Outcome},
    survey::{Balancer, Survey},
};
use crate::{
    agent::Writer,
    drivers::balancer::Pool,
    kinds::route::{self, RouteBinding},
    model::{Address, Endpoints, Place, ProcessId, Revision, StepReport, TargetReport},
    os::{Folder, clock},
    rollout::BalancerRejection,
    store::State,
};

/// The initial backoff after a failed write.
const FIRST_RETRY: Duration = Duration::from_millis(250);
/// A binding that fails for this long is broken, not just in the middle of a reload.
const HICCUP: Duration = Duration::from_secs(3);

/// The desired state of a route binding. Any change to it starts a new job.
#[derive(Clone, Debug, PartialEq)]
pub struct Desired {
    /// `None` if the binding should be removed.
    pub binding: Option<RouteBinding>,
    /// The bindings that take over a pool that this one leaves.
    pub successors: Vec<RouteBinding>,
    pub asked: Revision,
    /// The balancer's process. A restarted balancer has lost its pools.
    pub process: Option<ProcessId>,
    /// Whether to delay the job because the balancer, or more members, are still starting.
    pub starting: bool,
    /// The balancer's address, once the snapshot has it.
    pub balancer: Option<Address>,
    pub timeout: Duration,
    pub home: Option<Place>,
}

pub enum Status {
    Pending,
    InSync,
    Failed(String),
}

struct Tracked {
    desired: Desired,
    /// The desired binding, or else the recorded one.
    binding: Option<RouteBinding>,
    /// The desired state that the running job is working on.
    running: Option<Desired>,
    /// The desired state of the last job that produced a result.
    answered: Option<Desired>,
    report: Option<TargetReport>,
    /// The members last seen in use on the balancer, plus all recorded for it since.
    holds: Endpoints,
    /// The members of the last successful write.
    written: Endpoints,
    /// The number of consecutive jobs whose write was rejected.
    refusals: u32,
    failing_since: Option<Instant>,
    /// Whether the binding has an entry but this agent has not read the balancer yet, so any member
    /// may be draining.
    is_unread: bool,
    /// When the next job starts. With `None` the binding is idle until a drift check finds a pool
    /// that differs from `seen`.
    due: Option<Instant>,
    seen: Option<Result<Pool, String>>,
    step: Option<StepReport>,
    wanted: bool,
}

pub struct Bindings {
    folder: Folder,
    writer: Arc<Writer>,
    tracked: BTreeMap<Address, Tracked>,
    /// The bindings that have belonged to each service since the last full round.
    by_service: BTreeMap<String, BTreeSet<Address>>,
    /// Balancers by name.
    balancers: BTreeMap<String, Balancer>,
    surveys: JoinSet<Survey>,
    jobs: JoinSet<(Address, Outcome)>,
}

impl Bindings {
    pub fn new(folder: Folder, writer: Arc<Writer>) -> Self {
        Self {
            folder,
            writer,
            tracked: BTreeMap::new(),
            by_service: BTreeMap::new(),
            balancers: BTreeMap::new(),
            surveys: JoinSet::new(),
            jobs: JoinSet::new(),
        }
    }

    /// Sets a binding's desired state, starts a job if one is needed, and returns the status for
    /// that state.
    pub fn want(&mut self, state: &State, address: &Address, desired: Desired) -> Status {
        let recorded = state.entry(address);
        let tracked = self.tracked.entry(address.clone()).or_insert_with(|| Tracked {
            desired: desired.clone(),
            binding: recorded.and_then(|entry| RouteBinding::recorded(entry)),
            running: None,
            answered: None,
            report: None,
            holds: Endpoints::new(),
            written: Endpoints::new(),
            refusals: 0,
            failing_since: None,
            is_unread: recorded.is_some(),
            due: Some(Instant::now()),
            seen: None,
            step: None,
            wanted: true,
        });
        tracked.holds.extend(route::owned(state, address));
        let settled = state.copies(address).find(|copy| copy.step.is_none());
        tracked.written = settled
            .and_then(|it| RouteBinding::recorded(it))
            .map(|it| it.members)
            .unwrap_or_default();
        tracked.binding = desired.binding.clone().or(tracked.binding.take());
        if let Some(binding) = &tracked.binding {
            self.by_service.entry(binding.service.clone()).or_default().insert(address.clone());
        }
        (tracked.desired, tracked.wanted) = (desired, true);
        let desired = &tracked.desired;
        if tracked.running.is_none()
            && !desired.starting
            && (!tracked.is_current() || tracked.due.is_some_and(|due| Instant::now() >= due))
        {
            let balancer =
                self.balancers.entry(address.part().unwrap_or_default().to_owned()).or_default();
            let job = Job::new(
                &self.folder,
                self.writer.clone(),
                state,
                address,
                desired.clone(),
                balancer.access.clone(),
            );
            tracked.step = job
                .expected()
                .map(|action| StepReport::running(address.clone(), action, clock::now()));
            tracked.running = Some(desired.clone());
            let address = address.clone();
            self.jobs.spawn(async move { (address, job.run().await) });
        }
        match tracked.report.as_ref().filter(|_| tracked.is_current()).map(|report| &report.error) {
            Some(Some(error)) => Status::Failed(error.clone()),
            Some(None) if desired.binding.is_some() => Status::InSync,
            _ => Status::Pending,
        }
    }

    /// Keeps the desired state of a route's bindings through a round that does not set it.
    pub fn keep_all_of(&mut self, route: &Address) {
        let own =
            self.tracked.range_mut(route..).take_while(|(address, _)| address.is_within(route));
        own.for_each(|(_, tracked)| tracked.wanted = true);
    }

    /// Marks all bindings as unused. [`Self::forget_others`] drops those that no route uses after
    /// this.
    pub fn unmark(&mut self) {
        self.tracked.values_mut().for_each(|tracked| tracked.wanted = false);
    }

    /// Drops the bindings that no route has used since [`Self::unmark`].
    pub fn forget_others(&mut self) {
        self.tracked.retain(|_, tracked| tracked.wanted || tracked.running.is_some());
        self.by_service.retain(|_, own| {
            own.retain(|address| self.tracked.contains_key(address));
            !own.is_empty()
        });
        let used: BTreeSet<_> = self.tracked.keys().filter_map(Address::part).collect();
        self.balancers.retain(|name, _| used.contains(name.as_str()));
    }

    pub fn collect(&mut self) {
        while let Some(finished) = self.jobs.try_join_next() {
            if let Ok((address, report)) = finished {
                self.take(&address, report);
            }
        }
        while let Some(Ok(survey)) = self.surveys.try_join_next() {
            self.take_survey(survey);
        }
        self.start_surveys();
    }

    /// Waits until a job finishes or a binding needs one.
    pub async fn attention(&mut self) {
        let until = async |due: Option<Instant>| match due {
            Some(due) => sleep_until(due).await,
            None => std::future::pending().await,
        };
        let idle = self.tracked.values().filter(|it| it.running.is_none() && !it.desired.starting);
        let job_due = idle.filter_map(|tracked| tracked.due).min();
        loop {
            let survey_due = self.balancers.values().filter_map(|balancer| balancer.due).min();
            tokio::select! {
                Some(Ok((address, report))) = self.jobs.join_next() => return self.take(&address, report),
                Some(Ok(survey)) = self.surveys.join_next() => if self.take_survey(survey) { return },
                () = until(job_due) => return,
                () = until(survey_due) => self.start_surveys(),
            }
        }
    }

    fn take(&mut self, address: &Address, Outcome { report, refused, seen }: Outcome) {
        let Some(tracked) = self.tracked.get_mut(address) else { return };
        tracked.due = Some(Instant::now());
        let (desired, is_news) = (tracked.running.take(), tracked.step.take().is_some());
        let Some(report) = report else { return };
        if report.error.is_none() {
            let members = desired
                .iter()
                .flat_map(|desired| &desired.binding)
                .flat_map(|binding| &binding.members);
            tracked.holds = members.chain(&report.draining).copied().collect();
            tracked.is_unread = false;
        }
        tracked.refusals = if refused { tracked.refusals + 1 } else { 0 };
        tracked.failing_since =
            report.error.as_ref().map(|_| tracked.failing_since.unwrap_or_else(Instant::now));
        let pause = tracked.binding.as_ref().map(|binding| match tracked.refusals.checked_sub(1) {
            Some(attempt) => {
                clock::back_off(attempt, FIRST_RETRY, binding.balancer.max_retry_delay())
            }
            None => binding.balancer.pace(!report.draining.is_empty()),
        });
        tracked.due = seen.is_none().then(|| Instant::now() + pause.unwrap_or(FIRST_RETRY));
        tracked.seen = seen;
        tracked.answered = desired;
        // A check that finds no change keeps the last result, so nothing is written to the store.
        match &mut tracked.report {
            Some(last)
                if !is_news
                    && !report.differs()
                    && report.answers <= last.answers
                    && report.error == last.error =>
            {
                (last.serving, last.draining) = (report.serving, report.draining);
            }
            last => *last = Some(report),
        }
    }

    fn of<'a>(
        &'a self,
        service: &'a str,
    ) -> impl Iterator<Item = (&'a Address, &'a Tracked, &'a RouteBinding)> {
        let own = self.by_service.get(service).into_iter().flatten();
        let bindings = own.filter_map(|at| {
            self.tracked.get(at).and_then(|it| Some((at, it, it.binding.as_ref()?)))
        });
        bindings.filter(move |(_, _, binding)| binding.service == service)
    }

    /// Returns whether each of the service's balancers serves the endpoint or has failed to add it.
    fn have_joined(&self, service: &str, endpoint: SocketAddr) -> bool {
        self.of(service).filter(|(_, tracked, _)| tracked.desired.binding.is_some()).all(
            |(_, tracked, binding)| {
                tracked.report.as_ref().is_some_and(|report| match report.error {
                    None => report.serving.contains(&endpoint),
                    Some(_) => tracked.is_current() && binding.members.contains(&endpoint),
                })
            },
        )
    }

    /// Returns why the instance that this endpoint replaces must keep running: a balancer with
    /// members rejects the new one, or none of a route's balancers serves it. An unreachable
    /// balancer blocks nothing while others serve.
    fn rejection(&self, service: &str, endpoint: SocketAddr) -> Option<BalancerRejection> {
        let mut wanted =
            self.of(service).filter(|(_, tracked, _)| tracked.desired.binding.is_some());
        let is_served_by = |route: &Address| {
            let own = self.tracked.range(route..).take_while(|(at, _)| at.is_within(route));
            own.filter_map(|(_, it)| it.desired.binding.as_ref().and(it.report.as_ref()))
                .any(|report| report.error.is_none() && report.serving.contains(&endpoint))
        };
        wanted.find_map(|(at, tracked, _)| {
            let (error, since) = (tracked.report.as_ref()?.error.as_ref()?, tracked.failing_since?);
            (!tracked.holds.is_empty()
                && !tracked.written.contains(&endpoint)
                && (tracked.refusals > 0 || !is_served_by(&at.root())))
            .then(|| BalancerRejection {
                reason: format!("{at} cannot add the new instance: {error}"),
                lasting: since.elapsed() >= HICCUP,
            })
        })
    }

    /// Returns the bindings that may still be using the endpoint, each with its drain timeout.
    fn holders<'a>(
        &'a self,
        service: &'a str,
        endpoint: SocketAddr,
    ) -> impl Iterator<Item = (&'a Address, Duration)> {
        self.tracked.iter().filter_map(move |(address, tracked)| {
            let binding = tracked.binding.as_ref()?;
            let offered = tracked
                .running
                .iter()
                .flat_map(|desired| &desired.binding)
                .any(|binding| binding.members.contains(&endpoint));
            let may_hold = offered
                || tracked.holds.contains(&endpoint)
                || (tracked.is_unread && binding.service == service);
            // A stopped balancer has no open requests.
            let may_be_up = tracked.desired.process.is_some() || !binding.balancer.is_builtin();
            (may_hold && may_be_up).then(|| (address, binding.drain_limit()))
        })
    }

    pub fn active(&self) -> impl Iterator<Item = StepReport> {
        self.tracked.values().filter_map(|tracked| tracked.step.clone())
    }

    pub fn reports(&self) -> BTreeMap<&Address, Option<&TargetReport>> {
        self.tracked.iter().map(|(address, tracked)| (address, tracked.report.as_ref())).collect()
    }
}

impl Tracked {
    fn is_current(&self) -> bool {
        self.answered.as_ref() == Some(&self.desired)
    }
}
