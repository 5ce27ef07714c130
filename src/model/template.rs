//! Templates: `${{ kind.name.output }}`, `${{ var.NAME }}` and `${{ secret.NAME }}` inside text.
//! `$${{` is a literal `${{`. With `| url` after a reference, its value is percent-encoded.

use std::fmt;

use serde_json::Value;

use super::{
    Address, Fields, Planned, fields,
    limits::{MAX_RECORD_BYTES, RECORD_TOO_LARGE},
    planned::UNKNOWN,
    quoting::{Composer, Syntax},
    secret_ref::{self, SecretRef},
};

const OPEN: &str = "${{";

/// The kind of variable records.
pub const VAR: &str = "var";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reference {
    /// One output of another resource, or a field inside it. The output's name comes first in `path`.
    Output {
        address: Address,
        path: Vec<String>,
    },
    /// A variable, by the address of its record.
    Var(Address),
    Secret(String),
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Output { address, path } => write!(f, "{OPEN} {address}.{} }}}}", path.join(".")),
            Self::Var(address) => write!(f, "{OPEN} {address} }}}}"),
            Self::Secret(name) => write!(f, "{OPEN} secret.{name} }}}}"),
        }
    }
}

enum Piece<'a> {
    Text(&'a str),
    Reference(Reference, Option<Filter>),
}

#[derive(Clone, Copy)]
enum Filter {
    Url,
}

fn pieces(mut text: &str) -> Result<Vec<Piece<'_>>, String> {
    let mut found = Vec::new();
    while let Some((before, after)) = text.split_once(OPEN) {
        if let Some(before) = before.strip_suffix('$') {
            found.extend([Piece::Text(before), Piece::Text(OPEN)]);
            text = after;
            continue;
        }
        let (inner, rest) = after
            .split_once("}}")
            .ok_or("`${{` is never closed with `}}`; write `$${{` for a literal `${{`")?;
        let (inner, filter) =
            match inner.split_once('|').map(|(inner, filter)| (inner, filter.trim())) {
                None => (inner, None),
                Some((inner, "url")) => (inner, Some(Filter::Url)),
                Some((_, other)) => {
                    return Err(format!("`{other}` is not a filter; the only one is `url`"));
                }
            };
        found.extend([Piece::Text(before), Piece::Reference(reference(inner.trim())?, filter)]);
        text = rest;
    }
    found.push(Piece::Text(text));
    found.retain(|piece| !matches!(piece, Piece::Text("")));
    Ok(found)
}

fn reference(inner: &str) -> Result<Reference, String> {
    match inner.split('.').collect::<Vec<_>>().as_slice() {
        ["secret", name] if !name.is_empty() && name.chars().all(super::is_name_character) => {
            Ok(Reference::Secret((*name).to_owned()))
        }
        [VAR, name] => Address::new(VAR, name).map(Reference::Var).map_err(|it| it.to_string()),
        [kind, name, path @ ..] if !path.is_empty() && !path.contains(&"") => {
            Ok(Reference::Output {
                address: Address::new(kind, name).map_err(|error| error.to_string())?,
                path: path.iter().map(|&key| key.to_owned()).collect(),
            })
        }
        _ => Err(format!(
            "`{inner}` is not a reference: write kind.name.output, as in file.config.path, var.NAME or secret.NAME"
        )),
    }
}

/// Whether the text's final form is only known once references are resolved.
pub fn is_template(text: &str) -> bool {
    text.contains(OPEN)
}

/// Returns the template that expands to exactly this text.
pub fn escaped(text: &str) -> String {
    text.replace(OPEN, "$${{")
}

pub fn references(text: &str) -> Result<Vec<Reference>, String> {
    let keep = |piece| match piece {
        Piece::Reference(reference, _) => Some(reference),
        Piece::Text(_) => None,
    };
    Ok(pieces(text)?.into_iter().filter_map(keep).collect())
}

