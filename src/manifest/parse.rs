//! Turns a manifest's files into validated specs.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::{
    MAX_RECORDS, Manifest, ManifestError, ManifestErrors,
    declarations::{DEFAULTS, Declarations, VARS},
    files::{File, Layer},
    reader::{Part, Position, Reader, locate},
    relations::{self, MAX_HINTS},
    secrets, values,
};
use crate::{
    kinds::{Checked, Kind, Kinds, metrics, substitution, var},
    model::{
        Address, Fields, fields,
        limits::{MAX_RECORD_BYTES, MAX_STACK_BYTES, stack_too_large},
        place::{HOST, ON},
        text::{nearest, root_cause, suggestion},
    },
    os::{Folder, text_file},
    schema::{Checker, Problem},
};

pub const SOURCE: &str = "source";
/// The field that lists fields to drop from the defaults, or from the layer below.
pub const UNSET: &str = "unset";

/// Parses `text`, which must contain only the table for `address`. Relations to other records are
/// not checked.
pub fn record(
    text: &str,
    folder: &Folder,
    kind: &dyn Kind,
    address: &Address,
) -> Result<Fields, ManifestErrors> {
    let files = [File::alone(text)];
    let (documents, reader) = Reader::parse(&files);
    let mut builder = Builder::new(folder, reader);
    let tables: Vec<_> = (Part::all_in(0, &documents[0]))
        .flat_map(|(key, part)| match part.children().filter(|_| key == kind.name()) {
            Some(named) => named.collect(),
            None => vec![(key, part)],
        })
        .collect();
    let mut spec = Fields::new();
    match tables[..] {
        _ if !builder.reader.mistakes.is_empty() => {}
        [(name, part)] if name == address.name() && part.children().is_some() => {
            if let Some(mut given) = builder.fields(kind, part, address.as_str()) {
                let unread = builder.inline_source(kind, &mut given);
                let checked = kind.check(&given);
                for problem in checked.problems.iter().chain(&unread) {
                    let (at, _) = locate([part], &problem.path);
                    builder.reader.note(at, &problem.subject(address), &problem.message);
                }
                spec = kind.completed(checked.spec);
            }
        }
        _ => {
            let message = format!("the text must contain the table [{address}] and no other");
            builder.reader.mistakes.push(ManifestError::whole_file(message));
        }
    }
    builder.reader.finish(spec)
}

/// Parses a manifest that is a single text.
pub fn manifest(text: &str, folder: &Folder, kinds: &Kinds) -> Result<Manifest, ManifestErrors> {
    layered(&[File::alone(text)], folder, kinds, Vec::new())
}

/// `found` has problems that only showed after an earlier parse, to be reported with their lines.
pub fn layered(
    files: &[File],
    folder: &Folder,
    kinds: &Kinds,
    found: Vec<(Address, Problem)>,
) -> Result<Manifest, ManifestErrors> {
    let (documents, mut reader) = Reader::parse(files);
    let unreadable: Vec<_> = reader.mistakes.iter().map(|it| (it.file.clone(), it.line)).collect();
    let sections =
        documents.iter().flat_map(|it| it.values()).filter_map(|it| it.get_ref().as_table());
    let count: usize = sections.map(toml::de::DeTable::len).sum();
    if count > MAX_RECORDS {
        let message = format!("declares {count} records, and the limit is {MAX_RECORDS}");
        return Err(ManifestErrors(vec![ManifestError::whole_file(message)]));
    }
    let mut declared = Declarations::of(&documents, kinds, &mut reader);
    let secret_settings = secrets::settings(folder, &declared.secrets, &mut reader);
    let mut builder = Builder::new(folder, reader);
    let specs = builder.all(kinds, &mut declared);
    let mut reader = builder.reader;
    let parts = |address: &Address| {
        let defaults = declared.defaults.get(address.kind()).into_iter().flatten();
        defaults.chain(&declared.records[address]).copied()
    };

    let own = specs.iter().flat_map(|(at, it)| it.problems.iter().map(|p| (at.clone(), p.clone())));
    let found = found.into_iter().filter(|(address, _)| specs.contains_key(address));
    for (address, mut problem) in own.chain(relations::check(kinds, &specs)).chain(found) {
        // A mistake in the defaults is reported once, not for each record that inherits it.
        if builder.in_defaults.get(address.kind()).is_some_and(|all| all.contains(&problem)) {
            continue;
        }
        if problem.path == ["content"] && locate(parts(&address), &[SOURCE.to_owned()]).1 {
            problem = Problem::at(SOURCE, format!("in that file, {}", problem.message));
        }
        let vars =
            substitution::mentions(&specs[&address].templates).filter(|it| it.path == problem.path);
        for &Part { at, .. } in vars.filter_map(|it| declared.records.get(&it.address)?.last()) {
            problem.message =
                format!("{}; see {}:{}", problem.message, reader.path(at), reader.line(at));
        }
        // After a syntax error, something that seems missing may just have failed to parse.
        let (at, present) = locate(parts(&address), &problem.path);
        if unreadable.is_empty()
            || (present
                && !problem.message.starts_with("there is no")
                && !unreadable.contains(&(reader.path(at).to_owned(), Some(reader.line(at)))))
        {
            reader.note(at, &problem.subject(&address), &problem.message);
        }
    }
    note_misspelt_vars(&declared, &specs, &mut reader);
    if reader.mistakes.is_empty() && specs.keys().all(|it| it.kind() == var::KIND) {
        let message = "declares nothing; to remove everything, use `trueup destroy`".to_owned();
        reader.mistakes.push(ManifestError::whole_file(message));
    }
    let mut lines = BTreeMap::new();
    for (address, checked) in &specs {
        let of_templates = substitution::mentions(&checked.templates).map(|it| it.path);
        for path in checked.secrets.values().cloned().chain(of_templates).chain([Vec::new()]) {
            let (at, _) = locate(parts(address), &path);
            lines.insert((address.clone(), path), (at.file, reader.line(at)));
        }
    }
    let files = files.iter().map(|file| file.name.path.clone()).collect();
    let name = declared.name.clone();
    reader.finish(Manifest { name, specs, secret_settings, files, lines })
}

