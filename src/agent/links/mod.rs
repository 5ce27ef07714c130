//! Every route on every balancer has a job of its own at a time, so a hung balancer delays no other.

mod departures;
mod distant;
mod job;
mod leaving;
mod of_service;

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    sync::Mutex,
    task::JoinSet,
    time::{Instant, sleep_until},
};

use self::job::{Job, Outcome};
pub use self::{departures::Departures, of_service::ServiceLinks};
use super::Writer;
use crate::{
    model::{Address, Endpoints, Place, ProcessId, Revision, StepReport, TargetReport},
    os::{Folder, clock},
    providers::route::{self, Link},
    rollout::ShutOut,
    store::State,
};

/// Between the tries of a write that keeps failing.
const FIRST_RETRY: Duration = Duration::from_millis(250);
/// A link that has been failing for this long is not just in the middle of a reload.
const HICCUP: Duration = Duration::from_secs(3);

/// What a link should be. A change in any of this calls for a new job.
#[derive(Clone, Debug, PartialEq)]
pub struct Wish {
    /// `None` where it should go.
    pub link: Option<Link>,
    /// The links that take over a pool that it leaves.
    pub heirs: Vec<Link>,
    pub asked: Revision,
    /// A balancer that has been restarted has forgotten its pools.
    pub process: Option<ProcessId>,
    /// The balancer is on its way up, or more members are, and it is too soon for a job.
    pub starting: bool,
    /// The balancer's address, once the snapshot has it.
    pub balancer: Option<Address>,
    pub timeout: Duration,
    pub home: Option<Place>,
}

pub enum Standing {
    Pending,
    InSync,
    Failed(String),
}

struct Tracked {
    wish: Wish,
    /// The link as it is wished for, or else as it was recorded.
    link: Option<Link>,
    /// The wish of the job in flight.
    running: Option<Wish>,
    /// The wish of the last job that came to a result.
    answered: Option<Wish>,
    report: Option<TargetReport>,
    /// What the balancer was last seen to use, and all that has been recorded for it since.
    holds: Endpoints,
    /// The members of its last write that succeeded.
    written: Endpoints,
    /// Jobs in a row whose write was refused.
    refusals: u32,
    failing_since: Option<Instant>,
    /// It has an entry and has not yet answered this agent, so it may be draining anything.
    unheard: bool,
    due: Instant,
    step: Option<StepReport>,
    wanted: bool,
}

pub struct Links {
    folder: Folder,
    writer: Arc<Writer>,
    tracked: BTreeMap<Address, Tracked>,
    /// By the balancer's name.
    turns: BTreeMap<String, Arc<Mutex<()>>>,
    jobs: JoinSet<(Address, Outcome)>,
}

impl Links {
    pub fn new(folder: Folder, writer: Arc<Writer>) -> Self {
        Self {
            folder,
            writer,
            tracked: BTreeMap::new(),
            turns: BTreeMap::new(),
            jobs: JoinSet::new(),
        }
    }

    /// Starts a job where one is called for, and tells how the link stands with this wish.
    pub fn want(&mut self, state: &State, address: &Address, wish: Wish) -> Standing {
        let recorded = state.entry(address);
        let tracked = self.tracked.entry(address.clone()).or_insert_with(|| Tracked {
            wish: wish.clone(),
            link: recorded.and_then(|entry| Link::recorded(entry)),
            running: None,
            answered: None,
            report: None,
            holds: Endpoints::new(),
            written: Endpoints::new(),
            refusals: 0,
            failing_since: None,
            unheard: recorded.is_some(),
            due: Instant::now(),
            step: None,
            wanted: true,
        });
        tracked.holds.extend(route::owned(state, address));
        let settled = state.copies(address).find(|copy| copy.step.is_none());
        tracked.written =
            settled.and_then(|it| Link::recorded(it)).map(|it| it.members).unwrap_or_default();
        tracked.link = wish.link.clone().or(tracked.link.take());
        (tracked.wish, tracked.wanted) = (wish, true);
        let wish = &tracked.wish;
        if tracked.running.is_none()
            && !wish.starting
            && (!tracked.is_current() || Instant::now() >= tracked.due)
        {
            let turn = self.turns.entry(address.part().unwrap_or_default().to_owned()).or_default();
            let job = Job::new(
                &self.folder,
                self.writer.clone(),
                state,
                address,
                wish.clone(),
                turn.clone(),
            );
            tracked.step = job
                .expected()
                .map(|action| StepReport::running(address.clone(), action, clock::now()));
            tracked.running = Some(wish.clone());
            let address = address.clone();
            self.jobs.spawn(async move { (address, job.run().await) });
        }
        match tracked.report.as_ref().filter(|_| tracked.is_current()).map(|report| &report.error) {
            Some(Some(error)) => Standing::Failed(error.clone()),
            Some(None) if wish.link.is_some() => Standing::InSync,
            _ => Standing::Pending,
        }
    }

    /// Keeps a route's links as they are wished for, over a round in which it says nothing of them.
    pub fn keep_all_of(&mut self, route: &Address) {
        let own = self.tracked.iter_mut().filter(|(address, _)| address.is_within(route));
        own.for_each(|(_, tracked)| tracked.wanted = true);
    }

