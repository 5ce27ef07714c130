//! The `explain` operation: describes a provider's type, or the provider itself.

use serde::Serialize;

use crate::{
    drivers::tofu::{
        catalog::Catalog,
        schema::{Attribute, Block, Nesting},
        value::Type,
    },
    kinds::{Kinds, provider},
    manifest::Manifest,
    model::{Address, text},
    ops::{
        stack::error::{Error, Result},
        write::providers::Installer,
    },
    os::{self, Folder},
    render::Severity,
};

/// A few types nest their blocks so deeply that all levels would take millions of lines.
const MAX_DEPTH: usize = 5;

#[derive(Serialize)]
pub struct Explanation {
    provider: Address,
    /// `None` for the provider's own configuration.
    #[serde(rename = "type")]
    name: Option<String>,
    external: bool,
    description: String,
    attributes: Vec<Described>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    resource_types: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    data_sources: Vec<String>,
}

#[derive(Serialize)]
struct Described {
    name: String,
    #[serde(rename = "type")]
    of: String,
    /// `required`, `optional` or `output`, and then any other flags.
    flags: Vec<&'static str>,
    description: String,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    attributes: Vec<Described>,
}

/// Returns the attributes of the tables in a value, which have no flags or descriptions.
fn of_type(of: &Type) -> Vec<Described> {
    let described = |(name, of): (&String, &Type)| Described {
        name: name.clone(),
        of: of.name(),
        flags: Vec::new(),
        description: String::new(),
        attributes: of_type(of),
    };
    match of {
        Type::List(inner) | Type::Set(inner) | Type::Map(inner) => of_type(inner),
        Type::Object(all) => all.iter().map(described).collect(),
        _ => Vec::new(),
    }
}

fn of_block(block: &Block, depth: usize) -> Vec<Described> {
    let described = |(name, it): (&String, &Attribute)| {
        let flags = [
            (it.required, "required"),
            (it.optional, "optional"),
            (!it.is_settable(), "output"),
            (it.sensitive, "sensitive"),
            (it.write_only, "write-only"),
            (it.deprecated, "deprecated"),
        ];
        let is_one =
            it.nested.as_ref().is_some_and(|it| it.most == 1 && it.nesting != Nesting::Map);
        Described {
            name: name.clone(),
            of: if is_one { "table".to_owned() } else { it.of.name() },
            flags: flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag)).collect(),
            description: it.description.split_whitespace().collect::<Vec<_>>().join(" "),
            attributes: match &it.nested {
                Some(_) if depth == MAX_DEPTH => Vec::new(),
                Some(nested) => of_block(&nested.block, depth + 1),
                None => of_type(&it.of),
            },
        }
    };
    let mut all: Vec<_> = block.attributes.iter().map(described).collect();
    all.sort_by_key(|it| {
        ["required", "optional", "output"].iter().position(|flag| it.flags.contains(flag))
    });
    all
}

impl Explanation {
    fn new(provider: &Address, name: Option<&str>, external: bool, block: &Block) -> Self {
        Self {
            provider: provider.clone(),
            name: name.map(str::to_owned),
            external,
            description: block.description.split_whitespace().collect::<Vec<_>>().join(" "),
            attributes: of_block(block, 1),
            resource_types: Vec::new(),
            data_sources: Vec::new(),
        }
    }

    fn of_provider(address: &Address, catalog: &Catalog) -> Self {
        let [resource_types, data_sources] =
            [false, true].map(|it| catalog.names(it).map(str::to_owned).collect());
        Self {
            resource_types,
            data_sources,
            ..Self::new(address, None, false, &catalog.config.block)
        }
    }

    /// Formats it for `width` columns.
    pub fn lines(&self, width: usize) -> Vec<(Severity, String)> {
        let title = match (&self.name, self.external) {
            (None, _) => format!("{}: its config", self.provider),
            (Some(name), false) => format!("{name}: a resource type of {}", self.provider),
            (Some(name), true) => {
                format!("{name}: a data source of {}, for `external = true`", self.provider)
            }
        };
        let mut lines = vec![(Severity::Good, title)];
        lines.extend(wrapped(&self.description, 0, width));
        lines.push((Severity::Plain, String::new()));
        add_attributes(&mut lines, &self.attributes, 2, width);
        for (title, names) in
            [("Resource types", &self.resource_types), ("Data sources", &self.data_sources)]
        {
            if !names.is_empty() {
                lines
                    .extend([(Severity::Plain, String::new()), (Severity::Good, title.to_owned())]);
                lines.extend(names.iter().map(|name| (Severity::Plain, format!("  {name}"))));
            }
        }
        lines
    }
}

fn wrapped(text: &str, indent: usize, width: usize) -> Vec<(Severity, String)> {
    let lines = textwrap::wrap(text, width.saturating_sub(indent).max(30));
    lines
        .iter()
        .filter(|it| !it.is_empty())
        .map(|it| (Severity::Faint, format!("{:indent$}{it}", "")))
        .collect()
}

fn add_attributes(
    lines: &mut Vec<(Severity, String)>,
    all: &[Described],
    indent: usize,
    width: usize,
) {
    for Described { name, of, flags, description, attributes } in all {
        let facts: Vec<_> = [of.as_str()].into_iter().chain(flags.iter().copied()).collect();
        lines.push((Severity::Plain, format!("{:indent$}{name} ({})", "", facts.join(", "))));
        lines.extend(wrapped(description, indent + 4, width));
        add_attributes(lines, attributes, indent + 4, width);
    }
}

/// Describes the resource type and the data source called `name`, or the provider of that name.
pub async fn explain(folder: &Folder, name: &str) -> Result<Vec<Explanation>> {
    let (own, kinds) = (folder.clone(), Kinds::new(folder));
    let manifest = os::blocking(move || Manifest::load(&own, &Kinds::new(&own))).await?;
    let mut specs: Vec<_> =
        manifest.specs.into_iter().filter(|(at, _)| at.kind() == provider::KIND).collect();
    if specs.is_empty() {
        return Err(Error::Invalid(
            "the manifest has no provider; add a [provider.NAME] table with its `source`"
                .to_owned(),
        ));
    }
    let is_named = |address: &Address| [address.as_str(), address.name()].contains(&name);
    specs.sort_by_key(|(address, _)| !is_named(address));
    let mut names = Vec::new();
    for (address, mut checked) in specs {
        let Some(installed) =
            Installer::new(folder, &kinds).pin(&address, &mut checked.spec).await?
        else {
            continue;
        };
        let catalog = &installed.catalog;
        if is_named(&address) {
            return Ok(vec![Explanation::of_provider(&address, catalog)]);
        }
        let of = |external| {
            Some(Explanation::new(
                &address,
                Some(name),
                external,
                &catalog.schema(name, external).ok()?.block,
            ))
        };
        let found: Vec<_> = [false, true].into_iter().filter_map(of).collect();
        if !found.is_empty() {
            return Ok(found);
        }
        names.extend(
            catalog
                .names(false)
                .chain(catalog.names(true))
                .chain([address.name()])
                .map(str::to_owned),
        );
    }
    let hint = match text::nearest(name, names.iter().map(String::as_str)) {
        Some(near) => format!("did you mean `{near}`?"),
        None => "`trueup explain PROVIDER` lists the types of one".to_owned(),
    };
    Err(Error::Missing(format!("no provider of the manifest has a type `{name}`; {hint}")))
}
