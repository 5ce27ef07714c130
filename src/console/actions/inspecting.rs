//! The tabs of the fourth pane, a shell and the operator's own commands beside what is selected.

use super::{Done, plain};
use crate::{
    console::{
        commands::Arguments,
        effects::{Effect, Errand, Report},
        settings::Custom,
        state::{Console, Pane, Subject, Tab, Then},
        view,
    },
    model::Address,
    ops::{self, InstanceView},
    providers::service,
};

/// The columns that each tab needs. In a narrower pane it is opened zoomed.
const ROOM_TO_READ: [usize; 3] = [0, 100, 54];
const ROOM_FOR_ALL: usize = 90;

impl Console {
    pub(super) fn open_tab(&mut self, tab: Tab) -> Done {
        self.tab = tab;
        self.focus_on(Pane::Detail)?;
        self.zoomed |= view::size_of(self, Pane::Detail).0 < ROOM_TO_READ[tab as usize];
        Ok(())
    }

    pub fn open_detail(&mut self) -> Done {
        self.open_tab(Tab::Detail)
    }

    pub fn history_hint(&self) -> Option<&'static str> {
        match (self.is_in_history(), &self.past.pinned) {
            (true, None) => Some("all records"),
            (true, Some(_)) => Some("selected"),
            (false, _) => {
                self.selected_record().filter(|_| self.is_on_a_record()).and(Some("history"))
            }
        }
    }

    pub fn open_history(&mut self, arguments: &mut Arguments) -> Done {
        self.past.pinned = match arguments.optional()? {
            None if self.is_in_history() && self.past.pinned.is_none() => Some(Subject::All),
            None => None,
            Some("all") => Some(Subject::All),
            Some(name) => match self.go_to(name) {
                Ok(()) => None,
                Err(why) => {
                    let graves = self.store.graves.keys().cloned().collect();
                    Some(Subject::Of(ops::pick(name, &graves).map_err(|_| why)?))
                }
            },
        };
        self.open_tab(Tab::History)?;
        // Its lines also name the record.
        let is_wide = self.past.pinned == Some(Subject::All);
        self.zoomed |= is_wide && view::size_of(self, Pane::Detail).0 < ROOM_FOR_ALL;
        Ok(())
    }

    pub fn status(&mut self) -> Done {
        self.send(Effect::Report(Report::Status))
    }

    /// The instance itself, or the service's first.
    fn instance(&self, address: &Address) -> Option<InstanceView> {
        let all = (address.kind() == service::KIND)
            .then(|| ops::instances(&self.store, &address.root()))?;
        let index = address.index().or(Some(all.first()?.index));
        all.into_iter().rfind(|instance| Some(instance.index) == index)
    }

    pub fn shell(&mut self, arguments: &mut Arguments) -> Done {
        let address = self.subject(arguments)?;
        let instance = self
            .instance(&address)
            .ok_or_else(|| format!("{address} has no instance to open a shell beside"))?;
        self.away = true;
        self.send(Effect::Shell(address.with_part(instance.index)))
    }

    pub fn one_off(&mut self, arguments: &mut Arguments) -> Done {
        let (name, argv) = match arguments.text() {
            [dashes, argv @ ..] if dashes == "--" => (self.selection()?.root().to_string(), argv),
            [name, dashes, argv @ ..] if dashes == "--" => (name.clone(), argv),
            _ => return Err(arguments.wrong()),
        };
        if argv.is_empty() {
            return Err(arguments.wrong());
        }
        self.away = true;
        self.send(Effect::OneOff(name, argv.to_vec()))
    }

    pub fn suits(&self, custom: &Custom) -> bool {
        let kind = self.listing.selected().map(Address::kind);
        custom.key.is_some()
            && self.is_on_a_record()
            && custom.kinds.iter().any(|it| Some(it.as_str()) == kind)
    }

    /// What it is about reaches it in variables, and so is never read as shell text.
    pub fn custom(&mut self, name: &str, custom: Custom, words: Vec<String>) -> Done {
        let selected =
            if custom.kinds.is_empty() { self.selection().ok() } else { Some(self.selection()?) };
        let mut variables = vec![("TRUEUP_MARKED", super::names(&self.marks).join(" "))];
        if let Some(address) = &selected {
            if !custom.kinds.is_empty() && custom.kinds.iter().all(|kind| kind != address.kind()) {
                return Err(format!(
                    "`{name}` is for {}, and not for {address}",
                    custom.kinds.join(", ")
                ));
            }
            let instance = self.instance(address);
            let known = [
                ("TRUEUP_ADDRESS", Some(address.root().to_string())),
                ("TRUEUP_KIND", Some(address.kind().to_owned())),
                ("TRUEUP_NAME", Some(address.name().to_owned())),
                ("TRUEUP_INDEX", instance.as_ref().map(|it| it.index.to_string())),
                ("TRUEUP_PID", instance.as_ref().and_then(|it| Some(it.pid?.to_string()))),
                ("TRUEUP_PORT", instance.as_ref().and_then(|it| Some(it.port?.to_string()))),
            ];
            variables.extend(known.into_iter().filter_map(|(name, value)| Some((name, value?))));
        }
        let Custom { run: script, interactive, confirm, .. } = custom;
        let errand = Errand { name: name.to_owned(), script, words, variables, interactive };
        if !confirm {
            self.run_errand(errand);
            return Ok(());
        }
        let object = selected.map(|address| format!(" on {address}")).unwrap_or_default();
        let lines = errand.script.lines().map(plain).collect();
        self.ask("Run", format!("Run {name}{object}?"), lines, Then::Run(errand))
    }

    pub fn run_errand(&mut self, errand: Errand) {
        self.away = errand.interactive;
        self.errands += usize::from(!errand.interactive);
        self.notify(ops::Tone::Busy, format!("running {}", errand.name));
        self.effects.push(Effect::Run(errand));
    }
}
