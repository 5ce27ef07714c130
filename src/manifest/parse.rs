//! Parses the TOML and collects every error with its line.

use std::collections::BTreeMap;

use serde_json::json;
use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::{
    MAX_RECORDS, Manifest, ManifestError, ManifestErrors, head::STORE, relations, syntax, values,
};
use crate::{
    kinds::{Checked, Kind, Kinds, metrics, var},
    model::{
        Address, Fields, fields,
        limits::{MAX_RECORD_BYTES, MAX_STACK_BYTES, stack_too_large},
        place::{HOST, ON},
        text::{nearest, root_cause, shorten, suggestion},
    },
    os::{Folder, text_file},
    schema::Problem,
};

pub const SOURCE: &str = "source";
pub const VARS: &str = "vars";
/// A file with more syntax errors is not a manifest, and listing them would not help.
const MAX_SYNTAX_ERRORS: usize = 50;
/// Subjects and messages are truncated because both may quote the file.
const MAX_SUBJECT_CHARS: usize = 300;
const MAX_MESSAGE_CHARS: usize = 2000;

/// Parses `text`, which must contain only the table for `address`. Relations to other records are
/// not checked.
pub fn record(
    text: &str,
    folder: &Folder,
    kind: &dyn Kind,
    address: &Address,
) -> Result<Fields, ManifestErrors> {
    let (document, mut reader) = Reader::parse(text, folder);
    let tables: Vec<_> = (document.get_ref().iter())
        .flat_map(|(key, section)| match section.get_ref().as_table() {
            Some(named) if key.get_ref() == kind.name() => named.iter().collect(),
            _ => vec![(key, section)],
        })
        .collect();
    match tables[..] {
        _ if !reader.mistakes.is_empty() => {}
        [(name, table)] if name.get_ref() == address.name() => {
            if let Some((_, checked)) = reader.record(kind, name, table) {
                if checked.problems.is_empty() {
                    return Ok(kind.completed(checked.spec));
                }
                for problem in &checked.problems {
                    let (at, _) = locate(table, &problem.path, name.span().start);
                    reader.note(at, &problem.subject(address), &problem.message);
                }
            }
        }
        _ => {
            let message = format!("the text must contain the table [{address}] and no other");
            reader.mistakes.push(ManifestError::whole_file(message));
        }
    }
    reader.mistakes.sort();
    Err(ManifestErrors(reader.mistakes))
}

