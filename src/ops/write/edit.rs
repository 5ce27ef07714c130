//! Partial updates of one record, and their validation.

use std::str::FromStr;

use serde_json::Value;

use crate::{
    engine::RunPolicy,
    kinds::{
        Checked, Kind, balancer, host, placement, route,
        service::{self, autoscale},
        substitution, task, var,
    },
    manifest::{self},
    model::{Address, Fields, Place, Record, Revision, Signature, Verb, fields},
    ops::stack::{
        Stack,
        draft::Draft,
        error::{Error, Result},
    },
    os::clock,
    schema::{self, Problem},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Edit {
    Scale(Count),
    Start,
    Stop,
    /// Restarts every instance, or the one at an index. The spec is unchanged.
    Restart(Option<u32>),
    /// Sends every instance its reload signal. The spec is unchanged.
    Reload,
    /// Makes a route hold its requests, and lets them go.
    Pause,
    Resume,
    Set(Vec<Assignment>),
    /// Restores the whole spec of an earlier revision.
    Restore(Revision, Fields),
    Merge(Draft),
    /// Retries whatever failed, leaving the record unchanged.
    Retry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Count {
    To(u32),
    /// A change relative to the count at the time that the write succeeds.
    By(i64),
    /// Hands the count back to the autoscaler.
    Auto,
}

impl FromStr for Count {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text == "auto" {
            return Ok(Self::Auto);
        }
        let digits = text.strip_prefix(['+', '-']).unwrap_or(text);
        if digits.is_empty() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err("a count must be a whole number: N, +N or -N; or auto".to_owned());
        }
        let size = digits.parse::<u32>().ok().filter(|&size| size <= service::MAX_INSTANCES);
        let size = size.ok_or_else(|| {
            format!("a service can have at most {} instances", service::MAX_INSTANCES)
        })?;
        Ok(match text.as_bytes()[0] {
            b'+' => Self::By(size.into()),
            b'-' => Self::By(-i64::from(size)),
            _ => Self::To(size),
        })
    }
}

/// A `FIELD=VALUE` argument. With no value, it removes the field.
#[derive(Clone, Debug, PartialEq)]
pub struct Assignment {
    path: Vec<String>,
    value: Option<String>,
}

impl Assignment {
    pub fn of_var(value: String) -> Self {
        Self { path: vec![var::VALUE.to_owned()], value: Some(value) }
    }

    pub fn unset(field: &str) -> Result<Self, String> {
        let path: Vec<_> = field.split('.').map(str::to_owned).collect();
        if path.len() > 32 || path.iter().any(String::is_empty) {
            return Err(format!("`{field}` is not a valid field name"));
        }
        Ok(Self { path, value: None })
    }
}

impl FromStr for Assignment {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (field, value) =
            text.split_once('=').ok_or("write FIELD=VALUE, such as env.MODE=prod")?;
        Ok(Self { value: Some(value.to_owned()), ..Self::unset(field)? })
    }
}

impl Edit {
    pub fn verb(&self) -> Verb {
        match self {
            Self::Scale(_) => Verb::Scale,
            Self::Start => Verb::Start,
            Self::Stop => Verb::Stop,
            Self::Restart(_) => Verb::Restart,
            Self::Reload => Verb::Reload,
            Self::Pause => Verb::Pause,
            Self::Resume => Verb::Resume,
            Self::Merge(draft) if draft.as_count().is_some() => Verb::Scale,
            Self::Set(_) | Self::Merge(_) => Verb::Set,
            Self::Retry => Verb::Retry,
            Self::Restore(..) => Verb::Rollback,
        }
    }

