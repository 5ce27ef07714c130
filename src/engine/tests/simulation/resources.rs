//! The model resources: four kinds, one for each way in which a resource can be found again.

use std::collections::BTreeMap;

use async_trait::async_trait;
use serde_json::{Value, json};

use super::stage::Process;
use crate::{
    engine::{
        call::Call,
        provider::{Applied, Editor, Fault, Method, Provider, Providers, ReadCapability},
    },
    model::{Entry, EntryId, Fields, InFlight, Observation, StepStatus, fields},
};

/// Like a file: its inputs name it, and a read compares it.
pub const NAMED: &str = "named";
/// Like a posted document: the server names it.
pub const POSTED: &str = "posted";
/// Like a script: a read shows only whether it exists, and the old and the new one cannot exist
/// together.
pub const SCRIPTED: &str = "scripted";
/// Like `SCRIPTED`, but without a read.
pub const BLIND: &str = "blind";
pub const KINDS: [&str; 4] = [NAMED, POSTED, SCRIPTED, BLIND];

/// The place of a resource that trueup does not manage.
pub const FOREIGN: &str = "foreign";

#[derive(Clone, Debug, Default)]
pub struct Things {
    /// Each resource's value, by name.
    pub real: BTreeMap<String, Value>,
    /// The create that produced each posted resource.
    posts: Vec<Post>,
}

#[derive(Clone, Debug, PartialEq)]
struct Post(EntryId, Option<InFlight>);

impl Things {
    /// Returns the name of the entry's resource, even if the entry does not record it.
    pub fn name_of(&self, entry: &Entry) -> Option<String> {
        if entry.address.kind() != POSTED {
            return Some(fields::show(&entry.inputs["place"]));
        }
        let post = Post(entry.id(), entry.step.clone());
        let made = || Some(format!("id{}", self.posts.iter().rposition(|made| *made == post)?));
        entry.outputs.get("id").map(fields::show).or_else(made)
    }

    pub fn unaccounted(&self, entries: &[&Entry]) -> Vec<String> {
        let known: Vec<_> = entries.iter().filter_map(|entry| self.name_of(entry)).collect();
        self.real.keys().filter(|&name| name != FOREIGN && !known.contains(name)).cloned().collect()
    }