struct Builder<'a> {
    folder: &'a Folder,
    reader: Reader<'a>,
    values: var::Values,
    /// The problems that each kind's defaults have by themselves.
    in_defaults: BTreeMap<String, Vec<Problem>>,
    /// The total size of the files inlined through `source` so far, in bytes.
    inlined: u64,
}

impl<'a> Builder<'a> {
    fn new(folder: &'a Folder, reader: Reader<'a>) -> Self {
        Self {
            folder,
            reader,
            values: var::Values::new(),
            in_defaults: BTreeMap::new(),
            inlined: 0,
        }
    }

    fn all(&mut self, kinds: &Kinds, declared: &mut Declarations) -> BTreeMap<Address, Checked> {
        let (vars, records): (Vec<_>, Vec<_>) =
            declared.records.iter().partition(|(address, _)| address.kind() == var::KIND);
        let mut specs: BTreeMap<_, _> = (vars.into_iter())
            .filter_map(|(address, parts)| {
                Some((address.clone(), self.var(address, *parts.last()?)?))
            })
            .collect();
        self.values = var::values(specs.iter().map(|(address, it)| (address, &it.spec)));
        let defaults: BTreeMap<_, _> = (declared.defaults.iter())
            .filter_map(|(&kind, parts)| Some((kind, self.defaults(kinds.get(kind)?, parts))))
            .collect();
        for (address, parts) in records {
            let inherited = defaults.get(address.kind()).cloned().unwrap_or_default();
            if let Some(kind) = kinds.get(address.kind())
                && let Some(mut given) = self.lay(kind, inherited, parts, address.as_str())
            {
                let unread = self.inline_source(kind, &mut given);
                let mut checked = kind.check_with(&given, &self.values);
                checked.problems.extend(unread);
                specs.insert(address.clone(), checked);
            }
        }
        if let Some((part, kind)) = declared.metrics.zip(kinds.get(metrics::KIND))
            && let Some((address, checked)) = self.metrics(kind, part, &specs)
        {
            declared.records.insert(address.clone(), vec![part]);
            specs.insert(address, checked);
        }
        specs
    }

    fn fields(&mut self, kind: &dyn Kind, part: Part, subject: &str) -> Option<Fields> {
        let converted = values::fields(kind, part.value.get_ref().as_table()?);
        converted
            .map_err(|(offset, why)| self.reader.note(Position { offset, ..part.at }, subject, why))
            .ok()
    }

    /// Lays the parts over `given`, in order.
    fn lay(
        &mut self,
        kind: &dyn Kind,
        mut given: Fields,
        parts: &[Part],
        subject: &str,
    ) -> Option<Fields> {
        for &part in parts {
            let mut own = self.fields(kind, part, subject)?;
            if let Err(why) = own.remove(UNSET).map_or(Ok(()), |names| unset(&mut given, &names)) {
                let (at, _) = locate([part], &[UNSET.to_owned()]);
                self.reader.note(at, &format!("{subject}.{UNSET}"), &why);
            }
            if given.is_empty() {
                given = own;
            } else {
                fields::lay_over(&mut given, own);
            }
        }
        Some(given)
    }