    /// Returns the kind that this edit applies to, or `None` if it applies to any.
    pub fn kind(&self) -> Option<&'static str> {
        match self {
            Self::Pause | Self::Resume => Some(route::KIND),
            _ => (self.is_count() || self.is_for_instances()).then_some(service::KIND),
        }
    }

    pub fn policy(&self) -> RunPolicy {
        match self {
            Self::Restore(..) => RunPolicy::Repair,
            Self::Retry => RunPolicy::Retry,
            _ => RunPolicy::Change,
        }
    }

    /// Returns whether the edit changes only how many instances run.
    pub fn is_count(&self) -> bool {
        matches!(self.verb(), Verb::Scale | Verb::Start | Verb::Stop)
    }

    /// Returns whether the edit acts on the running instances, and leaves the spec as it is.
    pub fn is_for_instances(&self) -> bool {
        matches!(self, Self::Restart(_) | Self::Reload)
    }

    /// Returns whether the operator gives a count, which the autoscaler must then leave alone.
    fn sets_count(&self) -> bool {
        match self {
            Self::Scale(count) => *count != Count::Auto,
            Self::Set(assignments) => assignments.iter().any(|it| it.path == [service::COUNT]),
            Self::Merge(draft) => draft.base.get(service::COUNT) != draft.mine.get(service::COUNT),
            _ => false,
        }
    }

    /// Pauses or resumes the autoscaler of the edited record.
    pub fn steer_autoscaler(&self, after: &mut Record) {
        let by = || Signature { by: after.changed_by.clone(), at: after.changed_at };
        if *self == Self::Scale(Count::Auto) {
            after.autoscaling.paused = None;
        } else if self.sets_count() && autoscale::is_set(&after.spec) {
            after.autoscaling.paused = Some(by());
        }
    }

    /// Refuses an edit that is for another kind of record.
    fn check_kind(&self, kind: &dyn Kind, Record { address, spec, .. }: &Record) -> Result<()> {
        let is_switch = matches!(self, Self::Start | Self::Stop);
        if is_switch && kind.name() == task::KIND && !task::schedule::is_timed(spec) {
            return Err(Error::Invalid(format!(
                "{address} has no schedule to {}",
                self.verb().name()
            )));
        }
        let is_switchable = is_switch && [host::KIND, task::KIND].contains(&kind.name());
        let is_for_balancer = *self == Self::Restart(None)
            && kind.name() == balancer::KIND
            && balancer::is_builtin(spec);
        if let Some(only) =
            self.kind().filter(|&only| only != kind.name() && !is_switchable && !is_for_balancer)
        {
            let verb = self.verb().name();
            return Err(Error::Invalid(format!(
                "{verb} is for {only}s, and {address} is not a {only}"
            )));
        }
        Ok(())
    }

    /// Returns the record's spec with this edit applied and validated. Relations to other records
    /// are not checked.
    pub fn make(&self, kind: &dyn Kind, record: &Record) -> Result<Checked> {
        let (address, mut spec) = (&record.address, record.spec.clone());
        self.check_kind(kind, record)?;
        let mut set = |field: &str, value: Value| drop(spec.insert(field.to_owned(), value));
        match self {
            Self::Start => set("state", "running".into()),
            Self::Stop => set("state", "stopped".into()),
            Self::Pause => set(route::PAUSED.0, route::PAUSED.1.into()),
            Self::Resume if record.manifest.contains_key(route::PAUSED.0) => {
                set(route::PAUSED.0, "running".into());
            }
            Self::Resume => drop(spec.remove(route::PAUSED.0)),
            Self::Scale(Count::To(count)) => set("instances", (*count).into()),
            Self::Scale(Count::By(step)) => match i64::from(service::count(&record.spec)) {
                now if now + step < 0 => {
                    return Err(Error::Invalid(format!(
                        "{address} has a count of {now}, so it cannot go down by {}",
                        -step
                    )));
                }
                now => set("instances", (now + step).into()),
            },
            Self::Scale(Count::Auto) if !autoscale::is_set(&record.spec) => {
                return Err(Error::Invalid(format!(
                    "{address} has no `autoscale` to hand its count to"
                )));
            }
            Self::Reload if record.places().iter().any(Place::is_cluster) => {
                return Err(Error::Invalid(format!(
                    "{address} is in a cluster, where trueup cannot send signals; restart it instead"
                )));
            }
            Self::Restart(_) | Self::Reload if service::desired(&record.spec) == 0 => {
                let verb = if service::is_stopped(&record.spec) { "start" } else { "scale" };
                return Err(Error::Invalid(format!(
                    "{address} has no instance to {}; use `trueup {verb}` instead",
                    self.verb().name()
                )));
            }
            &Self::Restart(Some(index)) if index >= service::count(&record.spec) => {
                return Err(Error::Missing(format!(
                    "there is no {}; the last is {}",
                    address.with_part(index),
                    address.with_part(service::count(&record.spec) - 1)
                )));
            }
            Self::Restart(_) if record.spec.contains_key("attach") => {
                return Err(Error::Invalid(format!(
                    "{address} is attached, so trueup manages only its count; restart it in its cluster"
                )));
            }
            &Self::Restart(Some(index))
                if placement::of_index(&record.places(), index).is_some_and(Place::is_cluster) =>
            {
                return Err(Error::Invalid(format!(
                    "{} is in a cluster, which cannot restart a single instance; restart {address}",
                    address.with_part(index)
                )));
            }
            Self::Restart(_) | Self::Reload | Self::Retry | Self::Scale(Count::Auto) => {}
            Self::Merge(draft) => spec = draft.onto(record)?,
            Self::Restore(_, earlier) => spec.clone_from(earlier),
            Self::Set(assignments) => {
                assignments.iter().try_for_each(|assignment| assignment.make(kind, &mut spec))?;
            }
        }
        if kind.name() == service::KIND && !self.sets_count() {
            autoscale::keep_count(&mut spec, &record.spec);
        }
        if kind.name() == task::KIND
            && task::schedule::is_scheduled(&record.spec)
            && !task::schedule::is_scheduled(&spec)
            && !matches!(self, Self::Restore(..))
        {
            return Err(Error::Invalid(format!(
                "without a schedule, {address} would run now; to keep it from running, use `trueup stop` or schedule = \"manual\", or else edit the manifest"
            )));
        }
        let checked = kind.check(&kind.completed(spec));
        refuse(checked.problems.iter().map(|problem| (address.clone(), problem.clone())))?;
        let unsafe_setting = kind
            .unsafe_setting(&checked.spec)
            .filter(|_| kind.unsafe_setting(&record.spec).is_none());
        refuse(unsafe_setting.map(|problem| (address.clone(), problem)))?;
        Ok(checked)
    }
}

