//! Reads the load that an autoscaler follows: requests, CPU use, or the number that a command
//! prints. A figure that covers only a part of the service counts as missing.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{Monitor, TICK};
use crate::{
    kinds::{
        guarded, placement, route,
        service::{Instance, autoscale},
    },
    model::{Address, Fields, Place, ProcessState, fields, secret_ref, text},
    monitor::{Contact, Load, Report, ReportRequest, Subject},
    ops::{self, Observer},
    os::{
        clock,
        launch::{self, Program},
        run_command::{self, run_command},
    },
    store::State,
};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(10);
/// A reading is shown for this long. After that, its autoscaler has stopped or moved.
const SHOWN_FOR: Duration = Duration::from_secs(15);
/// The CPU use of an instance that has just started is that of starting.
const SETTLES_IN: Duration = Duration::from_secs(5);

#[derive(Clone, PartialEq)]
pub enum LoadQuery {
    Requests,
    Cpu,
    /// The service's inputs as applied, which have the command and its environment.
    Command(Fields),
}

/// Each autoscaler's last reading.
#[derive(Default)]
pub struct Loads(BTreeMap<Address, (Instant, Load)>);

impl Loads {
    pub fn current(&mut self) -> BTreeMap<Address, Load> {
        self.0.retain(|_, (at, _)| at.elapsed() < SHOWN_FOR);
        self.0.iter().map(|(service, (_, load))| (service.clone(), load.clone())).collect()
    }
}

/// The latest reports, which all autoscalers share: this agent's, and that of all agents.
#[derive(Default)]
pub struct Gathered {
    observer: Option<Observer>,
    reports: [Option<(Instant, Arc<Report>)>; 2],
}

impl Gathered {
    pub async fn close(&mut self) {
        if let Some(observer) = self.observer.take() {
            observer.close().await;
        }
    }
}

impl Monitor {
    /// See [`System::load`](crate::agent::system::System::load).
    pub async fn load(&self, service: &Address, query: &LoadQuery) -> Option<f64> {
        let load = match query {
            LoadQuery::Requests => {
                let places = guarded::balancer_places(&self.seen.lock().state, service).collect();
                let report = self.report_for(places).await;
                requests(&self.seen.lock().state, service, &report)
            }
            LoadQuery::Cpu => {
                let places = placement::all(&self.seen.lock().state, service);
                // CPU use is read more often while someone asks for it.
                self.seen.lock().asked = Some(Instant::now());
                let report = self.report_for(Vec::from_iter(places)).await;
                cpu(&self.seen.lock().state, service, &report)
            }
            LoadQuery::Command(inputs) => self.run(service, inputs).await,
        };
        let (seen, now) = (&mut *self.seen.lock(), clock::now());
        let shown = match (load.clone(), seen.loads.0.remove(service)) {
            (Ok(load), _) => Load::Known(load),
            (Err(why), Some((at, Load::Missing { since, .. }))) if at.elapsed() < SHOWN_FOR => {
                Load::Missing { why, since }
            }
            (Err(why), _) => Load::Missing { why, since: now },
        };
        seen.loads.0.insert(service.clone(), (Instant::now(), shown));
        load.ok()
    }

    /// Returns a report that covers these places. Other agents are asked only if they have to be.
    async fn report_for(&self, places: Vec<Place>) -> Arc<Report> {
        let is_own = places.iter().all(|place| self.stack.here.serves(place));
        let Gathered { observer, reports } = &mut *self.gathered.lock().await;
        let latest = &mut reports[usize::from(is_own)];
        if let Some((_, report)) = latest.as_ref().filter(|(at, _)| at.elapsed() < TICK) {
            return report.clone();
        }
        let report = if is_own {
            self.seen.lock().report(&self.stack, true)
        } else {
            let observer = observer.get_or_insert_with(|| Observer::new(&self.stack));
            observer.report(ReportRequest::default()).await
        };
        latest.insert((Instant::now(), report.into())).1.clone()
    }

