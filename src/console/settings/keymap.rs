//! Command names and descriptions, and the keys that are bound to them.

use super::{Custom, Key};
use crate::model::text::suggestion;
use std::borrow::Cow;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    Traffic,
    Demo,
    Incident,
    Change,
    Operations,
    Inspect,
    List,
    /// These keys apply only while the Logs tab has the focus.
    Logs,
    Move,
    State,
    Custom,
    Console,
}

/// The type of argument that the palette completes after a command's name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Takes {
    Nothing,
    Records,
    Service,
    Route,
    /// A record, followed by its fields.
    Fields,
    /// Instances, services and tasks.
    Logs,
    Vars,
    Words(&'static [&'static str]),
    Text,
}

#[derive(Clone)]
pub struct Command {
    pub name: Cow<'static, str>,
    pub keys: Vec<Key>,
    pub group: Group,
    pub help: Cow<'static, str>,
    /// The argument syntax shown in help. Brackets mark optional arguments.
    pub usage: &'static str,
    pub takes: Takes,
    /// Whether the command is refused in a read-only console.
    pub writes: bool,
    /// Set for a command from the settings file.
    pub custom: Option<Custom>,
    /// Whether the keys come from the settings file.
    rebound: bool,
}

/// The prefix of a built-in command whose name a custom one has taken.
pub const BUILT_IN: &str = "builtin-";

/// All commands, in footer order.
pub struct Keymap(Vec<Command>);

impl Keymap {
    pub fn new(commands: Vec<Command>) -> Self {
        Self(commands)
    }

    pub fn all(&self) -> &[Command] {
        &self.0
    }

    pub fn named(&self, name: &str) -> Option<&Command> {
        self.0.iter().find(|command| command.name == name)
    }

    pub fn bound_to(&self, key: Key, in_logs: bool) -> Option<&Command> {
        let bound = self.0.iter().filter(|command| command.keys.contains(&key));
        bound
            .filter(|it| in_logs || it.group != Group::Logs)
            .max_by_key(|it| it.group == Group::Logs)
    }

    pub fn unknown(&self, name: &str) -> String {
        let names: Vec<_> = self.0.iter().map(|command| &*command.name).collect();
        format!("there is no command `{name}`{}", suggestion(name, &names))
    }

    /// Replaces a command's keys, and unbinds those keys from other commands.
    pub fn bind(&mut self, name: &str, keys: &[Key]) -> Result<(), String> {
        let in_logs = self.named(name).ok_or_else(|| self.unknown(name))?.group == Group::Logs;
        for other in self.0.iter_mut().filter(|it| (it.group == Group::Logs) == in_logs) {
            match other.keys.iter().find(|key| keys.contains(key)) {
                _ if other.name == name => (other.keys, other.rebound) = (keys.to_vec(), true),
                Some(key) if other.rebound => {
                    return Err(format!("{key} is bound to both `{}` and `{name}`", other.name));
                }
                _ => other.keys.retain(|key| !keys.contains(key)),
            }
        }
        Ok(())
    }

    /// Adds a custom command. It may take a name such as `events`, `fix` or `grep`, which operators
    /// are likely to want. The built-in command then keeps its key, and gets a prefix.
    pub fn add(&mut self, name: &str, custom: Custom) -> Result<(), String> {
        let yields = |it: &Command| {
            matches!(it.group, Group::Incident | Group::Traffic | Group::Demo)
                || ["grep", "raw", "reload", "validate", "secret", "pause", "resume", "maintenance"]
                    .contains(&name)
        };
        if let Some(own) =
            self.0.iter_mut().find(|it| it.name == name && it.custom.is_none() && yields(it))
        {
            own.name = format!("{BUILT_IN}{name}").into();
        }

        if self.named(name).is_some() || name.is_empty() || name.contains(char::is_whitespace) {
            return Err(format!(
                "`{name}` is taken or is not a single word; choose another command name"
            ));
        }
        let key = custom.key;
        self.0.push(Command {
            name: name.to_owned().into(),
            help: custom.help.clone().unwrap_or_else(|| custom.run.clone()).into(),
            writes: !custom.read_only,
            custom: Some(custom),
            ..Command::new(Group::Custom, "", "", "")
        });
        self.bind(name, key.as_slice())
    }
}

impl Command {
    pub fn new(group: Group, name: &'static str, keys: &str, help: &'static str) -> Self {
        Self {
            name: name.into(),
            keys: keys.split_whitespace().filter_map(|key| key.parse().ok()).collect(),
            group,
            help: help.into(),
            usage: "",
            takes: Takes::Nothing,
            writes: false,
            custom: None,
            rebound: false,
        }
    }

    /// Returns the command's first key, or `:name` if it has no key.
    pub fn label(&self) -> String {
        self.keys.first().map_or_else(|| format!(":{}", self.name), Key::to_string)
    }
}