/// A template with its references replaced.
pub struct Filled {
    /// Unknown values appear as the text that a plan shows for them.
    pub fields: Fields,
    /// Set if some values are only known after apply.
    pub partial: Option<Planned>,
}

/// Replaces each reference with its value, quoted for the syntax of its field.
pub fn fill(
    template: &Fields,
    syntax: impl Fn(&str) -> Syntax,
    mut lookup: impl FnMut(&Reference) -> Planned,
) -> Result<Filled, String> {
    if !fields::mention(template, OPEN) {
        return Ok(Filled { fields: template.clone(), partial: None });
    }
    // The size is counted while filling in, because a few references can expand to gigabytes.
    let mut filled_in = 0;
    let mut count = |field: &str, bytes: usize| {
        filled_in += bytes as u64;
        if filled_in > MAX_RECORD_BYTES {
            Err(format!("{field}: {RECORD_TOO_LARGE}"))
        } else {
            Ok(())
        }
    };
    let planned = Planned::from_strings("", &template.clone().into(), &mut |field, text| {
        if !is_template(text) {
            return Ok(Planned::Known(text.into()));
        }
        let (syntax, pieces) = (syntax(field), pieces(text)?);
        if let (Syntax::Json, [Piece::Reference(only, None)]) = (syntax, &pieces[..]) {
            let value = lookup(only);
            return count(field, fields::show(&value.shown()).len()).map(|()| value);
        }
        let (mut composer, mut is_known) = (Composer::new(syntax), true);
        for (at, piece) in pieces.iter().enumerate() {
            let before = composer.text.len();
            match piece {
                Piece::Text(text) => composer.literal(text),
                Piece::Reference(reference, filter) => match lookup(reference) {
                    value if value.is_known() => {
                        insert(
                            &mut composer,
                            &filtered(&value.shown(), *filter, syntax),
                            &pieces[at..],
                        )
                        .map_err(|why| format!("{field}: the value of {reference} {why}"))?;
                    }
                    _ => {
                        composer.placeholder(UNKNOWN);
                        is_known = false;
                    }
                },
            }
            count(field, composer.text.len().saturating_sub(before))?;
        }
        Ok(if is_known {
            Planned::Known(composer.text.into())
        } else {
            Planned::Unknown(composer.text)
        })
    })?;
    let fields = planned.shown().as_object().map(Fields::from).unwrap_or_default();
    Ok(Filled { fields, partial: (!planned.is_known()).then_some(planned) })
}

/// Replaces each reference with the text that `lookup` returns, without quoting.
pub fn fill_plain(
    template: &Fields,
    lookup: impl Fn(&Reference) -> String,
) -> Result<Fields, String> {
    Ok(fill(template, |_| Syntax::Plain, |it| Planned::Known(lookup(it).into()))?.fields)
}

/// Applies the filter. A URL field skips it, because it already encodes every value.
fn filtered(value: &Value, filter: Option<Filter>, syntax: Syntax) -> String {
    match filter {
        Some(Filter::Url) if !syntax.is_url() => secret_ref::url_encoded(&fields::show(value)),
        _ => fields::show(value),
    }
}

