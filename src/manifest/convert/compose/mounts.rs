//! Converts `volumes`, `volumes_from`, `tmpfs`, `secrets` and `configs`.

use std::{collections::BTreeMap, path::Path};

use serde_json::json;

use super::{
    draft::Draft,
    node::{Line, Node},
    units,
};
use crate::{
    kinds::file,
    model::{Address, fields},
    os::paths::tidy,
};

/// Options that mean nothing on Linux, or that are the default.
const IDLE_OPTIONS: [&str; 6] = ["", "rw", "cached", "delegated", "consistent", "rprivate"];

struct Mount<'a> {
    /// A path or a volume's name. `None` for an anonymous volume.
    source: Option<String>,
    target: String,
    options: Vec<&'a str>,
    at: &'a Line,
}

impl<'a> Mount<'a> {
    fn new(target: &str, at: &'a Line) -> Self {
        let target = tidy(&Path::new("/").join(target)).to_string_lossy().into_owned();
        Self { source: None, target, options: Vec::new(), at }
    }
}

/// Returns whether a mount makes an instance stop before its successor starts.
pub fn convert(draft: &mut Draft) -> Result<bool, String> {
    let node = draft.node;
    for item in node.take_items("tmpfs")? {
        draft.push("container.tmpfs", item.str()?, &item.at)?;
    }
    let mut mounts = borrowed(draft)?;
    for item in node.take_items("volumes")? {
        mounts.extend(read(draft, item)?);
    }
    for (key, folder) in [("secrets", "/run/secrets"), ("configs", "/")] {
        for item in node.take_items(key)? {
            mounts.extend(mounted_file(draft, key, folder, item)?);
        }
    }
    // The last mount at a path wins.
    let last: BTreeMap<_, _> =
        mounts.iter().enumerate().map(|(at, it)| (it.target.clone(), at)).collect();
    let mut is_exclusive = false;
    for (_, mut mount) in mounts.into_iter().enumerate().filter(|(at, it)| last[&it.target] == *at)
    {
        let Some(source) = mount.source else {
            is_exclusive |= draft.member.replicas == 1;
            draft.push("volumes", &mount.target, mount.at)?;
            continue;
        };
        let is_socket = Path::new(&source).extension().is_some_and(|it| it == "sock");
        let writes = !mount.options.contains(&"ro") && !is_socket;
        if writes && draft.member.replicas > 1 && !draft.member.is_task() {
            mount.options.push("concurrent");
        } else {
            is_exclusive |= writes;
        }
        let text = format!("{source}:{}:{}", mount.target, mount.options.join(","));
        draft.push("volumes", text.trim_end_matches(':'), mount.at)?;
    }
    Ok(is_exclusive)
}

/// Returns the mounts that `volumes_from` takes from other services.
fn borrowed<'a>(draft: &mut Draft<'a, '_>) -> Result<Vec<Mount<'a>>, String> {
    let mut mounts = Vec::new();
    for item in draft.node.take_items("volumes_from")? {
        let text = item.str()?;
        let (name, mode) = text.split_once(':').unwrap_or((text, ""));
        let theirs = draft.project.member(name).and_then(|other| other.node.get("volumes"));
        for volume in theirs.map_or(Ok(&[][..]), Node::items)? {
            draft.project.interpolator.budget.spend(0, &item.at)?;
            let mut mount = read(draft, volume)?.filter(|mount| mount.source.is_some());
            if let Some(mount) =
                mount.as_mut().filter(|it| mode == "ro" && !it.options.contains(&"ro"))
            {
                mount.options.push("ro");
            }
            mounts.extend(mount);
        }
        let why = "only the named volumes and bind mounts of a service in this file are shared";
        draft.note(&item.at, "volumes_from", why);
    }
    Ok(mounts)
}

fn read<'a>(draft: &mut Draft, item: &'a Node) -> Result<Option<Mount<'a>>, String> {
    if item.is_map() {
        return read_long(draft, item);
    }
    let (source, target, options) = match item.str()?.split(':').collect::<Vec<_>>()[..] {
        [""] => return Ok(None),
        [target] => (None, target, ""),
        [target, options @ ("ro" | "rw")] => (None, target, options),
        [source, target] if !source.is_empty() && !target.is_empty() => (Some(source), target, ""),
        [source, target, options] if !source.is_empty() => (Some(source), target, options),
        _ => {
            return Err(item
                .at
                .error("expected a mount such as data:/var/lib/data or ./conf:/etc/app:ro"));
        }
    };
    let mut mount = Mount::new(target, &item.at);
    for option in options.split(',').filter(|it| !IDLE_OPTIONS.contains(it)) {
        if ["ro", "z", "Z"].contains(&option) && source.is_some() {
            mount.options.push(option);
        } else {
            draft.note(&item.at, "volumes", format!("the option `{option}` is left out"));
        }
    }
    match source {
        Some(path) if path.starts_with(['.', '/', '~']) => {
            mount.source = Some(draft.path(path, &item.at));
        }
        Some(name) => use_volume(draft, name, &mut mount)?,
        None => {}
    }
    Ok(Some(mount))
}

