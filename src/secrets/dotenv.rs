//! Reads `.env` and its like. Nothing in it is expanded, so a password may hold `$`, and a command and the agent
//! read the same value whatever their environments. No error quotes the file.

use std::{collections::BTreeMap, env, fs, path::Path};

use crate::{
    model::{is_name_character, text::root_cause},
    os::{Folder, saved},
};

const LARGEST: u64 = 4 << 20;

pub type Variables = BTreeMap<String, String>;

/// A file that is not there holds nothing.
pub fn read(folder: &Folder) -> Result<Variables, String> {
    match fs::exists(folder.dotenv()) {
        Ok(false) => Ok(Variables::new()),
        _ => read_required(folder, Path::new(".env")),
    }
}

/// From the file, or else the environment. One that is empty counts as not set.
pub fn setting(file: &Variables, name: &str) -> Option<String> {
    file.get(name).cloned().or_else(|| env::var(name).ok()).filter(|value| !value.is_empty())
}

pub fn read_required(folder: &Folder, name: &Path) -> Result<Variables, String> {
    let (path, name) = (folder.root().join(name), name.display());
    let text = saved::read(&path, LARGEST);
    let text = text.map_err(|error| format!("cannot read {name}: {}", root_cause(&error)))?;
    parse(&text).map_err(|mistake| format!("{name}:{mistake}"))
}

fn parse(text: &str) -> Result<Variables, String> {
    let (mut values, mut rest) = (BTreeMap::new(), text.trim_start());
    while !rest.is_empty() {
        let wrong = |why: &str| {
            let line = text[..text.len() - rest.len()].matches('\n').count() + 1;
            format!("{line}: {why}")
        };
        let (line, mut next) = rest.split_once('\n').unwrap_or((rest, ""));
        if !line.starts_with('#') {
            let (left, right) = line.split_once('=').ok_or_else(|| wrong("write NAME=value"))?;
            let name = left
                .strip_prefix("export")
                .filter(|rest| rest.starts_with([' ', '\t']) && !rest.trim().is_empty())
                .unwrap_or(left)
                .trim();
            if name.is_empty() || !name.chars().all(|c| is_name_character(c) || c == '.') {
                return Err(wrong("write NAME=value"));
            }
            let value = match right.trim_start().chars().next() {
                Some(quote @ ('"' | '\'')) => {
                    let inside = &rest[line.len() - right.trim_start().len() + 1..];
                    let (value, after) =
                        unquoted(inside, quote).ok_or_else(|| wrong("a quote is never closed"))?;
                    let (tail, following) = after.split_once('\n').unwrap_or((after, ""));
                    if !uncommented(tail).is_empty() {
                        return Err(wrong("there is more after the closing quote"));
                    }
                    next = following;
                    value
                }
                _ => uncommented(right).to_owned(),
            };
            values.insert(name.to_owned(), value);
        }
        rest = next.trim_start();
    }
    Ok(values)
}

fn uncommented(text: &str) -> &str {
    let comment = [" #", "\t#"].iter().filter_map(|start| text.find(start)).min();
    text[..comment.unwrap_or(text.len())].trim()
}

/// The value up to the closing quote, and what follows that.
fn unquoted(text: &str, quote: char) -> Option<(String, &str)> {
    let (mut value, mut characters) = (String::new(), text.chars());
    loop {
        match characters.next()? {
            c if c == quote => return Some((value, characters.as_str())),
            '\\' if quote == '"' => match characters.next()? {
                'n' => value.push('\n'),
                'r' => value.push('\r'),
                't' => value.push('\t'),
                c @ ('"' | '\\' | '$') => value.push(c),
                c => value.extend(['\\', c]),
            },
            c => value.push(c),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn files_are_read_as_people_write_them() {
        let text = "# a note\nexport A = pa$$w#rd # why\n\nB='x \\n\ny' # two lines\nC=\"q\\\"\\n\"\nD=\nE=a=b";
        let expected =
            [("A", "pa$$w#rd"), ("B", "x \\n\ny"), ("C", "q\"\n"), ("D", ""), ("E", "a=b")];
        assert_eq!(parse(text).unwrap(), expected.map(|(k, v)| (k.into(), v.into())).into());
    }

    #[test]
    fn a_mistake_gives_its_line_and_none_of_its_text() {
        assert_eq!(parse("A=1\n\nhunter2").unwrap_err(), "3: write NAME=value");
        assert_eq!(parse("A='hunter2\nB=1").unwrap_err(), "1: a quote is never closed");
    }

    #[test]
    fn fuzzed_files_are_refused_unquoted_or_read_the_same_when_written_again() {
        crate::fuzz::run(
            &["# a\nexport A-B = hunter2 # b\nC='x\ny'\nD=\"\\n\\\"\" # c\nE="],
            |text| {
                let read = parse(text).inspect_err(|error| assert!(!error.contains("hunter2")));
                let Ok(values) = read else { return false };
                let line = |(name, value): (&String, &String)| {
                    format!("{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""))
                };
                let again: Vec<_> = values.iter().map(line).collect();
                assert_eq!(parse(&again.join("\n")).unwrap(), values);
                true
            },
        );
    }

    proptest! {
        #[test]
        fn any_quoted_value_comes_back(value in r#"[a "'\\$#=é\n]{0,12}"#) {
            let quoted = value.replace('\\', r"\\").replace('"', "\\\"");
            prop_assert_eq!(&parse(&format!("A= \"{quoted}\"\nB=1")).unwrap()["A"], &value);
        }
    }
}
