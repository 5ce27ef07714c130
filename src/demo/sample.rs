//! The demo's programs. Each of its two servers listens on `HOST` (loopback by default) and `PORT`.

use std::{
    convert::Infallible,
    env, fs,
    io::{self, Write},
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    Method, Request, Response, StatusCode, body::Incoming, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use reqwest::Url;
use serde_json::json;

use super::visitors;
use crate::{
    kinds::service,
    model::{Span, text},
    os::{self, files},
};

const MAX_DOCUMENT_SIZE: usize = 1 << 20;
const HEALTH: &str = "/health";
/// The release that passes its health check, and fails this share of all other requests.
const BAD_RELEASE: u32 = 3;
const BAD_RELEASE_FAILS: f64 = 0.6;

#[derive(clap::Subcommand)]
pub enum Sample {
    /// Serve a greeting that names the instance; /slow/2s responds after that delay
    Web {
        #[arg(long)]
        greeting: Option<PathBuf>,
        /// Act like a shop, which takes a few milliseconds; release 3 fails most requests
        #[arg(long)]
        release: Option<u32>,
    },
    /// Send a steady stream of requests to these URLs
    Visitors { urls: Vec<Url> },
    /// Store one JSON document per final path segment, with GET, PUT and DELETE
    Api {
        #[arg(long)]
        data: PathBuf,
        #[arg(long, default_value = "0s")]
        delay: Span,
    },
}

pub async fn serve(sample: Sample) -> io::Result<()> {
    if let Sample::Visitors { urls } = sample {
        return visitors::visit(urls).await;
    }
    let port = env::var("PORT")
        .ok()
        .and_then(|port| port.parse().ok())
        .ok_or_else(|| io::Error::other("PORT is not set to a port number"))?;
    if let Sample::Api { data, .. } = &sample {
        fs::create_dir_all(data)?;
    }
    let host = env::var("HOST").ok().and_then(|host| host.parse::<IpAddr>().ok());
    let listener = tokio::net::TcpListener::from_std(os::port::listen(
        host.map_or(service::endpoint(port), |ip| (ip, port).into()),
    )?)?;
    log(&format!("listening on port {port}"));
    let sample = Arc::new(sample);
    loop {
        let (stream, _) = listener.accept().await?;
        let sample = sample.clone();
        let handle = service_fn(move |request| {
            let sample = sample.clone();
            async move {
                let (asked, begun) =
                    (format!("{} {}", request.method(), request.uri()), Instant::now());
                let (status, body) = sample.answer(request).await.unwrap_or_else(|error| {
                    (StatusCode::INTERNAL_SERVER_ERROR, error.to_string().into())
                });
                if !asked.ends_with(HEALTH) {
                    let colour = if status.is_success() { 32 } else { 31 };
                    let took = text::brief(begun.elapsed());
                    log(&format!("\x1b[{colour}m{}\x1b[m {asked} in {took}", status.as_u16()));
                }
                let mut reply = Response::new(Full::<Bytes>::from(body));
                *reply.status_mut() = status;
                Ok::<_, Infallible>(reply)
            }
        });
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), handle));
    }
}

fn log(line: &str) {
    let _ = writeln!(io::stdout(), "{line}");
}

impl Sample {
    async fn answer(&self, request: Request<Incoming>) -> io::Result<(StatusCode, Vec<u8>)> {
        match self {
            _ if request.uri().path() == HEALTH => Ok((StatusCode::OK, "ok\n".into())),
            Self::Visitors { .. } => Ok((StatusCode::NOT_FOUND, Vec::new())),
            Self::Web { release: Some(BAD_RELEASE), .. } if fastrand::f64() < BAD_RELEASE_FAILS => {
                let (error, path) = ("no such column: price_cents", request.uri().path());
                log(&json!({ "level": "error", "msg": "cannot load the basket", "error": error, "path": path }).to_string());
                Ok((StatusCode::INTERNAL_SERVER_ERROR, "something went wrong\n".into()))
            }
            Self::Web { greeting, release } => {
                if release.is_some() {
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(1..=4).pow(2))).await;
                }
                let delay =
                    request.uri().path().strip_prefix("/slow/").and_then(|it| it.parse().ok());
                if let Some(Span(delay)) = delay {
                    tokio::time::sleep(delay).await;
                }
                let greeting = greeting
                    .as_ref()
                    .and_then(|path| fs::read_to_string(path).ok())
                    .unwrap_or_else(|| "Hello".to_owned());
                let instance = env::var("INSTANCE").unwrap_or_default();
                Ok((
                    StatusCode::OK,
                    format!(
                        "{} (instance {instance}, pid {})\n",
                        greeting.trim_end(),
                        std::process::id()
                    )
                    .into(),
                ))
            }
            Self::Api { data, delay } => {
                tokio::time::sleep(delay.0).await;
                document(data, request).await
            }
        }
    }
}

async fn document(data: &Path, request: Request<Incoming>) -> io::Result<(StatusCode, Vec<u8>)> {
    let name = request.uri().path().rsplit('/').next().unwrap_or_default();
    let path = data.join(format!("{name}.json"));
    let empty = |status| Ok((status, Vec::new()));
    match *request.method() {
        Method::GET => match fs::read(path) {
            Err(error) if files::is_missing(&error) => empty(StatusCode::NOT_FOUND),
            read => Ok((StatusCode::OK, read?)),
        },
        Method::PUT => {
            let body = Limited::new(request.into_body(), MAX_DOCUMENT_SIZE)
                .collect()
                .await
                .map_err(io::Error::other)?;
            let staged = tempfile::NamedTempFile::new_in(data)?;
            fs::write(&staged, body.to_bytes())?;
            staged.persist(path)?;
            empty(StatusCode::NO_CONTENT)
        }
        Method::DELETE if files::remove_if_there(&path)? => empty(StatusCode::NO_CONTENT),
        Method::DELETE => empty(StatusCode::NOT_FOUND),
        _ => empty(StatusCode::METHOD_NOT_ALLOWED),
    }
}
