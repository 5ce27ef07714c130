//! `[http.NAME]`: a JSON document that GET reads, PUT writes and DELETE removes.

use std::collections::BTreeMap;

use async_trait::async_trait;
use reqwest::{
    Method, StatusCode, Url,
    header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    client,
    kind::{self, EXTERNAL, Kind},
    schema::{Field, Problem, Shape, optional, required},
};
use crate::{
    engine::{Applied, Editor, Fault, Provider},
    model::{
        Address, Difference, Entry, Fields, Observation, fields,
        text::{root_cause, shorten},
    },
};

const LARGEST_REPLY: usize = 8 << 20;

const FIELDS: &[Field] = &[
    required("url", Shape::Text(|text| parse_url(text).map(drop))),
    optional("body", Shape::Json),
    optional(
        "headers",
        Shape::Map(
            |name| header_name(name).map(drop),
            &Shape::Text(|text| header_value(text).map(drop)),
        ),
    ),
    EXTERNAL,
];

fn parse_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| format!("`{text}` is not a URL that starts with http:// or https://"))
}

fn header_name(name: &str) -> Result<HeaderName, String> {
    name.parse().map_err(|_| "is not a valid header name".to_owned())
}

fn header_value(text: &str) -> Result<HeaderValue, String> {
    text.parse().map_err(|_| "a header's value must be one line of text".to_owned())
}

#[derive(Deserialize)]
struct Document {
    url: String,
    #[serde(default)]
    body: Value,
    #[serde(default)]
    headers: BTreeMap<String, String>,
}

struct Reply {
    status: StatusCode,
    body: Vec<u8>,
}

impl Reply {
    fn is_absent(&self) -> bool {
        matches!(self.status, StatusCode::NOT_FOUND | StatusCode::GONE)
    }

    fn refusal(&self, method: &Method) -> Fault {
        let said = shorten(String::from_utf8_lossy(&self.body).trim(), 120);
        let cause = format!(
            "{method} answered {}{}{said}",
            self.status,
            if said.is_empty() { "" } else { ": " }
        );
        match self.status {
            // A gateway that gave up does not know what the server behind it did.
            StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT => Fault::Unknown(cause),
            _ => Fault::Failed(cause),
        }
    }
}

impl Document {
    async fn send(&self, method: Method) -> Result<Reply, Fault> {
        let url = parse_url(&self.url)?;
        let json = HeaderValue::from_static("application/json");
        let mut headers = HeaderMap::from_iter([(ACCEPT, json.clone())]);
        let mut request = client::for_url(&url)?.request(method.clone(), url.clone());
        if method == Method::PUT {
            headers.insert(CONTENT_TYPE, json);
            request = request.body(self.body.to_string());
        }
        for (name, value) in &self.headers {
            headers.insert(header_name(name)?, header_value(value)?);
        }
        let broken = |error: reqwest::Error| {
            let cause =
                format!("{method} {}: {}", url.origin().ascii_serialization(), root_cause(&error));
            if error.is_connect() || error.is_builder() {
                Fault::Failed(cause)
            } else {
                Fault::Unknown(cause)
            }
        };
        let mut response = request.headers(headers).send().await.map_err(broken)?;
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            body.extend_from_slice(&chunk);
            if body.len() > LARGEST_REPLY {
                return Err(Fault::Unknown(format!("{method} answered with more than 8 MiB")));
            }
        }
        Ok(Reply { status: response.status(), body })
    }

    async fn fetch(&self) -> Result<Option<Value>, String> {
        let fetched = match self.send(Method::GET).await {
            Ok(reply) if reply.is_absent() => Ok(None),
            Ok(reply) if reply.status.is_success() => (serde_json::from_slice(&reply.body)
                .map(Some))
            .map_err(|_| Fault::Failed("GET answered with something other than JSON".to_owned())),
            Ok(reply) => Err(reply.refusal(&Method::GET)),
            Err(fault) => Err(fault),
        };
        fetched.map_err(|(Fault::Failed(cause) | Fault::Unknown(cause))| cause)
    }

    async fn put(&self) -> Result<(), Fault> {
        let reply = self.send(Method::PUT).await?;
        if reply.status.is_success() { Ok(()) } else { Err(reply.refusal(&Method::PUT)) }
    }

    fn drift(&self, found: &Value) -> Vec<Difference> {
        let mut drift = Vec::new();
        compare("body", &self.body, Some(found), &mut drift);
        drift
    }
}

/// Only the fields that are wanted count: servers add their own, inside lists too.
fn compare(field: &str, wanted: &Value, found: Option<&Value>, drift: &mut Vec<Difference>) {
    match (wanted, found) {
        (Value::Object(wanted), Some(Value::Object(found))) => {
            for (key, wanted) in wanted {
                compare(&format!("{field}.{key}"), wanted, found.get(key), drift);
            }
        }
        (Value::Array(wanted), Some(Value::Array(found))) if wanted.len() == found.len() => {
            for (at, (wanted, found)) in wanted.iter().zip(found).enumerate() {
                compare(&format!("{field}.{at}"), wanted, Some(found), drift);
            }
        }
        // JSON has one kind of number, so 1.0 may come back as 1.
        (Value::Number(a), Some(Value::Number(b)))
            if (a.is_f64() || b.is_f64()) && a.as_f64() == b.as_f64() => {}
        _ if Some(wanted) == found => {}
        _ => drift.push(Difference {
            field: field.to_owned(),
            from: Some(wanted.clone()),
            to: found.cloned(),
        }),
    }
}

