//! Builds an image from a folder. Its tag is a hash of what it is built from, so a plan can tell
//! whether a build is due, and an earlier version stays for a rollback.

use std::{
    collections::{HashMap, VecDeque},
    io::{self, BufWriter, Write},
    pin::pin,
    sync::Arc,
};

use bollard::{auth::DockerCredentials, query_parameters::BuildImageOptions};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde_json::json;
use tokio::sync::mpsc;

use super::{
    build_context::{BuildContext, DOCKERFILE},
    credentials,
    engine::Engine,
};
use crate::{
    model::{Hash, fields, text::without_colours},
    os,
    runtime::{container_spec::Build, failure::Failure},
};

/// How many of the last lines of output an error has.
const LINES_KEPT: usize = 8;

pub struct Builder<'a> {
    engine: &'a Engine,
    build: &'a Build,
    platform: Option<&'a str>,
    context: Arc<BuildContext>,
    pub tag: String,
}

/// Passes what is written on to a request's body.
struct Upload(mpsc::Sender<io::Result<Bytes>>);

impl Write for Upload {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self.0.blocking_send(Ok(Bytes::copy_from_slice(bytes)));
        sent.map(|()| bytes.len()).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<'a> Builder<'a> {
    pub async fn read(
        engine: &'a Engine,
        name: &str,
        (build, platform): (&'a Build, Option<&'a str>),
    ) -> Result<Self, String> {
        let (folder, own) = (engine.folder.clone(), build.clone());
        let (files, context) = os::blocking(move || {
            let context = BuildContext::read(&folder, &own)?;
            Ok::<_, String>((context.digest()?, context))
        })
        .await?;
        let inputs = json!({ "files": files, "target": build.target, "args": build.args, "platform": platform });
        let words = name.split(|c: char| !c.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
        let repository = ["trueup"].into_iter().chain(words).collect::<Vec<_>>().join("-");
        let tag =
            format!("{}:{:.16}", repository.to_lowercase(), Hash::of_fields(&fields::of(&inputs)));
        Ok(Self { engine, build, platform, context: context.into(), tag })
    }

    /// Returns the credentials for each registry that the Dockerfile or an argument names.
    async fn credentials(&self) -> HashMap<String, DockerCredentials> {
        let lines = self.context.dockerfile.lines().map(str::trim_start);
        let may_name = |line: &&str| {
            let instruction = line.split_whitespace().next().unwrap_or_default().to_uppercase();
            instruction == "FROM" || instruction == "ARG" || line.contains("--from=")
        };
        let words = lines.filter(may_name).flat_map(|line| line.split([' ', '\t', '=', '"']));
        let names = words.chain(self.build.args.values().map(String::as_str));
        let registries: HashMap<_, _> =
            names.map(|name| (credentials::registry_of(name), name)).collect();
        let mut all = HashMap::new();
        for (registry, name) in registries {
            let found = credentials::of(name).await.ok().flatten();
            all.extend(found.map(|it| (registry.to_owned(), it)));
        }
        all
    }

    pub async fn build(&self, progress: &(dyn Fn(&str) + Send + Sync)) -> Result<(), Failure> {
        let folder = self.build.context.display();
        progress(&format!("building {folder}"));
        let options = BuildImageOptions {
            dockerfile: DOCKERFILE.to_owned(),
            t: Some(self.tag.clone()),
            rm: true,
            forcerm: true,
            buildargs: Some(self.build.args.clone().into_iter().collect()),
            target: self.build.target.clone().unwrap_or_default(),
            platform: self.platform.unwrap_or_default().to_owned(),
            ..Default::default()
        };
        let ((sender, mut chunks), context) = (mpsc::channel(4), self.context.clone());
        let packing = tokio::spawn(os::blocking(move || {
            let packed = context.pack(BufWriter::with_capacity(256 << 10, Upload(sender.clone())));
            // The engine must not build from an archive that ends early.
            let is_heard =
                |why: &String| sender.blocking_send(Err(io::Error::other(why.clone()))).is_ok();
            packed.err().filter(is_heard)
        }));
        let body = bollard::body_try_stream(stream::poll_fn(move |cx| chunks.poll_recv(cx)));
        let (mut last, mut failure) = (VecDeque::new(), None);
        {
            let credentials = Some(self.credentials().await);
            let mut events =
                pin!(self.engine.docker().build_image(options, credentials, Some(body)));
            while let Some(event) = events.next().await {
                let Ok(event) = event.map_err(|it| failure = Some(self.engine.failure(&it))) else {
                    break;
                };
                let text = without_colours(event.stream.as_deref().unwrap_or_default());
                let is_news = |line: &&str| {
                    !line.is_empty()
                        && !line.starts_with("--->")
                        && !line.starts_with("Removing intermediate")
                };
                for line in text.lines().map(str::trim).filter(is_news) {
                    progress(&format!("building {folder}: {line}"));
                    last.push_back(format!("\n  {line}"));
                    last.drain(..last.len().saturating_sub(LINES_KEPT));
                }
            }
        }
        let Some(failure) = failure else { return Ok(()) };
        if matches!(failure, Failure::Unknown(_))
            && let Ok(Some(why)) = packing.await
        {
            return Err(why.into());
        }
        Err(failure.explained(|why| {
            let advice = if why.contains("BuildKit") {
                "; build it with `docker build -t NAME`, and use `image`"
            } else {
                ""
            };
            format!("cannot build {folder}: {why}{advice}{}", String::from_iter(last))
        }))
    }
}
