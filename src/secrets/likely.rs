//! Heuristics that detect undeclared secrets in `env_file`s and outputs.

use percent_encoding::percent_decode_str;

use super::dotenv::Variables;

const SECRET_WORDS: &[&str] = &[
    "apikey",
    "auth",
    "authorization",
    "cookie",
    "credential",
    "credentials",
    "key",
    "keys",
    "pass",
    "passphrase",
    "pin",
    "pw",
    "pwd",
    "salt",
    "token",
    "tokens",
];
/// These also match at the end of a longer word, as in `PGPASSWORD`.
const SECRET_ENDINGS: &[&str] = &["passwd", "password", "passwords", "secret", "secrets"];
/// A name that ends in one of these describes where a secret is or how it is used, rather than
/// containing it.
const PLAIN_LAST_WORDS: &[&str] = &[
    "algorithm",
    "arn",
    "at",
    "count",
    "dir",
    "domain",
    "driver",
    "enabled",
    "expiry",
    "file",
    "header",
    "host",
    "id",
    "in",
    "length",
    "lifetime",
    "method",
    "mode",
    "name",
    "path",
    "port",
    "prefix",
    "provider",
    "size",
    "timeout",
    "ttl",
    "type",
    "uri",
    "url",
    "user",
    "username",
    "version",
];
const PLAIN_VALUES: &[&str] =
    &["", "0", "1", "false", "no", "none", "null", "off", "on", "true", "yes"];

/// Splits a name into lower-case words, so that `DB_PASSWORD`, `db-password` and `dbPassword` are
/// equivalent.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    for (before, c) in [' '].into_iter().chain(name.chars()).zip(name.chars()) {
        spaced.extend((before.is_lowercase() && c.is_uppercase()).then_some(' '));
        spaced.push(if c.is_alphabetic() { c.to_ascii_lowercase() } else { ' ' });
    }
    spaced.split_whitespace().map(str::to_owned).collect()
}

pub fn has_non_secret_suffix(name: &str) -> bool {
    words(name).last().is_some_and(|last| PLAIN_LAST_WORDS.contains(&last.as_str()))
}

pub fn is_secret_name(name: &str) -> bool {
    let words = words(name);
    let suggests_secret = |word: &String| {
        SECRET_WORDS.contains(&word.as_str()) || SECRET_ENDINGS.iter().any(|it| word.ends_with(it))
    };
    words.iter().any(suggests_secret)
        && !words.iter().any(|word| word == "public")
        && !has_non_secret_suffix(name)
}

/// Returns whether a word looks random: it is very long, or alternates between digits, upper case
/// and lower case more often than real words do.
fn is_random(word: &str) -> bool {
    let changes = word.as_bytes().windows(2).filter(|pair| {
        pair[0].is_ascii_digit() != pair[1].is_ascii_digit()
            || (pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase())
    });
    let changes = changes.count();
    (word.len() >= 6 && changes >= 3)
        || (word.len() >= 8 && changes >= 2 && word.contains(char::is_numeric))
        || word.len() >= 24
}

fn has_random_word(text: &str) -> bool {
    text.split(|c: char| !c.is_ascii_alphanumeric()).any(is_random)
}

/// Returns the passwords in a text's URLs, and the values of pairs such as `password=…`.
pub fn credentials_in(text: &str) -> Vec<String> {
    let in_urls = text.split("://").skip(1).filter_map(|rest| {
        let authority = rest.split(|c: char| c == '/' || c.is_whitespace()).next()?;
        Some(authority.rsplit_once('@')?.0.split_once(':')?.1)
    });
    let pairs = text.split(['?', '&', ';', ' ']).filter_map(|pair| pair.split_once('='));
    let named =
        pairs.filter(|(name, _)| name.len() <= 40 && is_secret_name(name)).map(|(_, value)| value);
    let written = in_urls.chain(named).filter(|it| !is_plain_value(it));
    let mut all: Vec<_> = written
        .flat_map(|it| [it.into(), percent_decode_str(it).decode_utf8_lossy().into_owned()])
        .collect();
    all.dedup();
    all
}

pub fn is_plain_value(value: &str) -> bool {
    PLAIN_VALUES.contains(&value.to_lowercase().as_str())
}

pub fn is_private_key(text: &str) -> bool {
    text.contains("PRIVATE KEY-----")
}

/// Returns the values of an `env_file`, or parts of them, that should be masked, each with its
/// name.
pub fn among(variables: &Variables) -> Vec<(&str, String)> {
    let mut found = Vec::new();
    for (name, value) in variables.iter().filter(|(_, value)| !is_plain_value(value)) {
        let is_url = value.contains("://");
        let looks_secret =
            || has_random_word(value) && !value.starts_with('/') && !has_non_secret_suffix(name);
        let mut parts = credentials_in(value);
        if is_secret_name(name) || is_private_key(value) || (!is_url && looks_secret()) {
            parts.push(value.clone());
        } else if is_url {
            // A webhook URL has its token in the path, and a DSN has it in place of the user name.
            parts.extend(
                value
                    .split(['/', '?', '&', '=', '@', ':'])
                    .filter(|it| it.len() >= 16 && !it.contains('.') && has_random_word(it))
                    .map(str::to_owned),
            );
        }
        found.extend(parts.into_iter().map(|part| (name.as_str(), part)));
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    fn masked(name: &str, value: &str) -> Vec<String> {
        let variables = Variables::from([(name.to_owned(), value.to_owned())]);
        among(&variables).into_iter().map(|(_, part)| part).collect()
    }

    #[test]
    fn a_password_is_detected_by_its_name_or_its_value() {
        for (name, value) in [
            ("DB_PASSWORD", "sunshine"),
            ("PGPASSWORD", "1234"),
            ("SECRET_KEY_BASE", "abc"),
            ("stripeApiKey", "x"),
            ("STRIPE", "sk_live_4eC39HqLyjWDarjt"),
            ("DB", "s3cr3t-Pa55"),
        ] {
            assert_eq!(masked(name, value), [value], "{name}");
        }
        assert_eq!(masked("DATABASE_URL", "postgres://app:p%40ss@db:5432/app"), ["p%40ss", "p@ss"]);
        assert_eq!(
            masked("HOOK", "https://chat.example/T0/B1/a8Fk29dLq0Zx7Mn3"),
            ["a8Fk29dLq0Zx7Mn3"]
        );
    }

    #[test]
    fn settings_stay_readable() {
        for (name, value) in [
            ("DEBUG", "true"),
            ("PORT", "8080"),
            ("RAILS_ENV", "production"),
            ("REGION", "us-east-1"),
            ("LANG", "en_US.UTF-8"),
            ("APP_URL", "https://shop.example/api/v2"),
            ("MAIL_PASSWORD", "null"),
            ("TOKEN_TTL", "3600"),
            ("KEY_FILE", "/etc/ssl/shop.key"),
            ("AUTHOR", "Ana"),
        ] {
            assert_eq!(masked(name, value), [""; 0], "{name}");
        }
    }
}
