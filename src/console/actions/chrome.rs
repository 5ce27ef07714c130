//! The console itself: its palette, its help and its looks.

use clap::ValueEnum;
use tui_input::Input;

use super::Done;
use crate::{
    console::{
        ThemeName,
        commands::{Arguments, palette},
        effects::Effect,
        state::{Console, Dialog, Prompt, Purpose},
    },
    ops::Tone,
};

impl Console {
    #[expect(clippy::unnecessary_wraps, reason = "every handler has the same type")]
    pub fn palette(&mut self) -> Done {
        self.type_in_palette(Input::default());
        Ok(())
    }

    /// While a command's name is typed, Enter takes the best offer.
    pub fn type_in_palette(&mut self, input: Input) {
        let (line, offers) = (input.value(), palette::offers(self, input.value()));
        let is_naming = !line.trim().is_empty() && !line.trim_start().contains(' ');
        let pointed = (is_naming && !offers.is_empty()).then_some(0);
        self.prompt = Some(Prompt { purpose: Purpose::Palette { offers, pointed }, input });
    }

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
            Tone::Plain,
            if self.settings.mouse { "the mouse is on" } else { "the mouse is off" },
        );
        self.send(Effect::Mouse(self.settings.mouse))
    }

    pub fn redraw(&mut self) -> Done {
        self.send(Effect::Redraw)
    }
}
