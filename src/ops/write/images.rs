//! Resolves the `image` or `build` of each container to one exact image, and stores that in its spec.
//!
//! The manifest form has the image that the manifest's own `image` gave at the last apply. So, like
//! any value set live, a rollback's image stays until the manifest changes or the tag moves again.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::{batch::Changes, edit};
use crate::{
    engine::{Fault, Progress},
    kinds::{placement, var},
    model::{
        Action, Address, Author, Fields, Place, Record, StepReport, StepState, Verb, fields,
        template,
    },
    ops::{
        query::history,
        remote::{Relay, RemoteRequest},
        stack::{
            Stack,
            error::{Error, Result},
        },
    },
    os::clock,
    runtime::{
        container::image::{self, Purpose, Query},
        container_spec::{ImageSource, RESOLVED_IMAGE, ResolvedImage, is_container},
    },
    store::{self, State, keys},
};

/// How long another machine may take to look an image up, and to pull or build one.
const LOOK_TIMEOUT: Duration = Duration::from_mins(2);
const FETCH_TIMEOUT: Duration = Duration::from_hours(2);
/// How often a pull's progress is printed as a line.
const REPORT_EVERY: Duration = Duration::from_secs(2);

/// The images of one operation. Each is looked up once, so what was confirmed is what is stored.
pub struct Images<'a> {
    stack: &'a Stack,
    relay: Relay,
    known: Mutex<BTreeMap<(Address, ImageSource), Lookup>>,
}

#[derive(Clone)]
struct Lookup {
    place: Place,
    query: Query,
    /// `None` until a pull or a build.
    image: Option<ResolvedImage>,
}

fn source_of(
    address: &Address,
    spec: &Fields,
    var: impl Fn(&str) -> Option<String>,
) -> Result<Option<ImageSource>> {
    let source = is_container(spec).then(|| ImageSource::of(spec, var)).transpose();
    source.map_err(|why| Error::Invalid(format!("{address}: {why}")))
}

/// Returns the source of the spec or the manifest form of a record whose variables are pinned.
fn pinned_source(record: &Record, spec: &Fields) -> Result<Option<ImageSource>> {
    source_of(&record.address, spec, |name| record.vars.get(name).cloned())
}

fn is_same(one: Option<&ImageSource>, other: &ImageSource) -> bool {
    one.is_some_and(|one| ImageSource { pull: other.pull, ..one.clone() } == *other)
}

/// Whether the image could have come from this source.
fn fits(image: &ResolvedImage, source: &ImageSource) -> bool {
    source.image.as_ref().is_none_or(|name| *name == image.name)
        && source.platform == image.platform
}

fn store_in(spec: &mut Fields, image: Option<&ResolvedImage>) {
    // An image's own text is no template.
    let value = image.map(|it| fields::map_text(&json!(it), &template::escaped));
    fields::set(spec, &[RESOLVED_IMAGE], value);
}

fn stored_in(spec: &Fields) -> Option<ResolvedImage> {
    let mut own = spec.clone();
    own.retain(|field, _| field == RESOLVED_IMAGE);
    ResolvedImage::in_spec(&template::fill_plain(&own, |_| String::new()).ok()?)
}

impl<'a> Images<'a> {
    pub fn new(stack: &'a Stack) -> Self {
        Self { stack, relay: Relay::new(stack), known: Mutex::default() }
    }

    pub async fn close(self) {
        self.relay.close().await;
    }

    pub fn has_unknown(&self) -> bool {
        self.known.lock().values().any(|it| it.image.is_none())
    }

    async fn ask(
        &self,
        place: &Place,
        query: Query,
        note: image::Progress<'_>,
    ) -> Result<Option<ResolvedImage>, String> {
        if self.stack.here.serves(place) {
            return Ok(Box::pin(image::resolve(&self.stack.folder, query, note)).await?);
        }
        let limit =
            if matches!(query.purpose, Purpose::Look) { LOOK_TIMEOUT } else { FETCH_TIMEOUT };
        let answer =
            self.relay.call(place, (RemoteRequest::Image(query.into()), limit), note).await;
        answer.map_err(|fault| format!("on {place}: {}", Fault::cause(fault)))
    }

