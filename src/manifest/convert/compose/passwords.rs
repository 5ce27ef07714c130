//! Finds the passwords in a variable or a command.

use std::{ops::Range, path::Path, sync::LazyLock};

use regex::Regex;

use crate::secrets::likely;

/// Each pattern's last group that matches is a password. If the pattern has a group `name`, that
/// holds only when the name suggests one. `\x00` ends an argument, `WORDS` is any further
/// arguments, and `GAPVALUE` is the next argument, with or without quotes.
const PATTERNS: [&str; 16] = [
    r"://[^/\s\x00:@]*:([^/\s\x00]+)@",
    r"://[^/\s\x00:@]+:([^\s\x00@:]*[^\s\x00@:0-9/][^\s\x00@:]*/[^\s\x00@:]*)@[\w.-]+(?::\d+|/)",
    r"[\w.-]+:([^\s\x00]+)@(?:tcp|unix)?\(",
    r"jdbc:oracle:\w+:[\w.-]+/([^\s\x00@]+)@",
    r"(?i)<[\w.-]*(?:password|secret)>([^<\x00]+)</",
    r"\bmc[ \x00](?:alias[ \x00]set|config[ \x00]host[ \x00]add)(?:[ \x00]+[^\s\x00;&|]+){3}GAPVALUE",
    r"(?:^|\x00)--?(?<name>[\w.-]+)=([^\x00]+)",
    r#"(?<name>[A-Za-z][\w.-]*)(?:["'\]]* ?= ?|["']: *|: +)(?:"([^"\x00]+)"|'([^'\x00]+)')"#,
    r#"(?:^|[\s\x00;&?,"'(=])-*(?<name>[A-Za-z][\w.-]*)(?:=| = |: +)([^\s\x00;&"',?=][^\s\x00;&"',]*)"#,
    r"(?:^|[\s\x00])--(?<name>[\w.-]+)GAPVALUE",
    r"(?:[ \x00]-password|\brequirepass|\bmasterauth|\bBearer|\bAuthorization: Basic)GAPVALUE",
    r#"\b(?:mysql|mariadb)[\w-]*WORDS[ \x00]-p(?:"([^"\x00]+)"|'([^'\x00]+)'|([^\s\x00;&|"']+))"#,
    r"\b(?:(?:redis|valkey)-cliWORDS[ \x00]-a|sqlcmdWORDS[ \x00]-P)GAPVALUE",
    r"\b(?:mongo|mongosh|mongodump|mongorestore|cqlsh|sshpass)WORDS[ \x00]-pGAPVALUE",
    r#"\bcurlWORDS[ \x00](?:-u|--user)[ \x00]["']?[^\s\x00:]+:([^\s\x00"']+)"#,
    r"(?i)\b(?:password|identified by) '([^'\x00]+)'",
];

/// Words in the name of a value that looks random but is public.
const DIGEST_WORDS: [&str; 8] =
    ["checksum", "commit", "digest", "ref", "revision", "sha", "sha256", "tag"];

/// Words that suggest a password only at the end of a name.
const TOPICS: [&str; 6] = ["AUTH", "Auth", "auth", "COOKIE", "Cookie", "cookie"];

static COMPILED: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    let value = r#"(?:\x00([^\x00-][^\x00]*)| +"([^"\x00]+)"| +'([^'\x00]+)'| +([^\s\x00;&|"'-][^\s\x00;&|"']*))"#;
    let whole = |it: &str| it.replace("GAPVALUE", value).replace("WORDS", r"[^;&|\n]{0,200}?");
    PATTERNS.iter().filter_map(|pattern| Regex::new(&whole(pattern)).ok()).collect()
});

/// Returns whether all of `value` is a password, judging by its name or by its look.
pub fn is_password(name: &str, value: &str) -> bool {
    let words = name.to_lowercase();
    let is_digest = words.split(['_', '-', '.']).any(|word| DIGEST_WORDS.contains(&word));
    let is_token = value.len() >= 20
        && !is_digest
        && value.chars().all(|c| c.is_ascii_alphanumeric() || "+/=_-".contains(c))
        && value.matches(|c: char| c.is_ascii_digit()).count() >= 3
        && is_flagged(name, value);
    let is_address = value.starts_with("http://") || value.starts_with("https://");
    let is_named = is_password_name(name) && !likely::is_plain_value(value) && !is_address;
    likely::is_private_key(value) || ((is_named || is_token) && !is_path(value))
}

/// Like [`is_password`] for a value that was kept out of the Compose file, where doubt is enough.
pub fn may_be_secret(name: &str, value: &str) -> bool {
    is_password(name, value) || (is_flagged(name, value) && !is_path(value))
}

/// Like [`is_password`], but only for a name that leaves no doubt.
pub fn is_surely_password(name: &str, value: &str) -> bool {
    let lower = name.to_lowercase();
    ["passwd", "password", "secret", "token"].iter().any(|it| lower.ends_with(it))
        && is_password(name, value)
}

