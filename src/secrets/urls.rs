//! Detects secrets whose characters would break the URL that they are inserted into.

use serde_json::Value;

use super::Vault;
use crate::model::{
    Fields, fields,
    quoting::Syntax,
    secret_ref::{self, Form},
};

/// Returns whether a value between these two texts would end its URL component early, or be wrongly
/// percent-decoded.
fn breaks(before: &str, value: &str, after: &str) -> bool {
    let is_end = |c: char| c.is_whitespace() || "\"'<>".contains(c);
    let Some((_, start)) = before.rsplit(is_end).next().and_then(|it| it.split_once("://")) else {
        return false;
    };
    let rest = after.split(is_end).next().unwrap_or_default();
    let is_login = !start.contains(['/', '?', '@'])
        && rest.split(['/', '?']).take(1).any(|it| it.contains('@'));
    let reserved = match (is_login, start.contains('?') && start.ends_with('=')) {
        (true, _) => "@/?#[]\\",
        (_, true) => "&#+",
        _ => return false,
    };
    let is_escape =
        |it: &str| it.len() >= 2 && it.bytes().take(2).all(|byte| byte.is_ascii_hexdigit());
    value.contains(|c: char| c.is_whitespace() || reserved.contains(c))
        || !value.split('%').skip(1).all(is_escape)
}

impl Vault {
    /// Fails on the first field of `sealed` in which a secret would break a URL, unless the same
    /// text is already in `applied`. Fields whose `syntax` is a URL are skipped, because they
    /// encode values automatically.
    pub fn check_urls(
        &self,
        sealed: &Fields,
        applied: &Fields,
        syntax: impl Fn(&str) -> Syntax,
    ) -> Result<(), String> {
        if !fields::mention(sealed, "://") {
            return Ok(());
        }
        let mut known = Vec::new();
        let _ = fields::rewrite(applied, &mut |_, text| {
            known.push(text.to_owned());
            Ok(Value::Null)
        });
        let mut check = |field: &str, text: &str| {
            let pieces = secret_ref::split(text);
            let joined = |pieces: &[(&str, _)]| {
                pieces.iter().map(|(text, _)| *text).collect::<Vec<_>>().join("x")
            };
            for (at, (_, secret)) in pieces.iter().enumerate() {
                if let Some(secret) = secret.as_ref().filter(|it| it.form == Form::Plain)
                    && !syntax(field).is_url()
                    && self.value_of(secret).is_ok_and(|value| {
                        breaks(&joined(&pieces[..=at]), &value, &joined(&pieces[at + 1..]))
                    })
                    && !known.iter().any(|it| it == text)
                {
                    let reference = match secret.encrypted {
                        Some(_) => "put `| url` after its reference".to_owned(),
                        None => format!("write ${{{{ secret.{} | url }}}}", secret.name),
                    };
                    return Err(format!(
                        "{field}: the secret {} has a character that would break this URL; {reference}",
                        secret.name
                    ));
                }
            }
            Ok(Value::Null)
        };
        fields::rewrite(sealed, &mut check).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::breaks;

    #[test]
    fn only_a_value_that_would_change_the_url_counts() {
        for value in ["p@ss", "a/b", "a#b", "50%", "a b"] {
            assert!(breaks("url = postgres://shop:", value, "@db/shop\n"), "{value}");
        }
        assert!(breaks("https://api.example/?key=", "a&b", ""));
        for (before, value, after) in [
            ("postgres://shop:", "p%40ss:$!", "@db"),
            ("postgres://", "shop:p@db/shop", ""),
            ("https://api.example/", "a/b", ""),
            ("see https://example.org password=", "p@ss", "@"),
        ] {
            assert!(!breaks(before, value, after), "{value}");
        }
    }
}
