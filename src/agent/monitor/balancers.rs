//! Asks one balancer for its traffic, and keeps the answers of the last few seconds.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{task::JoinHandle, time::Instant};

use super::topology::Target;
use crate::{
    drivers::balancer::{BalancerDriver, BalancerError, Measured, Spec},
    engine::within,
    model::{
        Address,
        text::age,
        traffic::{Counts, PoolTraffic, Reading},
    },
    monitor::{Contact, Figures, Sample, Stall, Subject, WINDOW},
    os::Folder,
};

/// A balancer that takes longer than this to answer is in doubt.
const LATE_AFTER: Duration = Duration::from_secs(2);
/// An external balancer lists all of its pools in each answer, so it is asked a second less often
/// for every this many.
const SUBJECTS_IN_A_SECOND: usize = 1000;
/// The longest time for which failures in a row are remembered without another request.
const FAILURES_REMEMBERED: Duration = Duration::from_mins(5);

/// What this agent's balancers have seen of one service.
pub struct RecentTraffic {
    pub until: Instant,
    /// Each instance's traffic since the last reading.
    pub figures: Figures,
    /// The service's requests in the last few seconds.
    pub requests: u64,
}

pub struct Balancer {
    spec: Spec,
    driver: Box<dyn BalancerDriver>,
    /// Held while it is being asked.
    turn: tokio::sync::Mutex<()>,
    answers: Mutex<Answers>,
}

#[derive(Default)]
struct Answers {
    /// When it was last asked, and whether it has yet to answer.
    asked: Option<(Instant, bool)>,
    contact: Option<Contact>,
    /// The running totals in its last answer, and when that came.
    totals: Option<(Instant, BTreeMap<String, PoolTraffic>)>,
    /// Oldest first.
    slices: VecDeque<Slice>,
    failing: BTreeMap<Subject, Failures>,
    /// Everything counted since the agent started, for Prometheus.
    counted: BTreeMap<Address, Counts>,
}

/// The traffic between two answers.
struct Slice {
    ended: Instant,
    span: Duration,
    figures: Figures,
}

/// A route's failed requests since its last good one.
struct Failures {
    count: u64,
    first: Instant,
    last: Instant,
}

impl Failures {
    /// Whether the next request is overdue, so that these say nothing about the present any more.
    fn are_stale(&self) -> bool {
        let gaps = u32::try_from(self.count - 1).unwrap_or(u32::MAX);
        let usual = (self.last - self.first).checked_div(gaps).unwrap_or(FAILURES_REMEMBERED);
        self.last.elapsed() > (3 * usual).clamp(WINDOW, FAILURES_REMEMBERED)
    }
}

impl Balancer {
    pub fn new(folder: &Folder, address: &Address, target: &Target) -> Self {
        let (spec, driver) = (target.spec.clone(), target.spec.driver(folder, address.name()));
        Self { spec, driver, turn: ().into(), answers: Mutex::default() }
    }

    pub fn is_for(&self, target: &Target) -> bool {
        self.spec == target.spec || (self.spec.is_builtin() && target.spec.is_builtin())
    }

    /// Starts asking, if that is due. An urgent poll is always due, but is dropped while an earlier
    /// one is late, so that polls do not pile up behind a balancer that hangs.
    pub fn poll(self: &Arc<Self>, target: Arc<Target>, is_urgent: bool) -> Option<JoinHandle<()>> {
        let slowdown =
            if self.spec.is_builtin() { 0 } else { target.subjects.len() / SUBJECTS_IN_A_SECOND };
        let is_due = self.answers.lock().asked.is_none_or(|(at, is_waiting)| {
            match (is_urgent, is_waiting) {
                (true, true) => at.elapsed() < LATE_AFTER,
                (true, false) => true,
                (false, _) => !is_waiting && at.elapsed().as_secs() >= slowdown as u64,
            }
        });
        let own = is_due.then(|| self.clone())?;
        Some(tokio::spawn(async move {
            let Ok(_turn) = within(LATE_AFTER, own.turn.lock()).await else { return };
            own.answers.lock().asked = Some((Instant::now(), true));
            let pools = if own.spec.is_builtin() { [].into() } else { target.pools() };
            let answer = within(target.timeout, own.driver.traffic(&pools)).await;
            own.answers.lock().take(&target, answer);
        }))
    }

