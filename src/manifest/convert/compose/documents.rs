//! Reads YAML as Compose does, keeping each value's line and the tags `!reset` and `!override`.

use std::{collections::BTreeMap, rc::Rc};

use serde_saphyr::granit_parser::{self as granit, Event, Parser, ScalarStyle, StrInput};

use super::node::{Budget, Content, Entries, File, Line, Node, Tag};
use crate::model::text::look_alike_in;

const MAX_DEPTH: usize = 64;

struct Reader<'a> {
    text: &'a str,
    events: Parser<'a, StrInput<'a>>,
    anchors: BTreeMap<usize, Node>,
    /// The line of the last event.
    at: Line,
    budget: &'a Budget,
}

/// Returns the file's documents, leaving out empty ones.
pub fn read(text: &str, file: File, budget: &Budget) -> Result<Vec<Node>, String> {
    let (events, at) = (Parser::new_from_str(text), Line { file: Rc::new(file), number: 1 });
    let mut reader = Reader { text, events, anchors: BTreeMap::new(), at, budget };
    let mut documents = Vec::new();
    loop {
        match reader.event()? {
            Event::StreamEnd => return Ok(documents),
            Event::DocumentStart(..) => {
                documents.extend(reader.node(0)?.filter(|it| !it.is_null()));
            }
            _ => {}
        }
    }
}

impl<'a> Reader<'a> {
    fn event(&mut self) -> Result<Event<'a>, String> {
        match self.events.next() {
            None => Ok(Event::StreamEnd),
            Some(Ok((event, span))) => {
                self.at.number = span.start.line();
                Ok(event)
            }
            Some(Err(error)) => {
                self.at.number = error.marker().line();
                let line = self.text.lines().nth(self.at.number.saturating_sub(1));
                Err(self.at.error(error.info() + &look_alike_in(line.unwrap_or_default())))
            }
        }
    }

    /// Reads the next value, or returns `None` at the end of a list or mapping.
    fn node(&mut self, depth: usize) -> Result<Option<Node>, String> {
        let event = loop {
            let event = self.event()?;
            if event.is_node() {
                break event;
            } else if matches!(event, Event::SequenceEnd | Event::MappingEnd | Event::StreamEnd) {
                return Ok(None);
            }
        };
        let at = self.at.clone();
        let too_deep = || at.error("values are nested more than 64 levels deep");
        if depth > MAX_DEPTH {
            return Err(too_deep());
        }
        let content = match &event {
            Event::Alias(id) => {
                let anchor = self.anchors.get(id);
                let node = anchor.ok_or_else(|| at.error("an alias is inside its own anchor"))?;
                let node = self.budget.copy(node, &at)?;
                return if depth + node.depth() > MAX_DEPTH {
                    Err(too_deep())
                } else {
                    Ok(Some(node))
                };
            }
            Event::Scalar(text, ..) if text.contains('\0') => {
                return Err(at.error("a value has a NUL byte"));
            }
            Event::Scalar(text, style, _, tag) => {
                let is_string = tag.as_ref().is_some_and(|tag| tag.is_yaml_core_schema_tag("str"));
                let is_typed = *style == ScalarStyle::Plain && !is_string;
                if is_typed { typed(text) } else { Content::Text((&**text).into()) }
            }
            Event::SequenceStart(..) => {
                let mut items = Vec::new();
                while let Some(item) = self.node(depth + 1)? {
                    items.push(item);
                }
                Content::List(items)
            }
            _ => Content::Map(self.entries(depth + 1)?),
        };
        self.budget.spend(event.scalar().map_or(0, |(text, _)| text.len()), &at)?;
        let mut node = Node::new(content, &at);
        match event.tag().map(granit::Tag::original).as_deref() {
            Some("!reset") => (node.content, node.tag) = (Content::Null, Tag::Reset),
            Some("!override") => node.tag = Tag::Override,
            _ => {}
        }
        if let Some(id) = event.anchor_id() {
            self.anchors.insert(id, self.budget.copy(&node, &at)?);
        }
        Ok(Some(node))
    }

    fn entries(&mut self, depth: usize) -> Result<Entries, String> {
        let (mut own, mut merged) = (Entries::new(), Vec::new());
        while let Some(key) = self.node(depth)? {
            let Some(mut value) = self.node(depth)? else { break };
            value.at = key.at.clone();
            match (key.str()?, value.content) {
                ("<<", Content::List(items)) => merged.extend(items),
                ("<<", content) => merged.push(Node::new(content, &key.at)),
                (name, content) => {
                    value.content = content;
                    if let Some(first) = own.insert(name.to_owned(), value) {
                        let first = first.at.number;
                        return Err(key
                            .at
                            .error(format!("`{name}` is already set on line {first}")));
                    }
                }
            }
        }
        for Node { content, at, .. } in merged {
            let Content::Map(entries) = content else {
                return Err(at.error("`<<` takes a mapping, or a list of mappings"));
            };
            for (key, value) in entries {
                own.entry(key).or_insert(value);
            }
        }
        Ok(own)
    }
}

/// Returns an unquoted value as a container gets it. Compose reads it by its type and prints it
/// again, so `3.10` becomes `3.1` and `0755` becomes `493`.
fn typed(text: &str) -> Content {
    let printed = match text {
        "" | "~" | "null" | "Null" | "NULL" => return Content::Null,
        "True" | "TRUE" | "False" | "FALSE" => Some(text.to_lowercase()),
        _ if text.len() == 10 && text.parse::<jiff::civil::Date>().is_ok() => {
            Some(format!("{text} 00:00:00 +0000 UTC"))
        }
        _ if text.len() == 20 && text.parse::<jiff::Timestamp>().is_ok() => {
            Some(text.replace('T', " ").replace('Z', " +0000 UTC"))
        }
        _ => number(text),
    };
    Content::Text(printed.as_deref().unwrap_or(text).into())
}

fn number(text: &str) -> Option<String> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    if !unsigned.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
        return None;
    }
    let digits = unsigned.replace('_', "").to_lowercase();
    let sign = if text.starts_with('-') { "-" } else { "" };
    let bases = [("0x", 16), ("0o", 8), ("0b", 2), ("0", 8), ("", 10)];
    let (rest, base) =
        bases.iter().find_map(|&(it, base)| Some((digits.strip_prefix(it)?, base)))?;
    if let Some(whole) = u64::from_str_radix(rest, base).ok().filter(|_| !rest.starts_with('+')) {
        return Some(format!("{}{whole}", if whole == 0 { "" } else { sign }));
    }
    let float = digits.parse::<f64>().ok().filter(|it| it.is_finite())?;
    let scientific = format!("{float:e}");
    let (mantissa, exponent) = scientific.split_once('e')?;
    Some(match exponent.parse::<i32>().ok()? {
        -4..6 => format!("{sign}{float}"),
        exponent => format!("{sign}{mantissa}e{exponent:+03}"),
    })
}
