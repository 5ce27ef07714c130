//! Runs processes as another user.

use std::{
    ffi::CString,
    io,
    os::{fd::OwnedFd, unix::process::CommandExt},
    path::PathBuf,
    process::Command,
};

use nix::unistd::{self, Gid, Group, Uid, User};
use rustix::{
    fs::{FileType, fstat},
    thread,
};

pub struct Account {
    name: String,
    home: PathBuf,
    uid: Uid,
    gid: Gid,
}

/// Returns the user's name, or else the uid as text.
pub fn name_of(uid: u32) -> String {
    User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

/// Returns `USER:GROUP`, with a number for an id that has no name.
pub fn owner_name(uid: u32, gid: u32) -> String {
    let group = Group::from_gid(Gid::from_raw(gid)).ok().flatten();
    format!("{}:{}", name_of(uid), group.map_or(gid.to_string(), |group| group.name))
}

impl Account {
    /// Looks up `USER` or `USER:GROUP`, each a name or a number. Fails if this process may not
    /// switch to it.
    pub fn find(text: &str) -> Result<Self, String> {
        let account = Self::look_up(text)?;
        if !Uid::effective().is_root() && !account.is_ours() {
            return Err(format!(
                "running as `{text}` requires the agent or the command to run as root"
            ));
        }
        Ok(account)
    }

    /// Returns the user and group ids of `USER` or `USER:GROUP`.
    pub fn ids(text: &str) -> Result<(u32, u32), String> {
        Self::look_up(text).map(|account| (account.uid.as_raw(), account.gid.as_raw()))
    }

    fn look_up(text: &str) -> Result<Self, String> {
        let (name, group) = text.split_once(':').map_or((text, None), |(a, b)| (a, Some(b)));
        let number = name.parse().ok().map(Uid::from_raw);
        let user = number.map_or_else(|| User::from_name(name), User::from_uid).ok().flatten();
        let mut account = match (user, number) {
            (Some(User { name, dir, uid, gid, .. }), _) => Self { name, home: dir, uid, gid },
            (None, Some(uid)) => {
                let gid = Gid::from_raw(uid.as_raw());
                Self { name: name.to_owned(), home: "/".into(), uid, gid }
            }
            (None, None) => return Err(format!("there is no user `{name}` on this machine")),
        };
        if let Some(group) = group {
            let named = || Some(Group::from_name(group).ok()??.gid);
            account.gid = (group.parse().ok().map(Gid::from_raw).or_else(named))
                .ok_or_else(|| format!("there is no group `{group}` on this machine"))?;
        }
        Ok(account)
    }

    fn is_ours(&self) -> bool {
        (self.uid, self.gid) == (Uid::effective(), Gid::effective())
    }

    /// Returns the environment variables that identify the user.
    pub(super) fn variables(&self) -> [(&'static str, String); 3] {
        let home = self.home.to_string_lossy().into_owned();
        [("HOME", home), ("USER", self.name.clone()), ("LOGNAME", self.name.clone())]
    }

    /// Makes the command run as this user, with only its primary group.
    pub(super) fn apply_to(&self, command: &mut Command) {
        command.envs(self.variables());
        if !self.is_ours() {
            command.uid(self.uid.as_raw()).gid(self.gid.as_raw());
        }
    }

    /// Returns the credentials to switch to, or `None` if this process already has them. Also makes
    /// the user the owner of the `output` pipe, because many programs reopen /dev/stdout, which
    /// needs write permission on the pipe itself.
    pub(super) fn credentials(&self, output: &OwnedFd) -> io::Result<Option<Credentials>> {
        if self.is_ours() {
            return Ok(None);
        }
        if FileType::from_raw_mode(fstat(output)?.st_mode).is_fifo() {
            std::os::unix::fs::fchown(output, Some(self.uid.as_raw()), None)?;
        }
        let groups = unistd::getgrouplist(&CString::new(self.name.as_str())?, self.gid)?;
        let raw = |gid: Gid| thread::Gid::from_raw_unchecked(gid.as_raw());
        Ok(Some(Credentials {
            uid: thread::Uid::from_raw_unchecked(self.uid.as_raw()),
            gid: raw(self.gid),
            groups: groups.into_iter().map(raw).collect(),
        }))
    }
}

/// A user, with its own groups and no others.
pub(super) struct Credentials {
    uid: thread::Uid,
    gid: thread::Gid,
    groups: Vec<thread::Gid>,
}

impl Credentials {
    /// Switches to this user permanently. The process must have only one thread.
    pub(super) fn assume(&self) -> rustix::io::Result<()> {
        thread::set_thread_groups(&self.groups)?;
        thread::set_thread_gid(self.gid)?;
        thread::set_thread_uid(self.uid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_user_or_group_is_named() {
        let own = Uid::effective();
        assert_eq!(Account::find(&format!("{own}:{}", Gid::effective())).unwrap().uid, own);
        assert!(Account::find("no-such-user").err().unwrap().contains("no user `no-such-user`"));
        assert!(Account::find(&format!("{own}:nope")).err().unwrap().contains("no group `nope`"));
    }
}
