//! Lays one Compose file or service over another.

use std::mem;

use super::{
    node::{Content, Entries, Node, Tag},
    variables::{Interpolator, Lookup},
};

/// Lists that replace the earlier one. Any other list is appended to it.
const REPLACED: [&str; 3] = ["command", "entrypoint", "test"];
const LISTS: [&str; 6] = ["dns", "dns_opt", "dns_search", "env_file", "label_file", "tmpfs"];
const MAPPINGS: [&str; 6] =
    ["annotations", "depends_on", "environment", "labels", "networks", "sysctls"];

/// Rewrites the keys that have two forms in their long form, so that the forms can be merged, and
/// gives a variable that stands alone its value.
pub fn normalise(
    service: &mut Node,
    interpolator: &Interpolator,
    lookup: Lookup,
) -> Result<(), String> {
    for key in LISTS {
        if let Some(node) = service.get_mut(key).filter(|it| it.text().is_ok()) {
            node.content = Content::List(vec![Node::new(node.content.clone(), &node.at)]);
        }
    }
    for key in MAPPINGS {
        service.get_mut(key).map(list_to_mapping).transpose()?;
    }
    let pass_on = |node: Option<&mut Node>| {
        for (name, value) in node.and_then(Node::entries_mut).into_iter().flatten() {
            if value.is_null() && value.tag != Tag::Reset {
                let found = interpolator.passed_on(name, lookup, &value.at)?;
                value.content = found.map_or(Content::Null, Content::Text);
            }
        }
        Ok::<_, String>(())
    };
    pass_on(service.get_mut("environment"))?;
    if let Some(build) = service.get_mut("build") {
        if build.text().is_ok() {
            let context = Node::new(build.content.clone(), &build.at);
            build.content = Content::Map([("context".to_owned(), context)].into());
        }
        build.get_mut("args").map(list_to_mapping).transpose()?;
        pass_on(build.get_mut("args"))?;
    }
    Ok(())
}

fn list_to_mapping(node: &mut Node) -> Result<(), String> {
    let Content::List(items) = &node.content else { return Ok(()) };
    let mut entries = Entries::new();
    for item in items.iter().filter(|item| !item.is_null()) {
        let (name, value) = item.text()?.assignment();
        item.refuse_passwords(name.len())?;
        let value = Node::new(value.map_or(Content::Null, Content::Text), &item.at);
        entries.extend((!name.is_empty()).then(|| (name.to_owned(), value)));
    }
    node.content = Content::Map(entries);
    Ok(())
}

/// Merges `over` into `base`, which are the values of `key`. Items that a list then has twice, such
/// as two mounts at one path, are sorted out when it is converted.
pub fn merge(key: &str, base: &mut Node, mut over: Node) {
    match (&mut base.content, mem::replace(&mut over.content, Content::Null)) {
        (Content::Map(entries), Content::Map(more)) if over.tag == Tag::Merge => {
            for (name, value) in more {
                match entries.get_mut(&name) {
                    // A variable with no value unsets the earlier one.
                    Some(earlier) if key != "environment" => merge(&name, earlier, value),
                    _ => drop(entries.insert(name, value)),
                }
            }
        }
        (Content::List(items), Content::List(more))
            if over.tag == Tag::Merge && !REPLACED.contains(&key) =>
        {
            items.extend(more);
        }
        (_, Content::Null)
            if over.tag == Tag::Merge && !["command", "entrypoint"].contains(&key) => {}
        (_, content) => {
            over.content = content;
            *base = over;
        }
    }
}

/// Removes what `!reset` has marked, once no more files follow.
pub fn finish(node: &mut Node) {
    node.tag = Tag::Merge;
    match &mut node.content {
        Content::Map(entries) => entries.retain(|_, it| it.tag != Tag::Reset),
        Content::List(items) => items.retain(|it| it.tag != Tag::Reset),
        _ => {}
    }
    node.children_mut().into_iter().for_each(finish);
}
