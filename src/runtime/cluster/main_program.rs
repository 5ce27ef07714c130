//! Heuristics that tell a service's main container or task from its sidecars.

use std::cmp::Reverse;

/// Words that mark a sidecar's name or image, or the name of a secondary port.
const SIDECAR_WORDS: &str = "admin agent collector debug envoy exporter fluent fluentbit fluentd haproxy istio \
    linkerd memcached metrics otel pgbouncer prom prometheus promtail proxy redis sidecar";
const USUAL_NAMES: [&str; 6] = ["app", "application", "http", "main", "server", "web"];

pub fn is_sidecar(name: &str) -> bool {
    let last = name.rsplit('/').next().unwrap_or(name);
    last.split(['-', '_', '.']).any(|word| SIDECAR_WORDS.split(' ').any(|helper| helper == word))
}

pub fn is_usual(name: &str) -> bool {
    USUAL_NAMES.contains(&name)
}

/// Returns an image name without its tag and digest.
pub fn repository(image: &str) -> &str {
    let tagged = image.split('@').next().unwrap_or(image);
    tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).map_or(tagged, |(name, _)| name)
}

pub struct Choice<T> {
    pub best: T,
    /// Whether no other candidate has the same rank.
    pub is_clear: bool,
}

/// Returns the highest-ranked candidate, or the first of them on a tie.
pub fn choose<T, R: Ord>(
    all: impl Iterator<Item = T>,
    rank: impl Fn(&T) -> R,
) -> Option<Choice<T>> {
    let mut ranked: Vec<_> = all.map(|it| (Reverse(rank(&it)), it)).collect();
    ranked.sort_by(|a, b| a.0.cmp(&b.0));
    let is_clear = !matches!(&ranked[..], [first, second, ..] if first.0 == second.0);
    ranked.into_iter().next().map(|(_, best)| Choice { best, is_clear })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_whole_word_marks_a_sidecar() {
        let names = ["acme/promo", "proxy/shop", "agents", "cloud-sql-proxy", "log_agent", "redis"];
        assert_eq!(names.map(super::is_sidecar), [false, false, false, true, true, true]);
    }
}
