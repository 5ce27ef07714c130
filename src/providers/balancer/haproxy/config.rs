//! trueup's `server` lines in the file that holds a backend's section. HAProxy has no way to
//! include a file inside a section, so they stand among the operator's own lines.

use std::{net::SocketAddr, ops::Range, path::Path};

use super::{member_named, name_of};
use crate::{
    model::Endpoints,
    providers::balancer::{PoolChange, target::Result, text_file},
};

const SECTIONS: [&str; 18] = [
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

/// The numbers of the lines from the backend's heading to its last setting.
fn section(lines: &[&str], pool: &str) -> Option<Range<usize>> {
    let is_heading = |line: &&str| {
        ["backend", "listen"].iter().any(|&kind| words(line).take(2).eq([kind, pool]))
    };
    let start = lines.iter().position(is_heading)?;
    let firsts = lines
        .iter()
        .enumerate()
        .skip(start + 1)
        .filter_map(|(at, line)| Some((at, words(line).next()?)));
    let last = firsts.take_while(|(_, first)| !SECTIONS.contains(first)).last();
    Some(start..last.map_or(start, |(at, _)| at) + 1)
}

/// The new text, and the members that it has. `None` where it has no such backend.
fn edited(
    text: &str,
    pool: &str,
    options: &str,
    change: &PoolChange,
) -> Option<(String, Endpoints)> {
    let lines: Vec<&str> = text.split_inclusive('\n').collect();
    let section = section(&lines, pool)?;
    let goes = |line: &str| member(line).is_some_and(|it| change.drain.contains(&it));
    let kept: Vec<_> = lines[section.clone()].iter().copied().filter(|line| !goes(line)).collect();
    let staying: Endpoints = kept.iter().copied().filter_map(member).collect();
    let mut new = lines[..section.start].concat() + &kept.concat();
    for added in &change.add - &staying {
        let line = format!("    server {} {added} {options}", name_of(added));
        new.extend([if new.ends_with('\n') { "" } else { "\n" }, line.trim_end(), "\n"]);
    }
    Some((new + &lines[section.end..].concat(), &staying | &change.add))
}

/// Returns the members that the file then has. It writes only where something changes.
pub fn change(path: &Path, pool: &str, options: &str, change: &PoolChange) -> Result<Endpoints> {
    let old = text_file::load(path)?.unwrap_or_default();
    let (new, members) = match edited(&old, pool, options, change) {
        Some(edited) => edited,
        None if change.add.is_empty() => return Ok(Endpoints::new()),
        None => return Err(format!("{} has no section `backend {pool}`", path.display()).into()),
    };
    if new != old {
        text_file::store(path, Some(&new))?;
    }
    Ok(members)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::providers::service::endpoint;

    #[test]
    fn only_its_own_lines_in_the_backends_own_section_change() {
        let text = "backend a\n  server trueup-127.0.0.1-1 x\nbackend be # mine\n  server trueup-127.0.0.1-1 x\n  server hand y\n\n# next\nfrontend f";
        let change =
            PoolChange { rule: None, add: [endpoint(2)].into(), drain: [endpoint(1)].into() };
        let (new, members) = edited(text, "be", "check", &change).unwrap();
        assert_eq!(
            new,
            "backend a\n  server trueup-127.0.0.1-1 x\nbackend be # mine\n  server hand y\n    server trueup-127.0.0.1-2 127.0.0.1:2 check\n\n# next\nfrontend f"
        );
        assert_eq!(members, change.add);
        assert_eq!(edited(&new, "be", "check", &change).unwrap().0, new);
        assert_eq!(edited(text, "f", "", &change), None);
    }

    #[test]
    fn a_file_with_no_last_newline_takes_a_server() {
        let change = PoolChange { add: [endpoint(2)].into(), ..PoolChange::default() };
        let new = edited("listen be", "be", "", &change).unwrap().0;
        assert_eq!(new, "listen be\n    server trueup-127.0.0.1-2 127.0.0.1:2\n");
    }
}
