//! The `secret` command, which lists the secrets or edits the encrypted file.

use super::{Arguments, Done, plain};
use crate::console::state::{Console, Effect, Report, THEN_WAIT, Then, UserCommand};

/// An edit runs `trueup secret` on the terminal, so that a value never passes through the console.
fn edit(verb: &str, name: &str) -> UserCommand {
    let binary = format!("/proc/{}/exe", std::process::id());
    UserCommand {
        name: format!("secret {verb}"),
        script: THEN_WAIT.to_owned(),
        words: [&binary, "-C", ".", "secret", verb, "--", name].map(str::to_owned).into(),
        variables: Vec::new(),
        interactive: true,
    }
}

impl Console {
    pub fn secret(&mut self, arguments: &mut Arguments) -> Done {
        match arguments.all()? {
            [] => self.send(Effect::Report(Report::Secrets)),
            [verb] if verb == "list" => self.send(Effect::Report(Report::Secrets)),
            [_, _] if self.is_read_only() => Err("this console is read-only".to_owned()),
            [verb, name] if verb == "set" => {
                self.run_user_command(edit(verb, name));
                Ok(())
            }
            [verb, name] if verb == "remove" => {
                let effect = plain(
                    "What runs keeps its value. An apply fails while a record still uses it.",
                );
                let question = format!("Remove {name} from the encrypted file?");
                self.ask("Remove", question, vec![effect], Then::Run(edit(verb, name)))
            }
            _ => Err(arguments.usage_error()),
        }
    }
}