    /// Merges a kind's defaults, and reports the fields that are wrong whichever record gets them.
    fn defaults(&mut self, kind: &dyn Kind, parts: &[Part]) -> Fields {
        let subject = format!("{DEFAULTS}.{}", kind.name());
        let given = self.lay(kind, Fields::new(), parts, &subject).unwrap_or_default();
        let (mut checker, mut plain) = (Checker::default(), given.clone());
        for field in kind.check_with(&given, &self.values).templates.keys() {
            fields::set(&mut plain, &field.split('.').collect::<Vec<_>>(), None);
        }
        checker.table(kind.schema(), &plain);
        for problem in checker.problems {
            if let (at, true) = locate(parts.iter().copied(), &problem.path) {
                self.reader.note(
                    at,
                    &format!("{subject}.{}", problem.path.join(".")),
                    &problem.message,
                );
                self.in_defaults.entry(kind.name().to_owned()).or_default().push(problem);
            }
        }
        given
    }

    fn var(&mut self, address: &Address, part: Part) -> Option<Checked> {
        let value = values::spelled(part.value).map_err(|(_, why)| why.to_owned());
        let subject = format!("{VARS}.{}", address.name());
        value.and_then(var::checked).map_err(|why| self.reader.note(part.at, &subject, &why)).ok()
    }

    /// Turns the `metrics` line into a record that is on all of the manifest's hosts.
    fn metrics(
        &mut self,
        kind: &dyn Kind,
        part: Part,
        specs: &BTreeMap<Address, Checked>,
    ) -> Option<(Address, Checked)> {
        let hosts: Vec<_> = specs.keys().filter(|it| it.kind() == HOST).collect();
        let mut given = fields::of(
            &json!({ metrics::LISTEN: part.value.get_ref().as_str().unwrap_or_default() }),
        );
        given.extend((!hosts.is_empty()).then(|| (ON.to_owned(), json!(hosts))));
        let checked = kind.check_with(&given, &self.values);
        if !checked.problems.is_empty() {
            let why = "must be an IP address and a port, such as metrics = \"127.0.0.1:9464\"";
            self.reader.note(part.at, metrics::KIND, why);
            return None;
        }
        Some((Address::new(metrics::KIND, metrics::NAME).ok()?, checked))
    }

    /// Replaces `source` with a `content` field holding that file's text, so that the record is
    /// self-contained.
    fn inline_source(&mut self, kind: &dyn Kind, given: &mut Fields) -> Option<Problem> {
        kind.schema().field("content")?;
        let is_meant =
            |key: &&String| kind.schema().field(key).is_none() && nearest(key, [SOURCE]).is_some();
        let key = given.keys().find(is_meant);
        let key = key?.clone();
        let source = given.remove(&key)?;
        let read = match substitution::filled(&source, &self.values) {
            _ if key != SOURCE => Err(format!("unknown field{}", suggestion(&key, &[SOURCE]))),
            _ if given.contains_key("content") => {
                Err("cannot be given together with `content`".to_owned())
            }
            Ok(_) if self.inlined > MAX_STACK_BYTES => Err(stack_too_large()),
            Ok(Some(Value::String(path))) => {
                text_file::read_exactly(&self.folder.root().join(&path), MAX_RECORD_BYTES)
                    .map_err(|error| format!("cannot read {path}: {}", root_cause(&error)))
            }
            Ok(Some(_)) => Err("must be the path of a file".to_owned()),
            Ok(None) => Err("uses a variable that [vars] does not have".to_owned()),
            Err(why) => Err(why),
        };
        self.inlined += read.as_ref().map_or(0, |text| text.len() as u64);
        given.or_insert("content", read.clone().unwrap_or_default().into());
        read.err().map(|message| Problem::at(&key, message))
    }
}

/// Reports a variable that only the environment has and nothing uses, if its name is close to that
/// of another. The other one would silently keep the manifest's value.
fn note_misspelt_vars(
    declared: &Declarations,
    specs: &BTreeMap<Address, Checked>,
    reader: &mut Reader,
) {
    let vars = declared.records.iter().filter(|(address, _)| address.kind() == var::KIND);
    let (own, inherited): (Vec<_>, Vec<_>) =
        vars.partition(|(_, parts)| reader.layer(parts[0].at) == Layer::Environment);
    if own.is_empty() {
        return;
    }
    let used: BTreeSet<_> =
        specs.values().flat_map(|it| &it.mentions).map(|it| &it.address).collect();
    for (address, parts) in
        own.into_iter().filter(|(address, _)| !used.contains(address)).take(MAX_HINTS)
    {
        if let Some(meant) = nearest(address.name(), inherited.iter().map(|(it, _)| it.name())) {
            let subject = format!("{VARS}.{}", address.name());
            reader.note(parts[0].at, &subject, &format!("is not used; did you mean `{meant}`?"));
        }
    }
}

fn unset(given: &mut Fields, names: &Value) -> Result<(), String> {
    let wrong = "must be a list of field names, such as [\"health.http\"]";
    for name in names.as_array().ok_or(wrong)? {
        let path: Vec<_> = name.as_str().ok_or(wrong)?.split('.').collect();
        fields::get(given, &path)
            .ok_or_else(|| format!("{name} is not inherited from anywhere"))?;
        fields::set(given, &path, None);
    }
    Ok(())
}
