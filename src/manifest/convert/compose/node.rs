//! A value of a Compose file, with the line on which it was written.

use std::{cell::Cell, collections::BTreeMap, fmt, path::PathBuf, rc::Rc};

use super::{passwords, text::Text};

/// The limit on all values together, after aliases, `extends` and variables have been expanded.
const MAX_BYTES: usize = 32 << 20;
/// What a key or value counts for, besides its text.
const NODE_BYTES: usize = 96;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct File {
    /// The path from the manifest's folder.
    pub name: String,
    /// The folder at which the file's relative paths start.
    pub dir: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line {
    pub file: Rc<File>,
    pub number: usize,
}

impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.file.name, self.number)
    }
}

impl Line {
    pub fn error(&self, why: impl fmt::Display) -> String {
        format!("{self}: {why}")
    }
}

/// Counts what has been built, so that a small file cannot expand to fill the memory.
#[derive(Default)]
pub struct Budget(Cell<usize>);

impl Budget {
    pub fn spend(&self, bytes: usize, at: &Line) -> Result<(), String> {
        self.0.set(self.0.get() + bytes + NODE_BYTES);
        if self.0.get() > MAX_BYTES {
            return Err(at.error(
                "too large to convert: the limit is 32 MiB after expanding aliases, `extends` and variables",
            ));
        }
        Ok(())
    }

    pub fn copy(&self, node: &Node, at: &Line) -> Result<Node, String> {
        self.spend(node.size(), at).map(|()| node.clone())
    }
}

pub type Entries = BTreeMap<String, Node>;

#[derive(Clone, Debug)]
pub enum Content {
    Null,
    Text(Text),
    List(Vec<Node>),
    Map(Entries),
}

/// How a value combines with the one that an earlier file has.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tag {
    Merge,
    Override,
    Reset,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub content: Content,
    /// In a mapping, this is the line of the key.
    pub at: Line,
    pub tag: Tag,
    is_taken: Cell<bool>,
}

impl Node {
    pub fn new(content: Content, at: &Line) -> Self {
        Self { content, at: at.clone(), tag: Tag::Merge, is_taken: Cell::new(false) }
    }

    fn size(&self) -> usize {
        NODE_BYTES
            + match &self.content {
                Content::Null => 0,
                Content::Text(text) => text.size(),
                Content::List(items) => items.iter().map(Self::size).sum(),
                Content::Map(entries) => entries.iter().map(|(k, it)| k.len() + it.size()).sum(),
            }
    }

    pub fn depth(&self) -> usize {
        let deepest = match &self.content {
            Content::List(items) => items.iter().map(Self::depth).max(),
            Content::Map(entries) => entries.values().map(Self::depth).max(),
            _ => None,
        };
        1 + deepest.unwrap_or(0)
    }

    pub fn is_null(&self) -> bool {
        matches!(self.content, Content::Null)
    }

    pub fn is_map(&self) -> bool {
        matches!(self.content, Content::Map(_))
    }

    /// Returns the value of a key, unless it is null.
    pub fn get(&self, key: &str) -> Option<&Self> {
        let Content::Map(entries) = &self.content else { return None };
        entries.get(key).filter(|node| !node.is_null())
    }

    /// Returns the text of a key, unless it is empty or not a single value.
    pub fn get_str(&self, key: &str) -> Option<&str> {
        self.get(key)?.str().ok().filter(|text| !text.is_empty())
    }

    /// Like [`Self::get`], and counts the key as converted. An empty value means that the key is
    /// not set, because that is what a variable with no value leaves.
    pub fn take(&self, key: &str) -> Option<&Self> {
        self.take_even_empty(key).filter(|node| node.str() != Ok(""))
    }

    pub fn take_even_empty(&self, key: &str) -> Option<&Self> {
        self.get(key).inspect(|node| node.is_taken.set(true))
    }

    pub fn take_str(&self, key: &str) -> Result<Option<&str>, String> {
        self.take(key).map(Self::str).transpose()
    }

