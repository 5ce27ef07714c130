//! Formats and parses pool members as lines of text.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};

use super::Spec;
use crate::{
    drivers::balancer::{Pool, PoolChange},
    model::Endpoints,
};

/// The placeholder member of an empty pool, because nginx rejects an empty upstream. Only root
/// could listen on this port.
const PLACEHOLDER_MEMBER: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1));

pub fn check_one_line(text: &str) -> Result<(), String> {
    if text.contains(['\n', '\r']) { Err("must be one line".to_owned()) } else { Ok(()) }
}

pub fn check_line(text: &str) -> Result<(), String> {
    check_one_line(text)?;
    text.contains("{port}")
        .then_some(())
        .ok_or_else(|| "must contain {port}, as in \"server {address}:{port};\"".to_owned())
}

/// The line format of one pool's members.
pub struct LineFormat {
    line: String,
    empty: String,
}

impl LineFormat {
    pub fn new(spec: &Spec, pool: &str) -> Self {
        let mut form = Self { line: spec.line.replace("{pool}", pool), empty: String::new() };
        form.empty = spec
            .empty
            .as_ref()
            .map_or(form.of(PLACEHOLDER_MEMBER), |it| it.replace("{pool}", pool));
        form
    }

    fn of(&self, member: SocketAddr) -> String {
        // An IPv6 address needs brackets when a port follows.
        let line = self.line.replace("{address}:{port}", &member.to_string());
        let line = line.replace("{address}", &member.ip().to_string());
        line.replace("{port}", &member.port().to_string())
    }

    fn is_empty_line(&self, line: &str) -> bool {
        !line.trim().is_empty() && line.trim() == self.empty.trim()
    }

    /// Parses a line as a member, if it is exactly what trueup would write for that member.
    fn member(&self, line: &str) -> Option<SocketAddr> {
        let v4 = line.split(|c: char| !c.is_ascii_digit() && c != '.');
        let v6 = line.split(|c: char| !c.is_ascii_hexdigit() && !".:".contains(c));
        let ips = v4.chain(v6).filter_map(|it| it.parse().ok());
        let ports = || line.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse().ok());
        (ips.chain([PLACEHOLDER_MEMBER.ip()]))
            .flat_map(|ip: IpAddr| ports().map(move |port| SocketAddr::new(ip, port)))
            .find(|&member| self.of(member).trim() == line.trim() && !self.is_empty_line(line))
    }

    pub fn pool(&self, text: &str) -> Pool {
        Pool {
            serving: text.lines().filter_map(|line| self.member(line)).collect(),
            ..Pool::default()
        }
    }

    /// Rewrites lines that were written in an `earlier` format into this one.
    pub fn converted(&self, text: &str, earlier: &[Self], owned: &Endpoints) -> String {
        let convert = |line: &str| {
            earlier.iter().find_map(|form| match form.member(line) {
                Some(member) => owned.contains(&member).then(|| self.of(member) + "\n"),
                None if self.empty.is_empty() => form.is_empty_line(line).then(String::new),
                None => form.is_empty_line(line).then(|| format!("{}\n", self.empty)),
            })
        };
        text.split_inclusive('\n')
            .map(|line| convert(line).unwrap_or_else(|| line.to_owned()))
            .collect()
    }

    /// Applies `change` to `text`. New lines are inserted at the position of the last member, or
    /// else at the end. Other lines are preserved.
    pub fn edited(&self, text: &str, change: &PoolChange) -> String {
        let (mut kept, mut place) = (String::new(), None);
        for line in text.split_inclusive('\n') {
            let member = self.member(line);
            if !self.is_empty_line(line) && member.is_none_or(|it| !change.drain.contains(&it)) {
                kept.extend([line, if line.ends_with('\n') { "" } else { "\n" }]);
            }
            if member.is_some() || self.is_empty_line(line) {
                place = Some(kept.len());
            }
        }
        let staying = self.pool(&kept).serving;
        let mut new: String =
            (&change.add - &staying).into_iter().map(|it| self.of(it) + "\n").collect();
        if new.is_empty() && staying.is_empty() && !self.empty.is_empty() {
            new = format!("{}\n", self.empty);
        }
        kept.insert_str(place.unwrap_or(kept.len()), &new);
        kept
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kinds::service::endpoint;

    fn edited(empty: Option<&str>, text: &str, add: &[u16], drain: &[u16]) -> String {
        let (line, empty) = ("  server {address}:{port} weight=2;".into(), empty.map(Into::into));
        let spec =
            Spec { path: String::new(), line, empty, check: None, reload: None, drain_wait: None };
        let [add, drain] = [add, drain].map(|ports| ports.iter().copied().map(endpoint).collect());
        LineFormat::new(&spec, "p")
            .edited(text, &PoolChange { add, drain, ..PoolChange::default() })
    }

    #[test]
    fn other_lines_stay_and_members_keep_their_place() {
        let text =
            "upstream p {\r\nserver 127.0.0.1:80 weight=2;\r\n  server 127.0.0.1:80 backup;\r\n}";
        assert_eq!(
            edited(None, text, &[81], &[80]),
            "upstream p {\r\n  server 127.0.0.1:81 weight=2;\n  server 127.0.0.1:80 backup;\r\n}\n"
        );
    }

    #[test]
    fn an_ipv6_member_is_found_again_and_taken_out() {
        let members = Endpoints::from(["[fd00::a]:80".parse().unwrap()]);
        let add = PoolChange { add: members.clone(), ..PoolChange::default() };
        for (line, written) in [
            ("server {address}:{port};", "server [fd00::a]:80;\n"),
            ("server [{address}]:{port};", "server [fd00::a]:80;\n"),
            ("{address} {port}", "fd00::a 80\n"),
        ] {
            let form = LineFormat { line: line.to_owned(), empty: String::new() };
            assert_eq!(form.edited("", &add), written);
            assert_eq!(form.pool(written).serving, members);
            assert_eq!(form.edited(written, &add), written);
            assert_eq!(form.edited(written, &PoolChange::draining(&members)), "");
        }
    }

    #[test]
    fn an_empty_pool_has_a_placeholder_line() {
        let one = "  server 127.0.0.1:80 weight=2;\n";
        for (empty, none) in [
            (None, "  server 127.0.0.1:1 weight=2;\n"),
            (Some("# {pool}"), "# p\n"),
            (Some(""), ""),
        ] {
            assert_eq!(edited(empty, one, &[], &[80]), none);
            assert_eq!(edited(empty, none, &[], &[]), none);
            assert_eq!(edited(empty, none, &[80], &[]), one);
        }
    }
}