fn read_long<'a>(draft: &mut Draft, item: &'a Node) -> Result<Option<Mount<'a>>, String> {
    let target =
        item.take_str("target")?.ok_or_else(|| item.at.error("a mount needs a `target`"))?;
    let mut mount = Mount::new(target, &item.at);
    mount.options.extend((item.take_flag("read_only")? == Some(true)).then_some("ro"));
    item.take("consistency");
    let kind = item.take_str("type")?.unwrap_or("volume");
    let details = item.take(kind);
    let detail = |key| details.and_then(|it| it.take(key));
    match (kind, item.take_str("source")?) {
        ("bind", Some(path)) => {
            mount.source = Some(draft.path(path, &item.at));
            mount.options.extend(detail("selinux").map(Node::str).transpose()?);
            detail("create_host_path");
        }
        ("volume", _) if detail("subpath").is_some() => {
            draft.note(&item.at, "volumes", "left out; trueup cannot mount a part of a volume");
            return Ok(None);
        }
        ("volume", Some(name)) => use_volume(draft, name, &mut mount)?,
        ("volume", None) => {}
        ("tmpfs", _) => {
            let size = detail("size").map(units::size).transpose()?.flatten();
            let size = size.and_then(|it| it.parse::<bytesize::ByteSize>().ok());
            let mode = detail("mode").map(Node::count).transpose()?;
            let options =
                [size.map(|it| format!("size={}", it.0)), mode.map(|it| format!("mode={it:o}"))];
            let options = options.into_iter().flatten().collect::<Vec<_>>().join(",");
            let text = format!("{}:{options}", mount.target);
            draft.push("container.tmpfs", text.trim_end_matches(':'), &item.at)?;
        }
        _ => {
            draft.note(
                &item.at,
                "volumes",
                "left out; trueup mounts only volumes, paths and tmpfs",
            );
            return Ok(None);
        }
    }
    draft.note_untaken(item, "volumes");
    if let Some(details) = details {
        draft.note_untaken(details, &format!("volumes.{kind}"));
    }
    Ok((kind != "tmpfs").then_some(mount))
}

/// Points the mount at the same volume of the engine that Compose uses for `name`.
fn use_volume(draft: &mut Draft, name: &str, mount: &mut Mount) -> Result<(), String> {
    mount.source = Some(name.to_owned());
    let Some(volume) = draft.project.definition("volumes", name) else { return Ok(()) };
    let external = volume.take("external");
    let is_external =
        external.map_or(Ok(false), |it| if it.is_map() { Ok(true) } else { it.flag() })?;
    let exact = volume.take_str("name")?.or_else(|| external?.get_str("name"));
    let has_driver = volume.take_str("driver")?.is_some_and(|driver| driver != "local");
    let options =
        volume.take("driver_opts").filter(|it| it.entries().is_ok_and(|all| !all.is_empty()));
    let is_bind = |it: &&Node| it.get_str("o").is_some_and(|o| o == "bind" || o == "rbind");
    let key = format!("volumes.{name}");
    if is_external {
        mount.source = Some(exact.unwrap_or(name).to_owned());
        mount.options.push("external");
    } else if let Some(device) = options.filter(is_bind).and_then(|it| it.get_str("device")) {
        mount.source = Some(draft.path(device, &volume.at));
    } else if has_driver || options.is_some() {
        let whole =
            exact.map_or_else(|| format!("{}_{name}", draft.project.loaded.name), str::to_owned);
        let why = format!(
            "trueup cannot create a volume with a driver or options, so {whole} must exist already"
        );
        draft.output.notes.add(&volume.at, "", &key, why);
        mount.source = Some(whole);
        mount.options.push("external");
    } else if let Some(exact) = exact {
        mount.source = Some(exact.to_owned());
        mount.options.push("exact");
    }
    draft.output.notes.add_untaken(volume, "", &key);
    Ok(())
}

/// Mounts an item of `secrets` or `configs`, whose relative targets start at `folder`.
fn mounted_file<'a>(
    draft: &mut Draft,
    key: &str,
    folder: &str,
    item: &'a Node,
) -> Result<Option<Mount<'a>>, String> {
    let name = item.take("source").unwrap_or(item).str()?;
    let target = Path::new(folder).join(item.take_str("target")?.unwrap_or(name));
    let mut mount = Mount::new(&target.to_string_lossy(), &item.at);
    mount.options.push("ro");
    let definition = draft.project.definition(key, name);
    let part = |part| definition.and_then(|it| it.get(part));
    let path = if let Some(file) = part("file") {
        draft.path(file.str()?, &file.at)
    } else if let Some(content) = part("content") {
        written_file(draft, name, content)?
    } else {
        draft.note(
            &item.at,
            key,
            format!("{name} is left out; put it in a file, and mount that in `volumes`"),
        );
        return Ok(None);
    };
    mount.source = Some(path);
    draft.note_untaken(item, key);
    Ok(Some(mount))
}

/// Declares a file for a config whose content is in the Compose file, and returns its path.
fn written_file(draft: &mut Draft, name: &str, content: &Node) -> Result<String, String> {
    let wanted = format!("config-{name}");
    let address = Address::unused(file::KIND, &wanted, &mut [].into())
        .map_err(|why| content.at.error(why))?;
    let path = format!("./compose-configs/{}", address.name().trim_start_matches("config-"));
    if !draft.output.converted.lines.contains_key(address.as_str()) {
        let text = draft.template(content.text()?, None, &content.at)?;
        // The container's user is rarely the file's owner.
        let spec = json!({ "path": path, "content": text, "mode": "0644" });
        draft.output.converted.lines.insert(address.to_string(), content.at.to_string());
        draft.output.converted.tables.push((address.clone(), fields::of(&spec)));
        let why = format!("trueup writes it to {path}, which anyone on the machine can read");
        draft.output.notes.add(&content.at, "", &format!("configs.{name}"), why);
    }
    draft.push("depends_on", address.as_str(), &content.at)?;
    if !draft.member.is_task() {
        draft.push("restart_on", address.as_str(), &content.at)?;
    }
    Ok(path)
}
