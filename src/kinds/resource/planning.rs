//! Asks the provider what a change would do. The resource is read first, as OpenTofu does.

use std::sync::Arc;

use super::{
    shown,
    spec::{self, CREATE_FIRST, INPUTS, TYPE},
    stored,
    target::Target,
};
use crate::{
    drivers::tofu::{
        plugin::{CallError, Planned, State, TypeClient},
        pool::Pool,
        proposed::{keep_prior, proposed},
        value::Value,
    },
    engine::{
        Call,
        consult::{Answer, Change, NoAnswer, Question, Start},
    },
    kinds::provider,
    model::{self, Difference, Fields, fields},
};

/// The provider's plan, in the form in which it takes it back to carry it out.
pub struct Saved {
    pub prior: State,
    pub config: Value,
    pub planned: Planned,
}

impl Saved {
    pub async fn create(client: &TypeClient<'_>, config: Value) -> Result<Self, CallError> {
        let prior = State::default();
        let planned = client
            .plan(&prior, &proposed(&client.schema.block, &prior.value, &config), &config)
            .await?;
        Ok(Self { prior, config, planned })
    }

    pub async fn update(
        client: &TypeClient<'_>,
        inputs: &Fields,
        prior: State,
        mut config: Value,
    ) -> Result<Self, CallError> {
        let ignore = |value: &mut Value| {
            spec::ignored(inputs)
                .for_each(|it| keep_prior(value, &prior.value, &it.split('.').collect::<Vec<_>>()));
        };
        ignore(&mut config);
        let mut planned = client
            .plan(&prior, &proposed(&client.schema.block, &prior.value, &config), &config)
            .await?;
        // The older SDK can plan a change to an ignored attribute by itself, as for a default.
        if planned.is_legacy {
            ignore(&mut planned.state.value);
        }
        // It also lists attributes that it does not change.
        planned
            .requires_replace
            .retain(|path| prior.value.at(path) != planned.state.value.at(path));
        Ok(Self { prior, config, planned })
    }

    pub fn changes_nothing(&self) -> bool {
        self.planned.state.value == self.prior.value
    }
}

pub async fn plan(pool: &Pool, question: &Question, call: &Call<'_>) -> Result<Answer, NoAnswer> {
    let target =
        Target::open(pool, (&question.address, &question.inputs), question.is_external, call)
            .await?;
    let (client, config) = (target.client(), target.config(&question.unknown)?);
    let answering = async {
        client.validate(&config, question.is_external).await.map_err(|error| match error {
            CallError::Refused(problems) => {
                provider::mistakes(target.address, Some(INPUTS), problems)
            }
            lost @ CallError::Lost(_) => lost.into(),
        })?;
        Planning { target: &target, client: &client, question }.answer(config).await
    };
    let answer = target.reading(answering).await?;
    Ok(Answer { warnings: client.take_warnings(), ..answer })
}

struct Planning<'a> {
    target: &'a Target<'a>,
    client: &'a TypeClient<'a>,
    question: &'a Question,
}

fn unchanged(outputs: model::Planned) -> Answer {
    let (edits, repairs, forced_by, unsent, warnings) = Default::default();
    Answer {
        change: Change::None,
        edits,
        repairs,
        forced_by,
        unsent,
        outputs,
        current: None,
        warnings,
        saved: None,
    }
}

