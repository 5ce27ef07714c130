//! Commands that act on the verdict: go to its cause, and run its remedy.

use super::Done;
use crate::{
    console::state::{Console, Pane, Tab},
    model::Address,
    monitor::{Cause, Incident, Remedy},
};

impl Console {
    pub fn why_hint(&self) -> Option<&'static str> {
        let verdict = self.verdict();
        match verdict.causes.iter().find_map(Cause::focus) {
            _ if self.is_in_logs() => None,
            Some(_) => Some("go to cause"),
            None => verdict.last_incident.as_ref().and(Some("see that outage")),
        }
    }

    /// Selects the worst cause's row, or the next one's if it is selected. An instance's log is
    /// shown with it. If nothing is wrong, goes back to the last incident.
    pub fn why(&mut self) -> Done {
        let all: Vec<_> = self.verdict().causes.iter().filter_map(Cause::focus).cloned().collect();
        let is_there = |address: &Address| {
            self.listing.selected() == Some(address) && self.tab == tab_for(address)
        };
        let next = all.iter().position(is_there).map_or(0, |at| (at + 1) % all.len());
        let target = match (all.into_iter().nth(next), self.verdict().last_incident.clone()) {
            (Some(target), _) => Some(target),
            (None, Some(Incident { cause, since, until })) => {
                self.rewind_to(since + until.since(since) / 2)?;
                cause.focus().cloned()
            }
            (None, None) if self.verdict().causes.is_empty() => {
                return self.inform("nothing is wrong");
            }
            (None, None) => return self.inform(self.verdict().message.clone()),
        };
        if let Some(target) = target {
            (self.tab, self.zoomed) = (tab_for(&target), false);
            self.listing.select(&self.store, target);
            self.on_selection();
        }
        self.focus_on(Pane::Desired)
    }

    /// Selects the worst cause's row, unless the operator has already begun to work.
    pub fn open_on_cause(&mut self) {
        let worst =
            self.verdict().worst().filter(|it| it.level.affects_users() && self.keys_pressed == 0);
        if let Some(target) = worst.and_then(Cause::focus).cloned() {
            self.listing.select(&self.store, target);
            self.on_selection();
        }
    }

    pub fn remedy(&self) -> Option<&Remedy> {
        let remedy = self.verdict().worst()?.remedy.as_ref()?;
        let command = self.settings.keymap.named(remedy.command.split(' ').next()?)?;
        self.allows(command).then_some(remedy)
    }
}

fn tab_for(cause: &Address) -> Tab {
    if cause.part().is_some() { Tab::Logs } else { Tab::Detail }
}
