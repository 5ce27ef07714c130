//! The `init` command.

use serde_json::json;

use super::{exit::Exit, options::Options, output};
use crate::{
    kinds::service,
    manifest::convert::COMPOSE_FILES,
    model::{Fields, fields, text},
    ops::{
        Error, Result,
        init::{self, Written},
    },
    os::{Folder, MANIFEST},
    render::Severity,
};

/// Files that `init` suggests converting if it finds one and `--from` was not given, besides
/// Compose's.
const CONVERTIBLE: [&str; 6] = [
    "Procfile",
    "process-compose.yaml",
    "process-compose.yml",
    "supervisord.conf",
    "crontab",
    "terraform.tfstate",
];

#[derive(clap::Args)]
pub struct Init {
    /// A compose.yaml, Procfile, process-compose.yaml, supervisord.conf, crontab or
    /// terraform.tfstate to convert, or a cluster to attach to: `nomad`, a Nomad URL, or `kubernetes`. Repeat it to lay one Compose
    /// file over another
    #[arg(long, value_name = "SOURCE", value_hint = clap::ValueHint::FilePath)]
    from: Vec<String>,
    /// The cluster namespace to read [default: the one that `nomad` or `kubectl` would use]
    #[arg(long, value_name = "NAME", requires = "from")]
    namespace: Option<String>,
    /// The kubeconfig context [default: the current context]
    #[arg(long, value_name = "NAME", requires = "from")]
    context: Option<String>,
}

impl Init {
    /// Returns the cluster's spec if `--from` names a cluster.
    fn cluster(&self) -> Option<Fields> {
        let [only] = &self.from[..] else { return None };
        let (kind, address) = match only.as_str() {
            "nomad" => ("nomad", None),
            "kubernetes" | "k8s" => ("kubernetes", None),
            url if url.starts_with("http://") || url.starts_with("https://") => {
                ("nomad", Some(url))
            }
            _ => return None,
        };
        let mut spec = fields::of(&json!({
            "kind": kind, "address": address, "namespace": self.namespace, "context": self.context,
        }));
        spec.retain(|_, value| !value.is_null());
        Some(spec)
    }
}

pub async fn init(options: &Options, args: Init) -> Result<Exit> {
    // Do not search upwards: a manifest in a parent folder belongs to another project.
    let folder = match options.folder {
        Some(_) => options.folder()?,
        None => Folder::at(".".as_ref()).map_err(super::failed)?,
    };
    let (written, next) = match (args.cluster(), args.from.split_first()) {
        (Some(spec), _) => (
            init::from_cluster(&folder, &spec).await?,
            "The services are attached: `trueup apply` adopts their current counts.".to_owned(),
        ),
        (None, Some(_)) if args.namespace.is_some() || args.context.is_some() => {
            return Err(Error::Invalid(
                "--namespace and --context apply only when --from names a cluster".to_owned(),
            ));
        }
        (None, Some((file, more))) => {
            let written = init::from_file(&folder, file, more).await?;
            let mut next =
                "Nothing has been run. Review the manifest, then run `trueup apply`.".to_owned();
            if written.has_state {
                "The resources are in trueup's state, and none was touched. Review the manifest, then run `trueup refresh` to compare them with it.\nFrom now on, do not apply with Terraform or OpenTofu.".clone_into(&mut next);
            }
            if written.is_from_compose {
                next += "\nIf Compose runs this stack, first run `docker compose down`, without -v, which keeps the data.";
            }
            (written, next)
        }
        (None, None) => {
            let found = COMPOSE_FILES
                .iter()
                .chain(&CONVERTIBLE)
                .find(|name| folder.root().join(name).is_file());
            let hint = found.map(|name| {
                format!(
                    "\nTo start from {name}, remove {MANIFEST} and run `trueup init --from {name}`."
                )
            });
            let next = "Run `trueup apply` to start the stack, then `trueup` to open the console.";
            (init::starter(&folder)?, next.to_owned() + &hint.unwrap_or_default())
        }
    };
    print_result(options, &folder, &written, &next);
    Ok(Exit::Done)
}

fn print_result(
    options: &Options,
    folder: &Folder,
    Written { records, notes, .. }: &Written,
    next: &str,
) {
    if options.json {
        let services: Vec<_> = records.iter().filter(|it| it.kind() == service::KIND).collect();
        return output::json(&json!({
            "manifest": folder.manifest().to_string_lossy(),
            "records": records, "services": services, "notes": notes,
        }));
    }
    output::line(Severity::Good, &format!("Wrote {MANIFEST}, with {}.", text::listed(records)));
    if !notes.is_empty() {
        output::line(Severity::Warning, "These settings were changed or left out:");
    }
    for note in notes {
        output::line(Severity::Plain, &format!("  {}: {}", note.subject, note.message));
    }
    next.lines().for_each(|line| output::line(Severity::Plain, line));
}
