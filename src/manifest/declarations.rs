//! Sorts the tables of all of a manifest's files by what they declare.

use std::collections::BTreeMap;

use toml::de::{DeTable, DeValue};

use super::{
    files::{INCLUDE, Layer},
    head::STORE,
    reader::{Part, Reader},
};
use crate::{
    kinds::{Kinds, metrics, var},
    model::{Address, text::suggestion},
};

pub const VARS: &str = "vars";
pub const DEFAULTS: &str = "defaults";
pub const SECRETS: &str = "secrets";
/// The top-level keys that an included file cannot have.
const SETTINGS: [&str; 5] = ["name", STORE, INCLUDE, metrics::KIND, SECRETS];

#[derive(Default)]
pub struct Declarations<'d> {
    pub name: Option<String>,
    pub metrics: Option<Part<'d>>,
    pub secrets: Vec<Part<'d>>,
    /// By kind, in the order in which they are laid over each other.
    pub defaults: BTreeMap<&'d str, Vec<Part<'d>>>,
    /// The records and variables, each with at most one part for each layer.
    pub records: BTreeMap<Address, Vec<Part<'d>>>,
}

/// Whether records of this kind are declared as `[KIND.NAME]`.
pub fn has_tables(kind: &str) -> bool {
    ![var::KIND, metrics::KIND].contains(&kind)
}

impl<'d> Declarations<'d> {
    pub fn of(documents: &'d [DeTable<'d>], kinds: &Kinds, reader: &mut Reader) -> Self {
        let mut all = Self::default();
        for (file, document) in documents.iter().enumerate() {
            for (key, part) in Part::all_in(file, document) {
                if let Err(why) = all.add(key, part, kinds, reader) {
                    reader.note(part.at, key, &why);
                }
            }
        }
        all
    }

    fn add(
        &mut self,
        key: &str,
        part: Part<'d>,
        kinds: &Kinds,
        reader: &mut Reader,
    ) -> Result<(), String> {
        let mut names = kinds.names();
        names.retain(|name| has_tables(name));
        let text = part.value.get_ref().as_str();
        match key {
            _ if SETTINGS.contains(&key) && reader.files[part.at.file].name.is_included => {
                return Err("cannot be set in an included file".to_owned());
            }
            "name" => {
                let name = text.filter(|it| !it.trim().is_empty());
                self.name = Some(name.ok_or("must be text, and not empty")?.to_owned());
            }
            STORE => drop(text.ok_or("must be text, such as \"etcd://127.0.0.1:2379\"")?),
            INCLUDE => {}
            SECRETS => self.secrets.push(part),
            metrics::KIND => self.metrics = Some(part).filter(|&it| !is_false(it)),
            VARS => {
                let all = part
                    .children()
                    .ok_or("must be a table, such as [vars] with release = \"v1\"")?;
                all.for_each(|(name, part)| self.add_record((var::KIND, VARS), name, part, reader));
            }
            DEFAULTS => {
                let advice = "must contain tables such as [defaults.service]";
                for (kind, part) in part.children().ok_or(advice)? {
                    let subject = format!("{DEFAULTS}.{kind}");
                    if !names.contains(&kind) {
                        reader.note(
                            part.at,
                            &subject,
                            &format!("unknown kind{}", suggestion(kind, &names)),
                        );
                    } else if part.children().is_none() {
                        reader.note(part.at, &subject, "must be a table");
                    } else if let Some(why) = declared_before(self.defaults.get(kind), part, reader)
                    {
                        reader.note(part.at, &subject, &why);
                    } else {
                        self.defaults.entry(kind).or_default().push(part);
                    }
                }
            }
            _ if names.contains(&key) => {
                let advice = || format!("must contain named tables, such as [{key}.NAME]");
                for (name, part) in part.children().ok_or_else(advice)? {
                    self.add_record((key, key), name, part, reader);
                }
            }
            _ => {
                let valid = [&names[..], &SETTINGS, &[VARS, DEFAULTS]].concat();
                return Err(format!("unknown kind{}", suggestion(key, &valid)));
            }
        }
        Ok(())
    }

    fn add_record(
        &mut self,
        (kind, section): (&str, &str),
        name: &str,
        part: Part<'d>,
        reader: &mut Reader,
    ) {
        let layer = reader.layer(part.at);
        let mut add = || {
            let address = Address::new(kind, name).map_err(|error| error.to_string())?;
            declared_before(self.records.get(&address), part, reader).map_or(Ok(()), Err)?;
            if kind == var::KIND || part.children().is_some() {
                self.records.entry(address).or_default().push(part);
            } else if layer == Layer::Environment && is_false(part) {
                self.records
                    .remove(&address)
                    .ok_or("is left out, but the manifest does not have it")?;
            } else {
                return Err(format!("is a field outside any record; start one with [{kind}.NAME]"));
            }
            Ok(())
        };
        if let Err(why) = add() {
            reader.note(part.at, &format!("{section}.{name}"), &why);
        }
    }
}

/// Returns an error if one of the `earlier` parts is in the same layer.
fn declared_before(earlier: Option<&Vec<Part>>, part: Part, reader: &Reader) -> Option<String> {
    let at = earlier?.last().filter(|it| reader.layer(it.at) == reader.layer(part.at))?.at;
    Some(format!("is already declared at {}:{}", reader.path(at), reader.line(at)))
}

fn is_false(part: Part) -> bool {
    matches!(part.value.get_ref(), DeValue::Boolean(false))
}
