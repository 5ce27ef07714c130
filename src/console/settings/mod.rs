//! The operator's settings file: keys, commands and colours. It is never read from a project
//! folder, because its commands run as whoever opens the console.

mod key;
pub mod keymap;
mod theme;

use std::{collections::BTreeMap, env, fs, path::PathBuf};

use serde::Deserialize;
use toml::Spanned;

use self::keymap::Keymap;
pub use self::{
    key::Key,
    theme::{Role, Theme, ThemeName},
};
use crate::{
    model::text::{root_cause, suggestion},
    ops::Error,
    os::{files, text_file, user},
};

const PATH_VARIABLE: &str = "TRUEUP_CONFIG";
const MAX_FILE_SIZE: u64 = 1 << 20;

pub struct Settings {
    pub theme: Theme,
    pub mouse: bool,
    pub read_only: bool,
    pub keymap: Keymap,
}

/// A user-defined command.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Custom {
    /// The script, passed to `sh -c`.
    pub run: String,
    pub key: Option<Key>,
    pub help: Option<String>,
    /// The record kinds that the command applies to. If empty, it needs no selection.
    #[serde(default)]
    pub kinds: Vec<String>,
    #[serde(default)]
    pub confirm: bool,
    /// Whether the command takes over the terminal. Otherwise its output is shown in a dialog.
    #[serde(default)]
    pub interactive: bool,
    /// Whether the command changes nothing, and so may run in a read-only console.
    #[serde(default)]
    pub read_only: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    theme: Option<ThemeName>,
    mouse: bool,
    read_only: bool,
    #[serde(alias = "colors")]
    colours: BTreeMap<Spanned<String>, String>,
    keys: BTreeMap<Spanned<String>, Keys>,
    commands: BTreeMap<Spanned<String>, Custom>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a key in quotes, or a list of keys")]
enum Keys {
    One(String),
    Several(Vec<String>),
}

/// An error in the settings file: its byte offset and message.
type SettingsError = (usize, String);

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

impl Settings {
    /// Loads the settings. The `asked` theme overrides `NO_COLOR`, which overrides the file's
    /// theme. `keymap` has the built-in commands with their default keys.
    pub fn load(asked: Option<ThemeName>, keymap: Keymap) -> Result<Self, Error> {
        let named = variable(PATH_VARIABLE);
        let path = named.clone().or(user::config_folder().map(|it| it.join("console.toml")));
        let path = path.unwrap_or_default();
        let text = match fs::File::open(&path)
            .and_then(|file| text_file::read_stream(file, MAX_FILE_SIZE))
        {
            Err(error) if files::is_missing(&error) && named.is_none() => String::new(),
            read => read.map_err(|error| {
                Error::Invalid(format!("cannot read {}: {}", path.display(), root_cause(&error)))
            })?,
        };
        let theme = asked.or(variable("NO_COLOR").and(Some(ThemeName::None)));
        Self::parse(&text, theme, keymap)
            .map_err(|slip| Error::Invalid(format!("{}:{slip}", path.display())))
    }

    /// Parses the settings. An error message starts with its line number.
    pub fn parse(text: &str, theme: Option<ThemeName>, keymap: Keymap) -> Result<Self, String> {
        let file = toml::from_str(text)
            .map_err(|error| (error.span().unwrap_or_default().start, error.message().to_owned()));
        file.and_then(|file| Self::of(file, theme, keymap)).map_err(|(at, message)| {
            let line = text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1;
            format!("{line}: {message}{}", crate::model::text::look_alike_at(text, at))
        })
    }

    fn of(
        file: File,
        forced: Option<ThemeName>,
        mut keymap: Keymap,
    ) -> Result<Self, SettingsError> {
        let mut theme = Theme::from(file.theme.unwrap_or_else(ThemeName::for_terminal));
        for (name, written) in &file.colours {
            set_colour(&mut theme, name.get_ref(), written)
                .map_err(|why| (name.span().start, why))?;
        }
        for (name, custom) in file.commands {
            keymap.add(name.get_ref(), custom).map_err(|why| (name.span().start, why))?;
        }
        for (name, keys) in file.keys {
            let keys = match keys {
                Keys::One(key) => vec![key],
                Keys::Several(keys) => keys,
            };
            let keys: Result<Vec<_>, _> = keys.iter().map(|key| key.parse()).collect();
            let bound = keys.and_then(|keys| keymap.bind(name.get_ref(), &keys));
            bound.map_err(|why| (name.span().start, why))?;
        }
        let theme = forced.filter(|&name| name != theme.name).map_or(theme, Theme::from);
        Ok(Self { theme, mouse: file.mouse, read_only: file.read_only, keymap })
    }
}

fn set_colour(theme: &mut Theme, name: &str, written: &str) -> Result<(), String> {
    let names = theme.colours().map(|(name, _)| name);
    let (_, colour) = (theme.colours().into_iter().find(|(known, _)| *known == name))
        .ok_or_else(|| format!("there is no colour `{name}`{}", suggestion(name, &names)))?;
    *colour = written.parse().map_err(|_| {
        format!("`{written}` is not a colour; examples: \"red\", \"208\", \"#ff8700\"")
    })?;
    Ok(())
}