    /// Returns `None` until it has answered for the first time, or is late.
    pub fn contact(&self) -> Option<Contact> {
        let answers = self.answers.lock();
        match (&answers.contact, answers.asked) {
            (None | Some(Contact::Answers | Contact::NoFigures(_)), Some((at, true)))
                if at.elapsed() > LATE_AFTER =>
            {
                Some(Contact::Doubtful(format!("no answer for {}", age(at.elapsed()))))
            }
            (contact, _) => contact.clone(),
        }
    }

    /// Whether it works, and has had nothing to report lately.
    pub fn is_idle(&self) -> bool {
        matches!(self.contact(), Some(Contact::Answers | Contact::NoFigures(_)))
            && self.answers.lock().slices.iter().all(|slice| slice.figures.0.is_empty())
    }

    /// Returns the figures of about the last `span`. If the balancer leaves out what had no
    /// traffic, those of the `idle` subjects are zero.
    pub fn figures(&self, span: Duration, idle: &[Subject]) -> Figures {
        let mut figures = Figures::default();
        if self.contact() != Some(Contact::Answers) {
            return figures;
        }
        let answers = self.answers.lock();
        let Some(newest) = answers.slices.back() else { return figures };
        let is_within = |it: &&Slice| {
            (newest.ended - it.ended) + it.span / 2 < span || it.ended == newest.ended
        };
        let slices: Vec<_> = answers.slices.iter().filter(is_within).collect();
        let covered: Duration = slices.iter().map(|slice| slice.span).sum();
        for slice in &slices {
            figures.merge(slice.figures.clone());
        }
        let zero = Sample { counts: Some(Counts::default()), ..Sample::default() };
        let failing = answers.failing.keys();
        for subject in idle.iter().chain(failing).filter(|_| self.spec.is_builtin()) {
            figures.add(subject.clone(), &zero);
        }
        for (subject, sample) in &mut figures.0 {
            let latest = newest.figures.get(subject);
            sample.set_rate(covered);
            sample.in_flight = Some(latest.and_then(|it| it.in_flight).unwrap_or(0));
            sample.mean_ms = latest.and_then(|it| it.mean_ms);
            sample.failed_in_a_row = answers.failing.get(subject).map_or(0, |it| it.count);
            let backlog =
                |slice: &Slice| slice.figures.get(subject).map(|it| it.backlog).unwrap_or_default();
            let (first, last) = (backlog(slices[0]), backlog(newest));
            if covered >= WINDOW * 9 / 10
                && sample.requests() == 0
                && first.sent + first.waiting > 0
            {
                let is_growing = sample.backlog.sent >= first.sent + 2;
                let steady = (last.waiting >= 2).then_some(Stall::Steady);
                sample.stall = is_growing.then_some(Stall::Growing).or(steady);
            }
        }
        figures
    }

    /// Adds what this balancer has seen of one service to `traffic`. See [`RecentTraffic`].
    pub fn add_recent(
        &self,
        traffic: &mut RecentTraffic,
        service: &Address,
        after: Instant,
        recent: Duration,
    ) {
        let (answers, until) = (self.answers.lock(), traffic.until);
        let slices = || answers.slices.iter().filter(|slice| slice.ended <= until);
        let latest = slices().filter(|slice| until - slice.ended < recent);
        let totals = latest.filter_map(|slice| slice.figures.get(&Subject::of(service)));
        traffic.requests += totals.map(Sample::requests).sum::<u64>();
        let mut own = Figures::default();
        for slice in slices().filter(|slice| slice.ended > after) {
            // These two are levels, so only their latest readings count.
            own.0.values_mut().for_each(|it| (it.in_flight, it.mean_ms) = (None, None));
            slice.figures.parts(service).for_each(|(subject, it)| own.add(subject.clone(), it));
        }
        traffic.figures.merge(own);
    }

