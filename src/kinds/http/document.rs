//! Reads and writes one document. If the server provides an `ETag`, each write is conditional on
//! the read that it was based on.

use std::{collections::BTreeMap, time::Duration};

use percent_encoding::percent_decode_str;
use reqwest::{
    Method, StatusCode, Url,
    header::{
        ACCEPT, CONTENT_TYPE, ETAG, HeaderMap, HeaderName, HeaderValue, IF_MATCH, IF_NONE_MATCH,
        LOCATION,
    },
};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::{sleep, timeout_at};

use super::exchange::{Reply, Request};
use crate::{
    engine::{Before, Call, Fault},
    kinds::backup,
    model::{Address, Difference, Entry, Fields, fields, quoting::percent_encoded},
    os::{Folder, clock, http_client},
};

/// The placeholder in `url` for the server-assigned id.
pub const ID_PLACEHOLDER: &str = "{id}";
pub const ID: &str = "id";

/// The maximum number of attempts for a write that conflicts with other changes.
const TRIES: usize = 5;
/// The first and the longest polling interval while waiting for an accepted write to become
/// visible.
const FIRST_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

pub fn parse_url(text: &str) -> Result<Url, String> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or_else(|| format!("`{text}` is not a URL that starts with http:// or https://"))
}

/// Returns whether a value is a usable id. A non-integer number may have been rounded, and an empty
/// or dot segment would make the URL point at the collection.
fn is_id(id: &Value) -> bool {
    id.is_i64()
        || id.is_u64()
        || id.as_str().is_some_and(|text| !matches!(text.trim(), "" | "." | ".."))
}

pub fn with_id(url: &str, id: Option<&Value>) -> Option<String> {
    Some(url.replace(ID_PLACEHOLDER, &percent_encoded(&fields::show(id.filter(|id| is_id(id))?))))
}

#[derive(Clone, Deserialize)]
pub struct Document {
    pub url: String,
    pub create_url: Option<String>,
    pub id_field: Option<String>,
    #[serde(default)]
    pub body: Value,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// Whether the document existed before trueup managed it. If so, fields that the record does
    /// not name are preserved.
    #[serde(skip)]
    pub is_found: bool,
}

pub struct Found {
    pub body: Value,
    pub etag: Option<HeaderValue>,
}

type Condition = Option<(HeaderName, HeaderValue)>;

/// Name prefixes of the fields that servers add automatically.
const SERVER_FIELD_PREFIXES: &[&str] = &[
    "_", "created", "etag", "href", "links", "meta", "modified", "revision", "updated", "uuid",
    "version",
];

/// The folder and address under which a document is backed up before its content is lost.
type Backup<'a> = (&'a Folder, &'a Address);

impl Document {
    /// Returns the document that an entry describes.
    pub fn of(entry: &Entry) -> Result<Self, String> {
        let mut document: Self = fields::parse(&entry.inputs)?;
        if document.create_url.is_some() {
            document.url = with_id(&document.url, entry.outputs.get(ID))
                .ok_or("the document's id is unknown")?;
        }
        Ok(document)
    }

    pub fn drift(&self, found: &Found) -> Vec<Difference> {
        fields::drift("body", &self.body, Some(&found.body))
    }

    async fn send(
        &self,
        method: Method,
        url: &str,
        body: &Value,
        condition: Condition,
        call: &Call<'_>,
    ) -> Result<Reply, Fault> {
        let json = HeaderValue::from_static("application/json");
        let body = [Method::PUT, Method::POST].contains(&method).then(|| body.to_string());
        let mut headers = HeaderMap::from_iter([(ACCEPT, json.clone())]);
        headers.extend(body.as_ref().map(|_| (CONTENT_TYPE, json)));
        headers.extend(condition);
        headers.extend(http_client::headers(&self.headers)?);
        Request { method, url: parse_url(url)?, headers, body }.send(call).await
    }

    pub async fn fetch(&self, call: &Call<'_>) -> Result<Option<Found>, String> {
        let reply = self
            .send(Method::GET, &self.url, &Value::Null, None, call)
            .await
            .map_err(Fault::cause)?;
        if reply.is_absent() {
            Ok(None)
        } else if matches!(reply.status, StatusCode::OK | StatusCode::NON_AUTHORITATIVE_INFORMATION)
        {
            Ok(Some(Found { body: reply.json()?, etag: reply.headers.get(ETAG).cloned() }))
        } else {
            Err(reply.refusal(call).cause())
        }
    }

