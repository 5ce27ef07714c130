//! One run of the simulation: keeps an agent running while an operator edits and faults strike,
//! then stops the faults and checks that the agent converges.

use std::{fs, path::Path, sync::Arc, time::Duration};

use serde_json::json;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::{
    balancers::ModelSystem,
    invariants,
    operator::{self, Operator, SERVICES},
    processes::SLOWEST,
    races::Race,
    rollouts,
    traffic::{self, Conditions},
    world::{Caller, EDGE, FRONT, Model, Process, SECRET, Sabotage, World},
};
use crate::{
    agent::{
        AgentOptions, lifecycle,
        supervisor::{SupervisorContext, processes::Processes},
    },
    fuzz::block_on,
    model::{Here, Phase, Place},
    ops::{Source, Stack},
    os::{Folder, lock::Lock},
    runtime::Runtimes,
};

/// How long the agent may take to converge once the faults have stopped.
const CONVERGE_WITHIN: Duration = Duration::from_mins(3);

#[derive(Clone, Copy)]
pub enum Script {
    Random,
    /// A fixed series of edits with no faults, and one crash at the crash point with this number.
    CrashAt(u64),
    Race(Race),
    /// Rollouts under traffic, of good or of flaky versions.
    Rollouts(rollouts::Case),
    Autoscaling,
    RacingOperators,
}

pub struct Outcome {
    pub trace: Vec<String>,
    /// The first invariant that was violated.
    pub broken: Option<String>,
    pub crash_points: u64,
    pub rollouts: Vec<rollouts::Ending>,
}

pub struct Scenario {
    pub world: Arc<World>,
    pub operator: Operator,
}

pub async fn play(seed: u64, root: &Path, script: Script, sabotage: Option<Sabotage>) -> Outcome {
    fs::write(root.join(".env"), format!("TOKEN={SECRET}\n")).unwrap();
    let mut stack = block_on(Stack::create(&Source::embedded(Folder::at(root).unwrap()))).unwrap();
    let world = World::new(seed, stack.store.clone(), sabotage);
    world.model().has_containers = seed % 3 == 2;
    if seed % 2 == 1 {
        world.model().is_shared = true;
        let machine = Place::at(&"machine.one".parse().unwrap());
        stack.here = Here { shared: true, machine, host: None };
    }
    let caller = Caller { world: world.clone(), is_agent: false, dead: CancellationToken::new() };
    stack.store = Arc::new(caller);
    let operator = Operator::new(stack.clone()).await;
    let mut scenario = Scenario { world: world.clone(), operator };
    let mut rollouts = Vec::new();
    tokio::spawn(traffic::send(world.clone()));
    let story = async {
        match script {
            Script::Random => scenario.random().await,
            Script::CrashAt(point) => scenario.crash_once(point).await,
            Script::Race(race) => scenario.race(race).await,
            Script::Rollouts(case) => rollouts = scenario.roll_out_under_traffic(case).await,
            Script::Autoscaling => scenario.autoscale().await,
            Script::RacingOperators => scenario.race_the_autoscaler().await,
        }
    };
    tokio::select! {
        biased;
        () = story => {}
        () = run_agents(&world, stack) => {}
    }
    let mut model = world.model();
    let (trace, broken) = (std::mem::take(&mut model.trace), model.broken.take());
    Outcome { trace, broken, crash_points: model.crash_points, rollouts }
}

/// Starts a new agent whenever the last one has crashed or exited.
async fn run_agents(world: &Arc<World>, mut stack: Stack) {
    let lock = Lock::acquire(&stack.folder.agent_lock()).unwrap().unwrap();
    let options = AgentOptions { take_over: false, until_idle: false };
    // The costlier a round, the less often the agent polls, and the quicker the simulation runs.
    let round_cost = Duration::from_millis(if world.model().chance(10) { 0 } else { 30 });
    let never = CancellationToken::new();
    loop {
        world.model().log("an agent starts");
        let caller =
            Caller { world: world.clone(), is_agent: true, dead: CancellationToken::new() };
        stack.store = Arc::new(caller.clone());
        let system =
            Arc::new(ModelSystem { caller: caller.clone(), round_cost, readings: 0.into() });
        let runtimes = Runtimes(vec![Arc::new(caller.clone())]);
        let mut processes = Processes::new(SupervisorContext::new(&stack.folder, system, runtimes));
        let work = async {
            let result = lifecycle::work(&stack, &mut processes, &lock, options, &never).await;
            world.model().log(format!("the agent exits: {}", result.unwrap_err()));
            processes.detach().await;
        };
        Box::pin(caller.dead.run_until_cancelled(work)).await;
        caller.dead.cancel();
        // A shared store keeps a dead agent's lease until the next agent revokes it.
        if !stack.here.shared {
            world.expire_agent_leases();
        }
        let pause = world.model().millis(1500);
        sleep(pause).await;
    }
}

