//! Applies store updates, and keeps the visible logs and history up to date.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    console::state::{ConnectionState, Console, Dialog, Effect, Subject, Tab},
    kinds::{host, route, service},
    model::{Address, TargetReport, text},
    ops::{self, Condition},
    store::{State, Update},
};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_secs(1);
/// How long typing must pause before a deferred dialog is shown.
const PAUSE: Duration = Duration::from_millis(500);

impl Console {
    pub(super) fn set_connection(&mut self, link: ConnectionState) {
        self.link = match (link, &self.link) {
            (ConnectionState::Broken { cause, .. }, &ConnectionState::Broken { since, .. }) => {
                ConnectionState::Broken { cause, since }
            }
            (link, _) => link,
        };
        if matches!(self.link, ConnectionState::NoManifest | ConnectionState::NoStore) {
            self.replace_store(State::default());
        }
    }

    pub(super) fn load(&mut self, state: State) {
        self.link = ConnectionState::Live;
        self.replace_store(state);
    }

    fn replace_store(&mut self, state: State) {
        self.store = state;
        let mut all = self.store.roots();
        all.extend(self.listing.addresses().cloned());
        self.revise(all);
    }

    pub(super) fn advance(&mut self, update: &Update) {
        let agents = |store: &State| {
            (store.agent.is_some(), store.presences.keys().cloned().collect::<Vec<_>>())
        };
        let had = agents(&self.store);
        match self.store.apply(update) {
            Ok(mut touched) => {
                if update.reset || had != agents(&self.store) {
                    let affected =
                        |address: &&Address| update.reset || self.kinds.is_delegated(address);
                    touched.extend(self.listing.addresses().filter(affected).cloned());
                }
                self.revise(touched);
            }
            Err(error) => {
                self.set_connection(ConnectionState::Broken {
                    cause: error.to_string(),
                    since: self.now,
                });
                self.effects.push(Effect::Reload);
            }
        }
    }

    pub(super) fn revise(&mut self, mut touched: BTreeSet<Address>) {
        // A host's status depends on the instances still running on it.
        if touched.iter().any(|address| address.kind() == service::KIND) {
            touched.extend(self.store.records_of(host::KIND).map(|host| host.address.clone()));
        }
        self.dependents.add_affected(&self.store, &mut touched);
        for address in touched.iter().filter(|address| address.kind() == route::KIND) {
            let answers = self.store.records.get(address).map(|route| self.answers(route));
            let answers = answers.into_iter().flatten().filter_map(|(_, report)| report);
            let off =
                text::listed(answers.filter(|it| it.check && it.differs()).map(TargetReport::name));
            self.listing.checked.remove(address);
            let found =
                (!off.is_empty()).then(|| format!("a check found different members on {off}"));
            self.listing.checked.extend(found.map(|found| (address.clone(), found)));
        }
        let store = &self.store;
        self.staged.retain(|address, _| store.records.contains_key(address));
        self.listing.now = self.now;
        self.listing.revise(store, touched);
        if self.gauges.set_targets(store, &self.here) {
            self.effects.push(Effect::Measure(self.gauges.watched.clone()));
        }
    }

    pub(super) fn tick(&mut self) {
        let now = self.now;
        self.notice.take_if(|notice| notice.is_over(now));
        if self.running_jobs().next().is_none() && !self.away {
            // No operation is running any more, so a quit or suspend dialog is no longer needed.
            let asked = self.dialogs.front().and_then(Dialog::exit);
            self.dialogs.retain(|dialog| dialog.exit().is_none());
            self.leaving.or(asked).into_iter().for_each(|how| self.leave(how));
        }
        let is_due = |since, span| now.since(since) >= span || now < since;
        if is_due(self.last_key_at, PAUSE) {
            self.dialogs.append(&mut self.deferred_dialogs);
        }
        if is_due(self.last_housekeeping, HOUSEKEEPING_INTERVAL)
            && self.link == ConnectionState::Live
        {
            self.last_housekeeping = now;
            self.housekeeping();
        }
        self.sync_logs();
        self.sync_history();
    }

    /// Starts the agent if one is needed and none is running. Also rechecks degraded services: one
    /// that kept crashing counts as recovered after enough time, without any write to the store.
    fn housekeeping(&mut self) {
        let needs_agent = ops::own_agent(&self.store, &self.here).is_none()
            && ops::wants_agent(&self.kinds, &self.store, &self.here);
        self.effects
            .extend((needs_agent && !self.settings.read_only).then_some(Effect::StartAgent));
        let services = self.store.records_of(service::KIND).map(|record| &record.value.address);
        let is_degraded =
            |at: &&Address| matches!(self.listing.condition(at), Some(Condition::Degraded(_)));
        self.revise(services.filter(is_degraded).cloned().collect());
    }

    fn sync_logs(&mut self) {
        let wanted =
            || self.logs.pinned.clone().or_else(|| self.listing.selected().map(Address::to_string));
        let wanted = (self.tab == Tab::Logs).then(wanted).flatten();
        if wanted != self.logs.name || (self.logs.is_full && self.logs.is_following()) {
            self.logs.open(wanted.clone());
            self.effects.push(Effect::FollowLogs(self.logs.opened, wanted));
        }
    }

    fn sync_history(&mut self) {
        if self.tab != Tab::History {
            return self.past.clear();
        }
        let selected = self.listing.selected().map(|address| Subject::Of(address.root()));
        let subject = self.past.pinned.clone().or(selected).unwrap_or(Subject::All);
        if self.past.subject() != Some(&subject) {
            self.past.clear();
        }
        // Every change belongs to an operation, which is stored when it starts and ends, so these
        // times change whenever the history does.
        let operations = self.store.operations.values();
        let moments = operations.map(|it| it.ending.as_ref().map_or(it.started, |end| end.at).0);
        let asked = (subject.clone(), moments.fold(0, u64::wrapping_add));
        if !self.past.loading && self.past.asked.as_ref() != Some(&asked) {
            (self.past.asked, self.past.loading) = (Some(asked), true);
            self.effects.push(Effect::ReadHistory(subject));
        }
    }
}
