//! Finds, creates and removes the volumes and folders that containers mount.

use std::path::{Path, PathBuf};

use bollard::{
    models::{Volume, VolumeCreateRequest},
    query_parameters::{ListContainersOptions, ListVolumesOptions, RemoveVolumeOptions},
};

use super::{
    engine::{self, Engine},
    owner::{self, Owner},
};
use crate::{
    model::{Address, Hash},
    os::{Folder, paths},
    runtime::{
        container_spec::{Container, Mount, MountSource},
        failure::Failure,
    },
};

/// Returns the file or folder that a mount's path stands for.
pub fn path_on_machine(folder: &Folder, path: &Path) -> PathBuf {
    let in_home = path.strip_prefix("~").ok().zip(std::env::home_dir());
    in_home.map_or_else(|| paths::tidy(&folder.root().join(path)), |(rest, home)| home.join(rest))
}

async fn find(engine: &Engine, name: &str) -> Result<Option<Volume>, Failure> {
    engine.find(engine.docker().inspect_volume(name)).await
}

/// Returns the volume of this name, which the engine creates if there is none.
async fn create(engine: &Engine, name: &str) -> Result<Volume, Failure> {
    if let Some(found) = find(engine, name).await? {
        return Ok(found);
    }
    let labels = Some(engine.owner.labels(&engine.folder));
    let request = VolumeCreateRequest { name: Some(name.to_owned()), labels, ..Default::default() };
    let created = engine.change(engine.docker().create_volume(request)).await;
    created.map_err(|it| it.explained(|why| format!("cannot create the volume {name}: {why}")))
}

/// Whether another state folder has made the volume, and is still there.
fn is_anothers(engine: &Engine, volume: &Volume) -> bool {
    let Some((id, state)) = volume.labels.get(owner::OWNER).zip(volume.labels.get(owner::STATE))
    else {
        return false;
    };
    // A folder that this user cannot read is someone else's.
    *id != engine.owner.id
        && Owner::read_in(state.as_ref()).map_or(true, |it| it.is_some_and(|it| it.id == *id))
}

/// Returns the engine's name for one of the stack's volumes. It is `STACK_NAME`, as with Compose,
/// unless a stack of the same name in another folder has that.
async fn own(engine: &Engine, name: &str) -> Result<String, Failure> {
    let usual = format!("{}_{name}", engine.owner.prefix);
    let apart = format!("{usual}-{:.6}", engine.owner.id);
    if find(engine, &apart).await?.is_none() && !is_anothers(engine, &create(engine, &usual).await?)
    {
        return Ok(usual);
    }
    Ok(create(engine, &apart).await?.name)
}

/// Returns what the engine is to mount, or `None` for an anonymous volume. `instance` is `None` for
/// a container that runs once.
async fn source(
    engine: &Engine,
    mount: &Mount,
    instance: Option<&Address>,
) -> Result<Option<String>, Failure> {
    Ok(Some(match (&mount.source, instance) {
        (MountSource::Named(name), _) => own(engine, name).await?,
        (MountSource::Exact(name), _) => create(engine, name).await?.name,
        (MountSource::External(name), _) => {
            let missing =
                format!("there is no volume {name}, which is `external`; create it first");
            find(engine, name).await?.ok_or(missing)?.name
        }
        (MountSource::Path(path), _) => {
            let path = path_on_machine(&engine.folder, path);
            // The engine would make an empty folder in its place.
            if mount.is_read_only && matches!(path.try_exists(), Ok(false)) {
                return Err(format!("there is no {} to mount", path.display()).into());
            }
            path.to_string_lossy().into_owned()
        }
        (MountSource::PerInstance, Some(instance)) => {
            let (name, index) = (instance.name(), instance.part().unwrap_or_default());
            let path = Hash::of_bytes(mount.target.as_bytes());
            own(engine, &format!("{name}.{index}.{path:.8}")).await?
        }
        (MountSource::PerInstance, None) => return Ok(None),
    }))
}

