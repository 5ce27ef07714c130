//! An operator who edits a small stack. The records are written by the real code in `ops`.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};
use tokio::time::sleep;

use super::world::{DRAIN_TIMEOUT, EDGE, FRONT, Model};
use crate::{
    kinds::service,
    model::{Address, Ask, Author, Fields, Record, Span, Timestamp, Verb, fields},
    ops::{Edit, Stack, test_support},
    store::{Session, State, Txn, keys},
};

pub const SERVICES: [&str; 3] = ["service.web", "service.api", "service.jobs"];
const ROUTES: [&str; 2] = ["route.shop", "route.admin"];

pub struct Operator {
    stack: Stack,
    session: Session,
    /// The specs by address. A service or route that is in `deleted` has no record.
    pub specs: BTreeMap<&'static str, Value>,
    pub deleted: Vec<&'static str>,
    /// The record, and the instance of it, that the next apply restarts.
    pub restart: Option<(&'static str, Option<u32>)>,
    releases: u32,
}

/// Returns a service with a port and a secret, which rolls in batches of `batch`.
pub fn web(instances: u32, port: &Value, batch: u32, stop_first: bool) -> Value {
    json!({
        "command": "serve 0", "instances": instances, "port": port,
        "env": { "TOKEN": "${{ secret.TOKEN }}" },
        "health": { "http": "/", "interval": "1s", "failures": 2, "restart": "2s" },
        "rollout": { "batch": batch, "timeout": "4s", "stop_first": stop_first },
    })
}

pub fn route(service: &str, path: &str, balancers: &[&str]) -> Value {
    json!({ "service": service, "path": path, "balancers": balancers, "drain_timeout": Span(DRAIN_TIMEOUT) })
}

impl Operator {
    pub async fn new(stack: Stack) -> Self {
        let session = Session::open(stack.store.clone()).await.unwrap();
        let specs = [
            ("balancer.front", json!({ "kind": "builtin", "listen": "127.0.0.1:0" })),
            (
                "balancer.edge",
                json!({ "kind": "haproxy", "socket": "edge.sock", "never_reloaded": true }),
            ),
        ];
        Self {
            stack,
            session,
            specs: specs.into(),
            deleted: Vec::new(),
            restart: None,
            releases: 0,
        }
    }

    pub fn declare_random_stack(&mut self, model: &mut Model) {
        let fixed_port = if model.chance(50) { json!(9000) } else { json!("auto") };
        let jobs = json!({ "command": "serve 0", "depends_on": ["service.api"], "rollout": { "batch": 1 } });
        let mut first = web(model.rng.u32(1..4), &json!("auto"), model.rng.u32(1..3), false);
        first["rollout"]["revert"] = model.chance(50).into();
        if model.chance(50) {
            (first["rollout"]["canary"], first["rollout"]["watch"]) = (1.into(), "4s".into());
        }
        self.specs.extend([
            (SERVICES[0], first),
            (SERVICES[1], web(model.rng.u32(1..3), &fixed_port, 1, model.chance(30))),
            (SERVICES[2], jobs),
            (ROUTES[0], route("web", "/", &[FRONT, EDGE])),
            (ROUTES[1], route("api", "/admin", &[EDGE])),
        ]);
        if model.has_containers {
            for service in &SERVICES[..2] {
                let spec = self.spec(service);
                (spec["image"], spec["resolved_image"]) =
                    (json!("shop"), json!({ "name": "shop", "id": "1" }));
            }
            self.spec(SERVICES[1])["volumes"] = json!(["data:/data"]);
        }
    }

    pub fn spec(&mut self, address: &str) -> &mut Value {
        self.specs.get_mut(address).unwrap()
    }

    pub fn deploy(&mut self, service: &str, behaviour: &str) {
        self.releases += 1;
        self.spec(service)["command"] = format!("{behaviour} {}", self.releases).into();
    }

