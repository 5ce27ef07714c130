//! Commands that open the tabs of pane 4 and show the stack's status.

use super::{Arguments, Done};
use crate::{
    console::{
        panes,
        state::{Console, Effect, EventsTab, Pane, Report, Subject, Tab},
    },
    ops,
};

/// The minimum width of each tab, in columns. If the pane is narrower, the tab opens zoomed.
const MIN_TAB_WIDTH: [usize; 4] = [0, 100, 54, 76];
const MIN_FULL_HISTORY_WIDTH: usize = 90;

impl Console {
    pub(super) fn open_tab(&mut self, tab: Tab) -> Done {
        self.tab = tab;
        self.focus_on(Pane::Detail)?;
        self.zoomed |= panes::size_of(self, Pane::Detail).0 < MIN_TAB_WIDTH[tab as usize];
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
                    let deleted = self.store.deleted.keys().cloned().collect();
                    Some(Subject::Of(ops::pick(name, &deleted).map_err(|_| why)?))
                }
            },
        };
        self.open_tab(Tab::History)?;
        // The history of all records needs more width, because each line also names its record.
        let is_wide = self.past.pinned == Some(Subject::All);
        self.zoomed |= is_wide && panes::size_of(self, Pane::Detail).0 < MIN_FULL_HISTORY_WIDTH;
        Ok(())
    }

    /// Opens the Events tab. If it is open, switches between all records and the selected one.
    pub fn open_events(&mut self, arguments: &mut Arguments) -> Done {
        let name = arguments.optional()?.filter(|&name| name != "all");
        name.iter().try_for_each(|name| self.go_to(name))?;
        let is_toggled =
            arguments.text().is_empty() && self.is_in_events() && !self.events.follows_selection;
        self.events =
            EventsTab { follows_selection: name.is_some() || is_toggled, ..EventsTab::default() };
        self.open_tab(Tab::Events)
    }

    pub fn status(&mut self) -> Done {
        self.send(Effect::Report(Report::Status(self.rewind.as_ref().map(|rewind| rewind.at))))
    }
}
