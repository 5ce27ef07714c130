//! Reads a project's files and combines them: overrides, `include` and `extends`.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    path::{Path, PathBuf},
    rc::Rc,
};

use super::{
    documents, env_file, merge,
    node::{Content, Entries, File, Line, Node},
    paths,
    text::Text,
    variables::{Interpolator, Variables},
};
use crate::{
    manifest::convert::MAX_FILE_BYTES,
    model::{is_name_character, text::root_cause},
    os::{paths::tidy, text_file},
};

/// The names that Compose looks for, in its order.
pub const FILES: [&str; 4] =
    ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];
const OVERRIDES: [&str; 4] = [
    "compose.override.yml",
    "compose.override.yaml",
    "docker-compose.override.yml",
    "docker-compose.override.yaml",
];
const PROJECT_NAME: &str = "COMPOSE_PROJECT_NAME";
/// The limit on a chain of `extends`, or of `include`.
const MAX_CHAIN: usize = 32;

pub struct Loaded {
    pub name: String,
    pub files: Vec<PathBuf>,
    pub top: Node,
    pub variables: Variables,
}

pub struct Loader<'a> {
    /// The manifest's folder.
    pub root: &'a Path,
    pub interpolator: &'a Interpolator,
}

/// What the files of one project share. An included project has its own.
struct Scope<'a> {
    dir: &'a Path,
    variables: &'a Variables,
    /// The files that include this one.
    parents: &'a [PathBuf],
    /// The files that `extends` has named, so that each is read once.
    extended: RefCell<BTreeMap<PathBuf, Rc<Node>>>,
}

