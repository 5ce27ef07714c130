//! Timestamps and durations, as they are stored and shown.

use std::{
    fmt,
    ops::{Add, Sub},
    str::FromStr,
    time::{Duration, UNIX_EPOCH},
};

use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// Returns the time since `earlier`, or zero if that is later, as after the clock was set back.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// Rounds down to a multiple of `step`.
    #[must_use]
    pub fn floor(self, step: Duration) -> Self {
        let step = u64::try_from(step.as_millis()).unwrap_or(u64::MAX);
        Self(self.0 - self.0.checked_rem(step).unwrap_or(0))
    }

    /// Returns the time of day in UTC, such as `14:05:09`.
    pub fn time_of_day(self) -> String {
        self.to_string().split_off("2030-01-01 ".len())
    }

    /// Parses a time that is not after `now`: how long ago (`10m`), the latest such time of day
    /// (`14:05`), a date and time, or milliseconds since the epoch. Without an offset it is in UTC.
    pub fn parse_past(text: &str, now: Self) -> Result<Self, String> {
        const DAY: Duration = Duration::from_hours(24);
        let text = text.trim().trim_end_matches(" UTC").trim_end_matches(" ago");
        let of = |at: jiff::Timestamp| Some(Self(at.as_millisecond().try_into().unwrap_or(0)));
        let dated = || {
            let in_utc = || jiff::tz::Offset::UTC.to_timestamp(text.parse().ok()?).ok();
            of(text.parse().ok().or_else(in_utc)?)
        };
        let of_day = || {
            let time: jiff::civil::Time = text.parse().ok()?;
            let at = now.floor(DAY) + time.duration_since(jiff::civil::Time::MIN).unsigned_abs();
            Some(if at > now { at - DAY } else { at })
        };
        let at = match (parse_duration(text), text.parse::<u64>()) {
            (Some(span), _) => Some(now - span),
            // A shorter number is more likely a duration without its unit, or in seconds.
            (_, Ok(millis)) => (text.len() >= 13).then_some(Self(millis)),
            _ => dated().or_else(of_day),
        };
        match at {
            Some(at) if at <= now => Ok(at),
            Some(at) => Err(format!("{at} UTC is in the future")),
            None => Err(format!(
                "`{text}` is not a time: write how long ago, like 10m, or a time in UTC, like 14:05 or 2030-01-31T14:05"
            )),
        }
    }
}

/// Formats in UTC, to the second.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The formatter does not support years after 9999.
        let moment = UNIX_EPOCH + Duration::from_millis(self.0.min(253_402_300_799_000));
        let text = humantime::format_rfc3339_seconds(moment).to_string();
        f.pad(&text.trim_end_matches('Z').replace('T', " "))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, span: Duration) -> Self {
        Self(self.0.saturating_sub(u64::try_from(span.as_millis()).unwrap_or(u64::MAX)))
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        Self(self.0.saturating_add(u64::try_from(span.as_millis()).unwrap_or(u64::MAX)))
    }
}

/// `humantime` panics at exactly 2^64 seconds, which text within these bounds cannot reach.
fn parse_duration(text: &str) -> Option<Duration> {
    let is_short =
        text.len() <= 64 && text.split(|c: char| c.is_alphabetic()).all(|it| it.trim().len() <= 11);
    is_short.then(|| humantime::parse_duration(text).ok())?
}

/// A duration as users write it: `500ms`, `10s`, `1m 30s`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Span(pub Duration);

impl Span {
    /// Keeps every deadline far inside what timers can represent.
    pub const LONGEST: Duration = Duration::from_hours(365 * 24);

    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match parse_duration(text) {
            Some(span) if span <= Self::LONGEST => Ok(Self(span)),
            Some(_) => Err(format!("`{text}` is longer than a year")),
            None => Err(format!("`{text}` is not a duration: write it like \"500ms\" or \"10s\"")),
        }
    }
}

impl TryFrom<String> for Span {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Span> for String {
    fn from(span: Span) -> Self {
        span.to_string()
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_past_time_is_a_duration_a_time_of_day_a_date_or_milliseconds() {
        let now = Timestamp(1_893_456_000_000) + Duration::from_hours(12);
        let parsed = |text| Timestamp::parse_past(text, now).map(|at| at.to_string());
        for (text, expected) in [
            ("10m", "2030-01-01 11:50:00"),
            ("1h 30m ago", "2030-01-01 10:30:00"),
            ("11:05", "2030-01-01 11:05:00"),
            ("14:05:09", "2029-12-31 14:05:09"),
            ("2029-12-30 08:00:01 UTC", "2029-12-30 08:00:01"),
            ("2029-12-30T08:00", "2029-12-30 08:00:00"),
            ("2030-01-01T12:00:00+02:00", "2030-01-01 10:00:00"),
            ("2029-12-30", "2029-12-30 00:00:00"),
            ("1893456000000", "2030-01-01 00:00:00"),
        ] {
            assert_eq!(parsed(text), Ok(expected.to_owned()), "{text}");
        }
        for text in ["", "10", "yesterday", "25:00", "-5m"] {
            assert!(parsed(text).unwrap_err().contains("is not a time"), "{text}");
        }
        assert!(parsed("2031-01-01").unwrap_err().contains("in the future"));
    }
}
