//! Deploy commands: plan, apply, set a variable, promote a canary, and undo a whole deploy.

use super::{Arguments, Done, change, plain};
use crate::{
    console::state::{Console, Effect, Pane, Report, Then},
    kinds::{provider, resource},
    model::{Address, text},
    ops::{self, Assignment, Edit, Intent, Request, RolloutView},
};

fn intent(arguments: &mut Arguments) -> Result<Intent, String> {
    let reset = arguments.flag("--reset");
    let vars = arguments.values("--var")?.iter().map(|it| it.parse()).collect::<Result<_, _>>()?;
    Ok(Intent { names: arguments.all()?.to_vec(), vars, reset })
}

pub(super) fn apply(intent: Intent) -> Request {
    Request::Apply { intent, reviewed: None }
}

impl Console {
    pub fn apply(&mut self, arguments: &mut Arguments) -> Done {
        arguments.flag("--prune");
        self.perform_once(apply(intent(arguments)?))
    }

    pub fn plan(&mut self, arguments: &mut Arguments) -> Done {
        self.send(Effect::Report(Report::Plan(intent(arguments)?)))
    }

    pub fn validate(&mut self) -> Done {
        self.send(Effect::Report(Report::Validate))
    }

    /// Explains the named type, or else that of the selected resource or provider.
    pub fn explain(&mut self, arguments: &mut Arguments) -> Done {
        let name = arguments.optional()?.map(ToString::to_string).or_else(|| self.selected_type());
        self.send(Effect::Report(Report::Explain(name.ok_or("select a resource, or name a type")?)))
    }

    pub fn selected_type(&self) -> Option<String> {
        let record = self.store.records.get(self.listing.selected()?)?;
        match record.address.kind() {
            resource::KIND => Some(resource::spec::type_of(&record.spec).to_owned()),
            provider::KIND => Some(record.address.to_string()),
            _ => None,
        }
    }

    /// Sets a variable, or opens the palette if no value was given. The operation itself shows its
    /// plan and asks for confirmation.
    pub fn set_var(&mut self, arguments: &mut Arguments) -> Done {
        let all: Vec<_> = self.vars().map(|(address, _)| address.clone()).collect();
        if all.is_empty() {
            return Err(
                "there are no variables; declare them under [vars] in the manifest, then apply"
                    .to_owned(),
            );
        }
        let (name, value) = match arguments.text() {
            [] => (None, None),
            [one] => one.split_once('=').map_or((Some(&**one), None), |(a, b)| (Some(a), Some(b))),
            [name, value] if !name.contains('=') => (Some(&**name), Some(&**value)),
            _ => return Err(arguments.usage_error()),
        };
        let address = match name {
            Some(name) => {
                Some(ops::pick(name, &all.iter().cloned().collect()).map_err(|it| it.to_string())?)
            }
            None => all
                .iter()
                .find(|&it| all.len() == 1 || self.listing.selected() == Some(it))
                .cloned(),
        };
        // An empty value is usually an accidental Enter. Use `set` to store an empty value.
        if let Some((address, value)) = address.as_ref().zip(value.filter(|it| !it.is_empty())) {
            return self.perform_once(change(
                address,
                Edit::Set(vec![Assignment::of_var(value.to_owned())]),
            ));
        }
        let name = address.map(|address| format!("{}=", address.name())).unwrap_or_default();
        self.type_in_palette(format!("var {name}").into());
        Ok(())
    }

    /// Returns the service whose canary a key would promote: the selected one, or else the only one
    /// that has a canary.
    pub fn promotable(&self) -> Result<&Address, String> {
        let all = self.store.rollouts.iter().filter(|(_, it)| it.canary().is_some());
        let all: Vec<_> = all.map(|(service, _)| service).collect();
        let selected = self.listing.selected().map(Address::root);
        match (all.iter().find(|&&it| Some(it) == selected.as_ref()), &all[..]) {
            (Some(service), _) | (None, [service]) => Ok(service),
            (None, []) => Err("no service has a canary".to_owned()),
            (None, _) => Err(format!("select the service to promote: {}", text::listed(all))),
        }
    }

    pub fn promote(&mut self, arguments: &mut Arguments) -> Done {
        let service = match arguments.optional()? {
            Some(name) => self.find(name)?,
            None => self.promotable()?.clone(),
        };
        let has_canary = self.store.has_canary(&service);
        let rollout = RolloutView::of(&self.store, &service).filter(|_| has_canary);
        let rollout = rollout.ok_or_else(|| format!("{service} has no canary to promote"))?;
        let lines = [&rollout.old, &rollout.new].map(|it| {
            let [_, requests, failed, _, p50, p95] = it.cells();
            plain(match it.requests {
                0 => format!("{}: no requests were counted", it.version),
                _ => format!(
                    "{}: {failed} of {requests} requests failed; p50 {p50}, p95 {p95}",
                    it.version
                ),
            })
        });
        let question = format!("Roll {} out to all of {service}?", rollout.new.version);
        let request = Request::Promote { name: service.to_string() };
        self.ask("Promote", question, lines.into(), Then::Perform(vec![request]))
    }

    /// Undoes the operation selected in History or Steps; from any other pane, the last deploy. The
    /// operation itself shows its plan and asks for confirmation.
    pub fn undo(&mut self) -> Done {
        let chosen = match self.chosen_event() {
            Some(event) => Some(event.author.operation),
            None if self.focus == Pane::Steps => Some(self.chosen()?.id),
            None => None,
        };
        let operation = chosen.map_or(ops::LAST_DEPLOY.to_owned(), |id| id.to_string());
        self.perform_once(Request::Undo { operation })
    }
}