pub fn manifest(text: &str, folder: &Folder, kinds: &Kinds) -> Result<Manifest, ManifestErrors> {
    let (document, mut reader) = Reader::parse(text, folder);
    let unreadable: Vec<_> = reader.mistakes.iter().map(|mistake| mistake.line).collect();
    let sections = document.get_ref().values().filter_map(|section| section.get_ref().as_table());
    let count: usize = sections.map(DeTable::len).sum();
    if count > MAX_RECORDS {
        let message = format!("declares {count} records, and the limit is {MAX_RECORDS}");
        return Err(ManifestErrors(vec![ManifestError::whole_file(message)]));
    }

    let mut manifest =
        Manifest { name: None, specs: BTreeMap::new(), secret_lines: BTreeMap::new() };
    let (mut tables, mut metrics_line) = (BTreeMap::new(), None);
    for (key, section) in document.get_ref() {
        let (at, key) = (key.span().start, key.get_ref().as_ref());
        match (key, kinds.get(key).filter(|_| key != var::KIND), section.get_ref()) {
            ("name", _, DeValue::String(name)) if !name.trim().is_empty() => {
                manifest.name = Some(name.to_string());
            }
            ("name", ..) => reader.note(at, key, "must be text, and not empty"),
            (STORE, _, DeValue::String(_)) => {}
            (STORE, ..) => reader.note(at, key, "must be text, such as \"etcd://127.0.0.1:2379\""),
            (metrics::KIND, Some(kind), _) => metrics_line = Some((at, kind, section)),
            (VARS, _, DeValue::Table(section)) => {
                manifest.specs.extend(section.iter().filter_map(|(name, it)| reader.var(name, it)));
            }
            (VARS, ..) => {
                reader.note(at, key, "must be a table, such as [vars] with release = \"v1\"");
            }
            (_, Some(kind), DeValue::Table(section)) => {
                for (name, table) in section {
                    if let Some((address, checked)) = reader.record(kind, name, table) {
                        tables.insert(address.clone(), (name.span().start, table));
                        for (secret, path) in &checked.secrets {
                            let line = reader.line(locate(table, path, name.span().start).0);
                            manifest.secret_lines.insert((address.clone(), secret.clone()), line);
                        }
                        manifest.specs.insert(address, checked);
                    }
                }
            }
            (_, Some(_), _) => {
                reader.note(at, key, &format!("must contain named tables, such as [{key}.NAME]"));
            }
            (_, None, _) => {
                let mut valid = [&kinds.names()[..], &["name", STORE, VARS]].concat();
                valid.retain(|&name| name != var::KIND);
                reader.note(at, key, &format!("unknown kind{}", suggestion(key, &valid)));
            }
        }
    }

    if let Some((at, kind, line)) = metrics_line
        && let Some((address, checked)) = reader.metrics(kind, (at, line), &manifest)
    {
        tables.insert(address.clone(), (at, line));
        manifest.specs.insert(address, checked);
    }
    let own = manifest.specs.iter().flat_map(|(address, checked)| {
        checked.problems.iter().map(|p| (address.clone(), p.clone()))
    });
    for (address, mut problem) in own.chain(relations::check(kinds, &manifest.specs)) {
        let (start, table) = tables[&address];
        if problem.path == ["content"] && table.get_ref().get(SOURCE).is_some() {
            problem = Problem::at(SOURCE, format!("in that file, {}", problem.message));
        }
        // After a syntax error, something that seems missing may just have failed to parse.
        let (at, present) = locate(table, &problem.path, start);
        if unreadable.is_empty()
            || (present
                && !problem.message.starts_with("there is no")
                && !unreadable.contains(&Some(reader.line(at))))
        {
            reader.note(at, &problem.subject(&address), &problem.message);
        }
    }
    if reader.mistakes.is_empty() && manifest.specs.keys().all(|it| it.kind() == var::KIND) {
        let message = "declares nothing; to remove everything, use `trueup destroy`".to_owned();
        reader.mistakes.push(ManifestError::whole_file(message));
    }
    reader.mistakes.sort();
    if reader.mistakes.is_empty() { Ok(manifest) } else { Err(ManifestErrors(reader.mistakes)) }
}

/// Returns the offset of the field at `path` and `true`, or the offset of the nearest enclosing
/// table and `false`.
fn locate(mut value: &Spanned<DeValue>, path: &[String], mut at: usize) -> (usize, bool) {
    for key in path {
        let inner = match value.get_ref() {
            DeValue::Table(table) => {
                table.get_key_value(key.as_str()).map(|(key, inner)| (key.span().start, inner))
            }
            DeValue::Array(items) => key
                .parse()
                .ok()
                .and_then(|at: usize| items.get(at))
                .map(|item| (item.span().start, item)),
            _ => None,
        };
        let Some(inner) = inner else { return (at, false) };
        (at, value) = inner;
    }
    (at, true)
}

struct Reader<'a> {
    folder: &'a Folder,
    newlines: Vec<usize>,
    /// The total size of the files inlined through `source` so far, in bytes.
    inlined: u64,
    mistakes: Vec<ManifestError>,
}

