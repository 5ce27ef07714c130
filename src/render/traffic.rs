//! Formats traffic figures. A figure that is not known is a dash, never a zero.

use crate::{model::traffic::float, monitor::Traffic};

pub const UNKNOWN: &str = "-";
pub const NO_FIGURES: &str = "no traffic figures";
pub const HEADINGS: [&str; 6] = ["REQ/S", "ERRORS", "P50", "P95", "P99", "IN FLIGHT"];

/// Formats requests a second, without the unit.
pub fn rate(rps: f64) -> String {
    match rps {
        ..=0.0 => "0".to_owned(),
        ..0.1 => "<0.1".to_owned(),
        ..9.95 => format!("{rps:.1}"),
        ..9999.5 => format!("{rps:.0}"),
        _ => format!("{:.0}k", rps / 1000.0),
    }
}

/// Formats a share from 0 to 1. Only none is `0%`, and only all is `100%`.
pub fn share(share: f64) -> String {
    match share * 100.0 {
        ..=0.0 => "0%".to_owned(),
        ..0.1 => "<0.1%".to_owned(),
        percent @ ..0.95 => format!("{percent:.1}%"),
        percent @ ..100.0 => format!("{:.0}%", percent.min(99.0)),
        _ => "100%".to_owned(),
    }
}

pub fn latency(millis: f64) -> String {
    match millis {
        ..9.95 => format!("{millis:.1}ms"),
        ..999.5 => format!("{millis:.0}ms"),
        ..9950.0 => format!("{:.1}s", millis / 1000.0),
        _ => format!("{:.0}s", millis / 1000.0),
    }
}

/// Returns the cells that go under [`HEADINGS`].
pub fn cells(traffic: Option<&Traffic>) -> [String; 6] {
    let cells = traffic.map(|it| {
        let mean = it.mean_ms.map(|mean| format!("~{}", latency(float(mean))));
        [
            it.rps.map(rate),
            it.error_rate.map(share),
            it.p50_ms.map(latency).or(mean),
            it.p95_ms.map(latency),
            it.p99_ms.map(latency),
            it.in_flight.map(|count| count.to_string()),
        ]
    });
    cells.unwrap_or_default().map(|cell| cell.unwrap_or_else(|| UNKNOWN.to_owned()))
}

/// Returns the main figures as short phrases, such as `41/s`, `3% errors` and `p95 12ms`.
pub fn phrases(traffic: Option<&Traffic>) -> Vec<String> {
    let Some((traffic, rps)) = traffic.and_then(|it| Some((it, it.rps?))) else {
        return vec![NO_FIGURES.to_owned()];
    };
    let Some(error_rate) = traffic.error_rate else { return vec!["no requests".to_owned()] };
    let errors = if error_rate > 0.0 { share(error_rate) } else { "no".to_owned() };
    let mean = traffic.mean_ms.map(|mean| format!("mean {}", latency(float(mean))));
    let speed = traffic.p95_ms.map(|p95| format!("p95 {}", latency(p95))).or(mean);
    [format!("{}/s", rate(rps)), format!("{errors} errors")].into_iter().chain(speed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_never_turns_some_into_none_or_all() {
        assert_eq!(
            [0.0, 0.0001, 0.004, 0.58, 0.999, 1.0].map(share),
            ["0%", "<0.1%", "0.4%", "58%", "99%", "100%"]
        );
        assert_eq!([0.0, 0.02, 2.34, 41.2, 25_400.0].map(rate), ["0", "<0.1", "2.3", "41", "25k"]);
    }
}
