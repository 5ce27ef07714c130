//! The connection to the container engine.

use std::{
    env,
    path::Path,
    sync::{Arc, OnceLock},
    time::Duration,
};

use bollard::{
    Docker,
    errors::Error,
    models::{ContainerInspectResponse, ContainerSummary},
    query_parameters::{KillContainerOptions, ListContainersOptions, RemoveContainerOptions},
};
use futures_util::future::BoxFuture;
use tokio::time::timeout;

use super::owner::{self, Owner};
use crate::{
    model::{Span, text::root_cause},
    os::Folder,
    runtime::{failure::Failure, process::launch_file},
};

pub const ADDRESS_VARIABLE: &str = "DOCKER_HOST";
const DOCKER_SOCKET: &str = "/var/run/docker.sock";

const NOT_FOUND: u16 = 404;
const CONFLICT: u16 = 409;

const READ_TIMEOUT: Duration = Duration::from_secs(10);
/// An engine that starts many containers at once can take this long for one.
const CHANGE_TIMEOUT: Duration = Duration::from_mins(1);
/// The pause before an engine that did not answer is asked again.
pub const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub trait Request<T>: Future<Output = Result<T, Error>> + Send {}

impl<T, F: Future<Output = Result<T, Error>> + Send> Request<T> for F {}

type Reply<'a, T> = BoxFuture<'a, Result<T, Failure>>;

#[derive(Clone)]
pub struct Engine {
    /// Set once the engine's socket has been seen, without which bollard makes no client.
    client: Arc<OnceLock<Docker>>,
    /// Fails every call.
    without_socket: Docker,
    pub owner: Owner,
    pub folder: Folder,
}

/// Returns the address that `docker` would use, or else that of Podman's socket.
fn usual_address() -> Result<String, String> {
    let podman = env::var("XDG_RUNTIME_DIR").map(|it| format!("{it}/podman/podman.sock"));
    let podman = podman.iter().map(String::as_str).chain(["/run/podman/podman.sock"]);
    let socket = [DOCKER_SOCKET].into_iter().chain(podman).find(|it| Path::new(it).exists());
    bollard::context::resolve_host(&format!("unix://{}", socket.unwrap_or(DOCKER_SOCKET)))
        .map_err(|error| error.to_string())
}

/// Gives the folder an owner, unless it has one.
pub fn register(folder: &Folder, stack: &str) -> Result<(), String> {
    if Owner::read(folder)?.is_none() {
        Owner::new(folder, stack, usual_address()?).register(folder)?;
    }
    Ok(())
}

impl Engine {
    fn of(folder: &Folder, owner: Owner) -> Result<Self, Failure> {
        if let Err(Error::UnsupportedURISchemeError { .. }) =
            Docker::connect_with_host(&owner.engine)
        {
            return Err(Failure::Failed(format!(
                "the container engine must be on this machine, at a unix:// or tcp:// address, not {}",
                owner.engine
            )));
        }
        let fail = |_| async { Err(std::io::Error::other("there is no such socket").into()) };
        let without_socket = Docker::connect_with_custom_transport(
            fail,
            Some("http://engine"),
            1,
            bollard::API_DEFAULT_VERSION,
        )
        .map_err(|error| root_cause(&error))?;
        Ok(Self { client: Arc::default(), without_socket, owner, folder: folder.clone() })
    }

    pub fn docker(&self) -> &Docker {
        let connect = || {
            let client = Docker::connect_with_host(&self.owner.engine).ok()?;
            Some(self.client.get_or_init(|| client.with_timeout(Span::LONGEST)))
        };
        self.client.get().or_else(connect).unwrap_or(&self.without_socket)
    }

    /// Returns the engine that the folder uses, or `None` if it has never used one.
    pub fn if_used(folder: &Folder) -> Result<Option<Self>, Failure> {
        let owner = Owner::read(folder).map_err(Failure::Unknown)?;
        owner.map(|owner| Self::of(folder, owner)).transpose()
    }

    pub fn open(folder: &Folder) -> Result<Self, Failure> {
        let unused = "this folder has not used a container engine yet; run `trueup apply`";
        Self::if_used(folder)?.ok_or_else(|| unused.to_owned().into())
    }

    /// Connects for a plan or an apply, in which the operator's `DOCKER_HOST` counts, and writes
    /// nothing. Another engine than the one with the stack's containers is refused.
    pub async fn choose(folder: &Folder, stack: &str) -> Result<Self, Failure> {
        let stored = Owner::read(folder)?;
        let given = env::var(ADDRESS_VARIABLE).ok().filter(|it| !it.is_empty());
        let owner = match stored.clone() {
            Some(owner) => Owner { engine: given.unwrap_or(owner.engine), ..owner },
            None => Owner::new(folder, stack, usual_address()?),
        };
        let engine = Self::of(folder, owner)?;
        engine.ping().await?;
        let has_containers = || launch_file::all(folder).iter().any(|it| it.container.is_some());
        if let Some(stored) = stored.filter(|it| *it != engine.owner && has_containers())
            && engine.own_containers().await?.is_empty()
        {
            return Err(format!(
                "the stack's containers are in the engine at {}, and {ADDRESS_VARIABLE} names another; unset it, or stop them first",
                stored.engine
            )
            .into());
        }
        Ok(engine)
    }

