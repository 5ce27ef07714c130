//! Reads the `.tf` files, the root module's variables and the lock file. Only what is constant is
//! evaluated.

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fs,
    path::{Path, PathBuf},
};

use hcl::{
    Block, Body, Expression,
    eval::{Context, Evaluate},
};
use serde_json::{Map, Value as Json};

use super::state::ProviderName;
use crate::{manifest::convert::Note, model::text::root_cause, os::text_file};

const MAX_FILE_BYTES: u64 = 16 << 20;
const LOCK_FILE: &str = ".terraform.lock.hcl";
/// How long a chain of locals that refer to each other may be.
const MAX_LOCAL_DEPTH: usize = 8;

pub struct Sources {
    pub folder: PathBuf,
    blocks: Vec<Block>,
    context: Context<'static>,
    /// The same, but without the variables that only have their default.
    given: Context<'static>,
    resources: BTreeMap<String, Declared>,
    sensitive: Vec<String>,
}

/// The names that a block sets, each with those inside it if it is a block too.
#[derive(Default)]
pub struct Written(pub BTreeMap<String, Option<Written>>);

/// What a resource's block says.
#[derive(Default)]
pub struct Declared {
    pub written: Written,
    pub ignored: BTreeSet<String>,
    pub ignores_all: bool,
    pub is_protected: bool,
    pub unsupported: BTreeSet<&'static str>,
    /// The text of each attribute and nested block.
    texts: Vec<(String, String)>,
}

/// A provider's configuration. The lists have dotted names.
#[derive(Default)]
pub struct ProviderConfig {
    pub values: Map<String, Json>,
    /// What is not constant, and is left out.
    pub unconverted: Vec<String>,
    pub from_defaults: Vec<String>,
}

/// A provider's entry in the lock file.
pub struct Locked {
    pub version: String,
    pub constraints: Option<String>,
    /// The SHA-256 of each of its archives.
    pub archives: Vec<String>,
}

fn labels(block: &Block) -> String {
    block.labels.iter().map(hcl::BlockLabel::as_str).collect::<Vec<_>>().join(".")
}

fn attribute<'a>(body: &'a Body, name: &str) -> Option<&'a Expression> {
    body.attributes().find(|it| it.key() == name).map(hcl::Attribute::expr)
}

fn files(folder: &Path, ending: &str) -> BTreeSet<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    all.filter(|it| it.to_string_lossy().ends_with(ending) && it.is_file()).collect()
}

/// Returns the modules that `init` has installed: what their addresses begin with, and their folders.
fn modules(folder: &Path) -> Vec<(String, PathBuf)> {
    let text = text_file::read(&folder.join(".terraform/modules/modules.json"), MAX_FILE_BYTES);
    let listed: Json = text.ok().and_then(|it| serde_json::from_str(&it).ok()).unwrap_or_default();
    let one = |module: &Json| {
        let key = module["Key"].as_str().filter(|it| !it.is_empty())?;
        Some((
            format!("module.{}.", key.replace('.', ".module.")),
            folder.join(module["Dir"].as_str()?),
        ))
    };
    listed["Modules"].as_array().into_iter().flatten().filter_map(one).collect()
}

impl Written {
    fn add(&mut self, body: &Body) {
        self.0.extend(body.attributes().map(|it| (it.key().to_owned(), None)));
        for block in body.blocks() {
            let content = block.body.blocks().find(|it| it.identifier() == "content");
            let (name, body) = match content.filter(|_| block.identifier() == "dynamic") {
                Some(content) => (labels(block), &content.body),
                None => (block.identifier().to_owned(), &block.body),
            };
            self.0.entry(name).or_default().get_or_insert_default().add(body);
        }
    }
}

