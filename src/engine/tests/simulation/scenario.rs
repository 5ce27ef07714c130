//! The scenario of one simulation run, and the checks at its end.

use std::{collections::BTreeMap, path::Path, sync::Arc, time::Duration};

use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::{
    edits::Draft,
    resources::{BLIND, FOREIGN, KINDS, Kind, NAMED, POSTED, Things, World},
    stage::{Life, Process, Stage},
};
use crate::{
    engine::{tests::world::Operator, *},
    fuzz::block_on,
    model::{Address, Entry, StepStatus, fields},
    store::{Sqlite, State, Store, Stored, Txn, keys},
};

/// The fault rate, in percent of the calls to a resource.
const FAULTS: u32 = 16;

#[derive(Clone, Copy, Debug)]
enum Action {
    Apply,
    /// Applies only some addresses, with their dependencies.
    ApplySome,
    Refresh,
    Reconcile,
}

#[derive(Default)]
struct FaultPlan {
    fuse: Option<u32>,
    faults: u32,
}

pub struct Scenario(pub Arc<Stage>);

impl Scenario {
    pub async fn new(seed: u64, folder: &Path, writes_behind: bool) -> Self {
        // Seeds the engine's own jitter.
        fastrand::seed(seed);
        let mut things = Things::default();
        things.real.insert(FOREIGN.to_owned(), "theirs".into());
        Self(Arc::new(Stage {
            store: Sqlite::open(folder).await.unwrap(),
            things: things.into(),
            rng: Rng::with_seed(seed).into(),
            trace: Mutex::default(),
            broken: Mutex::default(),
            writes_behind,
        }))
    }

    fn roll(&self, below: u32) -> u32 {
        self.0.rng.lock().u32(..below)
    }

    fn is_broken(&self) -> bool {
        self.0.broken.lock().is_some()
    }

    pub async fn play(&self) {
        self.edit(|draft| (0..5).for_each(|_| _ = draft.add()));
        for _ in 0..3 {
            tokio::join!(self.shift("ana"), self.shift("ben"));
            self.change_externally();
        }
        self.edit(Draft::give_up_foreign_places);
        self.finish(Action::Reconcile).await;
        match self.roll(6) {
            0 => self.edit(|draft| draft.records.clear()),
            1 => self.edit(|draft| _ = draft.rename(|_| true)),
            _ => self.edit(|draft| {
                (0..2).for_each(|_| _ = draft.edit());
                draft.give_up_foreign_places();
            }),
        }
        self.crash_at_every_moment().await;
        self.edit(|draft| draft.records.clear());
        self.operate("ana", Action::Apply, FaultPlan { fuse: Some(self.roll(30)), faults: FAULTS })
            .await;
        self.finish(Action::Apply).await;
        let left: Vec<_> = self.0.listing().items.into_iter().map(|item| item.key).collect();
        self.0.require(left.is_empty(), || format!("a destroy leaves {left:?}"));
    }

    fn edit(&self, change: impl FnOnce(&mut Draft)) {
        let (state, rng) = (self.0.state(), self.0.rng.lock().fork());
        let mut draft = Draft::of(&state, rng);
        change(&mut draft);
        let shown = draft.records.values().map(|r| {
            format!("{} {} {} {:?}", r.address, r.spec["place"], r.spec["value"], r.dependencies)
        });
        self.0.log(format!("the records are now {}", shown.collect::<Vec<_>>().join("; ")));
        block_on(self.0.store.commit(Arc::new(draft.txn(&state)))).unwrap().revision().unwrap();
        self.0.check();
    }

    /// Runs one operator's part of a round, concurrently with the other operator's.
    async fn shift(&self, name: &'static str) {
        tokio::time::sleep(Duration::from_millis(self.roll(120).into())).await;
        let edits = self.roll(4);
        self.edit(|draft| (0..edits).for_each(|_| _ = draft.edit()));
        let errands =
            [Action::Apply, Action::Apply, Action::ApplySome, Action::Refresh, Action::Reconcile];
        let luck = FaultPlan { fuse: self.0.chance(50).then(|| self.roll(40)), faults: FAULTS };
        self.operate(name, errands[self.roll(5) as usize], luck).await;
        if self.0.chance(50) {
            self.resolve();
        }
    }

    /// Changes or removes a resource outside trueup, in a way that a read can detect.
    fn change_externally(&self) {
        let state = self.0.state();
        let is_fit = |entry: &&Stored<Entry>| {
            entry.address.kind() != BLIND
                && !entry.external
                && state.in_flight(&entry.address).is_none()
        };
        let chosen =
            self.0.rng.lock().choice(state.entries.values().filter(is_fit).collect::<Vec<_>>());
        let Some(entry) = chosen.filter(|_| self.0.chance(60)) else { return };
        let is_compared = [NAMED, POSTED].contains(&entry.address.kind());
        let (is_edit, mut things) = (is_compared && self.0.chance(50), self.0.things.lock());
        let name = things.name_of(entry).unwrap();
        self.0.log(format!("someone {} {name}", if is_edit { "edits" } else { "removes" }));
        if things.real.remove(&name).is_some() && is_edit {
            things.real.insert(name, "by hand".into());
        }
    }

    fn world(&self, name: &'static str, FaultPlan { fuse, faults }: FaultPlan) -> (Process, World) {
        let (stage, dead) = (self.0.clone(), CancellationToken::new());
        let life = Life { name, stage, fuse: fuse.into(), dead, faults, behind: Mutex::default() };
        let process = Process(Arc::new(life));
        (process.clone(), World(KINDS.map(|kind| Kind(kind, process.clone()))))
    }