impl Loader<'_> {
    pub fn load(
        &self,
        first: &Path,
        more: &[PathBuf],
        shell: &Variables,
    ) -> Result<Loaded, String> {
        let dir = first.parent().unwrap_or(self.root);
        let mut variables = self.variables(shell, &dotenv_in(dir))?;
        let more = if more.is_empty() { companions(first, dir, &variables) } else { more.to_vec() };
        let files = [vec![first.to_owned()], more].concat();
        let documents = self.read_all(&files, dir, None)?;
        let name = self.project_name(&documents, dir, &variables)?;
        variables.insert(PROJECT_NAME.to_owned(), name.as_str().into());
        let parents = [first.to_owned()];
        let scope =
            Scope { dir, variables: &variables, parents: &parents, extended: RefCell::default() };
        let top = self.combine(documents, &scope)?;
        let top =
            top.ok_or_else(|| format!("{}: the file is empty", paths::shown(self.root, first)))?;
        Ok(Loaded { name, files, top, variables })
    }

    /// Returns the variables of `files`, with those of `outer` over them.
    fn variables(&self, outer: &Variables, files: &[PathBuf]) -> Result<Variables, String> {
        let lookup = |name: &str| outer.get(name).cloned();
        let reader =
            env_file::Reader { interpolator: self.interpolator, outer: &lookup, is_raw: false };
        let mut variables = Variables::new();
        for file in files {
            reader.read(file, paths::shown(self.root, file), &mut variables)?;
        }
        variables.extend(outer.clone());
        Ok(variables)
    }

    fn project_name(
        &self,
        documents: &[Node],
        dir: &Path,
        variables: &Variables,
    ) -> Result<String, String> {
        let lookup = |name: &str| variables.get(name).cloned();
        let stated = documents.iter().rev().find_map(|top| top.get("name"));
        let stated =
            stated.map(|it| self.interpolator.fill(it.str()?, &lookup, &it.at)).transpose()?;
        let folder = dir.file_name().map(|name| (&*name.to_string_lossy()).into());
        let names = [lookup(PROJECT_NAME), stated, folder].into_iter().flatten().map(|name| {
            let mut name = name.value.to_lowercase();
            name.retain(is_name_character);
            name.trim_start_matches(['_', '-']).to_owned()
        });
        let why = "the folder's name gives no project name; set `name` in the Compose file";
        names.into_iter().find(|name| !name.is_empty()).ok_or_else(|| why.to_owned())
    }

    /// Reads files whose paths start at `dir`. `from` is the line that names them.
    fn read_all(
        &self,
        files: &[PathBuf],
        dir: &Path,
        from: Option<&Line>,
    ) -> Result<Vec<Node>, String> {
        let mut all = Vec::new();
        for file in files {
            let name = paths::shown(self.root, file);
            let text = text_file::read(file, MAX_FILE_BYTES).map_err(|error| {
                let why = format!("cannot read {name}: {}", root_cause(&error));
                from.map(|at| at.error(&why)).unwrap_or(why)
            })?;
            // Reading counts too, or files that include each other twice over would never end.
            from.map(|at| self.interpolator.budget.spend(text.len().max(16 << 10), at))
                .transpose()?;
            let file = File { name, dir: dir.to_owned() };
            all.extend(documents::read(&text, file, &self.interpolator.budget)?);
        }
        Ok(all)
    }

    fn combine(&self, documents: Vec<Node>, scope: &Scope) -> Result<Option<Node>, String> {
        let mut whole = None;
        for mut top in documents {
            self.prepare(&mut top, scope.variables)?;
            if let Some(list) = top.remove("include") {
                for item in list.items()? {
                    lay(&mut whole, self.included(item, scope)?);
                }
            }
            let mut extended = Entries::new();
            for (name, service) in top.take_entries("services")? {
                if service.get("extends").is_some() {
                    let tops = [Some(&top), whole.as_ref()];
                    extended.insert(
                        name.to_owned(),
                        self.extend(service, tops, scope, &mut Vec::new())?,
                    );
                }
            }
            if let Some(services) = top.get_mut("services").and_then(Node::entries_mut) {
                services.extend(extended);
            }
            lay(&mut whole, Some(top));
        }
        whole.iter_mut().for_each(merge::finish);
        Ok(whole)
    }

    fn prepare(&self, top: &mut Node, variables: &Variables) -> Result<(), String> {
        top.entries()?;
        let lookup = |name: &str| variables.get(name).cloned();
        // These hold only anchors, which have been copied to where they are used.
        top.entries_mut().into_iter().for_each(|it| it.retain(|key, _| !key.starts_with("x-")));
        let mut open = vec![&mut *top];
        while let Some(node) = open.pop() {
            if let Content::Text(text) = &mut node.content {
                *text = self.interpolator.fill(&text.value, &lookup, &node.at)?;
            }
            let mut children = node.children_mut();
            children.sort_by(|a, b| b.at.cmp(&a.at));
            open.extend(children);
        }
        let services = top.get_mut("services").map(Node::children_mut).unwrap_or_default();
        services.into_iter().try_for_each(|it| merge::normalise(it, self.interpolator, &lookup))
    }

    fn included(&self, item: &Node, scope: &Scope) -> Result<Option<Node>, String> {
        let paths = |node: &Node| {
            let all = node.items()?.iter().map(|it| Ok(tidy(&scope.dir.join(it.str()?))));
            all.collect::<Result<Vec<_>, String>>()
        };
        let files = paths(item.get("path").unwrap_or(item))?;
        let first = files.first().ok_or_else(|| item.at.error("`include` needs a path"))?;
        if scope.parents.contains(first) || scope.parents.len() > MAX_CHAIN {
            let name = paths::shown(self.root, first);
            return Err(item.at.error(format!("{name} includes itself")));
        }
        let stated = item.get("project_directory").map(paths).transpose()?.unwrap_or_default();
        let dir = stated.first().map(PathBuf::as_path).or(first.parent()).unwrap_or(scope.dir);
        let env_files = item.get("env_file").map_or_else(|| Ok(dotenv_in(dir)), paths)?;
        let size = scope.variables.values().map(Text::size).sum();
        self.interpolator.budget.spend(size, &item.at)?;
        let variables = &self.variables(scope.variables, &env_files)?;
        let parents = &[scope.parents, &files[..1]].concat();
        let scope = Scope { dir, variables, parents, extended: RefCell::default() };
        let mut top = self.combine(self.read_all(&files, dir, Some(&item.at))?, &scope)?;
        top.as_mut().and_then(|top| top.remove("name"));
        Ok(top)
    }

    /// Returns `service` laid over the one that it extends, which is looked up in `tops` unless it
    /// names a file. `chain` has the services that led here.
    fn extend(
        &self,
        service: &Node,
        tops: [Option<&Node>; 2],
        scope: &Scope,
        chain: &mut Vec<Line>,
    ) -> Result<Node, String> {
        let mut own = self.interpolator.budget.copy(service, &service.at)?;
        let Some(extends) = own.remove("extends") else { return Ok(own) };
        let (at, name) = (&extends.at, extends.get("service").unwrap_or(&extends).str()?);
        if chain.len() > MAX_CHAIN {
            let is_cycle = chain.contains(at);
            let why =
                if is_cycle { "goes round in a cycle" } else { "is more than 32 levels deep" };
            return Err(at.error(format!("`extends` {why}")));
        }
        chain.push(at.clone());
        let other = extends.get("file").map(|file| self.extended_file(file, scope)).transpose()?;
        let tops = other.as_deref().map_or(tops, |top| [Some(top), None]);
        let base = tops.into_iter().find_map(|top| top?.get("services")?.get(name));
        let base =
            base.ok_or_else(|| at.error(format!("there is no service `{name}` to extend")))?;
        let mut whole = self.extend(base, tops, scope, chain)?;
        merge::finish(&mut whole);
        whole.at = own.at.clone();
        merge::merge("", &mut whole, own);
        Ok(whole)
    }

    fn extended_file(&self, file: &Node, scope: &Scope) -> Result<Rc<Node>, String> {
        let path = tidy(&file.at.file.dir.join(file.str()?));
        if let Some(top) = scope.extended.borrow().get(&path) {
            return Ok(Rc::clone(top));
        }
        let dir = path.parent().unwrap_or(scope.dir);
        let mut whole = None;
        for mut top in self.read_all(std::slice::from_ref(&path), dir, Some(&file.at))? {
            self.prepare(&mut top, scope.variables)?;
            lay(&mut whole, Some(top));
        }
        let top = Rc::new(whole.unwrap_or_else(|| Node::new(Content::Null, &file.at)));
        scope.extended.borrow_mut().insert(path, Rc::clone(&top));
        Ok(top)
    }
}

fn lay(whole: &mut Option<Node>, over: Option<Node>) {
    match (whole.as_mut(), over) {
        (Some(base), Some(over)) => merge::merge("", base, over),
        (None, over) => *whole = over,
        (Some(_), None) => {}
    }
}

fn dotenv_in(dir: &Path) -> Vec<PathBuf> {
    Vec::from_iter(Some(dir.join(".env")).filter(|it| it.is_file()))
}

/// Returns the files that a plain `docker compose up` would lay over `first`.
fn companions(first: &Path, dir: &Path, variables: &Variables) -> Vec<PathBuf> {
    if let Some(list) = variables.get("COMPOSE_FILE") {
        let mut files = list.value.split(':').map(|file| tidy(&dir.join(file)));
        if files.next().is_some_and(|file| file == first) {
            return files.collect();
        }
    }
    let is_usual = FILES.iter().any(|name| first.ends_with(name));
    let mut overrides = OVERRIDES.iter().map(|name| dir.join(name));
    Vec::from_iter(overrides.find(|file| is_usual && file.is_file()))
}
