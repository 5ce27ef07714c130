//! Scaling commands. An instance count is staged or typed, then committed together with the count
//! that the operator saw, to detect conflicts.

use tui_input::Input;

use super::{Arguments, Done, change, plain};
use crate::{
    console::state::{Console, Dialog, Staged, Then},
    model::{Address, text},
    ops::{Count, Draft, Edit},
};

const AUTO: &str = "auto";

impl Console {
    /// Returns each target service with the instance count that the operator currently sees.
    fn counts(&self, named: &[String]) -> Result<Vec<(Address, u32)>, String> {
        let seen = |address: Address| {
            let count = self.expected_count(&self.store.records[&address]);
            (address, count)
        };
        Ok(self.services(named)?.into_iter().map(seen).collect())
    }

    /// Stages a change of `step` instances for each target service. A service that is at its limit
    /// does not block the others.
    pub fn stage(&mut self, step: i64) -> Done {
        let mut outcome = Ok(());
        for (address, seen) in self.counts(&[])? {
            let staged = self.staged.get(&address).copied().unwrap_or(Staged { seen, count: seen });
            match self.within_bounds(&address, i64::from(staged.count) + step) {
                Ok(count) => drop(self.staged.insert(address, Staged { count, ..staged })),
                Err(why) => outcome = Err(why),
            }
        }
        self.staged.retain(|_, staged| staged.count != staged.seen);
        outcome
    }

    pub(super) fn commit_staged(&mut self) -> Done {
        let staged = std::mem::take(&mut self.staged);
        self.commit_counts(&staged.into_iter().collect::<Vec<_>>())
    }

    pub fn commit_counts(&mut self, counts: &[(Address, Staged)]) -> Done {
        self.staged.retain(|address, _| counts.iter().all(|(other, _)| other != address));
        let request = |(address, staged): &(Address, Staged)| {
            change(address, Edit::Merge(Draft::count(staged.seen, staged.count)))
        };
        let counts: Vec<_> = counts.iter().filter(|(_, it)| it.count != it.seen).collect();
        let requests: Vec<_> = counts.iter().copied().map(request).collect();
        let emptied = text::listed(counts.iter().filter(|(_, it)| it.count == 0).map(|(at, _)| at));
        if requests.is_empty() {
            return self.inform("the instance count is unchanged");
        }
        if emptied.is_empty() {
            for request in requests {
                self.perform(request, false);
            }
            return Ok(());
        }
        let lines = counts.iter().map(|(address, Staged { seen, count })| {
            let effect = if *count == 0 { ": all instances will drain and stop" } else { "" };
            plain(format!("{address} {seen} → {count}{effect}"))
        });
        self.ask(
            "Scale to 0",
            format!("Scale {emptied} to 0?"),
            lines.collect(),
            Then::Commit(requests),
        )
    }

    pub fn autoscale(&mut self, arguments: &mut Arguments) -> Done {
        self.resume_autoscalers(arguments.all()?)
    }

    /// Hands the count of each target service back to its autoscaler.
    pub fn resume_autoscalers(&mut self, named: &[String]) -> Done {
        for address in self.services(named)? {
            self.staged.remove(&address);
            self.perform_once(change(&address, Edit::Scale(Count::Auto)))?;
        }
        Ok(())
    }

    pub fn scale(&mut self, arguments: &mut Arguments) -> Done {
        let words = arguments.at_most(2)?;
        let is_count = |word: &str| !word.starts_with(|c: char| c.is_alphabetic() || c == '_');
        match words.split_last() {
            Some((count, named))
                if count == AUTO && (!named.is_empty() || self.find(AUTO).is_err()) =>
            {
                self.resume_autoscalers(named)
            }
            Some((count, named)) if !named.is_empty() || is_count(count) => {
                self.commit_counts(&self.typed_counts(&self.counts(named)?, count)?)
            }
            _ => {
                let services = self.counts(words)?;
                let prefilled =
                    if let [(_, only)] = services[..] { only.to_string() } else { String::new() };
                let input = Input::new(prefilled);
                self.open(Dialog::Count { services, input, fresh: true, error: None })
            }
        }
    }
}
