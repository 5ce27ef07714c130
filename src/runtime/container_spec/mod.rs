//! The fields that make a service or task a container.

mod mount;
mod published;
pub mod schema;
mod source;

use std::{collections::BTreeMap, net::IpAddr};

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::{
    mount::{Mount, MountSource},
    published::Published,
    source::{Build, ImageSource, Pull},
};
pub use crate::model::RESOLVED_IMAGE;
use crate::model::{Difference, Fields, Place, Span, fields, template};

/// The name under which that image is shown to operators.
pub const IMAGE_ID: &str = "image_id";

const UNKNOWN_ID: &str = "(known after the";

pub const UNRESOLVED: &str = "its image has not been resolved; run `trueup apply`";

/// The name by which a container reaches the machine that it runs on.
pub const MACHINE_NAME: &str = "host.docker.internal";

/// Returns whether the spec of a service or task runs as a container. In a cluster, `image` is for
/// the cluster alone.
pub fn is_container(spec: &Fields) -> bool {
    (spec.contains_key("image") || spec.contains_key("build"))
        && !Place::named_in(spec).iter().any(Place::is_cluster)
}

/// Rewrites a URL on the machine's loopback, such as another record's `url`, so that it works in the
/// container that `spec` describes.
pub fn seen_from_container(spec: &Fields, output: Value) -> Value {
    let has_own_network = is_container(spec) && spec["container"]["network"].is_null();
    match output.as_str().and_then(|it| it.split_once("://127.0.0.1:")).filter(|_| has_own_network)
    {
        Some((scheme, rest)) => format!("{scheme}://{MACHINE_NAME}:{rest}").into(),
        None => output,
    }
}

/// Unset fields are left out, so that they change no fingerprint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Container {
    /// `None` for a process, and until an apply has resolved the image.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resolved_image: Option<ResolvedImage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entrypoint: Option<Vec<String>>,
    #[serde(rename = "container_port", skip_serializing_if = "Option::is_none")]
    pub port: Option<u16>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub publish: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub aliases: Vec<String>,
    #[serde(rename = "container", skip_serializing_if = "Option::is_none")]
    pub settings: Option<Box<Settings>>,
    /// The host's address, for the ports in `publish`. It is set only in a launch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ip: Option<IpAddr>,
}

/// The `container` table, which is passed on to the engine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hostname: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub init: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub privileged: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub read_only: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cap_add: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cap_drop: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub devices: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub security_opt: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group_add: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dns: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tmpfs: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shm_size: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sysctls: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// `host` or `none`, in place of the stack's network.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub network: Option<String>,
}

/// One exact image, and what it says about how to run it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ResolvedImage {
    /// The tag that had this image.
    pub name: String,
    pub id: String,
    /// A reference such as `postgres@sha256:…`, by which this very image can be pulled.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub digest: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub platform: Option<String>,
    /// The folders in which the image keeps data.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub volumes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub health: Option<ImageCheck>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_signal: Option<String>,
    /// Whether its entrypoint is an init system, which has to be process 1.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_init: bool,
}

/// An image's `HEALTHCHECK`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageCheck {
    pub command: Vec<String>,
    pub interval: Span,
    pub timeout: Span,
}

impl ResolvedImage {
    pub fn in_spec(spec: &Fields) -> Option<Self> {
        Self::deserialize(spec.get(RESOLVED_IMAGE)?).ok()
    }

    /// Returns what a plan shows for an image that only the apply will get.
    pub fn unknown(source: &ImageSource) -> Self {
        let id = format!("{UNKNOWN_ID} {})", if source.build.is_some() { "build" } else { "pull" });
        Self { name: source.image.clone().unwrap_or_default(), id, ..Self::default() }
    }

    pub fn is_known(&self) -> bool {
        !self.id.starts_with(UNKNOWN_ID)
    }

    /// Returns the id as `docker images` prints it.
    pub fn short_id(&self) -> String {
        short_id(&self.id)
    }
}

fn short_id(id: &str) -> String {
    id.strip_prefix("sha256:").map_or(id.to_owned(), |hex| format!("{hex:.12}"))
}

/// Reduces the changes to a resolved image to that of its id, as [`IMAGE_ID`].
pub fn summarise(edits: &mut Vec<Difference>) {
    edits.retain_mut(|edit| {
        let id = |side: &Option<Value>| match edit.field.strip_prefix(RESOLVED_IMAGE)? {
            ".id" => side.as_ref()?.as_str().map(short_id),
            "" => side.as_ref()?["id"].as_str().map(short_id),
            _ => None,
        };
        let (from, to) = (id(&edit.from).map(Value::from), id(&edit.to).map(Value::from));
        if from != to {
            *edit = Difference { field: IMAGE_ID.to_owned(), from, to };
        }
        !fields::is_under(&edit.field, RESOLVED_IMAGE)
    });
}

impl Container {
    pub fn settings(&self) -> Settings {
        self.settings.as_deref().cloned().unwrap_or_default()
    }

    /// Returns the mounts in `volumes`, and one for each other folder in which the image keeps data.
    pub fn mounts(&self) -> Result<Vec<Mount>, String> {
        let parse = |text: &String| text.parse().map_err(|why| format!("volume `{text}` {why}"));
        let mut mounts: Vec<Mount> = self.volumes.iter().map(parse).collect::<Result<_, _>>()?;
        let in_memory = self.settings().tmpfs;
        let of_image = self.resolved_image.iter().flat_map(|image| &image.volumes);
        for own in of_image.filter_map(|path| path.parse::<Mount>().ok()) {
            let is_in_memory = |it: &String| it.split(':').next() == Some(&own.target);
            if mounts.iter().all(|it| it.target != own.target)
                && !in_memory.iter().any(is_in_memory)
            {
                mounts.push(own);
            }
        }
        Ok(mounts)
    }

    /// Returns the mounts that only one container may have at a time.
    pub fn exclusive_mounts(&self) -> impl Iterator<Item = Mount> + use<> {
        let each = |text: &String| {
            // A reference is not resolved yet when the manifest is checked.
            text.parse().ok()
        };
        let mounts =
            self.mounts().unwrap_or_else(|_| self.volumes.iter().filter_map(each).collect());
        mounts.into_iter().filter(Mount::is_exclusive)
    }

    /// Whether a mount or a published port is only known once references are resolved.
    pub fn has_references(&self) -> bool {
        self.volumes.iter().chain(&self.publish).any(|it| template::is_template(it))
    }

    /// Whether the two write to one volume or folder, or publish one port.
    pub fn excludes(&self, other: &Self) -> bool {
        self.written_sources().any(|own| other.written_sources().any(|it| it == own))
            || self.publish.iter().any(|it| other.publish.contains(it))
    }

    /// Returns the volumes and folders that all instances write to, and that are not `concurrent`.
    pub fn written_sources(&self) -> impl Iterator<Item = MountSource> + use<> {
        self.exclusive_mounts().map(|it| it.source).filter(|it| *it != MountSource::PerInstance)
    }
}
