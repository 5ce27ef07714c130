//! Converts `healthcheck`.

use std::time::Duration;

use super::{
    draft::Draft,
    node::{Content, Node},
    text::Text,
    units,
};
use crate::model::template;

/// Docker's defaults.
const PERIOD: Duration = Duration::from_secs(30);
const RETRIES: u32 = 3;
/// The default of `rollout.timeout`.
const ROLLOUT_TIMEOUT: Duration = Duration::from_mins(1);

pub fn convert(draft: &mut Draft) -> Result<(), String> {
    let Some(check) = draft.node.take("healthcheck") else {
        // The image may have a check of its own.
        draft.set("health.restart", false, &draft.node.at);
        return Ok(());
    };
    check.entries()?;
    let test = check.take("test");
    let first = test.map(Node::items).transpose()?.and_then(<[Node]>::first);
    if check.take_flag("disable")? == Some(true) || first.is_some_and(|it| it.str() == Ok("NONE")) {
        draft.set("health.tcp", false, &check.at);
        return Ok(());
    }
    draft.set("health.restart", false, &check.at);
    if let Some(test) = test.filter(|_| first.is_some()) {
        convert_test(draft, test)?;
    }
    let duration = |key| {
        let stated = check.take(key).map(units::duration).transpose();
        stated.map(|it| it.filter(|duration| !duration.is_zero()))
    };
    let interval = duration("interval")?.unwrap_or(PERIOD);
    draft.set("health.interval", units::written(interval), &check.at);
    draft.set("health.timeout", units::written(duration("timeout")?.unwrap_or(PERIOD)), &check.at);
    let retries = check.take("retries").map(Node::count).transpose()?.filter(|&it| it > 0);
    if let Some(retries) = retries {
        draft.set("health.failures", retries.min(1000), &check.at);
    }
    let grace = duration("start_period")?;
    if let Some(grace) = grace {
        draft.set("health.grace", units::written(grace), &check.at);
    }
    // Compose waits this long for a slow start, and a rollout should not give up sooner.
    let checks = interval.saturating_mul(retries.unwrap_or(RETRIES));
    let patience = checks.saturating_add(grace.unwrap_or_default());
    if patience > ROLLOUT_TIMEOUT {
        draft.set("rollout.timeout", units::written(patience), &check.at);
    }
    draft.note_untaken(check, "healthcheck");
    Ok(())
}

fn convert_test(draft: &mut Draft, test: &Node) -> Result<(), String> {
    let words = test.items()?.iter().map(Node::text).collect::<Result<Vec<_>, _>>()?;
    let (is_shell, words) = match (&test.content, words.split_first()) {
        (Content::Text(_), _) => (true, &words[..]),
        (_, Some((first, rest))) if first.value == "CMD-SHELL" => (true, rest),
        (_, Some((first, rest))) if first.value == "CMD" => (false, rest),
        _ => return Err(test.at.error("`test` must begin with CMD, CMD-SHELL or NONE")),
    };
    let shell = ["/bin/sh", "-c"].map(Text::from);
    let all = shell.iter().filter(|_| is_shell).chain(words.iter().copied());
    let arguments = draft.arguments(&Text::of_words(all), &test.at)?;
    match &arguments[..] {
        // In text, trueup would quote a secret, where Compose fills it in as it is.
        [_, _, script] if is_shell && !template::is_template(script) => {
            draft.set("health.command", script.as_str(), &test.at);
        }
        _ => draft.set("health.command", arguments, &test.at),
    }
    Ok(())
}

/// Returns the ports that the service's check fetches from itself with plain HTTP.
pub fn http_ports(service: &Node, name: &str) -> Vec<u16> {
    let test = service.get("healthcheck").and_then(|it| it.get("test")?.items().ok());
    let words = test.unwrap_or_default().iter().filter_map(|it| Some(&it.text().ok()?.value));
    let words: Vec<_> = words.flat_map(|it| it.split([' ', '"', '\'', '(', ')'])).collect();
    let fetches = words.iter().any(|word| word.ends_with("curl") || word.ends_with("wget"));
    let port = |word: &&str| {
        let bare = (fetches && word.contains([':', '/'])).then_some(*word);
        let address = word.strip_prefix("http://").or(bare)?.split(['/', '?']).next()?;
        let (host, port) = address.rsplit_once(':').unwrap_or((address, "80"));
        let is_own = ["localhost", "127.0.0.1", "0.0.0.0", "[::1]", name].contains(&host);
        port.parse().ok().filter(|_| is_own)
    };
    words.iter().filter_map(port).collect()
}
