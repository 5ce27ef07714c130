//! Starts a task's runs when they are due or asked for, and stores how they end.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use tokio::time::sleep;

use super::{
    Controller,
    context::{Context, Reconciled},
};
use crate::{
    agent::{
        supervisor::{SupervisorContext, processes},
        workers::{Next, Status, WorkerSet, Workers},
    },
    engine::{Editor, resolve, revealed_inputs},
    kinds::{
        placement,
        task::{
            self, Job, Task,
            runner::{self, Order, RunFiles},
            schedule, status,
        },
    },
    model::{
        Address, Entry, Phase, Place, Span, Timestamp, secret_ref,
        task_runs::{RunEnd, TaskRun, TaskRuns, Trigger},
        text::root_cause,
    },
    monitor::{Event, EventKind},
    os,
    store::{State, keys},
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Tasks {
    context: Arc<SupervisorContext>,
    /// One for each run that has not ended, by its task and its start.
    workers: Workers<(Address, u32, Timestamp), Wanted, Ended>,
}

#[derive(Clone, PartialEq)]
struct Wanted {
    is_cancelled: bool,
    /// Whether the operator who asked for the run has left. It then goes on, but does not start.
    is_abandoned: bool,
}

#[derive(Default)]
struct Ended(Option<RunEnd>);

impl Status<Wanted> for Ended {
    type Outcome = RunEnd;
    const WRITES: bool = false;

    fn record(&mut self, _: &Wanted, end: RunEnd) -> Next {
        self.0 = Some(end);
        Next::Never
    }
}

/// Returns the task as it was last applied, and where it runs.
fn applied<'a>(state: &'a State, address: &Address) -> Option<(&'a Entry, Place)> {
    let entry = resolve::settled(state, address).filter(|_| state.records.contains_key(address))?;
    Some((entry, entry.places().pop()?))
}

impl Tasks {
    pub fn new(context: &Arc<SupervisorContext>) -> Self {
        Self { context: context.clone(), workers: Workers::new(&context.wake) }
    }

    /// Has a worker start or follow a run in this folder. Returns its end, once that is known.
    fn follow(&mut self, state: &State, address: &Address, run: &TaskRun) -> Option<RunEnd> {
        let is_abandoned = match run.trigger {
            Trigger::Operator { operation, .. } => {
                !state.requests.contains_key(&(address.clone(), operation))
            }
            Trigger::Schedule { .. } => false,
        };
        let is_cancelled = run.cancelled_by.is_some() || !state.records.contains_key(address);
        let key = (address.clone(), run.number, run.started);
        let worker = self.workers.want(key, Wanted { is_cancelled, is_abandoned }, Ended::default);
        if worker.status.0.is_none() {
            worker.start_if_due(|wanted, _| {
                let kept = state.task_runs.get(address).into_iter().flat_map(|it| &it.value.runs);
                let work = Work {
                    context: self.context.clone(),
                    address: address.clone(),
                    run: run.clone(),
                    entry: applied(state, address).map(|(entry, _)| entry.clone()),
                    needs: processes::needs(state, address),
                    kept: kept.map(|run| run.number).collect(),
                };
                work.start_and_wait(wanted)
            });
        }
        worker.status.0.clone()
    }
}

impl Controller for Tasks {
    fn kind(&self) -> &str {
        task::KIND
    }

    fn addresses(&self, state: &State) -> BTreeSet<Address> {
        let timed = state.entries_of(task::KIND).filter(|entry| schedule::is_timed(&entry.inputs));
        timed.map(|entry| &entry.value.address).chain(state.task_runs.keys()).cloned().collect()
    }

    /// One pass covers all that this agent has to do with a task.
    fn places(&self, cx: &Context, _: &Address) -> Vec<Place> {
        cx.here.places().take(1).collect()
    }

