//! `init`.

use serde_json::json;

use super::{args::Options, exit::Exit, output};
use crate::{
    model::{fields, text},
    ops::{self, Error, Result, Tone},
    os::{Folder, MANIFEST},
};

#[derive(clap::Args)]
pub struct Init {
    /// `nomad`, the URL of one, or `kubernetes`
    #[arg(long, value_name = "CLUSTER")]
    from: String,
    /// Where to look [default: as `nomad` or `kubectl` would]
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,
    /// Of the kubeconfig [default: its current one]
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

pub async fn init(options: &Options, Init { from, namespace, context }: Init) -> Result<Exit> {
    let (kind, address) = match &*from {
        "nomad" => ("nomad", None),
        "kubernetes" | "k8s" => ("kubernetes", None),
        url if url.starts_with("http://") || url.starts_with("https://") => ("nomad", Some(url)),
        other => {
            let takes = "`nomad`, the URL of one, or `kubernetes`";
            return Err(Error::Invalid(format!("--from takes {takes}, not `{other}`")));
        }
    };
    let given =
        json!({ "kind": kind, "address": address, "namespace": namespace, "context": context });
    let mut given = fields::of(&given);
    given.retain(|_, value| !value.is_null());
    // A manifest further up is another project's.
    let folder = match options.folder {
        Some(_) => options.folder()?,
        None => Folder::at(".".as_ref()).map_err(super::failed)?,
    };
    let services = ops::init_from_cluster(&folder, &given).await?;
    if options.json {
        output::json(
            &json!({ "manifest": folder.manifest().to_string_lossy(), "services": services }),
        );
    } else {
        let count = text::counted(services.len(), "service");
        output::line(
            Tone::Plain,
            &format!("{MANIFEST} attaches to {count}: {}", text::listed(services)),
        );
        output::line(Tone::Plain, "`trueup apply` takes on their counts as they are.");
    }
    Ok(Exit::Done)
}
