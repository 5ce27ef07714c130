//! Route bindings: one worker for each route on each balancer. The routes controller sets their
//! desired state, and the services controller reads which instances they hold.

mod access;
mod desired;
mod draining;
mod job;
mod of_service;
mod remote;
mod removal;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use self::{
    access::Access,
    job::{Job, Outcome},
};
pub use self::{desired::Desired, draining::DrainingMembers, of_service::ServiceBindings};
use crate::{
    agent::{
        workers::{Next, Status, Worker, WorkerSet, Workers},
        writer::Writer,
    },
    kinds::route::{self, RouteBinding},
    model::{Address, Endpoints, StepReport, TargetReport},
    rollout::BalancerRejection,
    store::State,
};

/// The initial backoff after a failed write.
const FIRST_RETRY: Duration = Duration::from_millis(250);
/// A binding that fails for this long is broken, not just in the middle of a reload.
const BROKEN_AFTER: Duration = Duration::from_secs(3);

pub enum Progress {
    Pending,
    InSync,
    Failed(String),
}

#[derive(Default)]
struct BindingStatus {
    /// The desired binding, or else the recorded one.
    binding: Option<RouteBinding>,
    report: Option<TargetReport>,
    /// The members last seen in use on the balancer, plus all recorded for it since.
    holds: Endpoints,
    /// The desired members, shared with the running job.
    latest_members: Arc<Mutex<Endpoints>>,
    /// The members of the last successful write.
    written: Endpoints,
    /// The service's instances since the last successful job. While a shared store is unreachable,
    /// the agent adds healthy ones to the pool and cannot record that.
    unrecorded: Endpoints,
    /// The instance at each member's endpoint. Its entry may be gone by the time that it leaves.
    instances: BTreeMap<SocketAddr, Address>,
    /// Whether the balancer rejected the last job's write.
    refused: bool,
    failing_since: Option<Instant>,
    /// Whether the binding has an entry but this agent has not read the balancer yet, so any member
    /// may be draining.
    is_unread: bool,
    step: Option<StepReport>,
}

impl Status<Desired> for BindingStatus {
    type Outcome = Outcome;
    const WRITES: bool = true;

    fn record(&mut self, desired: &Desired, Outcome { report, refused, drift }: Outcome) -> Next {
        let had_step = self.step.take().is_some();
        let Some(report) = report else { return Next::Again };
        if report.error.is_none() {
            let members = desired.binding.iter().flat_map(|binding| &binding.members);
            self.holds = members.chain(&report.draining).copied().collect();
            (self.is_unread, self.unrecorded) = (false, Endpoints::new());
        }
        self.refused = refused;
        self.failing_since =
            report.error.as_ref().map(|_| self.failing_since.unwrap_or_else(Instant::now));
        let next = match (drift, self.binding.as_ref().map(|binding| &binding.balancer)) {
            (Some(drift), _) => Next::When(drift),
            (None, Some(balancer)) if refused => {
                Next::BackOff { first: FIRST_RETRY, longest: balancer.max_retry_delay() }
            }
            (None, Some(balancer)) => {
                Next::After(balancer.poll_interval(!report.draining.is_empty()))
            }
            (None, None) => Next::After(FIRST_RETRY),
        };
        // A check that finds no change keeps the last result, so nothing is written to the store.
        match &mut self.report {
            Some(last)
                if !had_step
                    && !report.differs()
                    && report.answers <= last.answers
                    && report.error == last.error =>
            {
                (last.serving, last.draining) = (report.serving, report.draining);
                (last.problem, last.certificates) = (report.problem, report.certificates);
            }
            last => *last = Some(report),
        }
        next
    }
}

type BindingWorker = Worker<Desired, BindingStatus>;

pub struct Bindings {
    writer: Arc<Writer>,
    is_shared: bool,
    workers: Workers<Address, Desired, BindingStatus>,
    /// The bindings that have belonged to each service since the last full round.
    by_service: BTreeMap<String, BTreeSet<Address>>,
    /// Balancers by name.
    balancers: BTreeMap<String, Arc<Access>>,
}

impl Bindings {
    pub fn new(writer: Arc<Writer>, wake: &Arc<Notify>, is_shared: bool) -> Self {
        let (by_service, balancers) = Default::default();
        Self { writer, is_shared, workers: Workers::new(wake), by_service, balancers }
    }

    /// Sets a binding's desired state, starts a job if one is needed, and returns the progress
    /// towards that state.
    pub fn want(&mut self, state: &State, address: &Address, desired: Desired) -> Progress {
        let recorded = state.entry(address);
        let worker = self.workers.want(address.clone(), desired, || BindingStatus {
            binding: recorded.and_then(|entry| RouteBinding::recorded(entry)),
            is_unread: recorded.is_some(),
            ..BindingStatus::default()
        });
        let status = &mut worker.status;
        status.holds.extend(route::owned(state, address));
        let settled = state.copies(address).find(|copy| copy.step.is_none());
        let settled = settled.and_then(|it| RouteBinding::recorded(it));
        status.written = settled.map(|it| it.members).unwrap_or_default();
        status.binding = worker.desired.binding.clone().or(status.binding.take());
        *status.latest_members.lock() =
            worker.desired.binding.as_ref().map(|it| it.members.clone()).unwrap_or_default();
        if let Some(binding) = &status.binding {
            self.by_service.entry(binding.service.clone()).or_default().insert(address.clone());
        }
        if !worker.desired.starting {
            worker.start_if_due(|desired, status| {
                let name = address.part().unwrap_or_default().to_owned();
                let access = self.balancers.entry(name).or_default().clone();
                let mut job = Job::new(self.writer.clone(), state, address, desired, access);
                job.latest_members = status.latest_members.clone();
                if self.is_shared {
                    status.unrecorded.extend(job.endpoints_in(state));
                    job.unrecorded.clone_from(&status.unrecorded);
                }
                let now = self.writer.system.now();
                status.step =
                    job.expected().map(|it| StepReport::running(address.clone(), it, now));
                if status.step.is_some() || status.instances.is_empty() {
                    status.instances.retain(|endpoint, _| status.holds.contains(endpoint));
                    status.instances.extend(job.instances_in(state));
                    job.instances.clone_from(&status.instances);
                }
                job.run()
            });
        }
        match worker.status.report.as_ref().filter(|_| worker.is_current()).map(|it| &it.error) {
            Some(Some(error)) => Progress::Failed(error.clone()),
            Some(None) if worker.desired.binding.is_some() => Progress::InSync,
            _ => Progress::Pending,
        }
    }