impl Declared {
    /// Returns the attributes and blocks that may be computed from one of `dependencies`. Inside a
    /// module, or through a local, any variable may stand for one.
    pub fn computed_from<'a>(
        &'a self,
        dependencies: &'a BTreeSet<String>,
    ) -> impl Iterator<Item = &'a String> {
        let is_named = |text: &str, block: &str| {
            let own = block.rsplit_once("module.").and_then(|(_, rest)| rest.split_once('.'));
            text.contains(own.map_or(block, |(_, own)| own))
        };
        let is_computed = move |text: &str| {
            let has_other = || {
                dependencies
                    .iter()
                    .any(|block| !self.texts.iter().any(|(_, it)| is_named(it, block)))
            };
            dependencies.iter().any(|block| is_named(text, block))
                || (["var.", "local.", "module.", "each."].iter().any(|it| text.contains(it))
                    && has_other())
        };
        self.texts.iter().filter(move |(_, text)| is_computed(text)).map(|(name, _)| name)
    }

    fn add(&mut self, body: &Body) {
        self.written.add(body);
        self.texts.extend(body.attributes().map(|it| (it.key().to_owned(), it.expr().to_string())));
        self.texts.extend(body.blocks().map(|it| {
            let name =
                if it.identifier() == "dynamic" { labels(it) } else { it.identifier().into() };
            (name, hcl::format::to_string(&it.body).unwrap_or_default())
        }));
        self.unsupported.extend(
            body.blocks().any(|it| it.identifier() == "provisioner").then_some("provisioner"),
        );
        let Some(lifecycle) = body.blocks().find(|it| it.identifier() == "lifecycle") else {
            return;
        };
        self.is_protected =
            attribute(&lifecycle.body, "prevent_destroy") == Some(&Expression::Bool(true));
        self.unsupported.extend(
            attribute(&lifecycle.body, "replace_triggered_by").map(|_| "replace_triggered_by"),
        );
        let dotted = |name: &Expression| {
            let text = name.to_string();
            text.split(['.', '[', ']', '"'])
                .filter(|it| !it.is_empty())
                .collect::<Vec<_>>()
                .join(".")
        };
        match attribute(&lifecycle.body, "ignore_changes") {
            Some(Expression::Array(names)) => self.ignored.extend(names.iter().map(dotted)),
            all => self.ignores_all = all.is_some(),
        }
    }
}

impl Sources {
    /// Reads the first of `folders` that has `.tf` files, and notes the files that it cannot read.
    pub fn read(folders: [&Path; 2], notes: &mut Vec<Note>) -> Self {
        let folder =
            folders.into_iter().find(|it| !files(it, ".tf").is_empty()).unwrap_or(folders[0]);
        let mut parse = |path: &PathBuf| {
            let text = text_file::read(path, MAX_FILE_BYTES).map_err(|error| root_cause(&error));
            // The parser's own message quotes the line, which may have a secret.
            let parsed =
                text.and_then(|it| hcl::parse(&it).map_err(|_| "it is not valid HCL".to_owned()));
            let subject = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
            let note = |why| Note { subject, message: format!("is not used, because {why}") };
            parsed.map_err(|why| notes.push(note(why))).ok()
        };
        let own = [files(folder, ".tf"), files(folder, ".tofu"), files(folder, LOCK_FILE)];
        let blocks: Vec<_> =
            own.iter().flatten().filter_map(&mut parse).flat_map(Body::into_blocks).collect();
        let modules: Vec<_> = (modules(folder).into_iter())
            .map(|(prefix, own)| {
                (
                    prefix,
                    files(&own, ".tf")
                        .iter()
                        .filter_map(&mut parse)
                        .flat_map(Body::into_blocks)
                        .collect::<Vec<_>>(),
                )
            })
            .collect();
        let given = [files(folder, "/terraform.tfvars"), files(folder, ".auto.tfvars")];
        let given: Vec<_> = given.iter().flatten().filter_map(parse).collect();
        let (resources, sensitive) = Default::default();
        let mut sources = Self {
            folder: folder.to_owned(),
            blocks,
            context: Context::new(),
            given: Context::new(),
            resources,
            sensitive,
        };
        sources.given = sources.evaluate_variables(&given, false);
        sources.context = sources.evaluate_variables(&given, true);
        let inner = modules.iter().map(|(prefix, blocks)| (prefix.as_str(), blocks));
        for (prefix, blocks) in inner.chain([("", &sources.blocks)]) {
            for block in blocks {
                let address = match block.identifier() {
                    "resource" => format!("{prefix}{}", labels(block)),
                    "data" => format!("{prefix}data.{}", labels(block)),
                    _ => continue,
                };
                sources.resources.entry(address).or_default().add(&block.body);
            }
        }
        sources
    }