impl<'a> Reader<'a> {
    /// Returns as much of the document as parses, and a reader that holds the syntax errors.
    fn parse<'t>(text: &'t str, folder: &'a Folder) -> (Spanned<DeTable<'t>>, Self) {
        let (document, errors) = syntax::read(text);
        let newlines = text.match_indices('\n').map(|(at, _)| at).collect();
        let mut reader = Self { folder, newlines, inlined: 0, mistakes: Vec::new() };
        for error in errors {
            if reader.mistakes.len() == MAX_SYNTAX_ERRORS {
                break;
            }
            let line = error.offset.map(|offset| reader.line(offset));
            // One typo can cause several parser errors, so report one per line.
            if reader.mistakes.iter().all(|earlier| earlier.line != line) {
                reader.mistakes.push(ManifestError { line, subject: None, message: error.message });
            }
        }
        (document, reader)
    }

    fn line(&self, offset: usize) -> usize {
        self.newlines.partition_point(|&newline| newline < offset) + 1
    }

    fn note(&mut self, offset: usize, subject: &str, message: &str) {
        self.mistakes.push(ManifestError {
            line: Some(self.line(offset)),
            subject: Some(shorten(subject, MAX_SUBJECT_CHARS)),
            message: shorten(message, MAX_MESSAGE_CHARS),
        });
    }

    fn record(
        &mut self,
        kind: &dyn Kind,
        name: &Spanned<std::borrow::Cow<str>>,
        table: &Spanned<DeValue>,
    ) -> Option<(Address, Checked)> {
        let label = format!("{}.{}", kind.name(), name.get_ref());
        let at = name.span().start;
        let address = Address::new(kind.name(), name.get_ref())
            .map_err(|error| self.note(at, &label, &error.to_string()))
            .ok()?;
        let Some(table) = table.get_ref().as_table() else {
            let why =
                format!("is a field outside any record; start one with [{}.NAME]", kind.name());
            self.note(at, &label, &why);
            return None;
        };
        let mut given =
            values::fields(kind, table).map_err(|(at, why)| self.note(at, &label, why)).ok()?;
        let unread = self.inline_source(kind, &mut given);
        let mut checked = kind.check(&given);
        checked.problems.extend(unread);
        Some((address, checked))
    }

    fn var(
        &mut self,
        name: &Spanned<std::borrow::Cow<str>>,
        value: &Spanned<DeValue>,
    ) -> Option<(Address, Checked)> {
        let read = || {
            let address = Address::new(var::KIND, name.get_ref()).map_err(|it| it.to_string())?;
            let value = values::spelled(value).map_err(|(_, why)| why)?;
            Ok((address, var::checked(value)?))
        };
        let label = format!("{VARS}.{}", name.get_ref());
        read().map_err(|why: String| self.note(name.span().start, &label, &why)).ok()
    }

    /// Turns the `metrics` line into a record that is on all of the manifest's hosts.
    fn metrics(
        &mut self,
        kind: &dyn Kind,
        (at, line): (usize, &Spanned<DeValue>),
        manifest: &Manifest,
    ) -> Option<(Address, Checked)> {
        let hosts: Vec<_> = manifest.specs.keys().filter(|it| it.kind() == HOST).collect();
        let mut given =
            fields::of(&json!({ metrics::LISTEN: line.get_ref().as_str().unwrap_or_default() }));
        given.extend((!hosts.is_empty()).then(|| (ON.to_owned(), json!(hosts))));
        let checked = kind.check(&given);
        if !checked.problems.is_empty() {
            let why = "must be an IP address and a port, such as metrics = \"127.0.0.1:9464\"";
            self.note(at, metrics::KIND, why);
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
        let read = match source.as_str() {
            _ if key != SOURCE => Err(format!("unknown field{}", suggestion(&key, &[SOURCE]))),
            _ if given.contains_key("content") => {
                Err("cannot be given together with `content`".to_owned())
            }
            Some(_) if self.inlined > MAX_STACK_BYTES => Err(stack_too_large()),
            Some(path) => text_file::read_exactly(&self.folder.root().join(path), MAX_RECORD_BYTES)
                .map_err(|error| format!("cannot read {path}: {}", root_cause(&error))),
            None => Err("must be the path of a file".to_owned()),
        };
        self.inlined += read.as_ref().map_or(0, |text| text.len() as u64);
        given.or_insert("content", read.clone().unwrap_or_default().into());
        read.err().map(|message| Problem::at(&key, message))
    }
}