    /// Makes one random edit, which the next [`Self::apply`] stores.
    pub fn edit(&mut self, model: &mut Model) {
        let rng = &mut model.rng;
        let (service, route) = (SERVICES[rng.usize(..3)], ROUTES[rng.usize(..2)]);
        let with_port = SERVICES[rng.usize(..2)];
        match rng.u32(..14) {
            0..=2 => self.spec(service)["instances"] = rng.u32(..5).into(),
            3..=4 => self.deploy(service, "serve"),
            5 => self.deploy(with_port, ["hang", "crash", "fade", "flaky"][rng.usize(..4)]),
            6 => self.restart = Some((service, rng.bool().then_some(0))),
            7 => self.restart = Some(("balancer.front", None)),
            8 => self.spec(with_port)["health"]["http"] = format!("/{}", rng.u8(..)).into(),
            9 => {
                self.spec(service)["state"] =
                    ["running", "running", "stopped"][rng.usize(..3)].into();
            }
            10 => {
                let balancers: [&[&str]; 4] = [&[FRONT], &[EDGE], &[FRONT, EDGE], &[]];
                self.spec(route)["balancers"] = balancers[rng.usize(..4)].into();
            }
            11 => self.spec(route)["service"] = ["web", "api"][rng.usize(..2)].into(),
            12 => self.deleted.push(if rng.bool() { route } else { service }),
            _ => self.deleted.clear(),
        }
    }

    /// Stores the specs, and deletes the records in `deleted` along with all that depends on them.
    pub async fn apply(&mut self) -> Vec<String> {
        let (stack, restart) = (&self.stack, self.restart.take());
        let state = stack.load().await.unwrap();
        let (mut changes, mut txn, mut summary) = (BTreeMap::new(), Txn::default(), Vec::new());
        for (&name, spec) in &self.specs {
            let address: Address = name.parse().unwrap();
            let kind = stack.kinds.get(address.kind()).unwrap();
            let checked = kind.check(&kind.completed(fields::of(spec)));
            assert_eq!(checked.problems, []);
            let before = state.records.get(&address).map(|record| &record.value);
            let mut own = checked.dependencies().into_iter().chain([address.clone()]);
            if own.any(|it| self.deleted.contains(&it.as_str())) {
                summary.extend(before.map(|_| format!("deletes {name}")));
                changes.extend(before.map(|_| (address, None)));
                continue;
            }
            let restart = restart.filter(|(it, _)| *it == name);
            if restart.is_some() || before.is_none_or(|before| before.spec != checked.spec) {
                let mut record = test_support::revised(stack, before, &address, &checked, None);
                if let Some((_, index)) = restart {
                    service::restart(&mut record, index);
                }
                test_support::record_secrets(stack, &checked, &mut record, false, &mut txn)
                    .await
                    .unwrap();
                let edits =
                    fields::diff(before.map_or(&Fields::new(), |it| &it.spec), &record.spec);
                let edits: Vec<_> =
                    edits.iter().map(|it| format!("{}={}", it.field, json!(it.to))).collect();
                summary.push(format!("writes {name} {} {restart:?}", edits.join(" ")));
                changes.insert(address, Some(record));
            }
        }
        let (operation, actor) = (self.session.lease(), "operator".to_owned());
        let author = Author { operation, verb: Verb::Apply, actor, at: Timestamp(0) };
        let mut batch = test_support::write(&state, &changes, &author);
        batch.txn.put(keys::NAME.to_owned(), &"simulation").append(txn);
        batch.commit(&self.session).await.unwrap().unwrap();
        summary
    }

    /// Edits one record as a command would, and takes `pause` between reading and writing it.
    pub async fn change(&self, address: &Address, edit: impl Fn(&Record) -> Edit, pause: Duration) {
        let (stack, kind) = (&self.stack, self.stack.kinds.get(address.kind()).unwrap());
        let (operation, actor) = (self.session.lease(), "operator".to_owned());
        for conflicts in 0_u32.. {
            let state = State::load(&*stack.store, &keys::about(address)).await.unwrap();
            let before = &state.records[address].value;
            let edit = edit(before);
            let mut after = test_support::revised(
                stack,
                Some(before),
                address,
                &edit.make(kind, before).unwrap(),
                None,
            );
            edit.steer_autoscaler(&mut after);
            sleep(pause / (1 + conflicts * conflicts)).await;
            let author =
                Author { operation, verb: edit.verb(), actor: actor.clone(), at: Timestamp(0) };
            let batch =
                test_support::write(&state, &[(address.clone(), Some(after))].into(), &author);
            if batch.commit(&self.session).await.unwrap().is_some() {
                return;
            }
        }
    }

    /// Asks the agent to retry everything that has failed, as a repeated `apply` does.
    pub async fn ask_to_resume(&self) {
        let (mut txn, lease) = (Txn::default(), self.session.lease());
        for address in self.stack.load().await.unwrap().records.keys() {
            txn.put_leased(lease, keys::request(address, lease), &Ask::Resume);
        }
        self.session.commit(txn).await.unwrap().revision().unwrap();
    }
}