pub struct Http;

#[async_trait]
impl Provider for Http {
    fn inputs(&self, spec: &Fields) -> Fields {
        kind::own_fields(spec)
    }

    async fn read(&self, entry: &Entry) -> Observation {
        let read = async {
            let document: Document = fields::parse(&entry.inputs)?;
            Ok::<_, String>(match document.fetch().await? {
                None => Observation::Absent,
                Some(body) if entry.external => Observation::present(
                    Vec::new(),
                    fields::of(&json!({ "url": document.url, "body": body })),
                ),
                Some(body) => {
                    Observation::present(document.drift(&body), self.predict(&entry.inputs))
                }
            })
        };
        read.await.unwrap_or_else(Observation::unknown)
    }

    fn editor(&self) -> Option<&dyn Editor> {
        Some(self)
    }
}

#[async_trait]
impl Editor for Http {
    fn identity(&self, inputs: &Fields) -> String {
        let text = inputs.get("url").and_then(Value::as_str).unwrap_or_default();
        parse_url(text).map_or_else(|_| text.to_owned(), String::from)
    }

    /// Less the parts of a URL that do not say where a document is.
    async fn locate(&self, inputs: &Fields) -> String {
        let identity = self.identity(inputs);
        let Ok(mut url) = parse_url(&identity) else { return identity };
        url.set_fragment(None);
        let _ = (url.set_username(""), url.set_password(None));
        if url.host_str() == Some("localhost") {
            let _ = url.set_host(Some("127.0.0.1"));
        }
        url.into()
    }

    fn predict(&self, inputs: &Fields) -> Fields {
        fields::of(&json!({ "url": inputs.get("url") }))
    }

    async fn create(&self, new: &Entry, overwrite: bool) -> Result<Applied, Fault> {
        let document: Document = fields::parse(&new.inputs)?;
        match document.fetch().await? {
            Some(found) if document.drift(&found).is_empty() => {}
            Some(_) if !overwrite => {
                let advice = "remove it, or say `adopt = true` to overwrite it";
                return Err(format!("{} exists with other content; {advice}", document.url).into());
            }
            _ => document.put().await?,
        }
        Ok(Applied { outputs: self.predict(&new.inputs), ..Applied::default() })
    }

    async fn update(&self, _: &Entry, new: &Entry) -> Result<Applied, Fault> {
        fields::parse::<Document>(&new.inputs)?.put().await?;
        Ok(Applied { outputs: self.predict(&new.inputs), ..Applied::default() })
    }

    async fn delete(&self, entry: &Entry) -> Result<(), Fault> {
        let reply = fields::parse::<Document>(&entry.inputs)?.send(Method::DELETE).await?;
        if reply.status.is_success() || reply.is_absent() {
            Ok(())
        } else {
            Err(reply.refusal(&Method::DELETE))
        }
    }
}

impl Kind for Http {
    fn name(&self) -> &'static str {
        "http"
    }

    fn fields(&self) -> &'static [Field] {
        FIELDS
    }

    fn rules(&self, spec: &Fields) -> Vec<Problem> {
        match (kind::is_external(spec), spec.contains_key("body")) {
            (true, true) => {
                vec![Problem::at("body", "has no use on an external document, which is only read")]
            }
            (false, false) => vec![Problem::at("body", "is required")],
            _ => Vec::new(),
        }
    }

    fn outputs(&self, spec: &Fields) -> &'static [&'static str] {
        if kind::is_external(spec) { &["url", "body"] } else { &["url"] }
    }

    fn claims(&self, _: &Address, spec: &Fields) -> Vec<(&'static str, String)> {
        (!kind::is_external(spec)).then(|| ("url", self.identity(spec))).into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn drifted(body: Value, found: &Value) -> Vec<String> {
        let document = Document { url: String::new(), body, headers: BTreeMap::new() };
        document.drift(found).into_iter().map(|difference| difference.field).collect()
    }

    #[test]
    fn drift_is_judged_on_the_named_fields_only() {
        let wanted = json!({"on": true, "rate": 1.0, "rules": [{"to": "a"}]});
        let same = json!({"on": true, "rate": 1, "rules": [{"to": "a", "id": 7}], "etag": "x"});
        assert_eq!(drifted(wanted.clone(), &same), [""; 0]);
        assert_eq!(
            drifted(wanted, &json!({"rate": 2, "rules": []})),
            ["body.on", "body.rate", "body.rules"]
        );
    }

    #[test]
    fn large_integers_are_compared_exactly() {
        assert_eq!(
            drifted(json!(9_007_199_254_740_993_u64), &json!(9_007_199_254_740_992_u64)),
            ["body"]
        );
    }
}