/// Returns a record that the agent has not finished with, or for which it reports a failure that is
/// not `allowed`.
pub fn unsettled(model: &Model, allows_failure: bool) -> Option<String> {
    let state = &model.state;
    state.records.keys().find_map(|address| {
        let report = state.reports(address).find(|it| it.revision >= state.asked(address));
        let is_done = report.is_some_and(|it| {
            it.phase == Phase::Settled || (allows_failure && it.phase.is_stuck())
        });
        (!is_done).then(|| format!("{address} reports {report:?}"))
    })
}

pub fn lacks_members(model: &Model, balancer: &str, count: usize) -> Option<String> {
    let pool = model.pools.get(&(balancer.to_owned(), "shop".to_owned()));
    let serving = pool.map_or(0, |pool| pool.serving.len());
    (serving < count).then(|| format!("{balancer} serves {serving} of {count} instances"))
}

impl Scenario {
    pub async fn apply(&mut self) {
        for line in self.operator.apply().await {
            let mut model = self.world.model();
            // A new version starts a new rollout.
            model.replacing.retain(|service, _| !line.contains(service.as_str()));
            model.log(format!("the operator {line}"));
        }
    }

    /// Waits until `problem` finds none, or else records it as a violation.
    pub async fn expect(&self, limit: Duration, problem: impl Fn(&Model) -> Option<String>) {
        let began = Instant::now();
        loop {
            let found = problem(&self.world.model());
            let Some(found) = found.filter(|_| self.world.model().broken.is_none()) else { return };
            self.world
                .model()
                .require(began.elapsed() < limit, || format!("after {limit:?}, {found}"));
            sleep(Duration::from_millis(100)).await;
        }
    }

    pub async fn converge(&mut self) {
        self.apply().await;
        self.expect(CONVERGE_WITHIN, |it| {
            unsettled(it, false).or_else(|| invariants::difference(it))
        })
        .await;
    }

    async fn destroy(&mut self) {
        self.operator.deleted = self.operator.specs.keys().copied().collect();
        self.converge().await;
        let mut model = self.world.model();
        let is_clean = model.processes.is_empty() && model.launch_files.is_empty();
        model.require(is_clean, || "a process or its launch file is left".to_owned());
    }

    /// Brings up one service behind one balancer.
    pub async fn start_small(&mut self, instances: u32, balancer: &str) {
        self.operator.specs.retain(|address, _| address.ends_with(balancer));
        self.operator.specs.extend([
            (SERVICES[0], operator::web(instances, &json!("auto"), 1, false)),
            ("route.shop", operator::route("web", "/", &[balancer])),
        ]);
        self.operator.spec(SERVICES[0])["rollout"]["min_healthy"] = "200ms".into();
        self.converge().await;
    }

    async fn crash_once(&mut self, crash_at: u64) {
        self.world.model().crash_at = Some(crash_at);
        self.start_small(1, FRONT).await;
        self.operator.deploy(SERVICES[0], "serve");
        self.converge().await;
        self.destroy().await;
    }

    async fn random(&mut self) {
        self.operator.declare_random_stack(&mut self.world.model());
        self.apply().await;
        let rate = if self.world.model().chance(50) { 60.0 } else { 0.0 };
        self.world.model().traffic.conditions =
            Conditions { rate, flaky: 0.8, ..Conditions::default() };
        let faults = self.world.model().rng.u32(..4);
        self.world.model().faults = faults;
        for _ in 0..24 {
            let longest = if self.world.model().chance(25) { 6000 } else { 700 };
            let pause = self.world.model().millis(longest);
            sleep(pause).await;
            if self.world.model().chance(45) {
                self.operator.edit(&mut self.world.model());
                self.apply().await;
            } else {
                self.strike().await;
            }
        }
        self.recover().await;
        self.check_quiet().await;
        self.check_hung_balancer().await;
        self.destroy().await;
    }