    /// Asks one of the record's machines, this one if possible. The others get the same image later.
    async fn look(
        &self,
        (stack, state): (&str, &State),
        (record, source): (&Record, &ImageSource),
        earlier: Option<ResolvedImage>,
    ) -> Result<Lookup> {
        let (address, key) = (&record.address, (record.address.clone(), source.clone()));
        if let Some(known) = self.known.lock().get(&key) {
            return Ok(known.clone());
        }
        let is_down = |place: &Place| {
            !self.stack.here.serves(place) && placement::is_unreachable(state, place)
        };
        let places = record.places().into_iter();
        let place = places
            .min_by_key(|it| (!self.stack.here.serves(it), is_down(it)))
            .unwrap_or_else(Place::local);
        let query = Query {
            stack: stack.to_owned(),
            address: address.clone(),
            source: source.clone(),
            earlier: earlier.clone(),
            purpose: Purpose::Look,
        };
        // A host that is down must not block changes to everything else.
        let image = match earlier.filter(|_| is_down(&place) && source.build.is_none()) {
            None => self
                .ask(&place, query.clone(), &|_| ())
                .await
                .map_err(|why| Error::Failed(format!("{address}: {why}")))?,
            kept => kept,
        };
        let lookup = Lookup { place, query, image };
        self.known.lock().insert(key, lookup.clone());
        Ok(lookup)
    }

    /// Pulls or builds the image if it is not known yet.
    async fn fetch(
        &self,
        Lookup { place, query, image }: Lookup,
        progress: &Progress,
    ) -> Result<ResolvedImage> {
        let (address, source) = (query.address.clone(), query.source.clone());
        let failed = |why: String| Error::Failed(format!("{address}: {why}"));
        let purpose = match image {
            Some(image) if !self.stack.here.serves(&place) => return Ok(image),
            Some(image) => Purpose::Have(image.into()),
            None => Purpose::Fetch,
        };
        let action = if source.build.is_some() { Action::Build } else { Action::Pull };
        let reported = Mutex::new(None::<Instant>);
        let note = |note: &str| {
            let mut reported = reported.lock();
            let step = StepReport::running(address.clone(), action, clock::now());
            let step = StepReport { note: Some(note.to_owned()), ..step };
            if reported.is_none() {
                progress.edit(|operation| operation.active.push(step.clone()));
            }
            progress.note(&address, note);
            if reported.is_none_or(|at| at.elapsed() >= REPORT_EVERY) {
                *reported = Some(Instant::now());
                progress.relay(&step);
            }
        };
        let fetched = self.ask(&place, Query { purpose, ..query }, &note).await;
        let fetched = fetched.and_then(|it| it.ok_or_else(|| "its image is gone".to_owned()));
        match &fetched {
            Ok(image) if reported.lock().is_some() => {
                let note = format!("{} is {}", image.name, image.short_id());
                progress.finish(&address, action, StepState::Done, Some(note));
            }
            _ => progress.forget(&address),
        }
        let image = fetched.map_err(failed)?;
        self.known.lock().entry((address, source)).and_modify(|it| it.image = Some(image.clone()));
        Ok(image)
    }

    /// Gets every image that has been looked up. Returns whether one was not known before.
    pub async fn fetch_all(&self, progress: &Progress) -> Result<bool> {
        let had_unknown = self.has_unknown();
        let all: Vec<_> = self.known.lock().values().cloned().collect();
        for lookup in all {
            self.fetch(lookup, progress).await?;
        }
        Ok(had_unknown)
    }

