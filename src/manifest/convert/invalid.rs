//! Drops the parts of a conversion that fail validation, each with a note.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::Conversion;
use crate::{
    kinds::{service, task},
    manifest::ManifestError,
    model::{Address, Fields, fields},
};

/// Lists whose other items still make sense without one. That does not hold for a command.
const LISTS: [&str; 5] = ["aliases", "depends_on", "publish", "restart_on", "volumes"];
const TABLES: [&str; 2] = ["container", "env"];

impl Conversion {
    pub(super) fn leave_out(&mut self, mistakes: &[ManifestError]) {
        let mut places = BTreeMap::<_, BTreeSet<_>>::new();
        for ManifestError { subject, message, .. } in mistakes {
            let Some(subject) = subject else { continue };
            self.note(self.located(subject), format!("left out: {message}"));
            let mut path = subject.splitn(4, '.');
            let address =
                path.next().zip(path.next()).and_then(|(kind, name)| Address::new(kind, name).ok());
            places.entry(address).or_default().insert((path.next(), path.next()));
        }
        self.tables.retain_mut(|(address, spec)| {
            let Some(places) = places.remove(&Some(address.clone())) else { return true };
            for &(field, inner) in &places {
                // Without its schedule, a task would run at the first apply.
                let Some(field) = field.filter(|&field| field != "schedule") else { return false };
                drop_part(spec, field, inner);
            }
            for field in LISTS {
                let mut items = spec[field].as_array().cloned().unwrap_or_default();
                items.retain(|item| !item.is_null());
                fields::set(spec, &[field], (!items.is_empty()).then(|| items.into()));
            }
            [service::KIND, task::KIND].contains(&address.kind())
                && ["command", "image", "build"].iter().any(|&field| spec.contains_key(field))
                // With an image, it would run the image's own command instead.
                && !places.iter().any(|(field, _)| matches!(field, Some("command" | "entrypoint")))
        });
    }

    /// Puts the source's line before a field's dotted name, if it is known.
    fn located(&self, subject: &str) -> String {
        let mut names = std::iter::successors(Some(subject), |name| Some(name.rsplit_once('.')?.0));
        let line = names.find_map(|name| self.lines.get(name));
        line.map_or_else(|| subject.to_owned(), |line| format!("{line}: {subject}"))
    }
}

/// Drops an item of a list or table, or else the whole field. A list's item becomes null, so that
/// the others keep their positions.
fn drop_part(spec: &mut Fields, field: &str, inner: Option<&str>) {
    match (spec.get_mut(field), inner) {
        (Some(Value::Array(items)), Some(at)) if LISTS.contains(&field) => {
            if let Some(item) = at.parse().ok().and_then(|at: usize| items.get_mut(at)) {
                *item = Value::Null;
            }
        }
        (Some(Value::Object(table)), Some(name)) if TABLES.contains(&field) => {
            let outer = name.split('.').next().filter(|_| !table.contains_key(name));
            table.remove(outer.unwrap_or(name));
        }
        _ => drop(spec.remove(field)),
    }
}
