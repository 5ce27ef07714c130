//! Converts a `supervisord.conf`, with the files that it includes.

mod expansion;

use std::{collections::BTreeMap, path::Path};

use glob::Pattern;
use ini::{Ini, ParseOption};
use serde_json::{Value, json};

use self::expansion::{Expander, needs_shell};
use super::{Conversion, MAX_FILE_BYTES};
use crate::{
    kinds::{
        service,
        task::{self, schedule},
    },
    model::{
        Fields, fields, template,
        text::{listed, root_cause},
    },
    os::{Folder, text_file},
};

/// Settings that make no difference: trueup always does what they would switch on.
const IMPLIED: [&str; 5] =
    ["process_name", "redirect_stderr", "stopasgroup", "killasgroup", "serverurl"];
/// Sections that only configure supervisord's own interfaces.
const INTERFACES: [&str; 5] =
    ["unix_http_server", "inet_http_server", "supervisorctl", "rpcinterface", "include"];
const MAX_INCLUDED: usize = 1000;

struct Section {
    name: String,
    settings: BTreeMap<String, String>,
    /// The value of `%(here)s`.
    here: String,
}

pub(super) fn is_config(text: &str) -> bool {
    text.lines().any(|line| {
        ["[program:", "[supervisord]", "[include]"].iter().any(|it| line.starts_with(it))
    })
}

fn sections(text: &str, file: &Path) -> Result<Vec<Section>, String> {
    // As in supervisord, a comment starts a line or follows a space.
    let uncommented = |line: &str| {
        let starts = line.match_indices([';', '#']).map(|(at, _)| at);
        let start = starts.into_iter().find(|&at| at == 0 || line[..at].ends_with([' ', '\t']));
        line[..start.unwrap_or(line.len())].trim_end().to_owned() + "\n"
    };
    let options = ParseOption {
        enabled_quote: false,
        enabled_escape: false,
        enabled_indented_mutiline_value: true,
        ..ParseOption::default()
    };
    let text: String = text.replace('\0', "").lines().map(uncommented).collect();
    let ini = Ini::load_from_str_opt(&text, options)
        .map_err(|it| format!("line {}: {}", it.line, it.msg))?;
    let here = template::escaped(&file.parent().unwrap_or(file).to_string_lossy());
    let section = |(name, settings): (Option<&str>, &ini::Properties)| {
        let settings =
            settings.iter().map(|(key, it)| (key.to_lowercase(), it.trim().to_owned())).collect();
        Some(Section { name: name?.to_owned(), settings, here: here.clone() })
    };
    Ok(ini.iter().filter_map(section).collect())
}

/// Adds the sections of the files in `[include]`.
fn add_included(
    all: &mut Vec<Section>,
    file: &Path,
    converted: &mut Conversion,
) -> Result<(), String> {
    let patterns =
        all.iter().find(|it| it.name == "include").and_then(|it| it.settings.get("files"));
    let here = Pattern::escape(&file.parent().unwrap_or(file).to_string_lossy());
    for pattern in patterns.cloned().unwrap_or_default().split_whitespace() {
        let whole = Path::new(&here).join(pattern.replace("%(here)s", &here));
        let found = glob::glob(&whole.to_string_lossy()).into_iter().flatten().flatten();
        let found: Vec<_> = found.filter(|path| path != file).take(MAX_INCLUDED + 1).collect();
        match found.len() {
            0 => converted.note("include", format!("{pattern} matches no file")),
            1..=MAX_INCLUDED => {}
            _ => return Err(format!("{pattern} matches more than {MAX_INCLUDED} files")),
        }
        for path in found {
            let text = text_file::read(&path, MAX_FILE_BYTES).map_err(|error| root_cause(&error));
            let included = text.and_then(|text| sections(&text, &path));
            all.extend(included.map_err(|why| format!("{}: {why}", path.display()))?);
        }
    }
    Ok(())
}

