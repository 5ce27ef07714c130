//! A provider's address in a registry, and constraints on its version.

use std::{fmt, str::FromStr};

use semver::Version;

pub const DEFAULT_HOST: &str = "registry.opentofu.org";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    pub host: String,
    pub namespace: String,
    pub kind: String,
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_made_of = |part: &str, more: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || more.contains(c))
        };
        let lower = text.to_ascii_lowercase();
        let (host, namespace, kind) = match lower.split('/').collect::<Vec<_>>()[..] {
            [namespace, kind] => (DEFAULT_HOST, namespace, kind),
            [host, namespace, kind] => (host, namespace, kind),
            _ => ("", "", ""),
        };
        if !(is_made_of(host, "-.:") && is_made_of(namespace, "-_") && is_made_of(kind, "-_")) {
            return Err("must be NAMESPACE/NAME or HOST/NAMESPACE/NAME, such as \"hashicorp/aws\""
                .to_owned());
        }
        Ok(Self { host: host.to_owned(), namespace: namespace.to_owned(), kind: kind.to_owned() })
    }
}

impl Source {
    /// Returns the address without its host.
    pub fn name(&self) -> String {
        format!("{}/{}", self.namespace, self.kind)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.host, self.name())
    }
}

/// Conditions such as `~> 1.25, != 1.25.1`, which all have to hold.
#[derive(Clone, Default)]
pub struct Constraint {
    text: String,
    /// Each has its operator, its version, and how many of that version's numbers were written.
    conditions: Vec<(&'static str, Version, usize)>,
}

const OPERATORS: [&str; 8] = ["~>", ">=", "<=", "!=", ">", "<", "=", ""];

impl FromStr for Constraint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let condition = |part: &str| {
            let (operator, version) = OPERATORS
                .iter()
                .find_map(|&it| Some((it, part.trim().strip_prefix(it)?.trim())))?;
            let written = version.split('.').count().min(3);
            Some((
                operator,
                format!("{version}{}", ".0".repeat(3 - written)).parse().ok()?,
                written,
            ))
        };
        let conditions = text.split(',').map(condition).collect::<Option<_>>().ok_or(
            "must be a version or a constraint, such as \"1.25.0\", \"~> 1.25\" or \">= 1.2, < 2\"",
        )?;
        Ok(Self { text: text.to_owned(), conditions })
    }
}

impl Constraint {
    /// A pre-release is allowed only if it is named exactly.
    pub fn allows(&self, version: &Version) -> bool {
        let holds = |(operator, bound, written): &(&str, Version, usize)| match *operator {
            "~>" => {
                version >= bound
                    && version.major == bound.major
                    && (*written < 3 || version.minor == bound.minor)
            }
            ">=" => version >= bound,
            "<=" => version <= bound,
            ">" => version > bound,
            "<" => version < bound,
            "!=" => version != bound,
            _ => version == bound,
        };
        self.conditions.iter().all(holds)
            && (version.pre.is_empty()
                || self.conditions.iter().any(|(it, ..)| ["=", ""].contains(it)))
    }
}

impl fmt::Display for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn constraints_allow_what_they_do_in_opentofu() {
        let all = ["1.2.0", "1.2.9", "1.3.0", "1.4.0-rc1", "2.0.0"];
        for (text, allowed) in [
            ("~> 1.2", "1.2.0 1.2.9 1.3.0"),
            ("~>1.2.0", "1.2.0 1.2.9"),
            ("~> 1", "1.2.0 1.2.9 1.3.0"),
            (">= 1.2.9, < 2, != 1.3", "1.2.9"),
            ("1.2", "1.2.0"),
            ("= 1.4.0-rc1", "1.4.0-rc1"),
            ("> 1.3", "2.0.0"),
        ] {
            let constraint: Constraint = text.parse().unwrap();
            let found: Vec<_> =
                all.into_iter().filter(|it| constraint.allows(&it.parse().unwrap())).collect();
            assert_eq!(found.join(" "), allowed, "{text}");
        }
        assert!(
            ["", "latest", "^1", "1.2.3.4", ">= 1,"]
                .iter()
                .all(|it| it.parse::<Constraint>().is_err())
        );
    }

    #[test]
    fn a_source_cannot_name_another_folder() {
        assert_eq!(
            "HashiCorp/aws".parse::<Source>().unwrap().to_string(),
            "registry.opentofu.org/hashicorp/aws"
        );
        assert!(
            ["aws", "../a/b", "a/../b", "a//b", "a/b/c/d", "https://a/b"]
                .iter()
                .all(|it| it.parse::<Source>().is_err())
        );
    }
}