/// Appends a value. Secret references are inserted unquoted; their values are quoted when they are
/// substituted.
fn insert(composer: &mut Composer, value: &str, ahead: &[Piece]) -> Result<(), &'static str> {
    let (is_base, parts) = (composer.wants_base(), secret_ref::split(value));
    for (at, (text, secret)) in parts.iter().enumerate() {
        if is_base {
            composer.literal(text);
        } else if !text.is_empty() || value.is_empty() {
            composer.value(text)?;
        }
        if let Some(secret) = secret {
            let own = parts[at + 1..].iter().filter(|_| is_base).map(|(text, _)| *text);
            let written =
                ahead.iter().map(|piece| if let Piece::Text(text) = piece { *text } else { "" });
            let pinned = secret.pinned || composer.locates(&own.chain(written).collect::<String>());
            composer.placeholder(&SecretRef { pinned, ..secret.clone() }.to_string());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn filled_as(syntax: Syntax, text: &str) -> Result<Value, String> {
        let lookup = |reference: &Reference| {
            let known = match reference {
                Reference::Output { path, .. } if path == &["port"] => Some(json!(80)),
                Reference::Output { path, .. } if path == &["later"] => None,
                Reference::Output { address, path } => {
                    Some(json!(format!("<{address} {}>", path.join("/"))))
                }
                Reference::Var(address) => Some(json!(format!("<{address}>"))),
                Reference::Secret(name) => {
                    Some(secret_ref::SecretRef::new(name, "0123456789abcdef").to_string().into())
                }
            };
            known.map_or_else(Planned::unknown, Planned::Known)
        };
        fill(&fields::of(&json!({ "x": text })), |_| syntax, lookup)
            .map(|all| all.fields["x"].clone())
    }

    fn filled(text: &str) -> Result<Value, String> {
        filled_as(Syntax::Plain, text)
    }

    #[test]
    fn references_are_filled_and_shell_variables_are_not() {
        assert_eq!(filled("$A ${B} ${{file.c.path}}!").unwrap(), "$A ${B} <file.c path>!");
        assert_eq!(filled("${{ http.d.body.id }}").unwrap(), "<http.d body/id>");
        assert_eq!(filled("$${{ file.c.path }}").unwrap(), "${{ file.c.path }}");
    }

    #[test]
    fn values_are_quoted_and_placeholders_are_not() {
        assert_eq!(
            filled_as(Syntax::Shell, "a ${{ b.c.d }} ${{ b.c.later }} ${{ secret.E }}").unwrap(),
            "a '<b.c d>' (known after apply) ${{ secret.E#0123456789abcdef }}"
        );
    }

    #[test]
    fn a_secret_is_pinned_where_it_identifies_the_resource() {
        let url = "http://u:${{ secret.A }}@${{ secret.B }}/${{ secret.C }}?k=${{ secret.D }}";
        let secret_refs = secret_ref::within(&filled_as(Syntax::Locator, url).unwrap());
        assert_eq!(
            secret_refs.iter().map(|secret| secret.pinned).collect::<Vec<_>>(),
            [false, true, true, false]
        );
    }

    #[test]
    fn only_in_json_does_a_lone_reference_keep_its_type() {
        assert_eq!(filled_as(Syntax::Json, "${{ a.b.port }}").unwrap(), 80);
        assert_eq!(filled_as(Syntax::Json, ":${{ a.b.port }}").unwrap(), ":80");
        assert_eq!(filled("${{ a.b.port }}").unwrap(), "80");
    }

    #[test]
    fn broken_references_are_errors() {
        for bad in ["${{ file.c.path", "${{ file.c }}", "${{}}", "${{ file.c. }}", "${{ a b.c.d }}"]
        {
            assert!(filled(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn fuzzed_templates_have_the_references_that_they_print() {
        let samples = [
            "a '${{ file.c.path }}' \"${{var.v}}\" $${{ x }}",
            "http://u:${{ secret.A }}@h/${{ a.b.c.d }}",
        ];
        crate::fuzz::run(&samples, |text| {
            assert_eq!(filled(&escaped(text)).unwrap(), text);
            assert_eq!(references(text).is_ok(), filled(text).is_ok());
            let Ok(found) = references(text) else { return false };
            let printed: String = found.iter().map(ToString::to_string).collect();
            assert_eq!(references(&printed).unwrap(), found);
            [Syntax::Shell, Syntax::Locator, Syntax::Json]
                .map(|it| filled_as(it, text))
                .iter()
                .all(Result::is_ok)
        });
    }

    proptest! {
        #[test]
        fn escaped_text_comes_back_unchanged(text in r"[a$.{} é]{0,20}") {
            prop_assert_eq!(filled(&escaped(&text)).unwrap(), text);
        }
    }
}