fn is_password_name(name: &str) -> bool {
    let lower = name.to_lowercase();
    // `BASIC_AUTH` is a password, but `AUTH_BACKEND` is a setting.
    let is_setting = !["auth", "authorization", "cookie"].iter().any(|it| lower.ends_with(it))
        && !likely::is_secret_name(
            &TOPICS.iter().fold(name.to_owned(), |name, it| name.replace(it, "")),
        );
    (likely::is_secret_name(name) && !is_setting)
        || (["pass", "rootpw", "psk", "dbroot"].iter().any(|it| lower.ends_with(it))
            && !["bypass", "compass", "proxy_pass"].iter().any(|it| lower.ends_with(it)))
}

fn is_flagged(name: &str, value: &str) -> bool {
    !likely::among(&[(name.to_owned(), value.to_owned())].into()).is_empty()
}

/// A key in Base64 can begin with a slash too, but it is long and has capitals.
fn is_path(value: &str) -> bool {
    ["/", "./", "../", "~/"].iter().any(|start| value.starts_with(start))
        && !value.contains(['+', '='])
        && (value.len() < 16
            || value.contains('.')
            || !value.contains(char::is_uppercase)
            || Path::new(value).exists())
}

/// Returns where `text` has passwords: in URLs, in pairs such as `password=…`, and after the options
/// of well-known programs.
pub fn within(text: &str) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    for groups in COMPILED.iter().flat_map(|pattern| pattern.captures_iter(text)) {
        let Some(value) = groups.iter().flatten().last() else { continue };
        let is_meant = groups.name("name").is_none_or(|name| {
            is_password_name(name.as_str()) && is_password(name.as_str(), value.as_str())
        });
        let is_scheme = ["Basic", "Bearer"].contains(&value.as_str());
        if is_meant && !is_scheme && !is_for_the_shell(value.as_str()) {
            found.push(value.range());
        }
    }
    // A webhook has its token in the path, and a DSN in place of the user.
    if text.contains("://") && !text.contains([' ', '\n', '\0']) {
        for (_, token) in likely::among(&[(String::new(), text.to_owned())].into()).iter().take(8) {
            let is_random = token.len() >= 16 && token.contains(|c: char| c.is_ascii_digit());
            found.extend(text.find(token).filter(|_| is_random).map(|at| at..at + token.len()));
        }
    }
    found
}

/// Returns whether the value only names a variable or a command that has the password.
fn is_for_the_shell(value: &str) -> bool {
    let name = value.trim_start_matches('\\').strip_prefix('$');
    value.starts_with('`')
        || name.is_some_and(|name| {
            name.starts_with(['{', '('])
                || name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(text: &str) -> Vec<String> {
        let text = text.replace('|', "\0");
        let mut all: Vec<_> = within(&text).into_iter().map(|at| text[at].to_owned()).collect();
        all.dedup();
        all
    }

    #[test]
    fn passwords_are_found_where_programs_take_them() {
        assert_eq!(COMPILED.len(), PATTERNS.len());
        for text in [
            "postgres://app:sesame@db/app",
            "redis://:sesame@cache:6379",
            "app:sesame@tcp(db:3306)/app",
            "Host=db;Password=sesame;Pooling=true",
            "jdbc:mysql://db/app?user=app&password=sesame&ssl=false",
            "-Xmx1g -Ddb.password=sesame",
            r#"{"user": "a", "password": "sesame"}"#,
            "rails['smtp_password'] = 'sesame'",
            "serve|--admin-token=sesame|",
            "redis-server|--save|60|--requirepass|sesame|",
            "serve --verbose --password sesame",
            "serve -password sesame",
            "exporter:sesame@(db:3306)/",
            "jdbc:oracle:thin:scott/sesame@db",
            "<password>sesame</password>",
            "mc alias set m http://minio:9000 admin sesame; mc mb m/b",
            "mysqladmin|ping|-h|db|-psesame|",
            "redis-cli -a 'sesame' ping",
            "sh|-c|PGPASSWORD=sesame psql|",
            "curl -fs -u elastic:sesame localhost:9200",
            "psql -c \"ALTER USER app PASSWORD 'sesame'\"",
        ] {
            assert_eq!(found(text), ["sesame"], "{text}");
        }
        assert_eq!(found("amqp://app:se/same@mq:5672"), ["se/same"]);
    }

    #[test]
    fn settings_and_references_are_not_passwords() {
        for text in [
            "http://auth:9999/users/a@example.org",
            "mysqladmin ping -p$MYSQL_ROOT_PASSWORD",
            "redis-cli -a \"${PASSWORD}\" ping",
            "serve|--tls-key|/etc/tls.key|--auth|--password-file=pw|",
            "mkdir -p data",
            "mongodb://db/app?authSource=admin",
            "mysqld|--default-authentication-plugin=mysql_native_password|",
        ] {
            assert_eq!(found(text), [""; 0], "{text}");
        }
    }
}