pub(super) fn convert(text: &str, file: &Path, folder: &Folder) -> Result<Conversion, String> {
    let (mut converted, mut read) = (Conversion::default(), sections(text, file)?);
    add_included(&mut read, file, &mut converted)?;
    // A section that appears twice is one section.
    let mut all: Vec<Section> = Vec::new();
    for section in read {
        match all.iter_mut().find(|it| it.name == section.name) {
            Some(earlier) => earlier.settings.extend(section.settings),
            None => all.push(section),
        }
    }
    let main = all.iter().find(|it| it.name == "supervisord");
    for section in &all {
        match section.name.split_once(':').unwrap_or((&section.name, "")) {
            ("program", name) => {
                let name = name.trim();
                let lists = |group: &&Section| {
                    group
                        .settings
                        .get("programs")
                        .is_some_and(|it| it.split(',').any(|it| it.trim() == name))
                };
                let group = all.iter().find(lists).and_then(|it| it.name.strip_prefix("group:"));
                match Program::new(section, name, group, &mut converted).convert(main, folder) {
                    Ok((kind, spec)) => {
                        converted.note_secrets(name, &spec);
                        let address = converted.address(kind, name)?;
                        converted.tables.push((address, spec));
                    }
                    Err(why) => converted.note(name, format!("left out: {why}")),
                }
            }
            ("group", _) => converted.note(
                &section.name,
                "its programs are separate services; mark them in the console to act on all",
            ),
            ("eventlistener", _) => converted.note(
                &section.name,
                "left out; see `memory`, `health` and [alert] for what such listeners do",
            ),
            (kind, _) if kind == "supervisord" || INTERFACES.contains(&kind) => {}
            _ => converted.note(&section.name, "left out"),
        }
    }
    if all.iter().all(|it| !it.name.starts_with("program:")) {
        return Err("the file has no [program:NAME] section".to_owned());
    }
    Ok(converted)
}

/// Converts one program. Each setting is taken out as it is used, and the rest are noted.
struct Program<'a> {
    name: &'a str,
    left: BTreeMap<String, String>,
    expander: Expander,
    converted: &'a mut Conversion,
}

impl<'a> Program<'a> {
    fn new(
        section: &Section,
        name: &'a str,
        group: Option<&str>,
        converted: &'a mut Conversion,
    ) -> Self {
        let count = section.settings.get("numprocs").map_or("1", String::as_str);
        let known = [
            ("here", &*section.here),
            ("program_name", name),
            ("group_name", group.unwrap_or(name)),
            ("numprocs", count),
        ];
        let expander =
            Expander::new(known.map(|(name, it)| (name.to_owned(), it.to_owned())).into());
        Self { name, left: section.settings.clone(), expander, converted }
    }

    fn text(&mut self, key: &str) -> Result<Option<String>, String> {
        let text = self.left.remove(key).map(|text| self.expander.expand(&text));
        text.transpose().map_err(|why| format!("`{key}` {why}"))
    }

    fn number(&mut self, key: &str) -> Result<Option<u32>, String> {
        self.text(key)?
            .map(|it| it.parse().map_err(|_| format!("`{key}` is not a plain number")))
            .transpose()
    }

    fn is_off(&mut self, key: &str) -> Result<bool, String> {
        let text = self.text(key)?.unwrap_or_default().to_lowercase();
        if template::is_template(&text) {
            self.converted
                .note(self.name, format!("`{key}` depends on a variable, and is taken as true"));
        }
        Ok(["false", "no", "off", "0"].contains(&&*text))
    }

    fn convert(
        mut self,
        main: Option<&Section>,
        folder: &Folder,
    ) -> Result<(&'static str, Fields), String> {
        self.expander.first_number = self.number("numprocs_start")?.unwrap_or(0);
        let (count, start_time) =
            (self.number("numprocs")?.unwrap_or(1), self.number("startsecs")?);
        let (is_manual, stays_down) = (self.is_off("autostart")?, self.is_off("autorestart")?);
        let is_task = stays_down && start_time == Some(0) && count == 1;
        let mut spec = self.launch(main, folder, is_task)?;
        if is_task {
            let when =
                if is_manual { "`trueup run` starts" } else { "runs at an apply that changes it" };
            self.converted.note(self.name, format!("converted to a task, which {when}"));
            spec.extend(is_manual.then(|| ("schedule".to_owned(), schedule::MANUAL.into())));
        } else {
            if stays_down {
                self.converted.note(
                    self.name,
                    "is restarted whenever it exits; make it a task if it should run once",
                );
            }
            let mut more = fields::of(&json!({
                "instances": (count != 1).then_some(count),
                "state": is_manual.then_some("stopped"),
                "stop_signal": self.text("stopsignal")?,
                "stop_timeout": self.number("stopwaitsecs")?.map(|it| format!("{it}s")),
                "rollout": start_time.map(|it| json!({ "min_healthy": format!("{it}s") })),
                // For supervisord, a megabyte has 1024 kilobytes.
                "log_limit": self.text("stdout_logfile_maxbytes")?.filter(|it| it != "0").map(|it| it.to_uppercase().replace('B', "iB")),
            }));
            more.retain(|_, value| !value.is_null());
            spec.extend(more);
        }
        self.note_rest();
        Ok((if is_task { task::KIND } else { service::KIND }, spec))
    }

