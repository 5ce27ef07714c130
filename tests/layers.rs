//! Checks that imports point one way. Code under `#[cfg(test)]` may import anything.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

use petgraph::{Graph, algo::tarjan_scc};
use syn::{Item, Meta, UseTree, visit::Visit};

/// Each top-level module with what it may import, besides `model` and `os`. It may also import
/// whatever those may.
const LAYERS: &[(&str, &[&str])] = &[
    ("model", &[]),
    ("os", &[]),
    ("store", &[]),
    ("secrets", &[]),
    ("logs", &["secrets"]),
    ("rollout", &[]),
    ("schema", &[]),
    ("engine", &["store", "secrets"]),
    ("monitor", &["store"]),
    ("render", &["engine", "monitor"]),
    ("runtime", &["schema", "secrets", "logs"]),
    ("drivers", &["runtime"]),
    ("kinds", &["drivers", "render"]),
    ("autoscale", &["kinds"]),
    ("manifest", &["kinds"]),
    ("ops", &["manifest"]),
    ("agent", &["ops", "rollout", "autoscale"]),
    ("proxy", &["drivers"]),
    ("console", &["ops"]),
    ("demo", &["agent", "console", "proxy"]),
    ("cli", &["demo"]),
];

/// Modules whose parts each import only those earlier in the list.
const ORDERS: &[(&str, &[&str])] = &[
    ("ops", &["stack", "remote", "query", "write", "plan", "run", "commands"]),
    ("agent", &["monitor", "system", "supervisor", "controllers", "scheduler", "lifecycle"]),
    ("console", &["settings", "state", "panes", "actions", "commands", "view", "update"]),
];

type Name = Vec<String>;

/// The paths that one module mentions, as written.
#[derive(Default)]
struct Module {
    children: BTreeSet<String>,
    /// What each `use` brings into scope, by its name there.
    imports: BTreeMap<String, Name>,
    paths: Vec<Name>,
}

fn is_for_tests(attributes: &[syn::Attribute]) -> bool {
    attributes
        .iter()
        .any(|it| matches!(&it.meta, Meta::List(it) if it.tokens.to_string() == "test"))
}

impl Module {
    fn import(&mut self, tree: &UseTree, mut path: Name) {
        let (last, alias) = match tree {
            UseTree::Path(inner) => {
                path.push(inner.ident.to_string());
                return self.import(&inner.tree, path);
            }
            UseTree::Group(all) => {
                return all.items.iter().for_each(|it| self.import(it, path.clone()));
            }
            UseTree::Glob(_) => return self.paths.push(path),
            UseTree::Name(it) => (&it.ident, None),
            UseTree::Rename(it) => (&it.ident, Some(it.rename.to_string())),
        };
        path.extend((last != "self").then(|| last.to_string()));
        self.imports.insert(alias.unwrap_or(path.last().unwrap().clone()), path.clone());
        self.paths.push(path);
    }
}

impl Visit<'_> for Module {
    fn visit_item(&mut self, item: &Item) {
        match item {
            Item::Mod(it) if is_for_tests(&it.attrs) => {}
            Item::Use(it) if is_for_tests(&it.attrs) => {}
            Item::Mod(it) => _ = self.children.insert(it.ident.to_string()),
            Item::Use(it) => self.import(&it.tree, Name::new()),
            other => syn::visit::visit_item(self, other),
        }
    }

    fn visit_path(&mut self, path: &syn::Path) {
        let name: Name = path.segments.iter().map(|it| it.ident.to_string()).collect();
        self.paths.extend((name.len() > 1).then_some(name));
        syn::visit::visit_path(self, path);
    }
}

struct Crate(BTreeMap<Name, Module>);

impl Crate {
    fn read(mut source: impl FnMut(&Name) -> String) -> Self {
        let (mut modules, mut open) = (BTreeMap::new(), vec![Name::new()]);
        while let Some(name) = open.pop() {
            let mut module = Module::default();
            module.visit_file(&syn::parse_file(&source(&name)).unwrap());
            open.extend(
                module.children.iter().map(|it| [&name[..], std::slice::from_ref(it)].concat()),
            );
            modules.insert(name, module);
        }
        Self(modules)
    }