    /// Looks up the images of an apply's records, and pulls or builds nothing. Every container is
    /// among the `changes`, and those that turn out to be unchanged are taken out.
    pub async fn resolve_for_apply(
        &self,
        (stack, state): (&str, &State),
        changes: &mut Changes,
        (author, resets): (&Author, bool),
    ) -> Result<()> {
        let is_affected =
            |it: &&Record| is_container(&it.spec) || it.spec.contains_key(RESOLVED_IMAGE);
        for mut record in
            changes.values().flatten().filter(is_affected).cloned().collect::<Vec<_>>()
        {
            let (address, live) =
                (record.address.clone(), state.records.get(&record.address).map(|it| &it.value));
            let var = |name: &str| {
                let at = Address::new(var::KIND, name).ok()?;
                let now = changes
                    .get(&at)
                    .map_or(state.records.get(&at).map(|it| &it.value), Option::as_ref);
                Some(var::value(&now?.spec).to_owned())
            };
            let (wanted, declared) = (
                source_of(&address, &record.spec, var)?,
                source_of(&address, &record.manifest, var)?,
            );
            let (mut seen, mut image) =
                (live.and_then(|it| stored_in(&it.manifest)).filter(|_| declared.is_some()), None);
            if let Some(wanted) = &wanted {
                let was = live.map(|it| pinned_source(it, &it.spec)).transpose()?.flatten();
                let running = live.and_then(|it| stored_in(&it.spec)).filter(|it| fits(it, wanted));
                let is_declared = is_same(declared.as_ref(), wanted);
                image = running.clone().filter(|_| is_same(was.as_ref(), wanted) && !resets);
                if is_declared || image.is_none() {
                    let earlier = seen.clone().filter(|it| fits(it, wanted)).or(running);
                    let now = self.look((stack, state), (&record, wanted), earlier).await?.image;
                    let now = now.unwrap_or_else(|| ResolvedImage::unknown(wanted));
                    image = image.filter(|_| seen.as_ref() == Some(&now)).or(Some(now.clone()));
                    seen = if is_declared { Some(now) } else { seen };
                }
            }
            store_in(&mut record.manifest, seen.as_ref());
            set_image(self.stack, &mut record, image.as_ref())?;
            record.sign(live, &author.actor, author.at);
            if live.is_some_and(|live| live.has_content_of(&record)) {
                changes.remove(&address);
            } else {
                changes.insert(address, Some(record));
            }
        }
        Ok(())
    }
}

/// The image's own volumes can make the spec invalid.
fn set_image(stack: &Stack, record: &mut Record, image: Option<&ResolvedImage>) -> Result<()> {
    store_in(&mut record.spec, image);
    record.hash = Record::hash_of(&record.spec);
    let problems = stack.kind_of(&record.address)?.check(&record.spec).problems;
    edit::refuse(problems.into_iter().map(|it| (record.address.clone(), it)))
}

/// Gets the image of each record whose `image` or `build` is changed by anything but an apply. A
/// rollback takes the image that the record last had from that tag.
pub async fn resolve_changed(
    stack: &Stack,
    state: &State,
    changes: &mut Changes,
    (verb, progress): (Verb, &Progress),
) -> Result<()> {
    for record in changes.values_mut().flatten() {
        let own = stored_in(&record.spec);
        let Some(source) = pinned_source(record, &record.spec)? else {
            own.map(|_| set_image(stack, record, None)).transpose()?;
            continue;
        };
        let before = state.records.get(&record.address).map(|it| &it.value);
        let was = before.map(|it| pinned_source(it, &it.spec)).transpose()?.flatten();
        let is_restored = own != before.and_then(|it| stored_in(&it.spec));
        if own.as_ref().is_some_and(|it| fits(it, &source))
            && (is_restored || is_same(was.as_ref(), &source))
        {
            continue;
        }
        let mut image = None;
        if verb == Verb::Rollback && source.build.is_none() {
            let specs = history::specs(stack, &record.address).await?;
            image = specs.iter().rev().filter_map(stored_in).find(|it| fits(it, &source));
        }
        let image = if let Some(image) = image {
            image
        } else {
            let name = store::read::<String>(&*stack.store, keys::NAME).await?;
            let name = name.map_or_else(|| stack.folder.name(), |it| it.value);
            let (images, hosts) = (
                Images::new(stack),
                State::load(&*stack.store, &keys::under(&[keys::PRESENCES])).await?,
            );
            let fetched = async {
                images
                    .fetch(images.look((&name, &hosts), (record, &source), None).await?, progress)
                    .await
            };
            let fetched = fetched.await;
            images.close().await;
            fetched?
        };
        if is_same(pinned_source(record, &record.manifest)?.as_ref(), &source) {
            store_in(&mut record.manifest, Some(&image));
        }
        set_image(stack, record, Some(&image))?;
        record.sign(before, &stack.actor, clock::now());
    }
    Ok(())
}