    fn reconcile(&mut self, cx: &mut Context, address: &Address, out: &mut Reconciled) {
        let (state, now) = (cx.state, cx.now);
        out.phase = Phase::Settled;
        let (stored, record) = (state.task_runs.get(address), state.records.get(address));
        let before = stored.map_or_else(TaskRuns::default, |it| it.value.clone());
        let (mut runs, own) =
            (before.clone(), applied(state, address).filter(|(_, it)| cx.here.serves(it)));
        for run in runs.runs.iter_mut().filter(|run| run.end.is_none()) {
            if cx.here.serves(&run.place) {
                run.end = self.follow(state, address, run);
                if run.end.as_ref().is_some_and(|end| end.error.as_deref() == Some(WITHDRAWN)) {
                    run.cancelled_by = Some(run.by().to_owned());
                }
            } else if placement::is_unreachable(state, &run.place)
                && (own.is_some() || record.is_none())
            {
                let why = format!("was left on {}, which is unreachable", run.place);
                run.end = Some(RunEnd::failed(now, why));
            }
        }
        if let Some((record, (entry, place))) = record.zip(own) {
            let is_paused =
                schedule::is_paused(&record.spec) || placement::is_drained(state, &place);
            // After a restart, a run that seems to be going may have ended long ago.
            let is_end_unread = runs.running().any(|run| {
                let files = RunFiles::of(&self.context.folder, address, run);
                cx.here.serves(&run.place)
                    && runs.next_due.is_some_and(|due| due <= now)
                    && files.has_ended()
            });
            if !is_end_unread {
                schedule::advance(
                    &mut runs,
                    Some(&entry.inputs).filter(|_| !is_paused),
                    &place,
                    now,
                );
                runs.next_due.into_iter().for_each(|due| out.wake_by(due));
            }
        }
        let key = keys::task_runs(address);
        if record.is_none() && stored.is_some() && before.running().next().is_none() {
            runner::remove_all(&self.context.folder, address);
            out.txn.expect(key.clone(), stored.map(|it| it.revision)).remove(key);
        } else if runs != before {
            out.txn.expect(key.clone(), stored.map(|it| it.revision)).put(key, &runs);
        }
    }

    fn workers(&mut self) -> Vec<&mut dyn WorkerSet> {
        vec![&mut self.workers]
    }
}

const WITHDRAWN: &str = "was withdrawn before it started";

/// What a worker needs to start a run.
struct Work {
    context: Arc<SupervisorContext>,
    address: Address,
    run: TaskRun,
    entry: Option<Entry>,
    /// The services that have to be up first, which after a reboot they are not.
    needs: BTreeSet<Address>,
    /// The numbers of the runs whose logs stay.
    kept: BTreeSet<u32>,
}

impl Work {
    fn record(&self, kind: EventKind, message: String) {
        let system = &self.context.system;
        system.record(Event::new(system.now(), &self.address, kind, message));
    }

    async fn start_and_wait(self, wanted: Wanted) -> RunEnd {
        let files = RunFiles::of(&self.context.folder, &self.address, &self.run);
        let mut started = Ok(());
        if !files.has_started() {
            let entry =
                self.entry.as_ref().filter(|_| !wanted.is_cancelled && !wanted.is_abandoned);
            let order = match entry {
                Some(entry) => {
                    self.order(entry).await.map_err(|why| format!("did not start: {why}"))
                }
                None => Err(WITHDRAWN.to_owned()),
            };
            if let Some(remark) = status::run_remark(&TaskRun { skipped: 0, ..self.run.clone() }) {
                self.record(EventKind::Missed, format!("a run {remark}"));
            }
            let (files, kept) = (files.clone(), self.kept.clone());
            started = os::blocking(move || {
                files.remove_earlier(&kept);
                files.start(order)
            })
            .await;
        }
        let end = match started {
            Ok(()) => loop {
                // This fails only while the agent has no file descriptor left.
                match files.wait(wanted.is_cancelled).await {
                    Ok(end) => break end,
                    Err(_) => sleep(Duration::from_secs(1)).await,
                }
            },
            Err(error) => RunEnd::failed(
                self.context.system.now(),
                format!("did not start: {}", root_cause(&error)),
            ),
        };
        if let Some(why) =
            end.error.as_ref().filter(|&why| !wanted.is_cancelled && why != WITHDRAWN)
        {
            self.record(EventKind::Failed, format!("a run {why}"));
        }
        end
    }

    async fn order(&self, entry: &Entry) -> Result<Order, String> {
        let context = &self.context;
        while context.secrets.is_loading()
            || self.needs.iter().any(|need| context.is_coming_up(need))
        {
            sleep(POLL_INTERVAL).await;
        }
        let task = Task(context.folder.clone());
        // An apply may be running it, or may have been killed while it did.
        task.leftover_process(entry)
            .filter(|_| !schedule::may_overlap(&entry.inputs))
            .map_or(Ok(()), Err)?;
        let vault = context.secrets.vault_for(&entry.inputs);
        if self.run.place.is_host() {
            vault.check_matches_applied(&entry.inputs)?;
        }
        let inputs = revealed_inputs(&task, &vault, &entry.inputs, false)?;
        let mask = vault.mask(secret_ref::all_in(&entry.inputs));
        let names = (&self.address.with_part(self.run.number), self.run.by());
        let job =
            Job::new(&context.folder, names, &inputs, &mask).map_err(|why| mask.text(&why))?;
        Ok(Order {
            job,
            limit: entry.timeout.map_or(Span::LONGEST, |it| it.0),
            secrets: mask.values(),
        })
    }
}