    /// Keeps the desired state of a route's bindings through a round that does not set it.
    pub fn keep_all_of(&mut self, route: &Address) {
        let own = self.workers.all.range_mut(route..).take_while(|(at, _)| at.is_within(route));
        own.for_each(|(_, worker)| worker.is_used = true);
    }

    /// Returns the service's desired bindings.
    fn wanted_for<'a>(
        &'a self,
        service: &'a str,
    ) -> impl Iterator<Item = (&'a Address, &'a BindingWorker, &'a RouteBinding)> {
        let own = self.by_service.get(service).into_iter().flatten();
        let workers = own.filter_map(|at| self.workers.all.get_key_value(at));
        let wanted = workers.filter_map(|(at, it)| Some((at, it, it.desired.binding.as_ref()?)));
        wanted.filter(move |(.., binding)| binding.service == service)
    }

    /// Returns whether each of the service's balancers serves the endpoint or has failed to add it.
    fn have_joined(&self, service: &str, endpoint: SocketAddr) -> bool {
        self.wanted_for(service).all(|(_, worker, binding)| {
            worker.status.report.as_ref().is_some_and(|report| match report.error {
                None => report.serving.contains(&endpoint),
                Some(_) => worker.is_current() && binding.members.contains(&endpoint),
            })
        })
    }

    /// Returns why the instance that this endpoint replaces must keep running: a balancer with
    /// members rejects the new one, or none of a route's balancers serves it. An unreachable
    /// balancer blocks nothing while others serve.
    fn rejection(&self, service: &str, endpoint: SocketAddr) -> Option<BalancerRejection> {
        let is_served_by = |route: &Address| {
            let own = self.workers.all.range(route..).take_while(|(at, _)| at.is_within(route));
            own.filter_map(|(_, it)| it.desired.binding.as_ref().and(it.status.report.as_ref()))
                .any(|report| report.error.is_none() && report.serving.contains(&endpoint))
        };
        self.wanted_for(service).find_map(|(at, Worker { status, .. }, _)| {
            let (error, since) = (status.report.as_ref()?.error.as_ref()?, status.failing_since?);
            let blocks = !status.holds.is_empty()
                && !status.written.contains(&endpoint)
                && (status.refused || !is_served_by(&at.root()));
            blocks.then(|| BalancerRejection {
                reason: format!("{at} cannot add the new instance: {error}"),
                lasting: since.elapsed() >= BROKEN_AFTER,
            })
        })
    }

    /// Returns the bindings that may still be using the endpoint, each with its drain timeout.
    fn holders<'a>(
        &'a self,
        service: &'a str,
        endpoint: SocketAddr,
    ) -> impl Iterator<Item = (&'a Address, Duration)> {
        self.workers.all.iter().filter_map(move |(address, worker)| {
            let (status, binding) = (&worker.status, worker.status.binding.as_ref()?);
            let in_job = worker.running().and_then(|desired| desired.binding.as_ref());
            let may_hold = in_job.is_some_and(|it| it.members.contains(&endpoint))
                || status.holds.contains(&endpoint)
                || (status.is_unread && binding.service == service);
            let may_be_up = worker.desired.may_be_up || !binding.balancer.is_builtin();
            (may_hold && may_be_up).then(|| (address, binding.drain_limit()))
        })
    }

    pub fn active(&self) -> impl Iterator<Item = StepReport> {
        self.workers.all.values().filter_map(|worker| worker.status.step.clone())
    }

    pub fn report(&self, binding: &Address) -> Option<&TargetReport> {
        self.workers.all.get(binding)?.status.report.as_ref()
    }

    pub fn reports(&self) -> BTreeMap<&Address, Option<TargetReport>> {
        self.workers.all.iter().map(|(at, worker)| (at, worker.status.report.clone())).collect()
    }
}

impl WorkerSet for Bindings {
    fn collect(&mut self) {
        self.workers.collect();
    }

    fn mark_unused(&mut self) {
        self.workers.mark_unused();
    }

    fn drop_unused(&mut self) {
        self.workers.drop_unused();
        self.by_service.retain(|_, own| {
            own.retain(|address| self.workers.all.contains_key(address));
            !own.is_empty()
        });
        let used: BTreeSet<_> = self.workers.all.keys().filter_map(Address::part).collect();
        self.balancers.retain(|name, _| used.contains(name.as_str()));
    }
}