    /// Drops the links that no route has spoken of since the last call.
    pub fn forget_others(&mut self) {
        self.tracked
            .retain(|_, tracked| std::mem::take(&mut tracked.wanted) || tracked.running.is_some());
    }

    pub fn collect(&mut self) {
        while let Some(finished) = self.jobs.try_join_next() {
            if let Ok((address, report)) = finished {
                self.take(&address, report);
            }
        }
    }

    /// Returns when a job has finished, or a link is due to be read again.
    pub async fn attention(&mut self) {
        let resting = self
            .tracked
            .values()
            .filter(|tracked| tracked.running.is_none() && !tracked.wish.starting);
        let due = resting.map(|tracked| tracked.due).min();
        tokio::select! {
            Some(Ok((address, report))) = self.jobs.join_next() => self.take(&address, report),
            () = sleep_until(due.unwrap_or_else(Instant::now)), if due.is_some() => {}
            else => std::future::pending().await,
        }
    }

    fn take(&mut self, address: &Address, Outcome { report, refused }: Outcome) {
        let Some(tracked) = self.tracked.get_mut(address) else { return };
        let (wish, is_news) = (tracked.running.take(), tracked.step.take().is_some());
        let Some(report) = report else { return };
        if report.error.is_none() {
            let members = wish.iter().flat_map(|wish| &wish.link).flat_map(|link| &link.members);
            tracked.holds = members.chain(&report.draining).copied().collect();
            tracked.unheard = false;
        }
        tracked.refusals = if refused { tracked.refusals + 1 } else { 0 };
        tracked.failing_since =
            report.error.as_ref().map(|_| tracked.failing_since.unwrap_or_else(Instant::now));
        let pause = tracked.link.as_ref().map(|link| match tracked.refusals.checked_sub(1) {
            Some(attempt) => clock::back_off(attempt, FIRST_RETRY, link.balancer.slowest_retry()),
            None => link.balancer.pace(!report.draining.is_empty()),
        });
        tracked.due = Instant::now() + pause.unwrap_or(FIRST_RETRY);
        tracked.answered = wish;
        // A look that finds all as it was leaves the last result standing, and the store alone.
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
    ) -> impl Iterator<Item = (&'a Address, &'a Tracked, &'a Link)> {
        let links = self
            .tracked
            .iter()
            .filter_map(|(address, tracked)| Some((address, tracked, tracked.link.as_ref()?)));
        links.filter(move |(_, _, link)| link.service == service)
    }

    /// Whether each of the service's balancers either serves the endpoint or has failed to.
    fn have_joined(&self, service: &str, endpoint: SocketAddr) -> bool {
        self.of(service).filter(|(_, tracked, _)| tracked.wish.link.is_some()).all(
            |(_, tracked, link)| {
                tracked.report.as_ref().is_some_and(|report| match report.error {
                    None => report.serving.contains(&endpoint),
                    Some(_) => tracked.is_current() && link.members.contains(&endpoint),
                })
            },
        )
    }

    /// Why the instance that this endpoint is to replace has to stay: a balancer that has members
    /// refuses the new one, or none of a route's takes it. One that is silent beside others that
    /// serve holds up nothing.
    fn shutting_out(&self, service: &str, endpoint: SocketAddr) -> Option<ShutOut> {
        let wanted = || self.of(service).filter(|(_, tracked, _)| tracked.wish.link.is_some());
        let is_served_by = |route: &Address| {
            wanted()
                .filter(|(at, ..)| at.is_within(route))
                .filter_map(|(_, it, _)| it.report.as_ref())
                .any(|report| report.error.is_none() && report.serving.contains(&endpoint))
        };
        wanted().find_map(|(at, tracked, _)| {
            let (error, since) = (tracked.report.as_ref()?.error.as_ref()?, tracked.failing_since?);
            (!tracked.holds.is_empty()
                && !tracked.written.contains(&endpoint)
                && (tracked.refusals > 0 || !is_served_by(&at.root())))
            .then(|| ShutOut {
                reason: format!("{at} cannot take it: {error}"),
                lasting: since.elapsed() >= HICCUP,
            })
        })
    }

    /// The links that may still be using the endpoint, each with the longest that it is waited for.
    fn holders<'a>(
        &'a self,
        service: &'a str,
        endpoint: SocketAddr,
    ) -> impl Iterator<Item = (&'a Address, Duration)> {
        self.tracked.iter().filter_map(move |(address, tracked)| {
            let link = tracked.link.as_ref()?;
            let offered = tracked
                .running
                .iter()
                .flat_map(|wish| &wish.link)
                .any(|link| link.members.contains(&endpoint));
            let may_hold = offered
                || tracked.holds.contains(&endpoint)
                || (tracked.unheard && link.service == service);
            // Requests end with the balancer that they came through.
            let may_be_up = tracked.wish.process.is_some() || !link.balancer.is_builtin();
            (may_hold && may_be_up).then(|| (address, link.patience()))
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
        self.answered.as_ref() == Some(&self.wish)
    }
}
