//! Runs commands by name. To add a command, add a row in [`table`] and a handler.

pub mod palette;
mod table;

use std::sync::LazyLock;

use super::{
    actions::{Arguments, Done},
    settings::keymap::{BUILT_IN, Command, Keymap},
    state::Console,
};
use crate::render::Severity;

#[derive(Clone, Copy)]
enum Handler {
    Plain(fn(&mut Console) -> Done),
    With(fn(&mut Console, &mut Arguments) -> Done),
}

/// Returns a command's footer label, or `None` if the command is not useful right now.
type Hint = fn(&Console) -> Option<&str>;

/// A built-in command.
struct Row {
    command: Command,
    hint: Hint,
    handler: Handler,
}

static TABLE: LazyLock<Vec<Row>> = LazyLock::new(table::all);

/// Returns the built-in commands with their default keys.
pub fn default_keymap() -> Keymap {
    Keymap::new(TABLE.iter().map(|row| row.command.clone()).collect())
}

fn row(name: &str) -> Option<&'static Row> {
    let name = name.trim_start_matches(BUILT_IN);
    TABLE.iter().find(|row| row.command.name == name)
}

impl Console {
    /// Returns the commands that are useful right now, each with its footer label.
    pub fn hints(&self) -> impl Iterator<Item = (&Command, &str)> {
        let open = self.settings.keymap.all().iter().filter(|command| self.allows(command));
        open.filter_map(|command| match &command.custom {
            Some(custom) => self.applies_to_selection(custom).then_some((command, &*command.name)),
            None => Some((command, (row(&command.name)?.hint)(self)?)),
        })
    }

    /// Runs the verdict's remedy. One that changes something asks first, as it does when typed.
    fn fix(&mut self) -> Done {
        let remedy = self.remedy().ok_or("there is no remedy to offer")?.command.clone();
        let mut words = remedy.split(' ').map(str::to_owned);
        self.attempt(&words.next().unwrap_or_default(), words.collect())
    }

    /// Runs a command. Keys, the palette and dialogs all go through this function.
    pub fn run(&mut self, name: &str, words: Vec<String>) {
        if let Err(why) = self.attempt(name, words) {
            self.notify(Severity::Warning, why);
        }
    }

    fn attempt(&mut self, name: &str, words: Vec<String>) -> Done {
        let keymap = &self.settings.keymap;
        let command = keymap.named(name).ok_or_else(|| keymap.unknown(name))?;
        self.refusal(command).map_or(Ok(()), Err)?;
        let mut arguments = Arguments::new(format!("{name} {}", command.usage), words);
        if let Some(custom) = command.custom.clone() {
            return self.custom(name, custom, arguments.text().to_vec());
        }
        match row(name).ok_or_else(|| keymap.unknown(name))?.handler {
            Handler::With(handler) => handler(self, &mut arguments),
            Handler::Plain(handler) => arguments.at_most(0).and_then(|_| handler(self)),
        }
    }
}