/// Refuses a volume or folder that a container of Compose or of another stack is writing to.
async fn refuse_if_in_use(engine: &Engine, source: &str) -> Result<(), Failure> {
    let filters = Some([("volume".to_owned(), vec![source.to_owned()])].into());
    let options = ListContainersOptions { filters, ..Default::default() };
    let users = engine.read(engine.docker().list_containers(Some(options))).await?;
    let other = users.iter().find(|it| {
        let mut mounts = it.mounts.iter().flatten().filter(|it| it.rw == Some(true));
        !engine.owner.owns(it.labels.as_ref())
            && mounts.any(|it| {
                it.name.as_deref() == Some(source) || it.source.as_deref() == Some(source)
            })
    });
    let Some(other) = other.map(engine::name_of) else { return Ok(()) };
    Err(format!(
        "{source} is in use by the container {other}, which is not this stack's; stop that first, or give the volume the option `concurrent` if both may write to it"
    )
    .into())
}

/// What a container mounts, in the engine's terms.
#[derive(Default)]
pub struct Mounts {
    pub binds: Vec<String>,
    pub anonymous: Vec<String>,
}

/// Creates the volumes that are missing, and checks that the container may use them.
pub async fn prepare(
    engine: &Engine,
    container: &Container,
    instance: Option<&Address>,
) -> Result<Mounts, Failure> {
    let mut prepared = Mounts::default();
    for mount in container.mounts()? {
        let Some(source) = source(engine, &mount, instance).await? else {
            prepared.anonymous.push(mount.target);
            continue;
        };
        if source.contains(':') {
            return Err(format!("the engine cannot mount {source}, which has a colon").into());
        }
        // Other programs use a folder of the machine too, for all that trueup knows.
        if mount.is_exclusive()
            && (!source.starts_with('/')
                || source.starts_with(&*engine.folder.root().to_string_lossy()))
        {
            refuse_if_in_use(engine, &source).await?;
        }
        let mode = if mount.is_read_only { "ro" } else { "rw" };
        let relabel = mount.relabel.map(|it| format!(",{it}")).unwrap_or_default();
        prepared.binds.push(format!("{source}:{}:{mode}{relabel}", mount.target));
    }
    Ok(prepared)
}

/// The stack's volumes in one engine.
#[derive(Default, serde::Serialize, serde::Deserialize)]
pub struct StackVolumes {
    /// Those that trueup has made for this folder.
    pub made: Vec<String>,
    /// Those that Compose made under the stack's name. They are used, but never removed.
    pub found: Vec<String>,
}

pub async fn list(folder: &Folder) -> Result<StackVolumes, Failure> {
    let Some(engine) = Engine::if_used(folder)? else { return Ok(StackVolumes::default()) };
    let listed = engine.read(engine.docker().list_volumes(None::<ListVolumesOptions>)).await?;
    let (mut all, state) = (StackVolumes::default(), folder.state());
    for volume in listed.volumes.unwrap_or_default() {
        let has = |label: &str, value: &str| volume.labels.get(label).is_some_and(|it| it == value);
        // An earlier state folder in this place has made it, and this one has taken it over.
        let is_inherited =
            has(owner::STATE, &state.to_string_lossy()) && has(owner::STACK, &engine.owner.prefix);
        if engine.owner.owns(Some(&volume.labels)) || is_inherited {
            all.made.push(volume.name);
        } else if has("com.docker.compose.project", &engine.owner.prefix) {
            all.found.push(volume.name);
        }
    }
    all.made.sort();
    all.found.sort();
    Ok(all)
}

/// Removes one of the volumes that trueup has made. The engine refuses one that is in use.
pub async fn remove(folder: &Folder, name: &str) -> Result<(), Failure> {
    if list(folder).await?.made.iter().all(|it| it != name) {
        return Ok(());
    }
    let engine = Engine::open(folder)?;
    engine.change(engine.docker().remove_volume(name, None::<RemoveVolumeOptions>)).await
}
