//! Guesses whether a Compose service runs once. A wrong no would run it over and over, and a wrong
//! yes would keep `apply` waiting.

use super::node::Node;

/// Words in a service's name that suggest that it runs once.
const NAMES: &str = "bootstrap createbucket createbuckets fixtures init initdb migrate migration migrations migrator seed seeder setup";
/// These suggest it too, but only outside the active profiles.
const ON_REQUEST_NAMES: &str = "backup cli lint restore test tests";
const ARGUMENTS: &str = "collectstatic db:migrate db:prepare db:seed loaddata migrate";
/// Words in a name or a command that suggest that it keeps running.
const LASTING: &str = "beat consumer cron daemon scheduler serve server sleep tail worker";
const LASTING_ARGUMENTS: &str = "dev gunicorn runserver sidekiq start uvicorn watch work";

fn has(words: &[&str], wanted: &str) -> bool {
    wanted.split(' ').any(|word| words.contains(&word))
}

/// `stands_out` says whether a missing `restart` counts as `no`.
pub fn is_one_shot(name: &str, node: &Node, is_active: bool, stands_out: bool) -> bool {
    let policy = node.get("deploy").and_then(|it| it.get("restart_policy")?.get_str("condition"));
    let restart = node.get_str("restart").or(policy).unwrap_or(if stands_out { "no" } else { "" });
    let is_checked = node.get("healthcheck").is_some_and(|it| it.get("disable").is_none());
    let commands =
        ["entrypoint", "command"].into_iter().filter_map(|key| node.get(key)?.items().ok());
    let command: Vec<_> =
        commands.flatten().filter_map(|it| Some(&*it.text().ok()?.value)).collect();
    let command = command.join(" ");
    // What runs last decides, as in `migrate && serve`.
    let last =
        command.trim_end_matches([' ', '\n', ';', '"', '\'']).rsplit(['&', ';', '\n']).next();
    let last = last.unwrap_or_default().trim();
    if ["always", "unless-stopped", "any"].contains(&restart)
        || is_checked
        || ["ports", "expose"].iter().any(|key| node.get(key).is_some())
        || ["sleep infinity", "tail -f"].iter().any(|it| last.to_lowercase().contains(it))
    {
        return false;
    }
    let name = name.to_lowercase();
    let mut words: Vec<_> = name.split(['-', '_', '.']).collect();
    // A database cluster's first node is called a seed too.
    words.retain(|&word| {
        word != "seed" || name == "seed" || !command.is_empty() || node.get("build").is_some()
    });
    let arguments: Vec<_> = last.split([' ', '"', '\'']).collect();
    let parts: Vec<_> = last.split([' ', '"', '\'', '-', ':', '/']).collect();
    let is_lasting = has(&words, LASTING) || has(&arguments, LASTING);
    // Options alone are for the image's own program, which is usually a server.
    let may_last = command.is_empty()
        || command.starts_with('-')
        || has(&parts, LASTING)
        || has(&parts, LASTING_ARGUMENTS);
    has(&words[words.len().saturating_sub(1)..], NAMES)
        || ["exit 0", "true", "/bin/true"].contains(&last)
        || !is_lasting
            && (has(&words, NAMES)
                || (!is_active && has(&words, ON_REQUEST_NAMES))
                || has(&arguments, ARGUMENTS)
                || (["no", "none", "false"].contains(&restart) && !may_last))
}
