//! Commands for the console itself: help, theme, mouse and redraw.

use clap::ValueEnum;

use super::{Arguments, Done};
use crate::{
    console::{
        ThemeName,
        state::{Console, Dialog, Effect},
    },
    render::Severity,
};

impl Console {
    pub fn help(&mut self) -> Done {
        self.open(Dialog::Help { scroll: 0 })
    }

    pub fn theme(&mut self, arguments: &mut Arguments) -> Done {
        let name = ThemeName::from_str(arguments.optional()?.unwrap_or_default(), true);
        let name = name.map_err(|_| "the themes are neutral, dark, light, terminal and none")?;
        self.settings.theme = name.into();
        Ok(())
    }

    pub fn mouse(&mut self) -> Done {
        self.settings.mouse = !self.settings.mouse;
        self.notify(
            Severity::Plain,
            if self.settings.mouse { "mouse enabled" } else { "mouse disabled" },
        );
        self.send(Effect::Mouse(self.settings.mouse))
    }

    pub fn redraw(&mut self) -> Done {
        self.send(Effect::Redraw)
    }
}
