//! Keeping up with the store, and having what is in view kept up too.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    console::{
        effects::Effect,
        state::{Console, Dialog, Link, Subject, Tab},
    },
    model::Address,
    ops,
    store::{State, Update},
};

const SUMMON_EVERY: Duration = Duration::from_secs(1);

impl Console {
    pub(super) fn relink(&mut self, link: Link) {
        self.link = match (link, &self.link) {
            (Link::Broken { cause, .. }, &Link::Broken { since, .. }) => {
                Link::Broken { cause, since }
            }
            (link, _) => link,
        };
        if matches!(self.link, Link::NoManifest | Link::NoStore) {
            self.replace_store(State::default());
        }
    }

    pub(super) fn load(&mut self, state: State) {
        self.link = Link::Live;
        self.replace_store(state);
    }

    fn replace_store(&mut self, state: State) {
        self.store = state;
        let mut all = self.store.roots();
        all.extend(self.listing.addresses().cloned());
        self.revise(all);
    }

    pub(super) fn advance(&mut self, update: &Update) {
        let had_agent = self.store.agent.is_some();
        match self.store.apply(update) {
            Ok(mut touched) => {
                if update.reset || had_agent != self.store.agent.is_some() {
                    let affected =
                        |address: &&Address| update.reset || self.kinds.is_delegated(address);
                    touched.extend(self.listing.addresses().filter(affected).cloned());
                }
                self.revise(touched);
            }
            Err(error) => {
                self.relink(Link::Broken { cause: error.to_string(), since: self.now });
                self.effects.push(Effect::Reload);
            }
        }
    }

    fn revise(&mut self, touched: BTreeSet<Address>) {
        let store = &self.store;
        for address in &touched {
            let marked = self.marks.range(address..).take_while(|mark| mark.is_within(address));
            let exists =
                |at: &&Address| store.records.contains_key(at) || store.entry(at).is_some();
            for gone in marked.filter(|mark| !exists(mark)).cloned().collect::<Vec<_>>() {
                self.marks.remove(&gone);
            }
        }
        self.staged.retain(|address, _| store.records.contains_key(address));
        self.listing.revise(store, touched);
        if self.gauges.aim(store) {
            self.effects.push(Effect::Measure(self.gauges.watched.clone()));
        }
    }

    pub(super) fn tick(&mut self) {
        let now = self.now;
        self.notice.take_if(|notice| notice.is_over(now));
        if self.running_jobs().next().is_none() && !self.away {
            // There is nothing left to ask about.
            let asked = self.dialogs.front().and_then(Dialog::exit);
            self.dialogs.retain(|dialog| dialog.exit().is_none());
            self.leaving.or(asked).into_iter().for_each(|how| self.leave(how));
        }
        self.see_to_agent();
        self.see_to_logs();
        self.see_to_history();
    }

    /// An open console sees to it that there is an agent, for as long as one is needed.
    fn see_to_agent(&mut self) {
        let due = self.now.since(self.summoned) >= SUMMON_EVERY || self.now < self.summoned;
        if due && self.store.agent.is_none() && self.link == Link::Live && !self.settings.read_only
        {
            self.summoned = self.now;
            self.effects
                .extend(ops::wants_agent(&self.kinds, &self.store).then_some(Effect::SummonAgent));
        }
    }

    fn see_to_logs(&mut self) {
        let wanted = || self.logs.pinned.clone().or(Some(self.listing.selected()?.to_string()));
        let wanted = (self.tab == Tab::Logs).then(wanted).flatten();
        if wanted != self.logs.name {
            self.logs.open(wanted.clone());
            self.effects.push(Effect::FollowLogs(self.logs.opened, wanted));
        }
    }

    fn see_to_history(&mut self) {
        if self.tab != Tab::History {
            return self.past.clear();
        }
        let selected = self.listing.selected().map(|address| Subject::Of(address.root()));
        let subject = self.past.pinned.clone().or(selected).unwrap_or(Subject::All);
        if self.past.subject() != Some(&subject) {
            self.past.clear();
        }
        // Every change belongs to an operation, which is stored when it begins and when it ends.
        let operations = self.store.operations.values();
        let moments = operations.map(|it| it.ending.as_ref().map_or(it.started, |end| end.at).0);
        let asked = (subject.clone(), moments.fold(0, u64::wrapping_add));
        if !self.past.loading && self.past.asked.as_ref() != Some(&asked) {
            (self.past.asked, self.past.loading) = (Some(asked), true);
            self.effects.push(Effect::ReadHistory(subject));
        }
    }
}