    /// Runs the service's autoscale command as one of its instances would be run.
    async fn run(&self, service: &Address, applied: &Fields) -> Result<f64, String> {
        let command = autoscale::command(applied).ok_or("its command has not been applied yet")?;
        // In a cluster, the service's folder, user and variables are those of its container.
        let places = Place::named_in(applied);
        let is_in_cluster = !places.is_empty() && places.iter().all(Place::is_cluster);
        let mut inputs = if is_in_cluster { Fields::new() } else { applied.clone() };
        inputs.insert("command".to_owned(), serde_json::json!(command));
        let (folder, vault) = (&self.stack.folder, self.vault_for(applied).await);
        let launch = Instance { version: fields::parse(&inputs)?, port: None }.launch(0);
        let mut program = launch.prepared(folder, &vault)?.program;
        if launch.container.is_some() {
            // The folder, user and limits are the container's, and mean nothing on the machine.
            program = Program { env: program.env, ..Program::new(program.argv) };
            program.env.retain(|name, _| !launch::INHERITED.contains(&name.as_str()));
        }
        launch.hide_secrets(&mut program, &vault);
        program.env.remove("INSTANCE");
        run_command::kill_orphans(folder, service).await;
        let deadline = Some((Instant::now() + COMMAND_TIMEOUT, COMMAND_TIMEOUT));
        let ran = run_command(folder, service, program, String::new(), deadline).await;
        let ran =
            ran.map_err(|error| format!("cannot run its command: {}", text::root_cause(&error)))?;
        let mask = vault.mask(secret_ref::all_in(applied));
        let safe = |line: &str| text::shorten(&text::printable(&mask.line(line)), 100);
        if ran.exit.code() != Some(0) {
            let said = ran.errors.lines().last().map(|line| format!(": {}", safe(line)));
            return Err(format!("its command {}{}", ran.exit, said.unwrap_or_default()));
        }
        let printed = ran.output.trim();
        let number = printed.parse().ok().filter(|it: &f64| it.is_finite() && *it >= 0.0);
        number.ok_or_else(|| {
            format!("its command printed `{}`, not a number of 0 or more", safe(printed))
        })
    }
}

fn requests(state: &State, service: &Address, report: &Report) -> Result<f64, String> {
    let routes =
        state.records_of(route::KIND).filter(|it| route::service_of(it).as_ref() == Some(service));
    let rate = |binding: Address| {
        let name = binding.part().unwrap_or_default();
        let sample = report.figures.get(&Subject::of(&binding)).filter(|it| it.counts.is_some());
        match (route::balancer_of(&binding).and_then(|it| report.balancers.get(&it)), sample) {
            (Some(Contact::Answers), Some(sample)) => Ok(sample.rps),
            (Some(Contact::NoFigures(why) | Contact::Doubtful(why) | Contact::Dead(why)), _) => {
                Err(format!("{name} gives no figures: {why}"))
            }
            _ => Err(format!("{name} gives no figures")),
        }
    };
    let rates =
        routes.flat_map(|it| route::bindings(it)).map(rate).collect::<Result<Vec<_>, _>>()?;
    rates.into_iter().reduce(|all, own| all + own).ok_or_else(|| "no route leads to it".to_owned())
}

fn cpu(state: &State, service: &Address, report: &Report) -> Result<f64, String> {
    let (mut total, now) = (None, clock::now());
    for instance in ops::instances(state, service) {
        let name = service.with_part(instance.index);
        let usage = report.figures.get(&instance.subject(service)).and_then(|it| it.usage);
        match (instance.state, usage) {
            (ProcessState::Healthy, _)
                if instance.started_at.is_some_and(|at| now.since(at) < SETTLES_IN) =>
            {
                return Err(format!("{} has just started", name.short()));
            }
            (ProcessState::Healthy, Some(usage)) => *total.get_or_insert(0.0) += usage.cpu_percent,
            (ProcessState::Healthy | ProcessState::Unknown, _) => {
                return Err(format!("the CPU use of {} is not known", name.short()));
            }
            _ => {}
        }
    }
    total.ok_or_else(|| "it has no healthy instance".to_owned())
}
