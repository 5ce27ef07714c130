//! Notes when the trouble with each record began and ended.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    model::{Address, Timestamp, text},
    monitor::{Cause, Event, EventKind, Incident, Level, Report},
};

/// Trouble that is back within this time was never over, as in a crash loop.
const OVER_AFTER: Duration = Duration::from_secs(4);
/// Trouble that is seen only for a shorter time is not an incident, such as a quick restart.
const SHORTEST: Duration = Duration::from_millis(900);
/// How long the verdict mentions an incident that is over.
const MENTIONED_FOR: Duration = Duration::from_hours(1);
/// Trouble that has not affected users for this long counts as new once it does.
const NEW_AFTER: Duration = Duration::from_mins(1);
/// After a longer time without an agent, nothing is known about what went on in between.
const LONGEST_GAP: Duration = Duration::from_mins(5);
/// A new agent needs this long to measure enough traffic to tell that trouble is over.
const WARM_UP: Duration = Duration::from_secs(10);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Incidents {
    pub open: BTreeMap<Address, Open>,
    last: Option<Incident>,
    serving_since: Option<Timestamp>,
    pub updated: Timestamp,
    /// The causes of the last assessment.
    #[serde(skip)]
    pub causes: Option<Vec<Cause>>,
    /// Nothing ends before this time.
    #[serde(skip)]
    pub warm_at: Timestamp,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Open {
    /// Its `until` is when the trouble was last seen.
    pub worst: Incident,
    pub latest: Cause,
    /// The level that an event has told of.
    recorded: Option<Level>,
}

impl Incident {
    fn lasted(&self) -> Duration {
        self.until.since(self.since)
    }

    /// Whether the verdict should mention this rather than an `earlier` incident.
    fn outranks(&self, earlier: Option<&Self>) -> bool {
        self.cause.level.affects_users()
            && self.lasted() >= SHORTEST
            && earlier.is_none_or(|it| {
                // A blip does not push a long outage aside.
                let is_as_bad =
                    (self.cause.level, 4 * self.lasted()) >= (it.cause.level, it.lasted());
                is_as_bad || self.until.since(it.until) > MENTIONED_FOR
            })
    }
}

impl Incidents {
    /// Continues from what an earlier agent had noted.
    pub fn resumed(self, now: Timestamp) -> Self {
        let warm_at = now + WARM_UP;
        if now.since(self.updated) <= LONGEST_GAP {
            return Self { warm_at, ..self };
        }
        Self { last: self.last, warm_at, ..Self::default() }
    }

    /// Takes in the current causes, and returns the events for those that have begun or ended.
    pub fn update(&mut self, mut causes: Vec<Cause>, now: Timestamp) -> Vec<Event> {
        let mut events = Vec::new();
        for cause in &mut causes {
            let Some(address) = cause.address.clone() else { continue };
            let new = || Incident { cause: cause.clone(), since: now, until: now };
            let open = self.open.entry(address.clone());
            let open = open.or_insert_with(|| Open {
                worst: new(),
                latest: cause.clone(),
                recorded: None,
            });
            let worst = &mut open.worst;
            let is_new = worst.cause.level == Level::Starting
                || (!worst.cause.level.affects_users()
                    && worst.lasted() > NEW_AFTER
                    && cause.level.affects_users());
            if cause.level > worst.cause.level && is_new {
                *worst = new();
            } else if cause.level > worst.cause.level
                || (cause.level == worst.cause.level
                    && cause.blames.len() >= worst.cause.blames.len())
            {
                worst.cause = cause.clone();
            }
            (worst.until, cause.since) = (now, Some(worst.since));
            open.latest = cause.clone();
            if cause.level > open.recorded.unwrap_or(Level::Starting) && worst.lasted() >= SHORTEST
            {
                let kind = match cause.level {
                    Level::Down => EventKind::Down,
                    Level::Degraded | Level::Warning => EventKind::Degraded,
                    Level::Unknown | Level::Starting => EventKind::Unknown,
                };
                let at =
                    if open.recorded.replace(cause.level).is_some() { now } else { worst.since };
                events.push(Event::new(at, &address, kind, cause.message.clone()));
            }
        }
        let is_over =
            |_: &_, it: &mut Open| now.since(it.worst.until) >= OVER_AFTER && now >= self.warm_at;
        for (address, Open { worst, recorded, .. }) in self.open.extract_if(.., is_over) {
            let message =
                format!("was {} for {}", worst.cause.level.word(), text::age(worst.lasted()));
            events.extend(
                recorded.map(|_| Event::new(worst.until, &address, EventKind::Recovered, message)),
            );
            if worst.outranks(self.last.as_ref()) {
                self.last = Some(worst);
            }
        }
        self.serving_since = causes.is_empty().then(|| self.serving_since.unwrap_or(now));
        (self.causes, self.updated) = (Some(causes), now);
        events
    }

    /// Returns the part of the agent's report that tells since when.
    pub fn report(&self, now: Timestamp) -> Report {
        let ending = self.open.values().map(|it| &it.worst).filter(|it| it.until < self.updated);
        let last = ending
            .fold(self.last.as_ref(), |last, it| if it.outranks(last) { Some(it) } else { last });
        Report {
            onsets: self
                .open
                .iter()
                .map(|(address, it)| (address.clone(), it.worst.since))
                .collect(),
            last_incident: last.filter(|it| now.since(it.until) < MENTIONED_FOR).cloned(),
            serving_since: self.serving_since,
            ..Report::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(second: u64) -> Timestamp {
        Timestamp(1_000_000 + 1000 * second)
    }

    /// Plays one level for each second, where `.` is none. Returns the events' kinds.
    fn play(incidents: &mut Incidents, from: u64, levels: &str) -> Vec<EventKind> {
        let tick = |(second, level)| {
            let level = [('w', Level::Warning), ('g', Level::Degraded), ('d', Level::Down)]
                .into_iter()
                .find(|(letter, _)| *letter == level);
            let cause =
                |(_, level)| Cause::new(&"route.shop".parse().unwrap(), level, String::new());
            incidents.update(level.map(cause).into_iter().collect(), at(second))
        };
        (from..).zip(levels.chars()).flat_map(tick).map(|event| event.kind).collect()
    }

    #[test]
    fn trouble_that_comes_and_goes_is_one_incident_at_its_worst() {
        let mut incidents = Incidents::default();
        let events = play(&mut incidents, 0, "..gg..dd.g......");
        assert_eq!(events, [EventKind::Degraded, EventKind::Down, EventKind::Recovered]);
        let report = incidents.report(at(600));
        let Incident { cause, since, until } = report.last_incident.unwrap();
        assert_eq!((cause.level, since, until), (Level::Down, at(2), at(9)));
        assert_eq!(report.serving_since, Some(at(10)));
        assert_eq!(incidents.report(at(3700)).last_incident, None);
    }

    #[test]
    fn a_blip_is_no_incident() {
        let mut incidents = Incidents::default();
        assert_eq!(play(&mut incidents, 0, ".d......"), []);
        assert_eq!(incidents.report(at(9)).last_incident, None);
    }

    #[test]
    fn an_outage_does_not_take_the_age_of_an_old_warning() {
        let mut incidents = Incidents::default();
        play(&mut incidents, 0, &format!("{}dd", "w".repeat(100)));
        assert_eq!(incidents.report(at(102)).onsets.into_values().collect::<Vec<_>>(), [at(100)]);
    }

    #[test]
    fn a_new_agent_continues_an_incident_unless_it_was_away_for_long() {
        let mut incidents = Incidents::default();
        play(&mut incidents, 0, "ddd");
        let mut soon = incidents.clone().resumed(at(20));
        assert_eq!(play(&mut soon, 20, "......ddd"), []);
        assert_eq!(soon.report(at(30)).onsets.into_values().collect::<Vec<_>>(), [at(0)]);
        assert!(incidents.resumed(at(900)).open.is_empty());
    }
}
