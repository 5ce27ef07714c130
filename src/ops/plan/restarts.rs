//! Lists the services and built-in balancers that a plan restarts, and why.

use std::collections::BTreeSet;

use serde::Serialize;
use serde_json::Value;

use crate::{
    engine::{Plan, Step},
    kinds::{balancer, placement, service},
    model::{Action, Address, Difference, Fields, Record, fields, secret_ref, text},
    runtime::{container_spec::RESOLVED_IMAGE, spec},
    store::State,
};

#[derive(Clone, Debug, Serialize)]
pub struct Restart {
    pub address: Address,
    pub reasons: Vec<String>,
    /// False if the restart depends on a value that is only known after apply.
    pub certain: bool,
}

impl Restart {
    pub fn describe(&self) -> String {
        format!(
            "{}, {} {}",
            self.address,
            if self.certain { "since" } else { "if" },
            self.reasons.join(", and ")
        )
    }
}

/// Returns the restarts that `plan` causes. `before` holds the previous values of the records that
/// it changes.
pub fn of(plan: &Plan, before: &State, after: &State) -> Vec<Restart> {
    let updates = plan.steps.iter().filter(|step| step.delegated && step.action == Action::Update);
    let mut restarts: Vec<_> = updates.filter_map(|step| of_step(step, before, after)).collect();
    for record in after.records_of(service::KIND).filter(|it| service::desired(&it.spec) > 0) {
        let moved = record.places().into_iter().filter(|host| {
            placement::address(before, host)
                .is_some_and(|old| Some(old) != placement::address(after, host))
        });
        let reasons: Vec<_> = moved.map(|host| format!("the address of {host} changes")).collect();
        match restarts.iter_mut().find(|restart| restart.address == record.address) {
            Some(restart) => restart.reasons.extend(reasons),
            None if reasons.is_empty() => {}
            None => {
                restarts.push(Restart { address: record.address.clone(), reasons, certain: true });
            }
        }
    }
    restarts
}

/// Returns the services that `plan` makes reload, apart from those that it certainly `restarts`.
pub fn reloads(plan: &Plan, after: &State, restarts: &[Restart]) -> Vec<Restart> {
    let of_step = |step: &Step| {
        let record =
            after.records.get(&step.address).filter(|it| service::desired(&it.spec) > 0)?;
        record.spec.get("reload_on")?;
        let watched: Vec<_> =
            step.edits.iter().filter_map(|edit| edit.field.strip_prefix("reload_on.")).collect();
        let certain = !step.unknown.iter().any(|it| fields::overlap(it, "reload_on"));
        let reasons =
            watched.iter().map(|address| format!("{address} in reload_on changes")).collect();
        (!watched.is_empty()).then(|| Restart { address: step.address.clone(), reasons, certain })
    };
    let updates = plan.steps.iter().filter(|step| step.delegated && step.action == Action::Update);
    let kept =
        updates.filter(|step| !restarts.iter().any(|it| it.certain && it.address == step.address));
    kept.filter_map(of_step).collect()
}

fn of_step(step: &Step, before: &State, after: &State) -> Option<Restart> {
    let record = after.records.get(&step.address)?;
    let mut edits = match step.address.kind() {
        service::KIND => outdated(step, record, after),
        balancer::KIND if !after.entry(&step.address)?.group => step.edits.clone(),
        _ => return None,
    };
    edits.retain(|edit| {
        fields::is_among(&edit.field, spec::LAUNCH_FIELDS)
            || fields::is_among(&edit.field, balancer::LAUNCH_FIELDS)
    });
    let is_known =
        |edit: &Difference| !step.unknown.iter().any(|it| fields::overlap(it, &edit.field));
    let certain = edits.iter().any(is_known);
    edits.retain(|edit| is_known(edit) == certain);
    let old = before.records.get(&step.address);
    let vars = old.map(|old| record.vars_since(old)).unwrap_or_default();
    let reasons: BTreeSet<_> = edits.iter().flat_map(|edit| reasons(edit, record, &vars)).collect();
    let reasons = Vec::from_iter(reasons);
    (!reasons.is_empty()).then(|| Restart { address: step.address.clone(), reasons, certain })
}

/// Returns how the remaining instances differ from the desired version. After a halted rollout,
/// this is not the same as how the record differs from what was applied.
fn outdated(step: &Step, record: &Record, state: &State) -> Vec<Difference> {
    let desired = service::desired(&record.spec);
    let wanted = step.inputs.as_ref().and_then(|it| service::Version::of(it).ok());
    let launch = |version: &service::Version| -> Fields {
        let mut all = fields::of(version);
        all.remove("address");
        all
    };
    let mut edits = Vec::new();
    for entry in state.parts(&step.address).filter(|entry| !entry.group && desired > 0) {
        let running = fields::parse::<service::Instance>(&entry.inputs).ok();
        let found = match (entry.address.index(), running.zip(wanted.as_ref())) {
            (Some(index), _) if index >= desired => Vec::new(),
            (Some(index), Some((running, wanted))) => {
                fields::diff(&launch(&running.version), &launch(&wanted.at(index)))
            }
            _ => step.edits.clone(),
        };
        for edit in found {
            if !edits.contains(&edit) {
                edits.push(edit);
            }
        }
    }
    edits
}

fn reasons(edit: &Difference, record: &Record, vars: &[Difference]) -> Vec<String> {
    let field = edit.field.as_str();
    let written = fields::get(&record.spec, &field.splitn(2, '.').collect::<Vec<_>>());
    let written = written.map(Value::to_string).unwrap_or_default();
    let vars = vars.iter().map(|var| var.field.clone()).filter(|var| written.contains(var));
    let secrets = secret_ref::rotated(edit).into_iter().map(|name| format!("secret {name}"));
    let mut sources: Vec<_> = vars.chain(secrets).collect();
    match field.split_once('.').unwrap_or((field, "")) {
        (spec::RESTARTS, _) => return vec!["a restart was requested".to_owned()],
        (spec::ENV_FILE_DIGEST, _) => sources.push("its env_file".to_owned()),
        (RESOLVED_IMAGE, _) => sources.push("its image".to_owned()),
        ("restart_on", watched) if edit.from.is_some() && edit.to.is_some() => {
            sources.push(format!("{watched} in restart_on"));
        }
        _ if sources.is_empty() => sources.push(format!("its {}", text::shorten(field, 60))),
        _ => {}
    }
    sources.into_iter().map(|source| format!("{source} changes")).collect()
}
