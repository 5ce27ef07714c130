//! What a kind says about its specs, on top of what the engine needs from it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
};

use super::schema::{ANY_TEXT, Checker, Field, Mention, Path, Problem, Shape, optional};
use crate::{
    engine::{Provider, resolve::DIGEST},
    model::{
        Address, Fields, Place, Record, fields,
        limits::LARGEST_RECORD,
        place::{CLUSTER, HOST, ON},
        text::suggestion,
    },
    secrets::Keys,
};

/// Every kind takes these. They steer the engine, and are no part of the real thing.
const COMMON: &[Field] = &[
    optional(
        "depends_on",
        "Records that are applied before this one, and deleted after it.",
        Shape::List(&Shape::Address(None)),
    ),
    optional("protect", "Refuse to delete or replace it.", Shape::Flag),
    optional(
        "adopt",
        "Take over a real thing that is already there with other content.",
        Shape::Flag,
    ),
    optional("timeout", "The longest that one step or read may take.", Shape::Duration),
    optional("annotation", "A note for operators.", ANY_TEXT),
];

pub const EXTERNAL: Field = optional("external", "Only read it, and never change it.", Shape::Flag);

pub const ON_HOST: Field =
    optional(ON, "The host that it is on.", Shape::Places { kinds: &[HOST], several: false });
pub const ON_HOSTS: Field =
    optional(ON, "The hosts that each get it.", Shape::Places { kinds: &[HOST], several: true });
pub const ON_ANY: Field = optional(
    ON,
    "Its hosts and clusters: instance i runs on entry i mod n.",
    Shape::Places { kinds: &[HOST, CLUSTER], several: true },
);

pub fn own_fields(spec: &Fields) -> Fields {
    let mut own = spec.clone();
    own.retain(|name, _| COMMON.iter().chain([&EXTERNAL]).all(|field| field.name != name));
    own
}

pub fn is_external(spec: &Fields) -> bool {
    spec.get(EXTERNAL.name) == Some(&true.into())
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outputs {
    Named(&'static [&'static str]),
    /// Whatever the real thing turns out to say.
    Any,
}

/// The field that names a real thing, and that thing.
pub type Claim = (&'static str, String);

pub trait Kind: Provider {
    fn name(&self) -> &'static str;

    fn fields(&self) -> &'static [Field];

    /// Values that a record always carries, even where the manifest leaves them out.
    fn implied(&self) -> Fields {
        Fields::new()
    }

    /// Rules that span fields. It is called once each field is valid by itself.
    fn rules(&self, _spec: &Fields) -> Vec<Problem> {
        Vec::new()
    }

    /// Rules about what is left out, before anything is implied.
    fn omissions(&self, _spec: &Fields) -> Vec<Problem> {
        Vec::new()
    }

    /// What is unsafe about a spec that is valid. A new or changed record is refused for it, and one
    /// that is stored so already goes on working.
    fn hazard(&self, _spec: &Fields) -> Option<Problem> {
        None
    }

    /// Whether a record with no `on` belongs to the machine that first applied it.
    fn has_home(&self) -> bool {
        self.fields().iter().any(|field| field.name == ON)
    }

    /// Whether it has to say `on` once the stack has hosts.
    fn needs_on(&self) -> bool {
        self.fields().iter().any(|field| field.name == ON)
    }

    /// What references to this spec's resource may read.
    fn outputs(&self, _spec: &Fields) -> Outputs {
        Outputs::Named(&[])
    }

    /// The real things that the spec lays claim to.
    fn claims(&self, _address: &Address, _spec: &Fields) -> Vec<Claim> {
        Vec::new()
    }

    /// The fixed addresses on which it listens, on a host with this address or else on this machine.
    fn listens(&self, _spec: &Fields, _host: Option<IpAddr>) -> Vec<(&'static str, SocketAddr)> {
        Vec::new()
    }

    /// What the spec takes up on a record that it names, where that turns on what the other is.
    fn claims_on(
        &self,
        (_address, _spec): (&Address, &Fields),
        _other: &Address,
        _theirs: &Fields,
    ) -> Option<Claim> {
        None
    }

    /// Brings up to date the record's extra inputs that come from this machine's files.
    fn gather(&self, _record: &mut Record, _keys: &Keys) -> Result<(), Problem> {
        Ok(())
    }

    /// Those of the extra inputs that still hold once the record is on hosts.
    fn portable(&self) -> &'static [&'static str] {
        &[]
    }

    /// Why the record at `other`, which a spec of this kind names in `field`, cannot serve there.
    fn objection(
        &self,
        (_spec, _field): (&Fields, &str),
        _other: &Address,
        _theirs: &Fields,
    ) -> Option<String> {
        None
    }
}

/// A spec in canonical form, and what was found in it.
#[derive(Clone, Debug)]
pub struct Checked {
    pub spec: Fields,
    pub mentions: Vec<Mention>,
    /// The secrets that it names, each with the first place where it does.
    pub secrets: BTreeMap<String, Path>,
    pub problems: Vec<Problem>,
}

impl Checked {
    pub fn dependencies(&self) -> BTreeSet<Address> {
        self.mentions.iter().map(|mention| mention.address.clone()).collect()
    }
}

impl dyn Kind + '_ {
    pub fn schema(&self) -> Vec<&'static Field> {
        self.fields().iter().chain(COMMON).collect()
    }

    pub fn field(&self, name: &str) -> Option<&'static Field> {
        self.fields().iter().chain(COMMON).find(|field| field.name == name)
    }

    pub fn check(&self, given: &Fields) -> Checked {
        let mut checker = Checker::default();
        let spec = checker.table(&self.schema(), given);
        let Checker { mut problems, mentions, secrets, .. } = checker;
        if fields::size(&spec) > LARGEST_RECORD {
            let message =
                format!("is above the limit of {} MiB for a record", LARGEST_RECORD >> 20);
            problems.push(Problem { path: Path::new(), message });
        }
        if problems.is_empty() {
            problems = self.rules(&self.completed(spec.clone()));
            problems.extend(self.omissions(&spec));
        }
        Checked { spec, mentions, secrets, problems }
    }

    pub fn completed(&self, spec: Fields) -> Fields {
        let implied = self.implied();
        if implied.is_empty() { spec } else { implied.into_iter().chain(spec).collect() }
    }

    /// Its claims, as they differ from those of the same things on other hosts.
    pub fn placed_claims(&self, address: &Address, spec: &Fields) -> Vec<Claim> {
        let (claims, places) = (self.claims(address, spec), Place::named_in(spec));
        let on = |host| claims.iter().map(move |(field, it)| (*field, format!("{it} on {host}")));
        let hosts = places.iter().filter(|place| place.is_host());
        if places.is_empty() { claims } else { hosts.flat_map(on).collect() }
    }

    /// Checks one of this kind's mentions against the record that it names.
    pub fn check_mention(
        &self,
        (ours, mention): (&Fields, &Mention),
        other: &dyn Kind,
        theirs: &Fields,
    ) -> Option<Problem> {
        let message = match &mention.output {
            Some(output) => {
                let Outputs::Named(named) = other.outputs(theirs) else { return None };
                let outputs = [named, &[DIGEST]].concat();
                let missing = || {
                    format!(
                        "{} has no output `{output}`{}",
                        mention.address,
                        suggestion(output, &outputs)
                    )
                };
                (!outputs.contains(&output.as_str())).then(missing)
            }
            None => self.objection((ours, mention.path.first()?), &mention.address, theirs),
        };
        Some(Problem { path: mention.path.clone(), message: message? })
    }
}
