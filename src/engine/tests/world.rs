//! A test kind whose resources are entries in a map, and that fails or hangs on request.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::{
    engine::*,
    model::{
        Address, Entry, Fields, Observation, Operation, Owner, Record, StepStatus, Timestamp, Verb,
        fields,
    },
    secrets::Vault,
    store::{Session, Shared, Sqlite, State, Txn, etcd::tests::Server, keys},
};

pub fn at(name: &str) -> Address {
    Address::new("thing", name).unwrap()
}

#[derive(Clone, Copy, PartialEq)]
pub enum InjectedFault {
    Fail,
    /// The change happens, and its reply is lost.
    LoseReply,
    Unhealthy,
    Unreadable,
    /// Blocks until the fault is cleared.
    Hang,
}

pub struct World {
    pub store: Shared,
    /// The resources, by identity.
    pub things: Mutex<BTreeMap<String, Value>>,
    pub troubles: watch::Sender<BTreeMap<String, InjectedFault>>,
    /// Each call in order of arrival, such as `create a`.
    pub calls: watch::Sender<Vec<String>>,
    _folder: tempfile::TempDir,
    _etcd: Option<Server>,
}

impl World {
    pub async fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let etcd = std::env::var_os(super::ON_ETCD).map(|_| Server::new());
        let store: Shared = match &etcd {
            Some(etcd) => Arc::new(etcd.at("world")),
            None => Arc::new(Sqlite::open(folder.path()).await.unwrap()),
        };
        Self {
            store,
            things: Mutex::default(),
            troubles: watch::Sender::default(),
            calls: watch::Sender::default(),
            _folder: folder,
            _etcd: etcd,
        }
    }

    async fn commit(&self, txn: Txn) {
        self.store.commit(Arc::new(txn)).await.unwrap().revision().unwrap();
    }

    /// Stores a record. Its resource has the record's name, unless `spec` has an `id`.
    pub async fn declare(&self, name: &str, spec: Value, needs: &[&str]) {
        let mut spec = fields::of(&spec);
        spec.or_insert("id", name.into());
        spec.or_insert("value", 0.into());
        let record = Record::new(at(name), spec, needs.iter().map(|need| at(need)).collect());
        self.commit(Txn::default().put(keys::record(&at(name)), &record).clone()).await;
    }

    pub async fn undeclare(&self, name: &str) {
        self.commit(Txn::default().remove(keys::record(&at(name))).clone()).await;
    }

    pub fn trouble(&self, id: &str, trouble: Option<InjectedFault>) {
        self.troubles.send_modify(|troubles| {
            troubles.remove(id);
            troubles.extend(trouble.map(|trouble| (id.to_owned(), trouble)));
        });
    }

    pub async fn called(&self, call: &str) {
        let mut calls = self.calls.subscribe();
        let arrives = calls.wait_for(|calls| calls.iter().any(|made| made == call));
        tokio::time::timeout(Duration::from_mins(1), arrives).await.expect(call).unwrap();
    }

    pub fn take_calls(&self) -> Vec<String> {
        self.calls.send_replace(Vec::new())
    }

    /// Loads the store's content, and asserts that the snapshot is valid.
    pub async fn state(&self) -> State {
        let state = State::load(&*self.store, &keys::everything()).await.unwrap();
        let entries: Vec<_> = state.entries.values().map(|entry| &entry.value).collect();
        assert_eq!(
            verify::flaws(&[], &entries, |_| (verify::FlawKind::MissingDependency, "dependency")),
            []
        );
        state
    }

    /// Returns the value and the status of each copy of an address.
    pub async fn copies(&self, name: &str) -> Vec<(Value, Option<StepStatus>)> {
        self.state()
            .await
            .copies(&at(name))
            .map(|copy| (copy.inputs["value"].clone(), copy.status()))
            .collect()
    }

    pub async fn plan(&self) -> (Plan, State) {
        let state = self.state().await;
        (plan(&state, self, &state.roots(), RunPolicy::Retry).unwrap(), state)
    }

    pub async fn operator(&self, name: &str) -> Operator<'_> {
        Operator::new(self.store.clone(), self, name).await
    }

    pub async fn apply(&self) -> Vec<(String, StepResult)> {
        self.operator("test").await.apply().await
    }

    pub async fn refresh(&self) -> Findings {
        self.operator("test").await.refresh(true).await
    }

    async fn enter(&self, verb: &str, entry: &Entry) -> (String, Option<InjectedFault>) {
        let id = fields::show(&entry.inputs["id"]);
        if verb != "read" {
            let state = self.state().await;
            let journaled =
                state.entries.get(&entry.id()).is_some_and(|stored| stored.value == *entry);
            assert!(
                journaled && entry.step.is_some() && state.claims.contains_key(&entry.address),
                "{verb} {id} came before its commit"
            );
        }
        self.calls.send_modify(|calls| calls.push(format!("{verb} {id}")));
        let mut troubles = self.troubles.subscribe();
        let trouble = troubles
            .wait_for(|all| all.get(&id) != Some(&InjectedFault::Hang))
            .await
            .unwrap()
            .get(&id)
            .copied();
        (id, trouble)
    }

    async fn change(&self, verb: &str, entry: &Entry, overwrite: bool) -> Result<Applied, Fault> {
        let (id, trouble) = self.enter(verb, entry).await;
        let (mut things, value) = (self.things.lock(), &entry.inputs["value"]);
        if trouble == Some(InjectedFault::Fail)
            || (!overwrite && things.get(&id).is_some_and(|found| found != value))
        {
            return Err(Fault::Failed("refused".to_owned()));
        }
        let outputs = fields::of(&json!({ "serial": format!("{id}:{value}") }));
        if verb == "delete" {
            things.remove(&id)
        } else {
            things.insert(id, value.clone())
        };
        let problems = (trouble == Some(InjectedFault::Unhealthy))
            .then(|| "ill".to_owned())
            .into_iter()
            .collect();
        match trouble {
            Some(InjectedFault::LoseReply) => Err(Fault::Unknown("no reply".to_owned())),
            _ => Ok(Applied { outputs, problems, ..Applied::default() }),
        }
    }
}

