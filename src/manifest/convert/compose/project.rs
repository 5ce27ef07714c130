//! Decides what each Compose service becomes: a service or a task, running or not.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

use super::{
    load::Loaded,
    node::{Line, Node},
    notes::Notes,
    one_shot::is_one_shot,
    ports,
    variables::Interpolator,
};
use crate::{
    kinds::{service, task},
    model::Address,
    os::Folder,
};

const MAX_SERVICES: usize = 1000;

pub struct Project<'a> {
    pub folder: &'a Folder,
    pub loaded: &'a Loaded,
    pub interpolator: &'a Interpolator,
    /// In the order of their lines.
    pub members: Vec<Member<'a>>,
    positions: BTreeMap<&'a str, usize>,
    /// The machine's ports that the active services publish.
    pub published: BTreeSet<u16>,
    /// The names that `links` give to each service.
    links: BTreeMap<&'a str, Vec<(&'a str, &'a Line)>>,
}

/// One of the file's services.
pub struct Member<'a> {
    pub name: &'a str,
    pub node: &'a Node,
    pub address: Address,
    /// Whether `docker compose up` would start it.
    pub is_active: bool,
    pub replicas: u32,
}

impl Member<'_> {
    pub fn is_task(&self) -> bool {
        self.address.kind() == task::KIND
    }
}

impl<'a> Project<'a> {
    /// `taken` gets the names of the records.
    pub fn new(
        folder: &'a Folder,
        loaded: &'a Loaded,
        interpolator: &'a Interpolator,
        taken: &mut BTreeSet<String>,
        notes: &mut Notes,
    ) -> Result<Self, String> {
        let services = loaded.top.take_entries("services")?;
        if services.is_empty() || services.len() > MAX_SERVICES {
            return Err(loaded.top.at.error("a Compose file needs 1 to 1,000 `services`"));
        }
        let profiles = loaded.variables.get("COMPOSE_PROFILES").map_or("", |it| &it.value);
        let profiles: Vec<_> = profiles.split(',').map(str::trim).collect();
        let waits = waits(&services)?;
        // A service that needs a new name must not take that of a later one.
        let valid = services.iter().filter(|(name, _)| Address::new(task::KIND, name).is_ok());
        taken.extend(valid.map(|(name, _)| (*name).to_owned()));
        // Where nearly every service restarts, one that does not is probably meant to end.
        let restarted = services.iter().filter(|(_, node)| node.get("restart").is_some()).count();
        let most_restart = restarted >= 4 && restarted * 5 >= services.len() * 4;
        let mut members = Vec::new();
        for (name, node) in services {
            node.entries()?;
            let own = node.take_items("profiles")?.iter().map(Node::str);
            let own = own.collect::<Result<Vec<_>, _>>()?;
            let is_active = own.is_empty()
                || profiles.iter().any(|profile| *profile == "*" || own.contains(profile));
            let is_awaited = |condition| waits.contains(&(name, condition));
            let is_stated = is_awaited("service_completed_successfully");
            let stands_out = most_restart && !is_awaited("service_started");
            let is_guessed = !is_stated
                && !is_awaited("service_healthy")
                && is_one_shot(name, node, is_active, stands_out);
            if is_guessed {
                let why = "became a task, because it seems to run once; if it keeps running, make it a service";
                notes.add(&node.at, name, "", why);
            }
            let kind = if is_stated || is_guessed { task::KIND } else { service::KIND };
            let address = Address::new(kind, name).or_else(|_| Address::unused(kind, name, taken));
            let address = address.map_err(|why| node.at.error(why))?;
            if address.name() != name {
                notes.add(&node.at, name, "", format!("renamed to {}", address.name()));
            }
            let (replicas, scale) =
                (node.take("deploy").and_then(|it| it.take("replicas")), node.take("scale"));
            let replicas = replicas.or(scale).map_or(Ok(1), Node::count)?;
            members.push(Member { name, node, address, is_active, replicas });
        }
        let positions = members.iter().enumerate().map(|(at, it)| (it.name, at)).collect();
        let mut links = BTreeMap::<_, Vec<_>>::new();
        let mut published = BTreeSet::new();
        for member in &members {
            if let Some(list) = member.node.get("ports").filter(|_| member.is_active) {
                let own = ports::read(list.items()?)?;
                interpolator.budget.spend(own.len() * 256, &list.at)?;
                published.extend(own.iter().map(|port| port.published));
            }
            for link in member.node.take_items("links")? {
                if let Some((name, alias)) = link.str()?.split_once(':') {
                    links.entry(name).or_default().push((alias, &link.at));
                }
            }
        }
        Ok(Self { folder, loaded, interpolator, members, positions, published, links })
    }

    pub fn root(&self) -> &Path {
        self.folder.root()
    }

    pub fn member(&self, name: &str) -> Option<&Member<'a>> {
        self.members.get(*self.positions.get(name)?)
    }

    pub fn linked_as(&self, name: &str) -> Vec<(&'a str, &'a Line)> {
        self.links.get(name).cloned().unwrap_or_default()
    }

    /// Returns an entry of a top-level key such as `volumes`, unless it is null.
    pub fn definition(&self, key: &str, name: &str) -> Option<&'a Node> {
        self.loaded.top.get(key)?.get(name)
    }
}

/// Returns each service that another waits for, with the condition.
fn waits<'a>(services: &[(&'a str, &'a Node)]) -> Result<BTreeSet<(&'a str, &'a str)>, String> {
    let mut all = BTreeSet::new();
    for (_, node) in services {
        let needs = node.take_entries("depends_on")?.into_iter();
        all.extend(
            needs.map(|(name, how)| (name, how.get_str("condition").unwrap_or("service_started"))),
        );
    }
    Ok(all)
}