    pub fn take_flag(&self, key: &str) -> Result<Option<bool>, String> {
        self.take(key).map(Self::flag).transpose()
    }

    pub fn take_items(&self, key: &str) -> Result<&[Self], String> {
        self.take(key).map_or(Ok(&[]), Self::items)
    }

    pub fn take_entries(&self, key: &str) -> Result<Vec<(&str, &Self)>, String> {
        self.take(key).map_or(Ok(Vec::new()), Self::entries)
    }

    /// Returns the keys that nothing has taken, without those that ask for nothing.
    pub fn untaken(&self) -> Vec<(&str, &Self)> {
        let mut entries = self.entries().unwrap_or_default();
        entries.retain(|(key, node)| {
            let is_empty = match &node.content {
                Content::Null => true,
                Content::Text(text) => text.value.is_empty(),
                Content::List(items) => items.is_empty(),
                Content::Map(entries) => entries.is_empty(),
            };
            !node.is_taken.get() && !key.starts_with("x-") && !is_empty
        });
        entries
    }

    pub fn text(&self) -> Result<&Text, String> {
        match &self.content {
            Content::Text(text) => Ok(text),
            _ => Err(self.at.error("expected a single value")),
        }
    }

    /// Returns text that may be copied to the manifest or a note as it is.
    pub fn str(&self) -> Result<&str, String> {
        self.refuse_passwords(usize::MAX)?;
        self.text().map(|text| &*text.value)
    }

    /// Fails if a password was filled into the first `length` bytes.
    pub fn refuse_passwords(&self, length: usize) -> Result<(), String> {
        let text = self.text()?;
        let mut spans = text.spans.iter().filter(|span| span.range.start < length);
        match spans
            .find(|it| passwords::is_surely_password(&it.variable, &text.value[it.range.clone()]))
        {
            Some(span) => Err(self.at.error(format!(
                "{} is a password, which can go only into a variable's value or a command",
                span.variable
            ))),
            None => Ok(()),
        }
    }

    pub fn flag(&self) -> Result<bool, String> {
        match &*self.str()?.to_lowercase() {
            "true" | "yes" | "on" | "y" => Ok(true),
            "false" | "no" | "off" | "n" => Ok(false),
            _ => Err(self.at.error("expected true or false")),
        }
    }

    pub fn count(&self) -> Result<u32, String> {
        self.str()?.parse().map_err(|_| self.at.error("expected a whole number"))
    }

    /// Returns the items of a list. A single value counts as a list of one.
    pub fn items(&self) -> Result<&[Self], String> {
        match &self.content {
            Content::Null => Ok(&[]),
            Content::Text(_) => Ok(std::slice::from_ref(self)),
            Content::List(items) => Ok(items),
            Content::Map(_) => Err(self.at.error("expected a list")),
        }
    }

    /// Returns the entries of a mapping, in the order of their lines.
    pub fn entries(&self) -> Result<Vec<(&str, &Self)>, String> {
        let mut entries: Vec<_> = match &self.content {
            Content::Null => Vec::new(),
            Content::Map(entries) => entries.iter().map(|(key, node)| (&**key, node)).collect(),
            _ => return Err(self.at.error("expected a mapping of keys to values")),
        };
        entries.sort_by_key(|(_, node)| &node.at);
        Ok(entries)
    }

    pub fn entries_mut(&mut self) -> Option<&mut Entries> {
        match &mut self.content {
            Content::Map(entries) => Some(entries),
            _ => None,
        }
    }

    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        self.entries_mut()?.get_mut(key)
    }

    pub fn remove(&mut self, key: &str) -> Option<Self> {
        self.entries_mut()?.remove(key).filter(|node| !node.is_null())
    }

    pub fn children_mut(&mut self) -> Vec<&mut Self> {
        match &mut self.content {
            Content::List(items) => items.iter_mut().collect(),
            Content::Map(entries) => entries.values_mut().collect(),
            _ => Vec::new(),
        }
    }
}
