//! nginx and the like: the members are lines of a file, which is checked and then reloaded.

use std::{
    fs, io,
    net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4},
    path::{Path, PathBuf},
    time::Duration,
};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::{Pool, PoolChange, Target, Trouble, target::Result};
use crate::{
    model::{Address, Endpoints, Hash, Span, text},
    os::{self, Folder, files, launch::Program},
    providers::command::{CommandLine, errand},
};

/// Stands in a pool with no member, which nginx would refuse. Only root could listen there.
const NOWHERE: SocketAddr = SocketAddr::V4(SocketAddrV4::new(Ipv4Addr::LOCALHOST, 1));
/// Whoever asks ends a command sooner, by giving up on it.
const FOREVER: Duration = Duration::from_hours(365 * 24);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub path: String,
    pub line: String,
    pub empty: Option<String>,
    pub check: Option<CommandLine>,
    pub reload: Option<CommandLine>,
    pub drain_wait: Option<Span>,
}

pub fn check_one_line(text: &str) -> std::result::Result<(), String> {
    if text.contains(['\n', '\r']) { Err("must be one line".to_owned()) } else { Ok(()) }
}

pub fn check_line(text: &str) -> std::result::Result<(), String> {
    check_one_line(text)?;
    text.contains("{port}")
        .then_some(())
        .ok_or_else(|| "must hold {port}, as in \"server {address}:{port};\"".to_owned())
}

/// The file that `pattern` names for a pool. A link to it is followed, and so stays a link.
pub(super) fn locate(folder: &Folder, pattern: &str, pool: &str) -> PathBuf {
    let path = folder.root().join(pattern.replace("{pool}", pool));
    path.canonicalize().unwrap_or(path)
}

/// `None` where there is no such file.
pub(super) fn load(path: &Path) -> Result<Option<String>> {
    let text = match fs::metadata(path) {
        Err(error) if files::is_missing(&error) => return Ok(None),
        Ok(meta) if !meta.is_file() => Err(io::Error::other("it is not a regular file")),
        _ => fs::read_to_string(path),
    };
    text.map(Some).map_err(|error| failed("read", path, &error))
}

pub(super) fn store(path: &Path, text: Option<&str>) -> Result<()> {
    match text {
        Some(text) => files::write_durably(path, text.as_bytes(), None),
        None => files::remove_durably(path),
    }
    .map_err(|error| failed("write", path, &error))
}

fn failed(verb: &str, path: &Path, error: &io::Error) -> Trouble {
    format!("cannot {verb} {}: {}", path.display(), text::root_cause(error)).into()
}

/// How one pool's members are written.
struct Form {
    line: String,
    empty: String,
}

impl Form {
    fn new(spec: &Spec, pool: &str) -> Self {
        let mut form = Self { line: spec.line.replace("{pool}", pool), empty: String::new() };
        form.empty = spec.empty.as_ref().map_or(form.of(NOWHERE), |it| it.replace("{pool}", pool));
        form
    }

    fn of(&self, member: SocketAddr) -> String {
        let line = self.line.replace("{address}", &member.ip().to_string());
        line.replace("{port}", &member.port().to_string())
    }

    fn is_empty_line(&self, line: &str) -> bool {
        !line.trim().is_empty() && line.trim() == self.empty.trim()
    }

    /// The member that this line is, if trueup would have written it so.
    fn member(&self, line: &str) -> Option<SocketAddr> {
        let ips =
            line.split(|c: char| !c.is_ascii_digit() && c != '.').filter_map(|it| it.parse().ok());
        let ports = || line.split(|c: char| !c.is_ascii_digit()).filter_map(|it| it.parse().ok());
        (ips.chain([NOWHERE.ip()]))
            .flat_map(|ip: IpAddr| ports().map(move |port| SocketAddr::new(ip, port)))
            .find(|&member| self.of(member).trim() == line.trim() && !self.is_empty_line(line))
    }

    fn pool(&self, text: &str) -> Pool {
        Pool {
            serving: text.lines().filter_map(|line| self.member(line)).collect(),
            ..Pool::default()
        }
    }

