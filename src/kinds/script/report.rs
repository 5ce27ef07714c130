//! Parses a script command's outputs, and reports its standard error.

use std::{fs, io::Write, time::SystemTime};

use serde_json::Value;

use crate::{
    model::{Address, Fields, fields},
    os::{Folder, log_file},
};

/// Outputs are passed back to the script in an environment variable, which Linux limits to 128 KiB.
const LARGEST_OUTPUTS: usize = 64 << 10;
/// How many characters of standard error a message includes.
const ERRORS_SHOWN: usize = 300;
/// A log larger than this is rotated, replacing the previous rotated log.
const LARGEST_LOG: u64 = 256 << 10;

#[derive(Debug, Default, PartialEq)]
pub struct Printed {
    pub outputs: Fields,
    /// The contents of the `errors` field.
    pub problems: Vec<String>,
    /// Why text that looks like outputs is unusable.
    pub flaw: Option<&'static str>,
}

impl Printed {
    /// Parses standard output. The outputs are the last JSON object that both starts and ends a
    /// line; other text may surround it.
    pub fn parse(output: &str) -> Self {
        let output = output.trim_start_matches('\u{feff}').trim();
        let starts = output.rmatch_indices("\n{").map(|(at, _)| at).take(64).chain([0]);
        let object = |at: usize| {
            let mut values =
                serde_json::Deserializer::from_str(&output[at..]).into_iter::<Fields>();
            let (object, length) = (values.next()?.ok()?, values.byte_offset());
            let rest = output[at + length..].lines().next().unwrap_or_default();
            rest.trim().is_empty().then_some((object, at, length))
        };
        // Prefer the object that ends last: in unindented JSON, a nested object also starts a line.
        let last = starts.filter_map(object).max_by_key(|&(_, at, length)| at + length);
        let flawed = |flaw| Self { flaw: Some(flaw), ..Self::default() };
        let mut outputs = match last {
            Some((.., length)) if length > LARGEST_OUTPUTS => {
                return flawed("the command printed more than 64 KiB of outputs");
            }
            Some((outputs, ..)) if outputs.values().any(fields::is_too_deep) => {
                return flawed("the command printed outputs more than 48 levels deep");
            }
            Some((outputs, ..)) => outputs,
            None if output.lines().any(|line| line.starts_with('{')) && output.ends_with('}') => {
                return flawed("the command printed outputs that are not valid JSON");
            }
            None => return Self::default(),
        };
        let problems = match outputs.get("errors") {
            Some(Value::Array(errors)) => Some(errors.iter().map(fields::show).collect()),
            Some(Value::String(error)) if !error.is_empty() => Some(vec![error.clone()]),
            _ => None,
        };
        if problems.is_some() {
            outputs.remove("errors");
        }
        Self { outputs, problems: problems.unwrap_or_default(), flaw: None }
    }
}

/// Returns the end of standard error as one line, to append to a message.
pub fn ending(address: &Address, errors: &str) -> String {
    let lines: Vec<_> = errors.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let line = lines.join(" / ");
    match line.char_indices().nth_back(ERRORS_SHOWN) {
        _ if line.is_empty() => line,
        Some((cut, _)) => {
            format!(": …{} (more in `trueup logs {address}`)", &line[cut..])
        }
        None => format!(": {line}"),
    }
}

/// Appends standard error to the script's log. A failure to write is ignored, so that it does not
/// fail the step.
pub fn keep(folder: &Folder, address: &Address, heading: &str, errors: &str) {
    let path = folder.log(address);
    if fs::metadata(&path).is_ok_and(|meta| meta.len() > LARGEST_LOG) {
        let _ = fs::rename(&path, path.with_extension("log.1"));
    }
    let now = humantime::format_rfc3339_seconds(SystemTime::now());
    let text = format!("--- {now} {heading}\n{}\n", errors.trim_end());
    let _ = log_file::open(&path).and_then(|mut log| log.write_all(text.as_bytes()));
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn outputs_are_the_last_object_among_other_text() {
        for text in ["{\"id\": 1}", "working {…}\n{\"log\": 0}\n{\n  \"id\": 1\n}\ndone\n"] {
            assert_eq!(Printed::parse(text).outputs, fields::of(&json!({"id": 1})));
        }
        assert_eq!(Printed::parse("made it\n"), Printed::default());
        assert!(Printed::parse("working\n{id: 1}").flaw.is_some());
    }

    #[test]
    fn a_list_of_errors_is_no_output() {
        let printed = Printed::parse(r#"{"id": 1, "errors": ["no quota", 7]}"#);
        assert_eq!(
            (printed.outputs.len(), printed.problems),
            (1, vec!["no quota".into(), "7".into()])
        );
    }
}