    /// Returns the module that defines what `path` means in `module`, following re-exports.
    fn resolve(&self, module: &Name, path: &[String]) -> Name {
        let Some((first, rest)) = path.split_first() else { return module.clone() };
        let own = &self.0[module];
        match first.as_str() {
            "crate" => self.resolve(&Name::new(), rest),
            "self" => self.resolve(module, rest),
            "super" => self.resolve(&module[..module.len() - 1].to_vec(), rest),
            _ if own.children.contains(first) => self.resolve(&[module, &path[..1]].concat(), rest),
            _ => match own.imports.get(first).filter(|target| target[0] != *first) {
                Some(target) => self.resolve(module, &[target, rest].concat()),
                None => module.clone(),
            },
        }
    }

    /// Returns each import between two children of one module: the parent, then from and to.
    fn imports(&self) -> BTreeSet<(Name, String, String)> {
        let between = |from: &Name, to: Name| {
            let depth = from.iter().zip(&to).position(|(a, b)| a != b)?;
            Some((from[..depth].to_vec(), from[depth].clone(), to[depth].clone()))
        };
        let of_module = |(name, module): (&Name, &Module)| -> Vec<_> {
            module.paths.iter().filter_map(|path| between(name, self.resolve(name, path))).collect()
        };
        self.0.iter().flat_map(of_module).collect()
    }

    fn cycles(&self) -> Vec<Vec<String>> {
        let (mut graph, mut nodes) = (Graph::<String, ()>::new(), BTreeMap::new());
        for (parent, from, to) in self.imports() {
            let [from, to] = [from, to].map(|child| {
                let name = [&parent[..], &[child]].concat().join("::");
                *nodes.entry(name.clone()).or_insert_with(|| graph.add_node(name))
            });
            graph.add_edge(from, to, ());
        }
        let cycles = tarjan_scc(&graph).into_iter().filter(|group| group.len() > 1);
        cycles.map(|group| group.iter().map(|&it| graph[it].clone()).collect()).collect()
    }
}

fn trueup() -> Crate {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    Crate::read(|name| {
        let stem = src.join(if name.is_empty() { "main".to_owned() } else { name.join("/") });
        let file = fs::read_to_string(stem.with_extension("rs"));
        file.or_else(|_| fs::read_to_string(stem.join("mod.rs"))).unwrap()
    })
}

fn may_import(from: &str, to: &str) -> bool {
    let (_, allowed) = LAYERS.iter().find(|(name, _)| *name == from).unwrap_or_else(|| {
        panic!("add `{from}` to LAYERS");
    });
    (from != "model" && ["model", "os"].contains(&to))
        || allowed.iter().any(|&it| it == to || may_import(it, to))
}

#[test]
fn each_module_imports_only_the_layers_below_it() {
    let is_upward = |(parent, from, to): &(Name, String, String)| {
        let order = ORDERS.iter().find(|(name, _)| parent[..] == [*name]).map(|(_, order)| order);
        let rank = |part: &str| order?.iter().position(|it| *it == part);
        match rank(from).zip(rank(to)) {
            Some((from, to)) => from < to,
            None => parent.is_empty() && !may_import(from, to),
        }
    };
    let imports = trueup().imports();
    assert!(imports.contains(&(vec!["ops".into()], "commands".into(), "run".into())));
    assert_eq!(imports.into_iter().filter(is_upward).collect::<Vec<_>>(), []);
}

#[test]
fn no_modules_import_each_other() {
    assert_eq!(trueup().cycles(), Vec::<Vec<String>>::new());
}

#[test]
fn a_cycle_through_a_re_export_is_found() {
    let found = Crate::read(|name| match name.join("::").as_str() {
        "" => "mod a; mod b; pub use b::B;".to_owned(),
        "a" => "use super::B; pub struct A;".to_owned(),
        _ => "pub struct B(crate::a::A);".to_owned(),
    });
    assert_eq!(found.cycles().concat().len(), 2);
}