    /// Returns the body to PUT in place of `found`.
    fn body_over(&self, old: Option<&Self>, found: Option<&Found>) -> Value {
        let table = |body: &Value| body.as_object().map(Fields::from);
        let theirs = found.filter(|_| self.is_found).and_then(|found| table(&found.body));
        let Some((theirs, ours)) = theirs.zip(table(&self.body)) else { return self.body.clone() };
        let applied = old.and_then(|old| table(&old.body)).unwrap_or_default();
        fields::merge(&Fields::new(), &ours, &fields::merge(&applied, &ours, &theirs)).into()
    }

    /// Returns whether a write would drop fields that trueup did not write, ignoring those that
    /// servers add automatically.
    fn would_drop_fields(&self, old: Option<&Self>, found: &Found) -> bool {
        let names = |body: &Value| {
            let table = body.as_object().map(Fields::from).unwrap_or_default();
            fields::flatten(&table).into_iter().map(|(name, _)| name).collect::<Vec<_>>()
        };
        let ours: Vec<_> = old.into_iter().chain([self]).flat_map(|it| names(&it.body)).collect();
        let is_theirs = |name: &String| {
            let lower = name.to_lowercase();
            !ours.iter().any(|it| fields::overlap(it, name))
                && !SERVER_FIELD_PREFIXES.iter().any(|start| lower.starts_with(start))
                && lower != "id"
        };
        !self.is_found && names(&found.body).iter().any(is_theirs)
    }

    /// Reads the document, and sends `method` if `is_due` returns true for it. Returns whether it
    /// wrote. If the document changes in between, reads and decides again. `old` is the last
    /// applied state.
    async fn write(
        &self,
        method: Method,
        old: Option<&Self>,
        (folder, address): Backup<'_>,
        call: &Call<'_>,
        is_due: impl Fn(Option<&Found>) -> Result<bool, String>,
    ) -> Result<bool, Fault> {
        let mut refused: Condition = None;
        for attempt in 0..TRIES {
            let has_just_looked = attempt == 0 && call.before == Before::Absent;
            let fetched = if has_just_looked { Ok(None) } else { self.fetch(call).await };
            let found = match fetched {
                // A document that cannot be read may still need to be deleted.
                Err(_) if method == Method::DELETE => Some(Found { body: Value::Null, etag: None }),
                fetched => fetched?,
            };
            if !is_due(found.as_ref())? {
                return Ok(false);
            }
            let is_lost = |found: &&Found| {
                let is_edited = !self.drift(found).is_empty()
                    && old.is_none_or(|old| call.is_edited(old.drift(found)));
                !found.body.is_null() && (is_edited || self.would_drop_fields(old, found))
            };
            if let Some(lost) = found.as_ref().filter(is_lost) {
                backup::keep(folder, address, format!("{:#}\n", lost.body).into(), call).await?;
            }
            let body = self.body_over(old, found.as_ref());
            let condition = match found {
                Some(found) => found.etag.map(|etag| (IF_MATCH, etag)),
                None => Some((IF_NONE_MATCH, HeaderValue::from_static("*"))),
            };
            // Some servers accept their weak ETags in conditions, and others never match them. Drop
            // the condition if the same weak tag has already been rejected.
            let is_useless = |(_, tag): &_| {
                refused == condition && HeaderValue::as_bytes(tag).starts_with(b"W/")
            };
            let condition = condition.clone().filter(|condition| !is_useless(condition));
            let reply =
                self.send(method.clone(), &self.url, &body, condition.clone(), call).await?;
            let is_delete = method == Method::DELETE;
            if reply.is_done() || (is_delete && reply.is_absent()) {
                return Ok(true);
            }
            if reply.is_accepted() {
                let shows = |found: Option<&Found>| {
                    found.map_or(is_delete, |it| !is_delete && self.drift(it).is_empty())
                };
                return self.wait_until(shows, &reply, call).await.map(|()| true);
            }
            if reply.status != StatusCode::PRECONDITION_FAILED || condition.is_none() {
                return Err(reply.refusal(call));
            }
            refused = condition;
        }
        Err(format!(
            "{method} returned 412 {TRIES} times; another client keeps changing the document"
        )
        .into())
    }

    /// Polls until a write that the server only accepted becomes visible. Before that, a read would
    /// cause the write to be repeated.
    async fn wait_until(
        &self,
        shows: impl Fn(Option<&Found>) -> bool,
        reply: &Reply,
        call: &Call<'_>,
    ) -> Result<(), Fault> {
        let has_effect = async {
            for attempt in 0.. {
                match self.fetch(call).await {
                    Ok(found) if shows(found.as_ref()) => break,
                    _ => {
                        sleep(clock::back_off(attempt, FIRST_POLL_INTERVAL, MAX_POLL_INTERVAL))
                            .await;
                    }
                }
            }
        };
        let waited = timeout_at(call.deadline - call.limit / 10, has_effect);
        match call.cancel.run_until_cancelled(waited).await {
            Some(Ok(())) => Ok(()),
            _ => Err(Fault::Unknown(format!(
                "{}, but the change is not visible at {} yet",
                reply.describe(call),
                call.mask.text(&self.url)
            ))),
        }
    }

