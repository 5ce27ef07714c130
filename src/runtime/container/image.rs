//! Turns a tag or a build into one exact image, and gets that image into the engine.

use std::{collections::BTreeMap, path::Path, pin::pin, time::Duration};

use bollard::{
    models::{HealthConfig, ImageInspect},
    query_parameters::{CreateImageOptions, InspectImageOptions},
};
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::{build::Builder, credentials, engine::Engine};
use crate::{
    model::{Address, Span, text::size},
    os::Folder,
    runtime::{
        command::SHELL,
        container_spec::{ImageCheck, ImageSource, Pull, ResolvedImage},
        failure::Failure,
    },
};

/// A pull that reports nothing for this long has stalled.
const PULL_SILENCE: Duration = Duration::from_mins(5);
/// Docker's default for both the interval and the timeout of a `HEALTHCHECK`.
const CHECK_TIME: Span = Span::seconds(30);

pub type Progress<'a> = &'a (dyn Fn(&str) + Send + Sync);

/// A question about an image, for the machine that will run it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Query {
    pub stack: String,
    pub address: Address,
    pub source: ImageSource,
    /// What the same source gave before.
    pub earlier: Option<ResolvedImage>,
    pub purpose: Purpose,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Purpose {
    /// Change nothing.
    Look,
    /// Pull or build if that is needed.
    Fetch,
    /// Get this very image, whatever the tag stands for now.
    Have(Box<ResolvedImage>),
}

/// Returns the image, or `None` if only a pull or a build can tell.
pub async fn resolve(
    folder: &Folder,
    Query { stack, address, source, earlier, purpose }: Query,
    progress: Progress<'_>,
) -> Result<Option<ResolvedImage>, Failure> {
    let mut engine = Engine::choose(folder, &stack).await?;
    let fetches = !matches!(purpose, Purpose::Look);
    if fetches {
        engine = engine.register()?;
    }
    if let Purpose::Have(image) = purpose {
        return ensure(&engine, &image, progress).await.map(|()| Some(*image));
    }
    let found = match (&source.build, &source.image) {
        (Some(build), _) => {
            let builder =
                Builder::read(&engine, address.name(), (build, source.platform.as_deref())).await?;
            if fetches && inspect(&engine, &builder.tag).await?.is_none() {
                builder.build(progress).await?;
            }
            let image = inspect(&engine, &builder.tag).await?;
            image.map(|it| ResolvedImage { digest: None, ..described(&builder.tag, &source, it) })
        }
        (None, Some(tag)) => {
            of_tag(&engine, (tag, &source), earlier.as_ref(), fetches.then_some(progress)).await?
        }
        (None, None) => return Err("there is no image".to_owned().into()),
    };
    // A push, or a build that changed nothing, is no reason for a restart.
    let is_same = |it: &ResolvedImage| found.as_ref().is_some_and(|found| found.id == it.id);
    Ok(earlier.filter(is_same).or(found))
}

/// Pulls only if it is given `progress`.
async fn of_tag(
    engine: &Engine,
    (tag, source): (&str, &ImageSource),
    earlier: Option<&ResolvedImage>,
    progress: Option<Progress<'_>>,
) -> Result<Option<ResolvedImage>, Failure> {
    let local = inspect(engine, tag).await?.filter(|it| is_for(it, source.platform.as_deref()));
    match (local, source.pull) {
        (Some(local), Pull::Always) if !is_latest(engine, tag, &local).await? => {}
        (None, Pull::Always) => {}
        (Some(local), _) => return Ok(Some(described(tag, source, local))),
        (None, pull) => {
            // A tag that was only removed must not change the version.
            if let Some(earlier) = earlier
                && (earlier.digest.is_some() || inspect(engine, &earlier.id).await?.is_some())
            {
                return Ok(Some(earlier.clone()));
            }
            if pull == Pull::Never {
                return Err(format!("there is no image {tag} here, and `pull` is \"never\"").into());
            }
        }
    }
    let Some(progress) = progress else { return Ok(None) };
    pull(engine, (tag, source.platform.as_deref()), progress).await?;
    let pulled = inspect(engine, tag).await?;
    Ok(Some(described(tag, source, pulled.ok_or(format!("{tag} is gone after its pull"))?)))
}

/// Pulls this very image by its digest, if the engine does not have it.
pub async fn ensure(
    engine: &Engine,
    image: &ResolvedImage,
    progress: Progress<'_>,
) -> Result<(), Failure> {
    if inspect(engine, &image.id).await?.is_some() {
        return Ok(());
    }
    let (name, id) = (&image.name, image.short_id());
    if let Some(digest) = &image.digest {
        pull(engine, (digest, image.platform.as_deref()), progress).await?;
        let other = format!(
            "pulling {name} gave another image than {id}; all hosts need the same platform"
        );
        return Ok(inspect(engine, &image.id).await?.map(drop).ok_or(other)?);
    }
    Err(format!("the engine does not have image {id} ({name}), and it came from no registry; load or build it again, and apply").into())
}

async fn inspect(engine: &Engine, name: &str) -> Result<Option<ImageInspect>, Failure> {
    let found = engine.find(engine.docker().inspect_image(name, None::<InspectImageOptions>)).await;
    found.map_err(|it| it.explained(|why| format!("image {name}: {why}")))
}