    fn evaluate_variables(&mut self, given: &[Body], with_defaults: bool) -> Context<'static> {
        let of = |kind| self.blocks.iter().filter(move |it| it.identifier() == kind);
        let (mut variables, nothing, mut context) =
            (hcl::Map::new(), Context::new(), Context::new());
        for block in of("variable") {
            let name = labels(block);
            let constant = |body, name: &str| attribute(body, name)?.evaluate(&nothing).ok();
            let value = (given.iter().rev().find_map(|body| constant(body, &name)))
                .or_else(|| env::var(format!("TF_VAR_{name}")).ok().map(hcl::Value::from))
                .or_else(|| constant(&block.body, "default").filter(|_| with_defaults));
            let is_sensitive = attribute(&block.body, "sensitive") == Some(&Expression::Bool(true));
            self.sensitive.extend(
                value
                    .as_ref()
                    .filter(|_| is_sensitive)
                    .and_then(|it| it.as_str())
                    .map(str::to_owned),
            );
            variables.extend(value.map(|value| (name, value)));
        }
        context.declare_var("var", hcl::Value::Object(variables));
        for _ in 0..MAX_LOCAL_DEPTH {
            let locals = of("locals").flat_map(|it| it.body.attributes());
            let known = locals
                .filter_map(|it| Some((it.key().to_owned(), it.expr().evaluate(&context).ok()?)));
            let known = hcl::Value::Object(known.collect());
            context.declare_var("local", known);
        }
        context
    }

    pub fn has_files(&self) -> bool {
        self.blocks.iter().any(|it| ["resource", "module"].contains(&it.identifier()))
    }

    pub fn resource(&self, block: &str) -> Option<&Declared> {
        self.resources.get(block)
    }

    /// Returns the values of the variables that are marked as sensitive.
    pub fn sensitive_values(&self) -> &[String] {
        &self.sensitive
    }

    fn constant(&self, body: &Body, name: &str) -> Option<Json> {
        serde_json::to_value(attribute(body, name)?.evaluate(&self.context).ok()?).ok()
    }

    fn providers(&self) -> impl Iterator<Item = &Block> {
        self.blocks.iter().filter(|it| it.identifier() == "provider")
    }

    pub fn locked(&self, source: &str) -> Option<Locked> {
        let body = &self.providers().find(|it| labels(it) == source)?.body;
        let text = |name| Some(self.constant(body, name)?.as_str()?.to_owned());
        let hashes = self.constant(body, "hashes").unwrap_or_default();
        let archives = hashes
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|it| it.as_str()?.strip_prefix("zh:"));
        Some(Locked {
            version: text("version")?,
            constraints: text("constraints"),
            archives: archives.map(str::to_owned).collect(),
        })
    }

    /// Returns the name under which the root module requires the provider with this source.
    fn required_as(&self, source: &str) -> Option<&str> {
        let settings = self.blocks.iter().filter(|it| it.identifier() == "terraform");
        let required = settings
            .flat_map(|it| it.body.blocks())
            .filter(|it| it.identifier() == "required_providers");
        let is_it = |entry: &&hcl::Attribute| {
            let value = entry
                .expr()
                .evaluate(&self.context)
                .ok()
                .and_then(|it| serde_json::to_value(it).ok());
            value.is_some_and(|it| {
                it["source"].as_str().is_some_and(|it| source.ends_with(&it.to_lowercase()))
            })
        };
        required.flat_map(|it| it.body.attributes()).find(is_it).map(hcl::Attribute::key)
    }

    /// With no block a provider needs no configuration, but a block in a module or in a file that
    /// was not read is unknown.
    pub fn provider(&self, name: &ProviderName) -> Option<ProviderConfig> {
        let local = self.required_as(&name.source).or(name.source.rsplit('/').next())?;
        let alias = name.alias.strip_prefix('.').map(Json::from);
        let is_it = |it: &&Block| labels(it) == local && self.constant(&it.body, "alias") == alias;
        let mut found = ProviderConfig::default();
        found.values = match self.providers().find(is_it) {
            _ if !name.module.is_empty() => return None,
            Some(block) => self.config(&block.body, "", &mut found),
            None if self.has_files() && alias.is_none() => Map::new(),
            None => return None,
        };
        Some(found)
    }

    fn config(&self, body: &Body, prefix: &str, found: &mut ProviderConfig) -> Map<String, Json> {
        let mut config = Map::new();
        let own = |name: &&str| !prefix.is_empty() || !["alias", "version"].contains(name);
        for name in body.attributes().map(hcl::Attribute::key).filter(own) {
            match self.constant(body, name) {
                Some(Json::Null) => {}
                Some(value) => {
                    config.insert(name.to_owned(), value);
                    if attribute(body, name).is_some_and(|it| it.evaluate(&self.given).is_err()) {
                        found.from_defaults.push(format!("{prefix}{name}"));
                    }
                }
                None => found.unconverted.push(format!("{prefix}{name}")),
            }
        }
        for block in body.blocks() {
            let name = block.identifier();
            if name == "dynamic" {
                found.unconverted.push(format!("{prefix}{}", labels(block)));
                continue;
            }
            let inner = Json::from(self.config(&block.body, &format!("{prefix}{name}."), found));
            let all = match config.remove(name) {
                None => inner,
                Some(Json::Array(earlier)) => earlier.into_iter().chain([inner]).collect(),
                Some(first) => vec![first, inner].into(),
            };
            config.insert(name.to_owned(), all);
        }
        config
    }
}