    /// Returns `command`, `dir`, `user` and `env`.
    fn launch(
        &mut self,
        main: Option<&Section>,
        folder: &Folder,
        is_task: bool,
    ) -> Result<Fields, String> {
        let mut env = BTreeMap::new();
        for key in ["user", "directory", "umask"] {
            self.left.extend(
                main.and_then(|it| it.settings.get(key))
                    .filter(|_| !self.left.contains_key(key))
                    .map(|it| (key.to_owned(), it.clone())),
            );
        }
        if let Some(shared) = main.and_then(|it| it.settings.get("environment")) {
            env = assignments(&self.expander.expand(shared)?)?;
            self.expander
                .known
                .extend(env.iter().map(|(name, it)| (format!("ENV_{name}"), it.clone())));
        }
        let own = assignments(&self.text("environment")?.unwrap_or_default())?;
        self.expander.known.extend(
            own.iter()
                .filter(|(_, it)| !needs_shell(it))
                .map(|(name, it)| (format!("ENV_{name}"), it.clone())),
        );
        env.extend(own);
        let command = self.text("command")?.ok_or("it has no `command`")?;
        // supervisord splits the command itself, and knows no comments there.
        let words = shell_words::split(&command.replace('\n', " "))
            .map_err(|_| "its `command` has an open quote")?;
        let (mut dir, user) = (self.text("directory")?, self.text("user")?);
        let mut script: Vec<_> = self
            .text("umask")?
            .map(|mask| format!("umask {}", self.expander.quoted(&mask)))
            .into_iter()
            .collect();
        script.extend(
            dir.take_if(|it| needs_shell(it))
                .map(|it| format!("cd {} || exit", self.expander.quoted(&it))),
        );
        let exported = env.extract_if(.., |name, it| needs_shell(it) || name == "INSTANCE");
        script.extend(exported.map(|(name, it)| {
            format!("export {}={}", shell_words::quote(&name), self.expander.quoted(&it))
        }));
        let command: Value = if script.is_empty() && !needs_shell(&command) {
            words.into()
        } else {
            let words: Vec<_> = words.iter().map(|word| self.expander.quoted(word)).collect();
            let script = format!(
                "{}exec {}",
                script.iter().map(|it| it.clone() + "; ").collect::<String>(),
                words.join(" ")
            );
            if is_task && script.contains("INSTANCE") {
                format!("INSTANCE=0; {script}")
            } else {
                script
            }
            .into()
        };
        let dir = dir.map(|it| {
            Path::new(&it)
                .strip_prefix(folder.root())
                .map_or(it.clone(), |it| it.to_string_lossy().into_owned())
        });
        let mut spec = fields::of(&json!({
            "command": command, "dir": dir.filter(|it| !it.is_empty()), "user": user, "env": (!env.is_empty()).then_some(env),
        }));
        spec.retain(|_, value| !value.is_null());
        Ok(spec)
    }

    fn note_rest(&mut self) {
        self.expander.secrets.sort();
        self.expander.secrets.dedup();
        if !self.expander.secrets.is_empty() {
            let names = listed(&self.expander.secrets);
            self.converted.note(
                self.name,
                format!(
                    "took {names} from supervisord's environment; put each in .env, as a secret"
                ),
            );
        }
        if self.left.remove("priority").is_some() {
            self.converted
                .note(self.name, "`priority` is left out; give the start order with `depends_on`");
        }
        if self
            .left
            .extract_if(.., |key, _| key.starts_with("stdout_") || key.starts_with("stderr_"))
            .count()
            > 0
        {
            self.converted.note(
                self.name,
                "its output goes to `trueup logs`, and no longer to its own log files",
            );
        }
        self.left.retain(|key, _| !IMPLIED.contains(&key.as_str()));
        if !self.left.is_empty() {
            self.converted.note(self.name, format!("left out: {}", listed(self.left.keys())));
        }
    }
}

/// Parses `A="1",B=2`. A quoted value has no escapes.
fn assignments(mut text: &str) -> Result<BTreeMap<String, String>, String> {
    let (mut all, wrong) =
        (BTreeMap::new(), "its `environment` is not a list like A=\"1\",B=\"2\"");
    while !text.trim().is_empty() {
        let (name, rest) = text
            .split_once('=')
            .map(|(name, rest)| (name.trim(), rest.trim_start()))
            .ok_or(wrong)?;
        let (value, rest) = match rest.chars().next().filter(|c| "\"'".contains(*c)) {
            Some(quote) => rest[1..].split_once(quote).ok_or(wrong)?,
            None => rest.split_at(rest.find([',', '\n']).unwrap_or(rest.len())),
        };
        all.insert(name.to_owned(), value.to_owned());
        text = rest.trim_start().trim_start_matches(',');
    }
    Ok(all)
}