    /// Runs one operation. Returns `None` if the process crashed, and otherwise whether every step
    /// succeeded.
    async fn operate(&self, name: &'static str, errand: Action, luck: FaultPlan) -> Option<bool> {
        self.0.log(format!("{name} starts {errand:?}"));
        let (process, world) = self.world(name, luck);
        let mut operator = Operator::new(Arc::new(process.clone()), &world, name).await;
        let parallel = if self.0.writes_behind { 1 } else { 1 + self.roll(4) as usize };
        operator.limits = Limits { parallel, light: 1, timeout: Some(Duration::from_millis(400)) };
        let load = async || State::load(&process, &keys::everything()).await.unwrap();
        let work = async {
            let mut state = load().await;
            if matches!(errand, Action::Refresh | Action::Reconcile) {
                settle(operator.context(), &state, &state.roots()).await;
                state = load().await;
                let read = refresh(operator.context(), &state, &state.roots(), true).await;
                if read.is_err() || matches!(errand, Action::Refresh) {
                    return read.is_ok();
                }
                state = load().await;
            }
            let mut scope = state.roots();
            scope.retain(|_| !matches!(errand, Action::ApplySome) || self.0.chance(40));
            let needs = |at: &Address| {
                state.records.get(at).map(|r| r.dependencies.clone()).unwrap_or_default()
            };
            let planned = (
                plan(&state, &world, &graph::closure(scope, needs), RunPolicy::Retry).unwrap(),
                state,
            );
            let results = operator.execute(&planned).await;
            self.0.log(format!("{name} ends with {results:?}"));
            results.iter().all(|(_, result)| result.succeeded())
        };
        let ended = process.0.dead.run_until_cancelled(work).await;
        operator.session.close().await;
        ended
    }

    /// Resolves the steps that no read can resolve by inspecting the resources, as an operator
    /// would.
    fn resolve(&self) {
        let (_, world) = self.world("operator", FaultPlan::default());
        for address in self.0.state().roots() {
            let (state, editor) =
                (self.0.state(), world.provider(address.kind()).editor().unwrap());
            let open = state.in_flight(&address).filter(|open| state.is_interrupted(open));
            let Some(entry) = open.filter(|open| decision_needed(editor, open).is_some()) else {
                continue;
            };
            let outputs = {
                let things = self.0.things.lock();
                things.name_of(entry).and_then(|name| things.outputs(&name))
            };
            let ending = match (outputs, entry.status()) {
                (None, _) => StepOutcome::Absent,
                (Some(outputs), Some(StepStatus::Creating)) => {
                    StepOutcome::Done(Applied { outputs, ..Applied::default() })
                }
                _ => StepOutcome::Doubtful,
            };
            self.0.log(format!("{address} is resolved as {ending:?}"));
            let mut txn = Txn::default();
            Journal::guard(&mut txn, &state, &address);
            assert_eq!(
                block_on(ending.write(&self.0.store, editor, &mut txn, &state, entry)).unwrap(),
                None
            );
            block_on(self.0.store.commit(Arc::new(txn))).unwrap().revision().unwrap();
            self.0.check();
        }
    }

    /// Repeats the next apply from the same starting state, crashing it one crash point later each
    /// time.
    async fn crash_at_every_moment(&self) {
        let start =
            (self.0.listing().items, self.0.things.lock().clone(), self.0.rng.lock().clone());
        for fuse in 0.. {
            self.0.restore(&start.0);
            (*self.0.things.lock(), *self.0.rng.lock()) = (start.1.clone(), start.2.clone());
            let ended =
                self.operate("ana", Action::Apply, FaultPlan { fuse: Some(fuse), faults: 0 }).await;
            self.finish(Action::Apply).await;
            if ended.is_some() || self.is_broken() {
                return;
            }
        }
    }

    /// Checks that, after manual resolution, a single fault-free run converges.
    async fn finish(&self, errand: Action) {
        self.resolve();
        let succeeded = self.operate("ben", errand, FaultPlan::default()).await == Some(true);
        self.0.require(succeeded, || "a run with no faults does not succeed".to_owned());
        let (state, world) = (self.0.state(), self.world("checker", FaultPlan::default()).1);
        let mut steps = plan(&state, &world, &state.roots(), RunPolicy::Retry).unwrap().steps;
        steps.retain(Step::is_shown);
        self.0.require(steps.is_empty(), || format!("the plan is not empty: {steps:?}"));
        self.0.require(state.entries.len() == state.records.len(), || {
            "entries and records differ".to_owned()
        });
        if self.is_broken() {
            return;
        }
        let things = self.0.things.lock();
        let name = |address: &Address| things.name_of(state.entry(address).unwrap()).unwrap();
        let mut wanted = BTreeMap::from([(FOREIGN.to_owned(), json!("theirs"))]);
        for record in state.records.values().filter(|record| !record.is_external()) {
            let text = fields::show(&record.spec["value"]);
            let value: Option<Value> =
                match record.dependencies.iter().find(|need| text.contains(need.as_str())) {
                    Some(need) => {
                        things.outputs(&name(need)).map(|outputs| outputs["echo"].clone())
                    }
                    None => Some(record.spec["value"].clone()),
                };
            let is_posted = record.address.kind() == POSTED;
            let place =
                if is_posted { name(&record.address) } else { fields::show(&record.spec["place"]) };
            let earlier = wanted.insert(place, value.unwrap_or_default());
            self.0.require(earlier.is_none(), || format!("{} shares its thing", record.address));
        }
        self.0.require(things.real == wanted, || {
            format!("there is {:?}, and not {wanted:?}", things.real)
        });
    }
}
