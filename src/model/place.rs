//! Where a record's resources are: on a host, in a cluster, or on the machine that first applied
//! it.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Address, Fields};

/// The field that assigns a record to hosts or clusters.
pub const ON: &str = "on";
pub const HOST: &str = "host";
pub const CLUSTER: &str = "cluster";
/// The kind of a project folder that shares a store. It has a name, but no record.
pub const MACHINE: &str = "machine";

const LOCAL: &str = "local";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place(Address);

impl Place {
    /// Returns the single machine of an embedded store. Anything without a place also counts as
    /// local, that is, as wherever the operator is.
    pub fn local() -> Self {
        static PLACE: std::sync::LazyLock<Address> =
            std::sync::LazyLock::new(|| Address::known(MACHINE, LOCAL));
        Self(PLACE.clone())
    }

    pub fn at(address: &Address) -> Option<Self> {
        let is_place = [HOST, CLUSTER, MACHINE].contains(&address.kind());
        (is_place && address.part().is_none()).then(|| Self(address.clone()))
    }

    /// Returns the places in the `on` field of a spec or of inputs.
    pub fn named_in(fields: &Fields) -> Vec<Self> {
        let named = fields.get(ON).and_then(Value::as_array).into_iter().flatten();
        named.filter_map(|name| Self::at(&name.as_str()?.parse().ok()?)).collect()
    }

    pub fn address(&self) -> &Address {
        &self.0
    }

    pub fn is_local(&self) -> bool {
        (self.0.kind(), self.0.name()) == (MACHINE, LOCAL)
    }

    pub fn is_host(&self) -> bool {
        self.0.kind() == HOST
    }

    pub fn is_cluster(&self) -> bool {
        self.0.kind() == CLUSTER
    }

    /// Returns the value for the `home` field of a record or an entry: `None` for the local place.
    pub fn home(&self) -> Option<Self> {
        (!self.is_local()).then(|| self.clone())
    }

    /// Returns the address of a record's placement here, such as `service.web[host-a]`.
    pub fn placement_of(&self, root: &Address) -> Address {
        if self.is_local() {
            root.clone()
        } else {
            root.with_part(format_args!("{}-{}", self.0.kind(), self.0.name()))
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The identity of one project folder within its stack.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Here {
    /// Whether other folders may use the store too.
    pub shared: bool,
    /// The folder's machine name, once it has written to a shared store.
    pub machine: Option<Place>,
    /// The host that the folder's agent runs as.
    pub host: Option<Place>,
}

impl Here {
    /// Whether a command in this folder runs the steps for `place` itself.
    pub fn is(&self, place: &Place) -> bool {
        place.is_local() || self.machine.as_ref() == Some(place)
    }

    /// Whether this folder's agent manages `place`.
    pub fn serves(&self, place: &Place) -> bool {
        self.is(place) || self.host.as_ref() == Some(place)
    }

    pub fn places(&self) -> impl Iterator<Item = Place> + use<> {
        let local = (!self.shared).then(Place::local);
        [local, self.machine.clone(), self.host.clone()].into_iter().flatten()
    }
}
