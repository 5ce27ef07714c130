//! Reads Compose's durations and sizes, and writes them as the manifest does.

use std::time::Duration;

use super::node::Node;

/// Reads a duration such as `1m30s` or `0.5s`.
pub fn duration(node: &Node) -> Result<Duration, String> {
    let parsed = match node.str()? {
        "0" => Ok(Duration::ZERO),
        text => humantime::parse_duration(text),
    };
    parsed.map_err(|_| node.at.error("expected a duration, such as 1m30s"))
}

pub fn written(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

/// Converts a size such as `512m`, whose units are powers of 1024. Zero and -1 mean no limit.
pub fn size(node: &Node) -> Result<Option<String>, String> {
    let text = node.str()?.to_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let unit = match unit.trim_end_matches('b').trim_end_matches('i') {
        "" => Some("B"),
        "k" => Some("KiB"),
        "m" => Some("MiB"),
        "g" => Some("GiB"),
        "t" => Some("TiB"),
        _ => None,
    };
    let size = number.trim().parse::<f64>().ok().zip(unit);
    let (number, unit) = size.ok_or_else(|| node.at.error("expected a size, such as 512m"))?;
    Ok((number > 0.0).then(|| format!("{number}{unit}")))
}