fn is_for(image: &ImageInspect, platform: Option<&str>) -> bool {
    let wanted = platform.and_then(|it| it.split('/').nth(1)).map(|it| match it {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    });
    wanted.is_none() || wanted == image.architecture.as_deref()
}

/// Asks the registry whether the tag still stands for the local image.
async fn is_latest(engine: &Engine, tag: &str, local: &ImageInspect) -> Result<bool, Failure> {
    let credentials = credentials::of(tag).await.ok().flatten();
    let remote = engine.change(engine.docker().inspect_registry_image(tag, credentials)).await;
    let unasked = |why| format!("cannot ask the registry for {tag}: {why}");
    let digest = remote.map_err(|it| it.explained(unasked))?.descriptor.digest;
    Ok(digest
        .is_some_and(|digest| local.repo_digests.iter().flatten().any(|it| it.ends_with(&digest))))
}

/// Splits a name into its repository and its tag or digest.
fn split(name: &str) -> (&str, &str) {
    let (tagged, digest) =
        name.split_once('@').map_or((name, None), |(it, digest)| (it, Some(digest)));
    let parts = tagged.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    // Without a tag, the engine would pull every tag.
    let (repository, tag) = parts.unwrap_or((tagged, "latest"));
    (repository, digest.unwrap_or(tag))
}

async fn pull(
    engine: &Engine,
    (name, platform): (&str, Option<&str>),
    progress: Progress<'_>,
) -> Result<(), Failure> {
    let (repository, tag) = split(name);
    let options = CreateImageOptions {
        from_image: Some(repository.to_owned()),
        tag: Some(tag.to_owned()),
        platform: platform.unwrap_or_default().to_owned(),
        ..Default::default()
    };
    progress(&format!("pulling {name}"));
    let credentials = credentials::of(name).await;
    let unread = credentials.as_ref().err().map(|why| format!(" ({why})")).unwrap_or_default();
    let failed = |why| format!("cannot pull {name}: {why}{unread}");
    let mut events =
        pin!(engine.docker().create_image(Some(options), None, credentials.ok().flatten()));
    let mut layers = BTreeMap::<_, (i64, i64)>::new();
    let stalled = |_| failed(format!("nothing has arrived for {}", Span(PULL_SILENCE)));
    while let Some(event) = timeout(PULL_SILENCE, events.next()).await.map_err(stalled)? {
        let event = event.map_err(|error| engine.failure(&error).explained(failed))?;
        let (bytes, detail) = (layers.entry(event.id).or_default(), event.progress_detail);
        match (event.status.as_deref(), detail) {
            (Some("Downloading"), Some(it)) => {
                *bytes = (it.current.unwrap_or(0), it.total.unwrap_or(0));
            }
            (Some("Download complete"), _) => bytes.0 = bytes.0.max(bytes.1),
            _ => continue,
        }
        let (done, total) = layers.values().fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
        let [done, total] = [done, total.max(done)].map(|it| size(it.try_into().unwrap_or(0)));
        progress(&format!("pulling {name}: {done} of {total}"));
    }
    Ok(())
}

fn described(name: &str, source: &ImageSource, image: ImageInspect) -> ResolvedImage {
    let config = image.config.unwrap_or_default();
    let short = |name| {
        let repository = split(name).0;
        let on_hub = repository.strip_prefix("docker.io/").unwrap_or(repository);
        on_hub.strip_prefix("library/").unwrap_or(on_hub)
    };
    let digests = image.repo_digests.unwrap_or_default();
    let mut volumes = config.volumes.unwrap_or_default();
    volumes.sort();
    let first = config.entrypoint.iter().chain(&config.cmd).flatten().next();
    let is_init =
        |path: &String| ["init", "systemd"].iter().any(|it| Path::new(path).ends_with(it));
    ResolvedImage {
        name: name.to_owned(),
        id: image.id.unwrap_or_default(),
        digest: digests.iter().find(|it| short(it) == short(name)).cloned(),
        platform: source.platform.clone(),
        volumes,
        has_init: first.is_some_and(is_init),
        health: config.healthcheck.and_then(check),
        stop_signal: config.stop_signal.filter(|it| !it.is_empty()),
    }
}

fn check(HealthConfig { test, interval, timeout, .. }: HealthConfig) -> Option<ImageCheck> {
    let given = test?;
    let command = match given.split_first()? {
        (form, words) if form == "CMD" && !words.is_empty() => words.to_vec(),
        (form, [text]) if form == "CMD-SHELL" => {
            [SHELL[0], SHELL[1], text].map(str::to_owned).into()
        }
        _ => return None,
    };
    let span = |nanoseconds: Option<i64>| {
        let millis =
            nanoseconds.and_then(|it| u64::try_from(it / 1_000_000).ok()).filter(|&it| it > 0);
        millis
            .map_or(CHECK_TIME, |it| Span(Duration::from_millis(it).min(Duration::from_hours(24))))
    };
    Some(ImageCheck { command, interval: span(interval), timeout: span(timeout) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pull_always_names_one_tag_or_digest() {
        assert_eq!(split("postgres"), ("postgres", "latest"));
        assert_eq!(split("127.0.0.1:5000/web"), ("127.0.0.1:5000/web", "latest"));
        assert_eq!(split("127.0.0.1:5000/web:2"), ("127.0.0.1:5000/web", "2"));
        assert_eq!(split("redis:7@sha256:ab"), ("redis", "sha256:ab"));
    }
}