    pub fn outputs(&self, name: &str) -> Option<Fields> {
        let value = fields::show(self.real.get(name)?);
        Some(fields::of(&json!({ "id": name, "echo": format!("{name}({value})") })))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum InjectedFault {
    Refuse,
    LoseRequest,
    Hang,
    LoseReply,
    Unhealthy,
}

pub struct Kind(pub &'static str, pub Process);

pub struct World(pub [Kind; 4]);

impl Providers for World {
    fn provider(&self, kind: &str) -> &dyn Provider {
        self.0.iter().find(|known| known.0 == kind).unwrap()
    }
}

impl Kind {
    fn trouble(&self) -> Option<InjectedFault> {
        use InjectedFault::{Hang, LoseReply, LoseRequest, Refuse, Unhealthy};
        let stage = &self.1.0.stage;
        let is_due = stage.chance(self.1.0.faults);
        stage
            .rng
            .lock()
            .choice([Refuse, LoseRequest, Hang, LoseReply, Unhealthy])
            .filter(|_| is_due)
    }

    async fn change(&self, entry: &Entry, overwrite: bool) -> Result<Applied, Fault> {
        let (life, stage) = (&self.1.0, &self.1.0.stage);
        life.may_crash("before a side effect").await;
        let (trouble, status) = (self.trouble(), entry.status().unwrap());
        stage.log(format!(
            "{} is {status:?} {} {}: {trouble:?}",
            life.name,
            entry.id(),
            json!(entry.inputs)
        ));
        match trouble {
            Some(InjectedFault::Refuse) => return Err(Fault::Failed("refused".to_owned())),
            Some(InjectedFault::LoseRequest) => return Err(Fault::Unknown("no reply".to_owned())),
            Some(InjectedFault::Hang) => std::future::pending().await,
            _ => {}
        }
        let outputs = self.carry_out(entry, status, overwrite)?;
        stage.check();
        life.may_crash("after a side effect").await;
        if trouble == Some(InjectedFault::LoseReply) {
            return Err(Fault::Unknown("no reply".to_owned()));
        }
        let problems = trouble.map(|_| "ill".to_owned()).into_iter().collect();
        Ok(Applied { outputs, problems, ..Applied::default() })
    }

    fn carry_out(
        &self,
        entry: &Entry,
        status: StepStatus,
        overwrite: bool,
    ) -> Result<Fields, String> {
        let stage = &self.1.0.stage;
        let mut things = stage.things.lock();
        if (self.0, status) == (POSTED, StepStatus::Creating) {
            things.posts.push(Post(entry.id(), entry.step.clone()));
        }
        let (name, value) = (things.name_of(entry).unwrap(), &entry.inputs["value"]);
        match (status, things.real.get(&name)) {
            (StepStatus::Creating, Some(found))
                if self.0 == NAMED && found != value && !overwrite =>
            {
                return Err("it exists with other content".to_owned());
            }
            (StepStatus::Creating, Some(_)) if self.0 != NAMED => {
                stage.require(false, || format!("{name} is made twice"));
            }
            (StepStatus::Updating, None) if self.0 != NAMED => return Err("it is gone".to_owned()),
            _ => {}
        }
        stage.require(name != FOREIGN, || "somebody else's thing is changed".to_owned());
        match status {
            StepStatus::Deleting => things.real.remove(&name),
            _ => things.real.insert(name.clone(), value.clone()),
        };
        Ok(things.outputs(&name).unwrap_or_default())
    }
}

#[async_trait]
impl Provider for Kind {
    fn inputs(&self, spec: &Fields) -> Fields {
        fields::of(&json!({ "place": spec["place"], "value": spec["value"] }))
    }

    async fn read(&self, entry: &Entry, _: &Call) -> Observation {
        let (life, stage) = (&self.1.0, &self.1.0.stage);
        life.turn().await;
        let is_readable = !matches!(self.read_capability(entry), ReadCapability::None { .. });
        stage.require(is_readable, || format!("{} cannot be read, and is", entry.id()));
        let seen = {
            let things = stage.things.lock();
            let name = things.name_of(entry).unwrap();
            let compares = self.0 != SCRIPTED && !entry.external;
            let drift = fields::drift("value", &entry.inputs["value"], things.real.get(&name));
            let drift = if compares { drift } else { Vec::new() };
            things
                .outputs(&name)
                .map_or(Observation::Absent, |all| Observation::present(drift, all))
        };
        let trouble = self.trouble();
        stage.log(format!(
            "{} reads {} as {:?}: {trouble:?}",
            life.name,
            entry.id(),
            seen.finding()
        ));
        // The observation may be out of date by the time it is returned.
        life.turn().await;
        match trouble {
            Some(InjectedFault::Hang) => std::future::pending().await,
            Some(_) => Observation::unknown("refused"),
            None => seen,
        }
    }

    fn editor(&self) -> Option<&dyn Editor> {
        Some(self)
    }
}

#[async_trait]
impl Editor for Kind {
    fn identity(&self, inputs: &Fields) -> Option<String> {
        (self.0 == NAMED).then(|| fields::show(&inputs["place"]))
    }

    fn found_at(&self, outputs: &Fields) -> Option<Fields> {
        (self.0 == POSTED).then(|| fields::of(&json!({ "id": outputs["id"] })))
    }

    async fn locate(&self, inputs: &Fields) -> Option<String> {
        inputs.get("id").map(fields::show).or_else(|| self.identity(inputs))
    }

    fn method(&self, from: &Fields, to: &Fields) -> Method {
        match self.0 {
            _ if from["place"] == to["place"] && self.0 != BLIND => Method::Update,
            NAMED | POSTED => Method::CreateFirst,
            _ => Method::DeleteFirst,
        }
    }

    fn read_capability(&self, entry: &Entry) -> ReadCapability {
        match self.0 {
            SCRIPTED => ReadCapability::Existence,
            NAMED => ReadCapability::Content,
            POSTED if entry.outputs.contains_key("id") => ReadCapability::Content,
            _ => ReadCapability::None { why: "nothing can find it", needs: None },
        }
    }

    fn predict(&self, _: &Fields, _: &Fields) -> Fields {
        Fields::new()
    }

    async fn create(&self, new: &Entry, call: &Call) -> Result<Applied, Fault> {
        self.change(new, call.overwrite).await
    }

    async fn update(&self, _: &Entry, new: &Entry, _: &Call) -> Result<Applied, Fault> {
        self.change(new, true).await
    }

    async fn delete(&self, entry: &Entry, _: &Call) -> Result<(), Fault> {
        self.change(entry, true).await.map(drop)
    }
}