    /// Makes this the folder's engine.
    pub fn register(self) -> Result<Self, Failure> {
        let address = self.owner.engine.clone();
        let mut owner = self.owner.register(&self.folder)?;
        if owner.engine != address {
            owner.engine = address;
            owner.replace(&self.folder)?;
        }
        Ok(Self { owner, ..self })
    }

    /// Only an error that the engine has sent is a failure. After any other, the outcome is unknown.
    pub fn failure(&self, error: &Error) -> Failure {
        match error {
            Error::DockerResponseServerError { status_code: 502..=504, message } => {
                unanswered(&self.owner, message.trim())
            }
            Error::DockerResponseServerError { message, .. }
            | Error::DockerStreamError { error: message } => message.trim().to_owned().into(),
            Error::InvalidRequestPathError { .. } => error.to_string().into(),
            _ => unanswered(&self.owner, &root_cause(error)),
        }
    }

    /// The future is boxed, because each of bollard's takes several kilobytes.
    fn call<'a, T>(&'a self, limit: Duration, request: impl Request<T> + 'a) -> Reply<'a, T> {
        Box::pin(async move {
            match timeout(limit, request).await {
                Ok(reply) => reply.map_err(|error| self.failure(&error)),
                Err(_) => Err(unanswered(&self.owner, &format!("timed out after {}", Span(limit)))),
            }
        })
    }

    pub fn read<'a, T>(&'a self, request: impl Request<T> + 'a) -> Reply<'a, T> {
        self.call(READ_TIMEOUT, request)
    }

    /// Reads one thing, which is `None` only if the engine says that it does not exist.
    pub fn find<'a, T: 'a>(&'a self, request: impl Request<T> + 'a) -> Reply<'a, Option<T>> {
        self.read(unless(&[NOT_FOUND], request))
    }

    pub fn change<'a, T>(&'a self, request: impl Request<T> + 'a) -> Reply<'a, T> {
        self.call(CHANGE_TIMEOUT, request)
    }

    pub async fn start(&self, id: &str) -> Result<(), Failure> {
        let started = self.change(self.docker().start_container(id, None)).await;
        started
            .map(drop)
            .map_err(|it| it.explained(|why| format!("cannot start its container: {why}")))
    }

    pub async fn ping(&self) -> Result<(), Failure> {
        self.read(self.docker().ping()).await.map(drop)
    }

    pub async fn inspect(&self, name: &str) -> Result<Option<ContainerInspectResponse>, Failure> {
        self.find(self.docker().inspect_container(name, None)).await
    }

    /// Returns the containers that this folder has made, whether or not they run.
    pub async fn own_containers(&self) -> Result<Vec<ContainerSummary>, Failure> {
        let options = ListContainersOptions {
            all: true,
            filters: Some(self.owner.filter()),
            ..Default::default()
        };
        let mut all = self.read(self.docker().list_containers(Some(options))).await?;
        all.retain(|it| {
            let name = it.labels.as_ref().and_then(|labels| labels.get(owner::NAME));
            self.owner.owns(it.labels.as_ref()) && name.is_some_and(|name| name == name_of(it))
        });
        Ok(all)
    }

    /// Sends a signal. A container that is not running needs none.
    pub async fn signal(&self, id: &str, signal: &str) -> Result<(), Failure> {
        let options = KillContainerOptions { signal: signal.to_owned() };
        let request = self.docker().kill_container(id, Some(options));
        self.change(unless(&[NOT_FOUND, CONFLICT], request)).await.map(drop)
    }

    /// Kills and removes a container, with its anonymous volumes, and returns once it is gone.
    pub async fn remove(&self, id: &str) -> Result<(), Failure> {
        let options = RemoveContainerOptions { force: true, v: true, link: false };
        let request = self.docker().remove_container(id, Some(options));
        // A conflict means that someone else is removing it.
        if self.change(unless(&[NOT_FOUND, CONFLICT], request)).await?.is_none() {
            let gone = async {
                while self.inspect(id).await?.is_some() {
                    tokio::time::sleep(RETRY_PAUSE / 5).await;
                }
                Ok(())
            };
            let stuck = |_| Err(Failure::Unknown(format!("the engine is still removing {id:.12}")));
            return timeout(READ_TIMEOUT, gone).await.unwrap_or_else(stuck);
        }
        Ok(())
    }
}

/// Turns a reply with one of these statuses into `None`.
async fn unless<T>(statuses: &[u16], request: impl Request<T>) -> Result<Option<T>, Error> {
    match request.await {
        Err(Error::DockerResponseServerError { status_code, .. })
            if statuses.contains(&status_code) =>
        {
            Ok(None)
        }
        reply => reply.map(Some),
    }
}

fn unanswered(owner: &Owner, why: &str) -> Failure {
    Failure::Unknown(format!("the container engine at {} does not answer: {why}", owner.engine))
}

pub fn name_of(container: &ContainerSummary) -> &str {
    container.names.iter().flatten().next().map_or("", |name| name.trim_start_matches('/'))
}

pub fn is_running(container: &ContainerInspectResponse) -> bool {
    container.state.as_ref().is_some_and(|state| state.running == Some(true))
}

pub fn labels_of(container: &ContainerInspectResponse) -> Option<&owner::Labels> {
    container.config.as_ref()?.labels.as_ref()
}
