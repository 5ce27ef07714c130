//! Edits trueup's `server` lines in the file that contains a backend's section. HAProxy cannot
//! include a file inside a section, so they are mixed with the operator's own lines.

use std::{collections::BTreeMap, net::SocketAddr, path::Path};

use super::{member_named, name_of};
use crate::{
    drivers::balancer::{PoolChange, config_file, driver::Result},
    model::Endpoints,
};

const SECTIONS: [&str; 19] = [
    "global",
    "defaults",
    "frontend",
    "backend",
    "listen",
    "userlist",
    "peers",
    "resolvers",
    "mailers",
    "cache",
    "program",
    "ring",
    "http-errors",
    "log-forward",
    "fcgi-app",
    "crt-store",
    "traces",
    "acme",
    "log-profile",
];

fn words(line: &str) -> impl Iterator<Item = &str> {
    line.split('#')
        .next()
        .unwrap_or_default()
        .split_whitespace()
        .map(|it| it.trim_matches(['"', '\'']))
}

fn member(line: &str) -> Option<SocketAddr> {
    let mut words = words(line);
    words.next().filter(|&first| first == "server").and(member_named(words.next()?))
}

/// One `backend` or `listen` section.
struct Section<'a> {
    name: &'a str,
    /// The number of `.if` blocks that enclose the section's heading.
    depth: usize,
    /// Whether the enclosing `.if` branch has ended, so later lines may belong to another section.
    is_closed: bool,
    /// The index just after the section's last unconditional setting.
    end: usize,
    /// For each of trueup's lines: its index, its member, and whether it is unconditional.
    servers: Vec<(usize, SocketAddr, bool)>,
}

/// Finds all backend sections. Names may repeat in different branches of an `.if`.
fn sections<'a>(lines: &[&'a str]) -> Vec<Section<'a>> {
    let (mut found, mut is_inside, mut depth) = (Vec::<Section>::new(), false, 0_usize);
    for (at, line) in lines.iter().enumerate() {
        let mut words = words(line);
        let Some(first) = words.next() else { continue };
        if SECTIONS.contains(&first) {
            let name = words.next().filter(|_| ["backend", "listen"].contains(&first));
            is_inside = name.is_some();
            found.extend(name.map(|name| Section {
                name,
                depth,
                is_closed: false,
                end: at,
                servers: Vec::new(),
            }));
        }
        let before = depth;
        depth =
            (depth + usize::from(first == ".if")).saturating_sub(usize::from(first == ".endif"));
        let Some(section) = found.last_mut().filter(|_| is_inside) else { continue };
        section.is_closed |=
            before == section.depth && [".elif", ".else", ".endif"].contains(&first);
        let holds = !section.is_closed && depth == section.depth;
        section.end = if holds { at + 1 } else { section.end };
        section.servers.extend(member(line).map(|member| (at, member, holds)));
    }
    found
}

impl Section<'_> {
    fn members(&self) -> Endpoints {
        self.servers.iter().filter(|(.., holds)| *holds).map(|&(_, member, _)| member).collect()
    }
}

/// Returns the members that each backend would have after a reload.
pub fn members(text: &str) -> BTreeMap<String, Endpoints> {
    let mut all = BTreeMap::new();
    for section in sections(&text.lines().collect::<Vec<_>>()) {
        let own = section.members();
        all.entry(section.name.to_owned()).and_modify(|it| *it = &*it & &own).or_insert(own);
    }
    all
}

/// Applies `change` to `text`. Returns `None` if there is no such backend.
fn edited(text: &str, pool: &str, options: &str, change: &PoolChange) -> Option<String> {
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let own: Vec<_> = sections(&lines).into_iter().filter(|it| it.name == pool).collect();
    let mut new: Vec<String> = lines.iter().map(|&line| line.to_owned()).collect();
    for section in &own {
        for &(at, member, holds) in &section.servers {
            if !holds || change.drain.contains(&member) {
                new[at].clear();
            }
        }
        let last = &mut new[section.end - 1];
        for added in &change.add - &(&section.members() - &change.drain) {
            let line = format!("    server {} {added} {options}", name_of(added));
            let is_open = !last.is_empty() && !last.ends_with('\n');
            last.extend([if is_open { "\n" } else { "" }, line.trim_end(), "\n"]);
        }
    }
    (!own.is_empty()).then(|| new.concat())
}

/// Applies `change` to the file, writing only if the text changes.
pub fn change(path: &Path, pool: &str, options: &str, change: &PoolChange) -> Result<()> {
    let old = config_file::load(path)?.unwrap_or_default();
    match edited(&old, pool, options, change) {
        Some(new) if new != old => config_file::store(path, Some(&new)),
        None if !change.add.is_empty() => {
            Err(format!("{} has no section `backend {pool}`", path.display()).into())
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kinds::service::endpoint;

    #[test]
    fn only_its_own_lines_in_the_backends_own_section_change() {
        let text = "backend a\n  server trueup-127.0.0.1-1 x\nbackend be # mine\n  server trueup-127.0.0.1-1 x\n  server hand y\n\n# next\nfrontend f";
        let change =
            PoolChange { add: [endpoint(2)].into(), ..PoolChange::draining(&[endpoint(1)].into()) };
        let new = edited(text, "be", "check", &change).unwrap();
        assert_eq!(
            new,
            "backend a\n  server trueup-127.0.0.1-1 x\nbackend be # mine\n  server hand y\n    server trueup-127.0.0.1-2 127.0.0.1:2 check\n\n# next\nfrontend f"
        );
        assert_eq!(members(&new)["be"], change.add);
        assert_eq!(edited(&new, "be", "check", &change).unwrap(), new);
        assert_eq!(edited(text, "f", "", &change), None);
    }

    #[test]
    fn a_file_with_no_last_newline_takes_a_server() {
        let change = PoolChange { add: [endpoint(2)].into(), ..PoolChange::default() };
        let new = edited("listen be", "be", "", &change).unwrap();
        assert_eq!(new, "listen be\n    server trueup-127.0.0.1-2 127.0.0.1:2\n");
    }

    #[test]
    fn servers_are_inserted_outside_conditional_blocks() {
        let change = PoolChange { add: [endpoint(2)].into(), ..PoolChange::default() };
        let server = "    server trueup-127.0.0.1-2 127.0.0.1:2\n";
        // `@` marks where the server should be inserted, and `!` marks a misplaced server.
        for layout in [
            "backend be\n  a\n@.if X\n!listen stats\n  b\n.endif\n",
            "backend be\n.if X\n  a\n.else\n  b\n!.endif\n@\nfrontend f\n",
            ".if X\nbackend be\n  a\n@.else\nbackend be\n@.endif\n!",
        ] {
            let text = layout.replace('@', "").replace('!', server);
            assert_eq!(members(&text)["be"], Endpoints::new());
            let new = edited(&text, "be", "", &change).unwrap();
            assert_eq!(new, layout.replace('!', "").replace('@', server));
            assert_eq!(members(&new)["be"], change.add);
        }
    }
}
