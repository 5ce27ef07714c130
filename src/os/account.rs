//! Running as another user.

use std::{ffi::CString, io, os::unix::process::CommandExt, path::PathBuf, process::Command};

use nix::unistd::{self, Gid, Group, Uid, User};

pub struct Account {
    name: String,
    home: PathBuf,
    uid: Uid,
    gid: Gid,
}

/// The user's name, or else the number.
pub fn name_of(uid: u32) -> String {
    User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

impl Account {
    /// `USER` or `USER:GROUP`, each a name or a number. It fails where this process may not become it.
    pub fn find(text: &str) -> Result<Self, String> {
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
        if !Uid::effective().is_root() && !account.is_ours() {
            return Err(format!(
                "only an agent or a command that runs as root can run it as `{text}`"
            ));
        }
        Ok(account)
    }

    fn is_ours(&self) -> bool {
        (self.uid, self.gid) == (Uid::effective(), Gid::effective())
    }

    /// The variables by which a program knows its user.
    pub(super) fn variables(&self) -> [(&'static str, String); 3] {
        let home = self.home.to_string_lossy().into_owned();
        [("HOME", home), ("USER", self.name.clone()), ("LOGNAME", self.name.clone())]
    }

    /// The command runs as this user, in its main group alone.
    pub(super) fn apply_to(&self, command: &mut Command) {
        command.envs(self.variables());
        if !self.is_ours() {
            command.uid(self.uid.as_raw()).gid(self.gid.as_raw());
        }
    }

    /// For good, with the user's own groups and no others.
    pub(super) fn assume(&self) -> io::Result<()> {
        if self.is_ours() {
            return Ok(());
        }
        // Many programs open /dev/stdout anew, which takes the right to write to the log itself.
        if rustix::fs::fstat(io::stdout())
            .is_ok_and(|stat| rustix::fs::FileType::from_raw_mode(stat.st_mode).is_file())
        {
            std::os::unix::fs::fchown(io::stdout(), Some(self.uid.as_raw()), None)?;
        }
        unistd::initgroups(&CString::new(self.name.as_str())?, self.gid)?;
        unistd::setgid(self.gid)?;
        Ok(unistd::setuid(self.uid)?)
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
