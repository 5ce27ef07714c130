//! Commands that open, search and follow logs.

use tui_input::Input;

use super::{Arguments, Done};
use crate::{
    console::{
        panes::logs,
        state::{Bookmark, Console, Prompt, Purpose, Tab},
    },
    model::{Address, Timestamp},
    ops::{self, LogFilter},
};

#[expect(clippy::unnecessary_wraps, reason = "every handler has the same type")]
impl Console {
    /// Opens the Logs tab. A name that has no row, such as the agent or a deleted service, stays
    /// open until the selection moves.
    pub fn open_logs(&mut self, arguments: &mut Arguments) -> Done {
        arguments.flag("-f");
        arguments.flag("--follow");
        let time = |texts: Vec<String>| {
            texts.last().map(|it| Timestamp::parse_past(it, self.now)).transpose()
        };
        let (since, until) =
            (time(arguments.values("--since")?)?, time(arguments.values("--until")?)?);
        let filter = LogFilter { since, until, grep: arguments.values("--grep")?.pop() };
        filter.pattern()?;
        if filter != LogFilter::default() {
            self.logs.filter = filter;
        }
        match arguments.all()? {
            [] => {}
            [name] if self.go_to(name).is_ok() => {}
            names => self.logs.pinned = Some(names.join(" ")),
        }
        self.open_tab(Tab::Logs)
    }

    pub fn grep(&mut self) -> Done {
        let input = Input::new(self.logs.filter.grep.clone().unwrap_or_default());
        self.prompt = Some(Prompt { purpose: Purpose::Grep, input });
        self.open_tab(Tab::Logs)
    }

    pub fn set_grep(&mut self, pattern: &str) -> Done {
        let grep = Some(pattern.to_owned()).filter(|pattern| !pattern.is_empty());
        let filter = LogFilter { grep, ..self.logs.filter.clone() };
        filter.pattern().map(|_| self.logs.filter = filter)
    }

    pub fn raw(&mut self) -> Done {
        self.logs.is_raw = !self.logs.is_raw;
        self.logs.open(None);
        Ok(())
    }

    pub fn next_log(&mut self) -> Done {
        let service = self.selection()?.root();
        let shown = self.logs.name.as_ref().and_then(|name| name.parse::<Address>().ok());
        let after = shown.and_then(|shown| shown.index());
        let mut instances = ops::instances(&self.store, &service).into_iter().map(|it| it.index);
        // A task's runs go from the newest back.
        let next = match self.store.task_runs.get(&service) {
            Some(all) => all
                .runs
                .iter()
                .rev()
                .map(|it| it.number)
                .find(|&it| after.is_none_or(|shown| it < shown)),
            None => instances.find(|&index| Some(index) > after),
        };
        let next = next.map_or(service.clone(), |it| service.with_part(it));
        self.logs.pinned = Some(next.to_string());
        Ok(())
    }

    pub fn search(&mut self, arguments: &mut Arguments) -> Done {
        if !self.is_in_logs() {
            self.open_tab(Tab::Logs)?;
        }
        match arguments.text() {
            [] => {
                self.prompt = Some(Prompt {
                    purpose: Purpose::Search(self.logs.bookmark()),
                    input: Input::default(),
                });
            }
            words => self.seek(&words.join(" "), self.logs.bookmark()),
        }
        Ok(())
    }

    /// Jumps to the nearest match at or above the bottom of the view.
    pub fn seek(&mut self, text: &str, from: Bookmark) {
        let window = logs::window(self);
        self.logs.search(text, from, window);
    }

    pub fn next_match(&mut self, older: bool) -> Done {
        if self.logs.query.is_empty() {
            return Err(format!(
                "no search yet; press {} to search the logs",
                self.key_for("search")
            ));
        }
        let window = logs::window(self);
        self.logs
            .seek(older, window)
            .then_some(())
            .ok_or_else(|| format!("no line contains `{}`", self.logs.query))
    }

    pub fn follow(&mut self) -> Done {
        let window = logs::window(self);
        self.logs.set_following(!self.logs.is_following(), window);
        Ok(())
    }

    pub fn wrap(&mut self) -> Done {
        (self.logs.wrap, self.logs.shift) = (!self.logs.wrap, 0);
        Ok(())
    }

    pub fn times(&mut self) -> Done {
        self.logs.times = !self.logs.times;
        Ok(())
    }
}
