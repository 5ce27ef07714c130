//! A project in a temporary folder. Dropping it kills every process that was started there.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::{Read, Seek},
    os::fd::AsRawFd,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use serde_json::Value;

use super::{
    BINARY,
    processes::{self, Signal},
    wait_for, wait_until,
};

pub struct Project {
    pub root: PathBuf,
    /// Variables that every command gets.
    pub env: BTreeMap<&'static str, String>,
    temporary: tempfile::TempDir,
}

impl Project {
    /// Creates a project whose path is long and contains a space and an accent. `./trueup` in it
    /// links to the binary.
    pub fn new(manifest: &str) -> Self {
        let temporary = tempfile::tempdir().unwrap();
        let root = temporary.path().canonicalize().unwrap().join("deep".repeat(30)).join("my café");
        fs::create_dir_all(&root).unwrap();
        std::os::unix::fs::symlink(BINARY, root.join("trueup")).unwrap();
        let project = Self { root, env: BTreeMap::new(), temporary };
        project.write("trueup.toml", manifest);
        project
    }

    #[track_caller]
    pub fn applied(manifest: &str) -> Self {
        let project = Self::new(manifest);
        project.run("apply --yes").exits(0);
        project
    }

    /// Creates a project with no manifest.
    pub fn empty() -> Self {
        let project = Self::new("");
        project.remove("trueup.toml");
        project
    }

