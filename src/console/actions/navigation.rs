//! Navigation within and between panes, and the context-dependent Enter and Esc keys.

use std::time::Duration;

use super::Done;
use crate::{
    console::{
        panes::{self, desired, layout, logs, map, page::Move},
        state::{Console, Pane, Tab, step_groups},
    },
    kinds::service,
    ops::LogFilter,
};

type BackAction = (&'static str, fn(&mut Console));

/// How many operations or history entries a page key moves by. Each takes a few lines.
const GROUPS_IN_A_PAGE: usize = 4;
/// How soon after an event the recorded state shows it.
const EVENT_SHOWS_AFTER: Duration = Duration::from_millis(200);

#[expect(clippy::unnecessary_wraps, reason = "every handler has the same type")]
impl Console {
    pub fn move_cursor(&mut self, step: Move) -> Done {
        self.move_in(self.focus, step);
        Ok(())
    }

    pub fn move_in(&mut self, pane: Pane, step: Move) {
        match (pane, self.tab) {
            (Pane::Desired, _) => {
                let (rows, height) = (self.listing.rows(), desired::height(self));
                // If the selected row was deleted, the cursor is already on the next row.
                let step = match step {
                    Move::Lines(1) if self.listing.has_lost_selection() => Move::Lines(0),
                    step => step,
                };
                self.select_row(step.from(
                    self.listing.cursor(),
                    height,
                    rows.len().saturating_sub(1),
                ));
            }
            (Pane::Steps, _) => {
                let ids: Vec<_> =
                    step_groups::groups(self).iter().map(|it| it.operation.id).collect();
                let at = ids.iter().position(|&id| Some(id) == self.chosen_operation);
                let at = at.map_or(0, |at| step.from(at, GROUPS_IN_A_PAGE, ids.len() - 1));
                self.chosen_operation = ids.get(at).copied();
            }
            (Pane::Detail, Tab::Logs) => {
                let window = logs::window(self);
                self.logs.scroll(step.lines(window.height), window);
            }
            (Pane::Detail, Tab::History) => {
                let (at, last) = (self.past.cursor(), self.past.all().len().saturating_sub(1));
                self.past.choose(at.map_or(0, |at| step.from(at, GROUPS_IN_A_PAGE, last)));
            }
            (Pane::Detail, Tab::Events) => {
                let last = self.shown_events().count().saturating_sub(1);
                let at = step.from(self.event_cursor(), panes::size_of(self, pane).1, last);
                let chosen = self.shown_events().nth(at).filter(|_| at > 0).cloned();
                self.events.chosen = chosen;
            }
            (Pane::Map, _) => {
                let (all, selected) = map::items(self);
                let moved = |at| step.from(at, GROUPS_IN_A_PAGE, all.len().saturating_sub(1));
                // With nothing selected, the first step down goes to the first item.
                let at = selected
                    .map_or(if matches!(step, Move::Lines(1)) { 0 } else { moved(0) }, moved);
                if let Some(address) = all.get(at).map(|item| item.address().clone()) {
                    self.listing.select(&self.store, address);
                    self.on_selection();
                }
            }
            (Pane::Timeline, _) => self.zoom_timeline(step),
            (Pane::Reconcile | Pane::Detail, _) => {
                self.scroll[pane as usize] = panes::page(self, pane).scrolled(step);
            }
        }
    }

    pub fn select_row(&mut self, row: usize) {
        let Some(row) = self.listing.rows().get(row) else { return };
        self.listing.select(&self.store, row.address.clone());
        self.on_selection();
    }

    pub(super) fn on_selection(&mut self) {
        self.scroll[Pane::Desired as usize] = desired::first_row(self);
        self.scroll[Pane::Detail as usize] = 0;
        (self.logs.pinned, self.past.pinned) = (None, None);
    }

    pub fn move_sideways(&mut self, right: bool) -> Done {
        if self.is_in_logs() {
            let step = logs::window(self).width.cast_signed() / 2;
            self.logs.shift =
                self.logs.shift.saturating_add_signed(if right { step } else { -step });
        } else if self.focus == Pane::Timeline {
            self.scrub(if right { 1 } else { -1 })?;
        } else if self.focus == Pane::Desired
            && (self.selected_kind().is_some() || self.selection()?.kind() == service::KIND)
        {
            self.unfold(Some(right))?;
        }
        Ok(())
    }

    pub fn focus_on(&mut self, pane: Pane) -> Done {
        if pane != self.focus {
            self.scroll[Pane::Reconcile as usize] = panes::page(self, Pane::Reconcile).first;
            let top = step_groups::groups(self).first().map(|group| group.operation.id);
            (self.focus, self.chosen_operation) = (pane, top.filter(|_| pane == Pane::Steps));
        }
        Ok(())
    }

    /// Focuses the next or the previous pane, leaving out the map and the timeline unless they are
    /// always on the screen.
    pub fn turn_pane(&mut self, steps: isize) -> Done {
        let count = if layout::has_band(self) { Pane::ALL.len() } else { Pane::Map as usize };
        let next =
            (self.focus as usize).min(count).saturating_add(count).saturating_add_signed(steps);
        self.focus_on(Pane::ALL[next % count])
    }

    pub fn turn_tab(&mut self, steps: usize) -> Done {
        self.tab = Tab::ALL[(self.tab as usize + steps) % Tab::ALL.len()];
        Ok(())
    }

    pub fn zoom(&mut self) -> Done {
        self.zoomed = !self.zoomed;
        Ok(())
    }

    fn is_on_an_interruption(&self) -> bool {
        self.is_on_a_record()
            && !self.is_read_only()
            && self.listing.selected().is_some_and(|it| self.listing.interrupted.contains(it))
    }

    /// Returns whether Enter commits the staged counts. In the Logs and History tabs it acts on the
    /// tab instead.
    fn would_commit(&self) -> bool {
        !self.staged.is_empty() && (self.focus != Pane::Detail || self.tab == Tab::Detail)
    }

    pub fn confirm_hint(&self) -> Option<&'static str> {
        let selected = self.listing.under_cursor();
        Some(match (self.focus, self.tab) {
            _ if self.would_commit() => "commit",
            _ if self.is_on_an_interruption() => "resolve",
            (Pane::Desired, _) if self.listing.shape().open_kinds.contains(selected?) => "fold",
            (Pane::Desired, _) if self.selected_kind().is_some() => "open",
            (Pane::Desired, _) if selected?.part().is_some() => "logs",
            (Pane::Desired, _) if selected?.kind() == service::KIND => "instances",
            (Pane::Desired | Pane::Map, _) => "detail",
            (Pane::Reconcile, _) => "details",
            (Pane::Steps, _) => self.chosen_operation.and(Some("steps"))?,
            (Pane::Detail, Tab::Detail) => self.selected_record().and(Some("record"))?,
            (Pane::Detail, Tab::History) => self.past.event().and(Some("open"))?,
            (Pane::Detail, Tab::Events) => {
                self.shown_events().next().and(Some("go to that time"))?
            }

            (Pane::Detail, Tab::Logs) | (Pane::Timeline, _) => return None,
        })
    }

    pub fn confirm(&mut self) -> Done {
        let by_name = |console: &mut Self, name| {
            console.run(name, Vec::new());
            Ok(())
        };
        match (self.focus, self.tab) {
            _ if self.would_commit() => self.commit_staged(),
            _ if self.is_on_an_interruption() => by_name(self, "resolve"),
            (Pane::Desired, _) if self.selected_kind().is_some() => self.unfold(None),
            (Pane::Desired, _) if self.is_on_an_instance() => by_name(self, "logs"),
            (Pane::Desired, _) if self.selection()?.kind() == service::KIND => self.unfold(None),
            (Pane::Desired | Pane::Map, _) => self.open_detail(),
            (Pane::Detail, Tab::Events) => {
                let at = self.shown_events().nth(self.event_cursor()).map(|event| event.at);
                self.rewind_to(at.ok_or("there is no event")? + EVENT_SHOWS_AFTER)
            }
            (Pane::Detail, Tab::Logs) | (Pane::Timeline, _) => Ok(()),
            _ => self.open_description(),
        }
    }

    /// Returns what Esc does next: its footer hint and its action.
    fn back_action(&self) -> Option<BackAction> {
        Some(if self.leaving.is_some() {
            ("stay", |it| it.leaving = None)
        } else if self.would_commit() {
            ("discard", |it| it.staged.clear())
        } else if self.is_in_logs() && !self.logs.query.is_empty() {
            ("clear", |it| (it.logs.query, it.logs.found) = Default::default())
        } else if self.is_in_logs() && self.logs.filter != LogFilter::default() {
            ("all lines", |it| it.logs.filter = LogFilter::default())
        } else if self.rewind.is_some() && matches!(self.focus, Pane::Desired | Pane::Timeline) {
            ("back to now", Self::return_to_now)
        } else if self.focus != Pane::Desired {
            ("back", |it| (it.focus, it.zoomed, it.chosen_operation) = (Pane::Desired, false, None))
        } else if !self.marks.is_empty() {
            ("unmark", |it| it.marks.clear())
        } else if self.listing.is_narrowed() {
            ("show all", Self::show_all)
        } else if self.zoomed || self.tab != Tab::Detail {
            ("back", |it| (it.zoomed, it.tab) = (false, Tab::Detail))
        } else {
            return None;
        })
    }

    pub fn back_hint(&self) -> Option<&'static str> {
        Some(self.back_action()?.0)
    }

    pub fn back(&mut self) -> Done {
        self.back_action().into_iter().for_each(|(_, undo)| undo(self));
        Ok(())
    }
}
