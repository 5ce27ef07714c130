//! Handles keys in a dialog. Enter activates the highlighted choice, which is initially Cancel.

use crossterm::event::{Event, KeyCode, KeyEvent};
use tui_input::backend::crossterm::EventHandler;

use crate::{
    console::{
        panes::page::Move,
        settings::Key,
        state::{Conflict, Console, Dialog, Effect, Leaving, Side, Then},
        view,
    },
    ops::Count,
    render::Severity,
};

impl Console {
    /// Handles a key for a dialog that was popped from the queue, and puts the dialog back unless
    /// the key closes it. `command` is the key's binding outside dialogs.
    pub(super) fn press_in_dialog(
        &mut self,
        mut dialog: Dialog,
        event: KeyEvent,
        command: Option<&str>,
    ) {
        let key = Key::from(event);
        if key == Key::INTERRUPT && dialog.exit() == Some(Leaving::Quit) {
            return self.quitting = true;
        }
        let is_no =
            matches!(key.letter(), Some('n' | 'q')) && !matches!(dialog, Dialog::Count { .. });
        if key.code == KeyCode::Esc || key == Key::INTERRUPT || is_no {
            return self.dismiss(dialog);
        }
        match &mut dialog {
            Dialog::Help { .. } if key.code == KeyCode::Enter || command == Some("help") => return,
            Dialog::Help { .. } => {}
            Dialog::Text { choices, highlighted, lines, .. } => {
                let named = choices.iter().position(|choice| key.letter() == Some(choice.key));
                // Cancel comes after the last choice.
                let turn = |steps: usize| {
                    Some((highlighted.unwrap_or(choices.len()) + steps) % (choices.len() + 1))
                };
                match (named.or(highlighted.filter(|_| key.code == KeyCode::Enter)), key.code) {
                    (Some(at), _) => return self.proceed(choices.swap_remove(at).then),
                    (None, KeyCode::Enter) => return self.dismiss(dialog),
                    (None, KeyCode::Right | KeyCode::Tab) => {
                        *highlighted = turn(1).filter(|&at| at < choices.len());
                    }
                    (None, KeyCode::Left | KeyCode::BackTab) => {
                        *highlighted = turn(choices.len()).filter(|&at| at < choices.len());
                    }
                    (None, _) if command == Some("copy") => {
                        let _ = self.copy_lines(
                            &lines.iter().map(|(_, line)| line.clone()).collect::<Vec<_>>(),
                        );
                    }
                    (None, _) => {}
                }
            }
            Dialog::Count { services, input, fresh, error } => match (key.code, key.letter()) {
                (KeyCode::Enter, _) if input.value().trim().parse() == Ok(Count::Auto) => {
                    let named: Vec<_> = services.iter().map(|(at, _)| at.to_string()).collect();
                    match self.resume_autoscalers(&named) {
                        Ok(()) => return,
                        Err(why) => *error = Some(why),
                    }
                }
                (KeyCode::Enter, _) => match self.typed_counts(services, input.value()) {
                    Ok(counts) => return drop(self.commit_counts(&counts)),
                    Err(why) => (*error, *fresh) = (Some(why), true),
                },
                (_, letter) => {
                    if std::mem::take(fresh) && letter.is_some() {
                        input.reset();
                    }
                    input.handle_event(&Event::Key(event));
                    *error = None;
                }
            },
            Dialog::Conflict(conflict)
                if key.letter() == Some('e') && conflict.editing.is_some() =>
            {
                return self.edit_conflict(conflict);
            }
            Dialog::Conflict(conflict) => {
                choose(conflict, key);
                if conflict.chosen.len() == conflict.collision.clashes.len() {
                    return self.resolve_conflict(conflict);
                }
            }
        }
        self.dialogs.push_front(dialog);
        match command {
            Some("down") => self.scroll_dialog(Move::Lines(1)),
            Some("up") => self.scroll_dialog(Move::Lines(-1)),
            Some("page-down" | "mark") => self.scroll_dialog(Move::Pages(1)),
            Some("page-up") => self.scroll_dialog(Move::Pages(-1)),
            Some("top") => self.scroll_dialog(Move::TOP),
            Some("bottom") => self.scroll_dialog(Move::BOTTOM),
            _ => {}
        }
    }

    pub(super) fn scroll_dialog(&mut self, step: Move) {
        let Some(first) = view::dialog_page(self).map(|page| page.scrolled(step)) else { return };
        match self.dialogs.front_mut() {
            Some(Dialog::Help { scroll } | Dialog::Text { scroll, .. }) => *scroll = first,
            Some(Dialog::Conflict(conflict)) => conflict.scroll = Some(first),
            Some(Dialog::Count { .. }) | None => {}
        }
    }

    fn dismiss(&mut self, dialog: Dialog) {
        self.effects.extend(dialog.waiting_job().map(|job| Effect::Answer(job, false)));
        let Dialog::Conflict(conflict) = dialog else { return };
        match conflict.editing {
            Some(editing) => self.keep_edit(editing, "nothing was changed"),
            None => self.notify(
                Severity::Plain,
                format!("{} is unchanged", conflict.collision.theirs.address),
            ),
        }
    }

    fn proceed(&mut self, then: Then) {
        let confirmed = matches!(then, Then::Commit(_));
        match then {
            Then::Answer(job) => self.effects.push(Effect::Answer(job, true)),
            Then::Perform(requests) | Then::Commit(requests) => {
                for request in requests {
                    self.perform(request, confirmed);
                }
            }
            Then::Cancel(operation) => self.effects.push(Effect::CancelOther(operation)),
            Then::Leave { how, cancel } => self.leave_after(how, cancel),
            Then::Run(command) => self.run_user_command(command),
            Then::Type(line) => self.type_in_palette(line.into()),
            Then::Line(line) => self.run_line(&line),
        }
    }
}

/// Applies a key to a conflict. Nothing is preselected, so the Enter that committed a change cannot
/// also resolve its conflict.
fn choose(conflict: &mut Conflict, key: Key) {
    let all = conflict.collision.clashes.len();
    match (key.letter(), key.code) {
        (Some('m'), _) => conflict.chosen.push(Side::Mine),
        (Some('t'), _) => conflict.chosen.push(Side::Theirs),
        (Some('b'), _) if conflict.collision.both().is_some() => conflict.chosen.push(Side::Both),
        (Some('M'), _) => conflict.chosen.resize(all, Side::Mine),
        (Some('T'), _) => conflict.chosen.resize(all, Side::Theirs),
        (Some('u'), _) | (_, KeyCode::Backspace) => _ = conflict.chosen.pop(),
        _ => return,
    }
    conflict.scroll = None;
}