    /// Calls `visit` with everything counted for each route and instance since the agent started.
    pub fn visit_totals(&self, mut visit: impl FnMut(&Address, &Counts)) {
        self.answers.lock().counted.iter().for_each(|(address, counts)| visit(address, counts));
    }
}

impl Answers {
    /// Takes in an answer. The outer error is a timeout.
    fn take(&mut self, target: &Target, answer: Result<Result<Measured, BalancerError>, String>) {
        let now = Instant::now();
        self.asked = self.asked.map(|(at, _)| (at, false));
        let has_failed = matches!(self.contact, Some(Contact::Doubtful(_) | Contact::Dead(_)));
        let (span, pools) = match answer {
            Ok(Ok(Measured::Since(span, pools))) => (span, pools),
            Ok(Ok(Measured::Totals(totals))) => {
                let (at, earlier) =
                    self.totals.replace((now, totals.clone())).unwrap_or((now, [].into()));
                (now - at, growth(totals, &earlier))
            }
            failure => {
                self.slices.clear();
                return self.contact = Some(match failure {
                    // One refused connection may be the middle of a restart.
                    Ok(Err(BalancerError::Absent(why))) if has_failed => Contact::Dead(why),
                    Ok(Err(error)) => Contact::Doubtful(error.to_string()),
                    Ok(Ok(Measured::Nothing(why))) => Contact::NoFigures(why.to_owned()),
                    Ok(Ok(_)) => Contact::Answers,
                    Err(timeout) => Contact::Dead(timeout),
                });
            }
        };
        self.contact = Some(Contact::Answers);
        let mut figures = target.attribute(pools);
        for (subject, sample) in figures.0.iter().filter(|(_, it)| it.requests() + it.errors() > 0)
        {
            let (Some(address), Some(counts)) = (subject.address(), &sample.counts) else {
                continue;
            };
            if counts.errors < counts.requests || subject.is_part() {
                self.failing.remove(subject);
            } else {
                let failures = Failures { count: 0, first: now, last: now };
                let failures = self.failing.entry(subject.clone()).or_insert(failures);
                (failures.count, failures.last) = (failures.count + counts.errors, now);
            }
            self.counted.entry(address).or_default().add(counts);
        }
        self.failing.retain(|_, failures| !failures.are_stale());
        // Requests from while no agent was asking cannot be placed in time.
        let span = if span > 2 * WINDOW {
            figures
                .0
                .values_mut()
                .for_each(|it| it.counts = it.counts.take().map(|_| Counts::default()));
            Duration::ZERO
        } else {
            span
        };
        self.slices.retain(|slice| now - slice.ended <= WINDOW);
        self.slices.push_back(Slice { ended: now, span, figures });
    }
}

/// Returns how much the running totals have grown. A pool that was not there before has no counts
/// yet, and a member that was not there has started from zero.
fn growth(
    mut totals: BTreeMap<String, PoolTraffic>,
    earlier: &BTreeMap<String, PoolTraffic>,
) -> BTreeMap<String, PoolTraffic> {
    let (zero, counts) = (Counts::default(), |reading: &Reading| reading.counts.clone());
    for (name, pool) in &mut totals {
        let before = earlier.get(name);
        let start = before.and_then(|it| counts(&it.total));
        pool.total.counts = counts(&pool.total).zip(start).map(|(now, start)| now.since(&start));
        for (member, reading) in &mut pool.members {
            let start =
                before.map(|it| it.members.get(member).and_then(counts).unwrap_or(zero.clone()));
            reading.counts = counts(reading).zip(start).map(|(now, start)| now.since(&start));
        }
    }
    totals
}