impl Planning<'_> {
    async fn answer(&self, config: Value) -> Result<Answer, NoAnswer> {
        let Self { target, client, question } = *self;
        let nothing = &Fields::new();
        let old = if let Start::Entry(old) = &question.start { Some(&**old) } else { None };
        let outputs = old.map_or(nothing, |it| &it.outputs);
        if question.is_external {
            let shown = target.shown(&client.read_data(&config).await?, outputs)?;
            return Ok(unchanged(model::Planned::Map(shown.0)));
        }
        let now = match &question.start {
            Start::Nothing => State::default(),
            Start::Entry(old) if old.inputs[TYPE] != question.inputs[TYPE] => {
                let mut answer = self.replacement(config, nothing, vec![TYPE.to_owned()]).await?;
                let [from, to] = [&old.inputs, &question.inputs].map(|it| it.get(TYPE).cloned());
                answer.edits.insert(0, Difference { field: TYPE.to_owned(), from, to });
                return Ok(answer);
            }
            Start::Entry(old) => client.read(&target.stored(client, &old.private).await?.0).await?,
            Start::Import(id) => self.imported(id).await?,
            Start::Created(id) => self.created(id, config.clone()).await?,
        };
        if now.value == Value::Null {
            return self.described(Change::Create, Saved::create(client, config).await?, nothing);
        }
        let is_tainted = old.is_some_and(|it| stored::is_tainted(&it.private));
        let current = target.applied(&now, outputs, is_tainted)?;
        let mut answer = if is_tainted {
            self.replacement(config, &current.outputs, Vec::new()).await?
        } else {
            self.change(now, config, &current.outputs).await?
        };
        if old.is_some() {
            let drift = shown::differences(target.block(), outputs, &current.outputs);
            let is_repair = |edit: &Difference| {
                edit.field.starts_with(INPUTS)
                    && drift.iter().any(|it| fields::overlap(&it.field, &edit.field))
            };
            (answer.repairs, answer.edits) = answer.edits.into_iter().partition(is_repair);
        }
        Ok(Answer { current: Some((current.outputs, current.private)), ..answer })
    }

    async fn imported(&self, id: &str) -> Result<State, NoAnswer> {
        let cannot = |error: CallError| format!("cannot import `{id}`: {error}");
        let mut state = self.client.import(id).await.map_err(cannot)?;
        if state.value != Value::Null {
            state = self.client.read(&state).await.map_err(cannot)?;
        }
        if state.value == Value::Null {
            let advice = if let Start::Import(_) = self.question.start {
                "; to create it, remove `import`"
            } else {
                ""
            };
            return Err(
                format!("there is no {} with the id `{id}`{advice}", self.client.name).into()
            );
        }
        Ok(state)
    }

    /// An import leaves out what no read returns. Here that is known from the create.
    async fn created(&self, id: &str, config: Value) -> Result<State, NoAnswer> {
        let (mut state, create) =
            (self.imported(id).await?, Saved::create(self.client, config).await?);
        for (name, value) in create.planned.state.value.members() {
            if *state.value.get(name) == Value::Null && value.is_known() {
                state.value.set(name, value.clone());
            }
        }
        Ok(state)
    }

    async fn change(
        &self,
        now: State,
        config: Value,
        outputs: &Fields,
    ) -> Result<Answer, NoAnswer> {
        let update = Saved::update(self.client, self.target.inputs, now, config.clone()).await?;
        let named = |path: &Vec<String>| shown::field_name(self.target.block(), &path.join("."));
        let mut forced_by: Vec<_> = update.planned.requires_replace.iter().map(named).collect();
        forced_by.sort();
        forced_by.dedup();
        // The older SDK lists the id, which only changes because of the replacement.
        if update.planned.is_legacy && forced_by.len() > 1 {
            forced_by.retain(|it| it != "inputs.id");
        }
        let change = match update.changes_nothing() {
            true => Change::None,
            false if forced_by.is_empty() => Change::Update,
            false => return self.replacement(config, outputs, forced_by).await,
        };
        Ok(Answer { unsent: self.unsent(&update), ..self.described(change, update, outputs)? })
    }

    /// A provider cannot see that a write-only attribute has changed, because no state has it. By
    /// convention it sends the value when the attribute of the same name with `_version` changes.
    fn unsent(&self, update: &Saved) -> Vec<(String, String)> {
        let all = &self.target.block().attributes;
        let is_ignored = |name: &str| spec::ignored(self.target.inputs).any(|it| it == name);
        let one = |name: &String| {
            let version = format!("{name}_version");
            let advice = if all.contains_key(&version) {
                (update.prior.value.get(&version) == update.planned.state.value.get(&version))
                    .then(|| format!("change {INPUTS}.{version} too"))
            } else {
                update
                    .changes_nothing()
                    .then(|| "its documentation says what else to change".into())
            };
            Some((format!("{INPUTS}.{name}"), advice?))
        };
        let write_only = all.iter().filter(|(name, it)| it.write_only && !is_ignored(name));
        write_only.filter_map(|(name, _)| one(name)).collect()
    }

    async fn replacement(
        &self,
        config: Value,
        outputs: &Fields,
        forced_by: Vec<String>,
    ) -> Result<Answer, NoAnswer> {
        let change = Change::Replace { delete_first: self.target.inputs[CREATE_FIRST] != true };
        Ok(Answer {
            forced_by,
            ..self.described(change, Saved::create(self.client, config).await?, outputs)?
        })
    }

    /// Describes the way from `outputs` to what is planned.
    fn described(
        &self,
        change: Change,
        saved: Saved,
        outputs: &Fields,
    ) -> Result<Answer, NoAnswer> {
        if saved.planned.state.value == Value::Null {
            return Err("the provider's plan has no resource in it".to_owned().into());
        }
        let next = self.target.shown(&saved.planned.state.value, outputs)?;
        Ok(Answer {
            change,
            edits: shown::differences(self.target.block(), outputs, &next.outputs()),
            saved: (change != Change::None).then(|| Arc::new(saved) as _),
            ..unchanged(model::Planned::Map(next.0))
        })
    }
}