    /// New lines go where the last member is or was, or else at the end. All others stay as they are.
    fn edited(&self, text: &str, change: &PoolChange) -> String {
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

/// A file that has been replaced and not yet checked. Unless it is confirmed, the old one is put
/// back: when this is dropped, or by the next trial if the agent dies.
struct Trial {
    path: PathBuf,
    /// Holds an [`Undo`] for as long as the trial lasts.
    note: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Undo {
    old: Option<String>,
    new: String,
}

impl Trial {
    fn prepare(folder: &Folder, path: PathBuf) -> Result<Self> {
        let name = Hash::of_bytes(path.as_os_str().as_encoded_bytes());
        let trial = Self { note: folder.run().join(format!("{name:.16}.unchecked")), path };
        trial.undo().map(|()| trial)
    }

    /// Returns the new text.
    fn begin(&self, edit: impl FnOnce(&str) -> String) -> Result<String> {
        let old = load(&self.path)?;
        let undo = Undo { new: edit(old.as_deref().unwrap_or_default()), old };
        if undo.old.as_ref() != Some(&undo.new) {
            store(&self.note, serde_json::to_string(&undo).ok().as_deref())?;
            store(&self.path, Some(&undo.new))?;
        }
        Ok(undo.new)
    }

    fn confirm(&self) -> Result<()> {
        store(&self.note, None)
    }

    /// A file that someone has edited since is theirs to mend.
    fn undo(&self) -> Result<()> {
        let Some(note) = load(&self.note)? else { return Ok(()) };
        if let Ok(Undo { old, new }) = serde_json::from_str(&note)
            && load(&self.path)? == Some(new)
        {
            store(&self.path, old.as_deref())?;
        }
        self.confirm()
    }
}

impl Drop for Trial {
    fn drop(&mut self) {
        let _ = self.undo();
    }
}

pub struct MembersFile {
    pub folder: Folder,
    pub address: Address,
    pub spec: Spec,
}

impl MembersFile {
    /// An error says how the command failed.
    async fn run(&self, command: Option<&CommandLine>) -> std::result::Result<(), String> {
        let Some(command) = command else { return Ok(()) };
        let program = Program { argv: command.argv(), dir: ".".into(), env: [].into(), user: None };
        let ran = errand::run(
            &self.folder,
            &self.address,
            program,
            String::new(),
            Instant::now() + FOREVER,
        );
        let ran = ran.await.map_err(|error| format!("failed: {}", text::root_cause(&error)))?;
        if ran.status.is_some_and(|status| status.success()) {
            return Ok(());
        }
        let said = if ran.errors.trim().is_empty() { &ran.output } else { &ran.errors };
        let last: Vec<_> =
            said.trim().lines().rev().take(2).map(|it| text::shorten(it, 200)).collect();
        let said: String = last.iter().rev().flat_map(|line| [": ", line]).collect();
        Err(ran.status.map(os::exit::describe).unwrap_or_default() + &said)
    }

    async fn write_and_check(&self, pool: &str, change: PoolChange) -> Result<Pool> {
        errand::end_orphans(&self.folder, &self.address).await;
        let (folder, form) = (self.folder.clone(), Form::new(&self.spec, pool));
        let path = locate(&folder, &self.spec.path, pool);
        let (trial, pool) = os::blocking(move || {
            let trial = Trial::prepare(&folder, path)?;
            let text = trial.begin(|text| form.edited(text, &change))?;
            Result::Ok((trial, form.pool(&text)))
        })
        .await?;
        let checked = self.run(self.spec.check.as_ref()).await;
        let passed = checked.is_ok();
        os::blocking(move || if passed { trial.confirm() } else { trial.undo() }).await?;
        checked.map_err(|how| format!("the old file stays, as the check {how}"))?;
        Ok(pool)
    }

    /// A file that has passed its check stays, so that a server that is down can start on it.
    async fn reload(&self) -> std::result::Result<(), String> {
        self.run(self.spec.reload.as_ref()).await.map_err(|how| format!("the reload {how}"))
    }
}

#[async_trait]
impl Target for MembersFile {
    async fn ping(&self) -> Result<()> {
        Ok(())
    }

    async fn read(&self, pool: &str) -> Result<Pool> {
        let (path, form) =
            (locate(&self.folder, &self.spec.path, pool), Form::new(&self.spec, pool));
        os::blocking(move || Ok(form.pool(&load(&path)?.unwrap_or_default()))).await
    }

    async fn change(&self, pool: &str, change: PoolChange) -> Result<Pool> {
        let pool = self.write_and_check(pool, change).await?;
        self.reload().await?;
        Ok(pool)
    }

    /// The likeliest reason for a reload to fail is that the server is down, which must not keep a
    /// route from being deleted.
    async fn release(&self, pool: &str, members: &Endpoints) -> Result<()> {
        if self.read(pool).await?.serving.is_disjoint(members) {
            return Ok(());
        }
        self.write_and_check(pool, PoolChange::draining(members)).await?;
        self.reload().await.map_err(Trouble::Absent)
    }

    async fn drain(&self, _: &str, _: &Endpoints) -> Result<Endpoints> {
        Ok(Endpoints::new())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::providers::service::endpoint;

    fn edited(empty: Option<&str>, text: &str, add: &[u16], drain: &[u16]) -> String {
        let (line, empty) = ("  server {address}:{port} weight=2;".into(), empty.map(Into::into));
        let spec =
            Spec { path: String::new(), line, empty, check: None, reload: None, drain_wait: None };
        let [add, drain] = [add, drain].map(|ports| ports.iter().copied().map(endpoint).collect());
        Form::new(&spec, "p").edited(text, &PoolChange { rule: None, add, drain })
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
    fn a_pool_with_no_member_has_a_stand_in_until_it_has_one() {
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