    /// Causes one random fault.
    async fn strike(&mut self) {
        let (world, choice) = (&self.world, self.world.model().rng.u32(..12));
        if choice == 0 {
            world.model().log("the agent's lease expires");
            return world.expire_agent_leases();
        } else if choice == 1 {
            world.model().log("the operator asks to resume");
            return self.operator.ask_to_resume().await;
        }
        let mut model = world.model();
        let pids: Vec<_> = model.processes.keys().copied().collect();
        let (pid, lasts) = (model.rng.choice(pids).unwrap_or(0), model.millis(9000));
        match choice {
            2 | 3 => model.exit(pid, "is killed"),
            4 => {
                model.log(format!("pid {pid} stops answering"));
                let is_instance = |it: &&mut Process| it.entry.address.index().is_some();
                model
                    .processes
                    .get_mut(&pid)
                    .filter(is_instance)
                    .into_iter()
                    .for_each(|it| it.healthy_from = None);
            }
            5 => {
                let name = if model.chance(70) { EDGE } else { FRONT };
                model.log(format!("{name} hangs for {lasts:?}"));
                model.hung.insert(name.to_owned());
                world.later(lasts, move |model| _ = model.hung.remove(name));
            }
            6 => {
                model.log("edge reloads and loses its members");
                model.pools.retain(|(balancer, _), _| balancer != EDGE);
            }
            7 if model.is_shared => {
                model.log(format!("the store is down for {lasts:?}"));
                model.store_is_down = true;
                world.later(lasts, |model| model.store_is_down = false);
            }
            8 | 9 if model.has_containers => {
                model.log(format!("the container engine is down for {lasts:?}"));
                model.engine_is_down = true;
                world.later(lasts, |model| model.engine_is_down = false);
                // A restart of the engine stops its containers.
                let restarts = model.chance(50);
                let stopped = model
                    .processes
                    .iter()
                    .filter(|(_, it)| restarts && it.launch.container.is_some());
                for pid in stopped.map(|(&pid, _)| pid).collect::<Vec<_>>() {
                    model.exit(pid, "is stopped by its engine");
                }
            }
            _ => model.crash_at = Some(model.crash_points + model.rng.u64(..25)),
        }
    }

    /// Stops the faults. The agent must then settle or report a failure, and converge once the
    /// operator has deployed working versions.
    async fn recover(&mut self) {
        {
            let mut model = self.world.model();
            model.log("the faults stop");
            (model.faults, model.crash_at, model.store_is_down) = (0, None, false);
            model.engine_is_down = false;
            model.hung.clear();
        }
        self.expect(CONVERGE_WITHIN, |model| unsettled(model, true)).await;
        self.operator.deleted.clear();
        for service in SERVICES {
            if !self.operator.spec(service)["command"].as_str().unwrap().starts_with("serve") {
                self.operator.deploy(service, "serve");
            }
        }
        let web = self.operator.spec(SERVICES[0]);
        (web["state"], web["instances"]) = (json!("running"), json!(2));
        *self.operator.spec("route.shop") = operator::route("web", "/", &[FRONT, EDGE]);
        // An instance that has stopped answering would fail the new rollout too.
        let sick = |model: &Model| {
            let is_sick = |it: &Process| {
                it.healthy_from.is_none() && it.launch.program.argv[2].starts_with("serve")
            };
            model.processes.iter().find(|(_, it)| is_sick(it)).map(|(&pid, _)| pid)
        };
        while let Some(pid) = { sick(&self.world.model()) } {
            self.world.model().exit(pid, "is killed");
        }
        self.apply().await;
        self.operator.ask_to_resume().await;
        self.converge().await;
    }

    /// A converged agent writes nothing.
    async fn check_quiet(&self) {
        sleep(Duration::from_secs(15)).await;
        let before = self.world.model().crash_points;
        sleep(Duration::from_secs(20)).await;
        let mut model = self.world.model();
        let is_quiet = model.crash_points == before;
        model.require(is_quiet, || "the agent still writes after it has converged".to_owned());
        let difference = invariants::difference(&model);
        model
            .require(difference.is_none(), || format!("the agent has settled, but {difference:?}"));
    }

    /// A new instance reaches one balancer in much less time than the other takes to time out.
    async fn check_hung_balancer(&mut self) {
        self.world.model().hung.insert(EDGE.to_owned());
        self.operator.spec(SERVICES[0])["instances"] = 3.into();
        self.apply().await;
        let missing = |model: &Model| lacks_members(model, FRONT, 3);
        self.expect(Duration::from_millis(SLOWEST + 2000), missing).await;
        self.world.model().hung.clear();
    }
}
