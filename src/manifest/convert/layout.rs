//! Lays out a converted container's table for reading: what it runs comes first, and a long list or
//! table gets a line for each item.

use std::fmt::Write;

use crate::model::{Address, Fields};

const FIRST: [&str; 7] =
    ["image", "build", "entrypoint", "command", "instances", "port", "container_port"];
const LINE_WIDTH: usize = 100;

pub fn write(address: &Address, spec: &Fields) -> String {
    let mut fields: Vec<_> = spec.iter().collect();
    fields.sort_by_key(|(field, _)| FIRST.iter().position(|it| it == field).unwrap_or(FIRST.len()));
    let (mut text, mut tables) = (format!("[{address}]\n"), String::new());
    for (field, value) in fields {
        let Ok(value) = toml::Value::try_from(value) else { continue };
        let line = format!("{field} = {}\n", one_line(&value));
        match value {
            toml::Value::Array(items) if line.len() > LINE_WIDTH => {
                let items: Vec<_> = items.iter().map(one_line).collect();
                let _ = writeln!(text, "{field} = [\n    {},\n]", items.join(",\n    "));
            }
            toml::Value::Table(table) if line.len() > LINE_WIDTH => {
                let _ = writeln!(tables, "\n[{address}.{field}]\n{}", pairs(&table).join("\n"));
            }
            _ => text += &line,
        }
    }
    text + &tables
}

fn one_line(value: &toml::Value) -> String {
    match value {
        toml::Value::Table(table) => format!("{{ {} }}", pairs(table).join(", ")),
        other => other.to_string(),
    }
}

fn pairs(table: &toml::Table) -> Vec<String> {
    let pair = |(key, value): (&String, _)| {
        let is_bare = !key.is_empty() && key.chars().all(crate::model::is_name_character);
        // A JSON string is also a TOML key, and it never takes several lines.
        let key = if is_bare { key.clone() } else { serde_json::Value::from(&**key).to_string() };
        format!("{} = {}", key.replace('\x7f', "\\u007f"), one_line(value))
    };
    table.iter().map(pair).collect()
}