    /// Creates the document. Returns true if it already existed with this content and is not being
    /// adopted.
    pub async fn put_new(&self, backup: Backup<'_>, call: &Call<'_>) -> Result<bool, Fault> {
        self.write(Method::PUT, None, backup, call, |found| match found {
            Some(found) if self.drift(found).is_empty() => Ok(false),
            Some(_) if !call.overwrite => Err(format!(
                "{} already exists with different content; delete it, or set `adopt = true` to overwrite it",
                self.url
            )),
            _ => Ok(true),
        })
        .await
        .map(|wrote| !wrote && !call.overwrite)
    }

    pub async fn put_over(
        &self,
        old: &Self,
        backup: Backup<'_>,
        call: &Call<'_>,
    ) -> Result<(), Fault> {
        self.write(Method::PUT, Some(old), backup, call, |found| match found {
            None if self.create_url.is_some() => {
                Err("the document is missing; run `trueup reconcile` to recreate it".to_owned())
            }
            Some(found) if found.etag.is_some() && !self.drift(found).is_empty() => {
                match call.unplanned_drift(old.drift(found)).join(", ") {
                    none if none.is_empty() => Ok(true),
                    changed => Err(format!(
                        "{changed} changed outside trueup; run `trueup refresh` to include that in the plan, then apply to overwrite it"
                    )),
                }
            }
            _ => Ok(true),
        }) .await.map(drop)
    }

    pub async fn delete(&self, backup: Backup<'_>, call: &Call<'_>) -> Result<(), Fault> {
        self.write(Method::DELETE, Some(self), backup, call, |found| Ok(found.is_some()))
            .await
            .map(drop)
    }

    /// Creates the document with a POST, and returns the id that the server assigned.
    pub async fn post(&self, create_url: &str, call: &Call<'_>) -> Result<Value, Fault> {
        let reply = self.send(Method::POST, create_url, &self.body, None, call).await?;
        if !reply.is_accepted() {
            return Err(reply.refusal(call));
        }
        let field = self.id_field.as_deref().unwrap_or(ID);
        let in_body = |body: Value| {
            let body = Fields::from(body.as_object()?);
            let nested = || fields::get(&body, &field.split('.').collect::<Vec<_>>());
            body.get(field).or_else(nested).cloned().filter(is_id)
        };
        let (in_body, in_location) =
            (reply.json().ok().and_then(in_body), self.id_in_location(create_url, &reply));
        let is_located = in_location.is_some();
        // The body may describe the request rather than the document, and so contain the request's
        // id.
        let agree = in_body.as_ref().map(fields::show) == in_location.as_ref().map(fields::show);
        let trusts_body = agree || (reply.is_done() && self.id_field.is_some());
        let id = if trusts_body { in_body.or(in_location) } else { in_location.or(in_body) };
        let url = with_id(&self.url, id.as_ref());
        let (id, url) = id.zip(url).ok_or_else(|| {
            Fault::Unknown(format!("POST returned {} without `{field}`", reply.status))
        })?;
        let made = Self { url, ..self.clone() };
        if !reply.is_done() {
            let shows = |found: Option<&Found>| {
                found.is_some_and(|it| is_located || self.drift(it).is_empty())
            };
            made.wait_until(shows, &reply, call).await?;
        } else if made.is_missing(call).await {
            // A replica may lag. Wait until it has the document, or a reconcile would create a
            // duplicate.
            let waited = made.wait_until(|found| found.is_some(), &reply, call).await;
            waited.or_else(|fault| if call.cancel.is_cancelled() { Ok(()) } else { Err(fault) })?;
        }
        Ok(id)
    }

    /// Returns true only if the server reports the document missing before the deadline.
    async fn is_missing(&self, call: &Call<'_>) -> bool {
        let read = timeout_at(call.deadline - call.limit / 10, self.fetch(call));
        matches!(call.cancel.run_until_cancelled(read).await, Some(Ok(Ok(None))))
    }

    fn id_in_location(&self, create_url: &str, reply: &Reply) -> Option<Value> {
        let location =
            parse_url(create_url).ok()?.join(reply.headers.get(LOCATION)?.to_str().ok()?);
        let pattern = parse_url(&self.url).ok()?;
        let (before, after) = pattern.path().split_once("%7Bid%7D")?;
        let location = location.ok()?;
        let id = location.path().strip_prefix(before)?.strip_suffix(after)?;
        let decoded = percent_decode_str(id).decode_utf8().ok().filter(|_| !id.contains('/'))?;
        Some(Value::from(decoded)).filter(is_id)
    }
}