impl Providers for World {
    fn provider(&self, _: &str) -> &dyn Provider {
        self
    }
}

#[async_trait]
impl Provider for World {
    fn inputs(&self, spec: &Fields) -> Fields {
        fields::of(&json!({ "id": spec["id"], "value": spec["value"] }))
    }

    async fn read(&self, entry: &Entry, _: &Call) -> Observation {
        let (id, trouble) = self.enter("read", entry).await;
        match (trouble, self.things.lock().get(&id)) {
            (Some(InjectedFault::Unreadable), _) => Observation::unknown("forbidden"),
            (Some(InjectedFault::Unhealthy), Some(_)) => Observation::unhealthy("ill"),
            (_, None) => Observation::Absent,
            (_, Some(_)) if entry.external => Observation::present(Vec::new(), Fields::new()),
            (_, Some(value)) => {
                let drift =
                    fields::diff(&entry.inputs, &fields::of(&json!({ "id": id, "value": value })));
                Observation::present(
                    drift,
                    fields::of(&json!({ "serial": format!("{id}:{value}") })),
                )
            }
        }
    }

    fn editor(&self) -> Option<&dyn Editor> {
        Some(self)
    }
}

#[async_trait]
impl Editor for World {
    fn identity(&self, inputs: &Fields) -> Option<String> {
        Some(fields::show(&inputs["id"]))
    }

    /// Disabled so that tests see only the calls that they are about. The simulation covers the
    /// read before a create.
    fn can_read_before_create(&self, _: &Fields) -> bool {
        false
    }

    fn predict(&self, _: &Fields, _: &Fields) -> Fields {
        Fields::new()
    }

    async fn create(&self, new: &Entry, call: &Call) -> Result<Applied, Fault> {
        self.change("create", new, call.overwrite).await
    }

    async fn update(&self, _: &Entry, new: &Entry, _: &Call) -> Result<Applied, Fault> {
        self.change("update", new, true).await
    }

    async fn delete(&self, entry: &Entry, _: &Call) -> Result<(), Fault> {
        self.change("delete", entry, true).await.map(drop)
    }
}

#[async_trait]
impl Delegate for Operator<'_> {
    async fn run(&self, step: &Step) -> StepResult {
        panic!("{step:?} is not the agent's")
    }
}

pub struct Operator<'a> {
    providers: &'a dyn Providers,
    vault: Vault,
    journal: Journal,
    pub session: Session,
    pub progress: Progress,
    pub limits: Limits,
    pub cancel: CancellationToken,
}

impl<'a> Operator<'a> {
    pub async fn new(store: Shared, providers: &'a dyn Providers, name: &str) -> Self {
        let session = Session::open(store).await.unwrap();
        let (lease, actor) = (session.lease(), name.to_owned());
        let operation =
            Operation::new(lease, Verb::Apply, String::new(), actor.clone(), Timestamp(0));
        Self {
            providers,
            vault: Vault::default(),
            journal: Journal { lease, owner: Owner { actor, operation: lease } },
            session,
            progress: Progress::new(operation, |_| {}),
            limits: Limits::default(),
            cancel: CancellationToken::new(),
        }
    }

    pub fn context(&self) -> Context<'_> {
        let Self { providers, vault, journal, session, progress, limits, cancel } = self;
        Context {
            session,
            journal,
            providers: *providers,
            remote: None,
            vault,
            progress,
            limits: *limits,
            cancel,
        }
    }

    async fn state(&self) -> State {
        State::load(&**self.session.store(), &keys::everything()).await.unwrap()
    }

    pub async fn execute(&self, (plan, state): &(Plan, State)) -> Vec<(String, StepResult)> {
        let results = execute(self.context(), plan, state, self).await;
        plan.steps.iter().map(|step| step.address.name().to_owned()).zip(results).collect()
    }

    pub async fn apply(&self) -> Vec<(String, StepResult)> {
        let state = self.state().await;
        self.execute(&(
            plan(&state, self.providers, &state.roots(), RunPolicy::Retry).unwrap(),
            state,
        ))
        .await
    }

    pub async fn refresh(&self, keep: bool) -> Findings {
        let state = self.state().await;
        refresh(self.context(), &state, &state.roots(), keep).await.unwrap()
    }
}
