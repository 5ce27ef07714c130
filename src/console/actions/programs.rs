//! Commands that run other programs for the selection: a shell, a one-off command, or a
//! user-defined command.

use super::{Arguments, Done, names, plain};
use crate::{
    console::{
        settings::Custom,
        state::{Console, Effect, Then, UserCommand},
    },
    model::Address,
    render::Severity,
};

impl Console {
    pub fn shell(&mut self, arguments: &mut Arguments) -> Done {
        let address = self.subject(arguments)?;
        let instance = self
            .instance(&address)
            .ok_or_else(|| format!("cannot open a shell: {address} has no instance"))?;
        self.away = true;
        self.send(Effect::Shell(address.with_part(instance.index)))
    }

    pub fn one_off(&mut self, arguments: &mut Arguments) -> Done {
        let (name, argv) = match arguments.text() {
            [] => return self.run_task(&self.selection()?.root()),
            [name] if name != "--" => return self.run_task(&self.find(name)?),
            [name, flag] if flag == "--cancel" => return self.cancel_runs(&self.find(name)?),
            [dashes, argv @ ..] if dashes == "--" => (self.selection()?.root().to_string(), argv),
            [name, dashes, argv @ ..] if dashes == "--" => (name.clone(), argv),
            _ => return Err(arguments.usage_error()),
        };
        if argv.is_empty() {
            return Err(arguments.usage_error());
        }
        self.away = true;
        self.send(Effect::OneOff(name, argv.to_vec()))
    }

    pub fn applies_to_selection(&self, custom: &Custom) -> bool {
        let kind = self.listing.selected().map(Address::kind);
        custom.key.is_some()
            && self.is_on_a_record()
            && custom.kinds.iter().any(|it| Some(it.as_str()) == kind)
    }

    /// Runs a user-defined command. The selection is passed in environment variables, so the shell
    /// never parses it as code.
    pub fn custom(&mut self, name: &str, custom: Custom, words: Vec<String>) -> Done {
        let selected =
            if custom.kinds.is_empty() { self.selection().ok() } else { Some(self.selection()?) };
        let mut variables = vec![("TRUEUP_MARKED", names(&self.marks).join(" "))];
        if let Some(address) = &selected {
            if !custom.kinds.is_empty() && custom.kinds.iter().all(|kind| kind != address.kind()) {
                return Err(format!(
                    "`{name}` applies only to {}, not to {address}",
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
                ("TRUEUP_CONTAINER", instance.as_ref().and_then(|it| it.container.clone())),
                ("TRUEUP_PORT", instance.as_ref().and_then(|it| Some(it.port?.to_string()))),
            ];
            variables.extend(known.into_iter().filter_map(|(name, value)| Some((name, value?))));
        }
        let Custom { run: script, interactive, confirm, .. } = custom;
        let command = UserCommand { name: name.to_owned(), script, words, variables, interactive };
        if !confirm {
            self.run_user_command(command);
            return Ok(());
        }
        let object = selected.map(|address| format!(" on {address}")).unwrap_or_default();
        let lines = command.script.lines().map(plain).collect();
        self.ask("Run", format!("Run {name}{object}?"), lines, Then::Run(command))
    }

    pub fn run_user_command(&mut self, command: UserCommand) {
        self.away = command.interactive;
        self.user_commands += usize::from(!command.interactive);
        self.notify(Severity::Busy, format!("running {}", command.name));
        self.effects.push(Effect::Run(command));
    }
}
