//! Splits a log line that is a JSON object into its level, its message and its other fields.

use serde_json::{Map, Value};

use super::Severity;

/// The names that common logging libraries use.
const LEVEL: [&str; 5] = ["level", "severity", "levelname", "lvl", "log.level"];
const MESSAGE: [&str; 3] = ["message", "msg", "event"];
/// These are left out, because each line is shown with its own time on request.
const TIME: [&str; 5] = ["time", "ts", "timestamp", "@timestamp", "asctime"];

/// Returns the level's word. Numbers are those of pino and Bunyan.
fn level(value: &Value) -> String {
    match (value.as_str(), value.as_u64()) {
        (Some(word), _) => word.to_uppercase(),
        (_, Some(number @ (10 | 20 | 30 | 40 | 50 | 60))) => {
            let words = ["TRACE", "DEBUG", "INFO", "WARN", "ERROR", "FATAL"];
            (1..)
                .zip(words)
                .find(|(at, _)| at * 10 == number)
                .map_or("", |(_, word)| word)
                .to_owned()
        }
        _ => value.to_string(),
    }
}

/// Returns the pieces to show, or `None` if the line is not a JSON object with a message or a
/// level. The pieces may contain control characters.
pub fn pieces(line: &str) -> Option<Vec<(Severity, String)>> {
    let object = Some(line.trim()).filter(|line| line.starts_with('{'))?;
    let mut fields: Map<String, Value> = serde_json::from_str(object).ok()?;
    let mut take = |names: &[&str]| names.iter().find_map(|&name| fields.remove(name));
    let (level, message) = (take(&LEVEL).as_ref().map(level), take(&MESSAGE));
    level.as_ref().map(drop).or(message.as_ref().map(drop))?;
    take(&TIME);
    let level = level.map(|word| {
        let severity = match word.get(..3).unwrap_or_default() {
            "ERR" | "FAT" | "CRI" | "PAN" | "EME" | "ALE" => Severity::Bad,
            "WAR" => Severity::Warning,
            "INF" | "NOT" => Severity::Busy,
            _ => Severity::Faint,
        };
        (severity, format!("{word:<5} "))
    });
    let message = message
        .map(|it| (Severity::Plain, it.as_str().map_or_else(|| it.to_string(), str::to_owned)));
    let field = |(name, value): (String, Value)| {
        let word = value.as_str().filter(|it| !it.is_empty() && !it.contains([' ', '"', '=']));
        let value = word.map_or_else(|| value.to_string(), str::to_owned);
        [(Severity::Faint, format!(" {name}=")), (Severity::Plain, value)]
    };
    Some(level.into_iter().chain(message).chain(fields.into_iter().flat_map(field)).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(line: &str) -> Option<String> {
        Some(pieces(line)?.into_iter().map(|(_, text)| text).collect())
    }

    #[test]
    fn a_json_line_shows_as_level_message_and_fields() {
        let line =
            r#"{"ts":1,"level":"error","msg":"no stock","order":7,"why":"sold out","by":"ann"}"#;
        assert_eq!(shown(line).unwrap(), r#"ERROR no stock by=ann order=7 why="sold out""#);
        assert_eq!(shown(r#"{"level":40,"msg":"slow"}"#).unwrap(), "WARN  slow");
    }

    #[test]
    fn other_lines_stay_as_they_are() {
        for line in ["plain", "{not json", r#"{"id":1,"time":2}"#, "[1]", r#"{"msg":"a"} b"#] {
            assert_eq!(shown(line), None, "{line}");
        }
    }
}
