//! `${{ kind.name.output }}` inside text. `$${{` stands for a literal `${{`.

use std::fmt;

use serde_json::Value;

use super::{Address, Fields, fields};

const OPEN: &str = "${{";

/// One output of another resource, or a field inside that output.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub address: Address,
    /// Never empty: the output's name comes first.
    pub path: Vec<String>,
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{OPEN} {}.{} }}}}", self.address, self.path.join("."))
    }
}

enum Piece<'a> {
    Text(&'a str),
    Reference(Reference),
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
            .ok_or("`${{` is never closed with `}}`; write `$${{` for the characters themselves")?;
        found.extend([Piece::Text(before), Piece::Reference(reference(inner.trim())?)]);
        text = rest;
    }
    found.push(Piece::Text(text));
    found.retain(|piece| !matches!(piece, Piece::Text("")));
    Ok(found)
}

fn reference(inner: &str) -> Result<Reference, String> {
    match inner.split('.').collect::<Vec<_>>().as_slice() {
        [kind, name, path @ ..] if !path.is_empty() && !path.contains(&"") => Ok(Reference {
            address: Address::new(kind, name).map_err(|error| error.to_string())?,
            path: path.iter().map(|&key| key.to_owned()).collect(),
        }),
        _ => Err(format!(
            "`{inner}` is not a reference: write kind.name.output, as in file.config.path"
        )),
    }
}

/// Whether the text's final form is only known once references are resolved.
pub fn is_template(text: &str) -> bool {
    text.contains(OPEN)
}

pub fn references(text: &str) -> Result<Vec<Reference>, String> {
    let keep = |piece| match piece {
        Piece::Reference(reference) => Some(reference),
        Piece::Text(_) => None,
    };
    Ok(pieces(text)?.into_iter().filter_map(keep).collect())
}

/// Replaces each reference in each text with the text of its value.
pub fn fill(
    template: &Fields,
    lookup: &mut impl FnMut(&Reference) -> Result<Value, String>,
) -> Result<Fields, String> {
    template.iter().map(|(key, value)| Ok((key.clone(), fill_value(value, lookup)?))).collect()
}

fn fill_value(
    value: &Value,
    lookup: &mut impl FnMut(&Reference) -> Result<Value, String>,
) -> Result<Value, String> {
    Ok(match value {
        Value::String(text) if is_template(text) => {
            let mut filled = String::new();
            for piece in pieces(text)? {
                match piece {
                    Piece::Text(text) => filled.push_str(text),
                    Piece::Reference(reference) => filled += &fields::show(&lookup(&reference)?),
                }
            }
            filled.into()
        }
        Value::Array(items) => {
            items.iter().map(|item| fill_value(item, lookup)).collect::<Result<_, _>>()?
        }
        Value::Object(inner) => fill(inner, lookup)?.into(),
        plain => plain.clone(),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn filled(text: &str) -> Result<Value, String> {
        let mut lookup = |r: &Reference| Ok(json!(format!("<{} {}>", r.address, r.path.join("/"))));
        fill(&fields::of(&json!({"x": [text]})), &mut lookup).map(|f| f["x"][0].clone())
    }

    #[test]
    fn references_are_filled_and_shell_variables_are_not() {
        assert_eq!(filled("$A ${B} ${{file.c.path}}!").unwrap(), "$A ${B} <file.c path>!");
        assert_eq!(filled("${{ http.d.body.id }}").unwrap(), "<http.d body/id>");
        assert_eq!(filled("$${{ file.c.path }}").unwrap(), "${{ file.c.path }}");
    }

    #[test]
    fn broken_references_are_errors() {
        for bad in ["${{ file.c.path", "${{ file.c }}", "${{}}", "${{ file.c. }}", "${{ a b.c.d }}"]
        {
            assert!(filled(bad).is_err(), "{bad}");
        }
    }

    proptest! {
        #[test]
        fn escaped_text_comes_back_unchanged(text in r"[a$.{} é]{0,20}") {
            prop_assert_eq!(filled(&text.replace("${{", "$${{")).unwrap(), text);
        }
    }
}