    /// Returns the temporary folder that contains the project's folder.
    pub fn outer(&self) -> &Path {
        self.root.parent().and_then(Path::parent).unwrap()
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.root.join(name), text).unwrap();
    }

    pub fn read(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.root.join(name)).ok()
    }

    pub fn remove(&self, name: &str) {
        fs::remove_file(self.root.join(name)).unwrap();
    }

    pub fn edit_manifest(&self, from: &str, to: &str) {
        let manifest = self.read("trueup.toml").unwrap();
        assert!(manifest.contains(from));
        self.write("trueup.toml", &manifest.replace(from, to));
    }

    /// Starts trueup with `line` split at spaces. A `~` in an argument stands for a space.
    pub fn start(&self, line: &str) -> Running {
        self.start_as(Command::new(BINARY), line)
    }

    /// Runs trueup from a shell that first runs `setup`, for example to set a variable or a limit.
    #[track_caller]
    pub fn run_after(&self, setup: &str, line: &str) -> Ran {
        let mut shell = Command::new("/bin/sh");
        shell.args(["-c", &format!("{setup}; exec \"$0\" \"$@\""), BINARY]);
        self.start_as(shell, line).finish()
    }

    fn start_as(&self, mut command: Command, line: &str) -> Running {
        let output = [(); 2].map(|()| tempfile::tempfile_in(self.temporary.path()).unwrap());
        let child = command
            .args(line.split(' ').map(|word| word.replace('~', " ")))
            .current_dir(&self.root)
            .env("STRAY", "of the operator's shell")
            .envs(&self.env)
            .stdin(Stdio::null())
            .stdout(output[0].try_clone().unwrap())
            .stderr(output[1].try_clone().unwrap())
            .spawn();
        Running { line: line.to_owned(), child: child.unwrap(), output }
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Ran {
        self.start(line).finish()
    }

    #[track_caller]
    pub fn status(&self) -> Value {
        self.run("status --json").exits(0).json()
    }

    /// Waits for a verdict in this state whose message contains `text`, and returns it.
    pub fn wait_for_verdict(&self, state: &str, text: &str) -> Value {
        wait_for(&format!("the verdict is {state}, with {text:?}"), || {
            let verdict = self.status()["verdict"].take();
            let says = verdict["message"].as_str().unwrap().contains(text);
            (verdict["state"] == state && says).then_some(verdict)
        })
    }

    /// Waits for an event of this kind at this address, and returns the newest.
    pub fn wait_for_event(&self, kind: &str, address: &str) -> Value {
        wait_for(&format!("there is a {kind} event of {address}"), || {
            self.events("").into_iter().rfind(|it| it["kind"] == kind && it["address"] == address)
        })
    }

    pub fn events(&self, arguments: &str) -> Vec<Value> {
        let ran = self.run(format!("events --json {arguments}").trim_end()).exits(0);
        ran.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn record(&self, name: &str) -> Value {
        self.run(&format!("get {name} --json")).exits(0).json()
    }

    #[track_caller]
    pub fn export(&self) -> Value {
        self.run("state export --json").exits(0).json()
    }

    /// Returns every file at or under a path, with its content.
    pub fn files_under(&self, name: &str) -> BTreeMap<PathBuf, Vec<u8>> {
        let (mut found, mut open) = (BTreeMap::new(), vec![self.root.join(name)]);
        while let Some(path) = open.pop() {
            open.extend(
                fs::read_dir(&path).into_iter().flatten().map(|inside| inside.unwrap().path()),
            );
            found.extend(fs::read(&path).ok().map(|content| (path, content)));
        }
        found
    }

    /// Returns one field of each instance of the first service, in index order.
    pub fn instances(&self, field: &str) -> Vec<Value> {
        self.status()["services"][0]["instances"]
            .as_array()
            .unwrap()
            .iter()
            .map(|instance| instance[field].clone())
            .collect()
    }

    pub fn pids(&self) -> Vec<i32> {
        self.instances("pid").iter().filter_map(pid).collect()
    }

    pub fn agent(&self) -> Option<i32> {
        pid(&self.status()["agent"]["pid"])
    }

    /// Returns each balancer's pid and port.
    pub fn balancers(&self) -> Vec<(i32, u16)> {
        let describe = |balancer: &Value| {
            let port = balancer["url"].as_str().unwrap().rsplit(':').next().unwrap();
            (pid(&balancer["pid"]).unwrap(), port.parse().unwrap())
        };
        self.status()["balancers"].as_array().unwrap().iter().map(describe).collect()
    }

    /// Returns the project's processes whose command line starts with `command`.
    pub fn running(&self, command: &str) -> BTreeSet<i32> {
        processes::within(self.outer())
            .into_iter()
            .filter(|&pid| processes::command_line(pid).starts_with(command))
            .collect()
    }

    /// Simulates a power cut. All processes get SIGSTOP first, so that none reacts to another's
    /// death.
    pub fn kill_everything(&self) {
        let mut quiet_rounds = 0;
        while quiet_rounds < 2 {
            let left = processes::within(self.outer());
            quiet_rounds = if left.is_empty() { quiet_rounds + 1 } else { 0 };
            for &pid in &left {
                processes::signal(pid, Signal::STOP);
            }
            for &pid in &left {
                processes::signal(pid, Signal::KILL);
            }
            left.into_iter().for_each(processes::kill);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
    }

    #[track_caller]
    pub fn wait_until_nothing_runs(&self) {
        wait_until("no process is left", || processes::within(self.outer()).is_empty());
    }
}

fn pid(value: &Value) -> Option<i32> {
    value.as_i64()?.try_into().ok()
}

impl Drop for Project {
    fn drop(&mut self) {
        self.kill_everything();
    }
}

pub struct Running {
    line: String,
    child: Child,
    output: [fs::File; 2],
}

impl Running {
    pub fn pid(&self) -> i32 {
        self.child.id().cast_signed()
    }

    /// Returns the standard output so far.
    pub fn printed(&self) -> String {
        let path = format!("/proc/self/fd/{}", self.output[0].as_raw_fd());
        String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn finish(mut self) -> Ran {
        let status = wait_for(&format!("`trueup {}` has ended", self.line), || {
            self.child.try_wait().unwrap()
        });
        let [out, err] = self.output.map(|mut file| {
            let mut text = String::new();
            file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
            text
        });
        Ran { line: self.line, code: status.code(), out, err }
    }
}

#[derive(Debug)]
pub struct Ran {
    line: String,
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "trueup {}\n{}{}", self.line, self.out, self.err);
        self
    }

    #[track_caller]
    pub fn says(&self, text: &str) {
        assert!(
            self.out.contains(text) || self.err.contains(text),
            "no {text:?} from trueup {}\n{}{}",
            self.line,
            self.out,
            self.err
        );
    }

    /// Returns the last line: the only document, or an operation's summary. Every line must be
    /// JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        let mut lines: Vec<Value> =
            self.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        lines.pop().unwrap()
    }
}
