//! Commands for routes: pause, resume and maintenance.

use std::collections::BTreeSet;

use super::{Arguments, Done, change, plain};
use crate::{
    console::state::{Console, Then},
    kinds::route,
    model::{Address, Span, fields, text},
    ops::{Assignment, Edit},
};

impl Console {
    fn routes(&self, named: &[String]) -> Result<BTreeSet<Address>, String> {
        let by_name = |name: &String| {
            let route = Address::new(route::KIND, name)
                .ok()
                .filter(|it| self.store.records.contains_key(it));
            route.map_or(name.clone(), |it| it.to_string())
        };
        let all = self.subjects(&named.iter().map(by_name).collect::<Vec<_>>())?;
        let all: BTreeSet<_> = all.iter().map(Address::root).collect();
        match all.iter().find(|it| it.kind() != route::KIND || !self.store.records.contains_key(it))
        {
            Some(other) => Err(format!("{other} is not a route")),
            None => Ok(all),
        }
    }

    /// Resumes the selected routes if all of them are paused; otherwise pauses them. Returns `None`
    /// if something else is selected.
    pub(super) fn pause_or_resume(&mut self) -> Option<Done> {
        let routes = self.routes(&[]).ok()?;
        let are_paused = routes.iter().all(|it| route::is_paused(&self.store.records[it].spec));
        Some(self.confirm_pause(!are_paused, &routes))
    }

    pub fn pause(&mut self, arguments: &Arguments, pauses: bool) -> Done {
        self.confirm_pause(pauses, &self.routes(arguments.all()?)?)
    }

    fn confirm_pause(&mut self, pauses: bool, routes: &BTreeSet<Address>) -> Done {
        let (title, edit) = if pauses { ("Pause", Edit::Pause) } else { ("Resume", Edit::Resume) };
        let line = |address: &Address| {
            let spec = fields::parse::<route::Spec>(&self.store.records[address].spec);
            let limit = Span(spec.map(|it| it.rule()).unwrap_or_default().hold_limit());
            plain(if pauses {
                format!("{address} will hold new requests. One that has waited {limit} gets 503.")
            } else {
                format!("{address} will let its requests go on.")
            })
        };
        let (lines, question) =
            (routes.iter().map(line).collect(), format!("{title} {}?", text::listed(routes)));
        self.ask(
            title,
            question,
            lines,
            Then::Commit(routes.iter().map(|it| change(it, edit.clone())).collect()),
        )
    }

    /// Ends the routes' maintenance if all of them are in it; otherwise begins it.
    pub fn maintenance(&mut self, arguments: &mut Arguments) -> Done {
        let page = arguments.values("--page")?.pop();
        let routes = self.routes(arguments.all()?)?;
        let ends = page.is_none()
            && routes.iter().all(|it| route::is_in_maintenance(&self.store.records[it].spec));
        let (question, effect, assignment) = if ends {
            (
                "End the maintenance of",
                "serve its users again".to_owned(),
                Assignment::unset("maintenance"),
            )
        } else {
            let effect = format!(
                "answer every request with {} and status 503",
                page.as_deref().unwrap_or("a plain page")
            );
            (
                "Begin maintenance on",
                effect,
                format!("maintenance={}", page.as_deref().unwrap_or("true")).parse(),
            )
        };
        let edit = Edit::Set(vec![assignment?]);
        let lines =
            routes.iter().map(|address| plain(format!("{address} will {effect}."))).collect();
        let requests = routes.iter().map(|it| change(it, edit.clone())).collect();
        self.ask(
            "Maintenance",
            format!("{question} {}?", text::listed(&routes)),
            lines,
            Then::Commit(requests),
        )
    }
}