impl Assignment {
    /// Applies the assignment to `spec`. A text field takes the value as typed; other fields try to
    /// parse it as TOML or JSON first.
    fn make(&self, kind: &dyn Kind, spec: &mut Fields) -> Result<()> {
        let Some(text) = &self.value else {
            fields::get(spec, &self.path)
                .ok_or_else(|| Error::Invalid(format!("`{}` is not set", self.path.join("."))))?;
            fields::set(spec, &self.path, None);
            return Ok(());
        };
        let shape = kind.schema().shape_at(&self.path);
        let parsed =
            || manifest::parse_value(text, shape).or_else(|| serde_json::from_str(text).ok());
        let value = match shape {
            Some(
                schema::Shape::Places { .. } | schema::Shape::Custom(schema::BaseType::Texts, _),
            ) => parsed().or_else(|| Some(text.split(',').collect())),
            Some(schema::Shape::Text(_) | schema::Shape::Custom(..)) => None,
            Some(schema::Shape::Command) => parsed().filter(Value::is_array),
            _ => parsed(),
        };
        fields::set(spec, &self.path, Some(value.unwrap_or_else(|| text.as_str().into())));
        Ok(())
    }
}

/// Returns the record with a new spec, and with a new `manifest` if one is given.
pub fn revised(
    stack: &Stack,
    before: Option<&Record>,
    address: &Address,
    checked: &Checked,
    manifest: Option<Fields>,
) -> Record {
    let mut after = Record::new(address.clone(), checked.spec.clone(), checked.dependencies());
    if let Some(Record { manifest, templates, secrets, vars, extra, .. }) = before.cloned() {
        after.dependencies.extend(substitution::mentions(&templates).map(|it| it.address));
        after = Record { manifest, templates, secrets, vars, extra, ..after };
    }
    after.manifest = manifest.unwrap_or(after.manifest);
    autoscale::carry_over(&mut after, before);
    stack.kinds.set_home(&mut after, before, &stack.here);
    after.sign(before, &stack.actor, clock::now());
    after
}

pub fn refuse(problems: impl IntoIterator<Item = (Address, Problem)>) -> Result<()> {
    let describe = |(address, problem): (Address, Problem)| {
        format!("{}: {}", problem.subject(&address), problem.message)
    };
    let lines: Vec<String> = problems.into_iter().map(describe).collect();
    if lines.is_empty() { Ok(()) } else { Err(Error::Invalid(lines.join("\n"))) }
}
