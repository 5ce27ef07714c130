//! A project that uses the machine's container engine. Its images are made from `busybox`, and what it
//! has made is removed when it is dropped.

use std::{
    fs,
    ops::{Deref, DerefMut},
    path::Path,
    process::Command,
};

use serde_json::Value;

use super::{BINARY, Project, wait_until};

pub struct Docker {
    project: Project,
    /// The stack's name, which is also the repository of its images and the value of their label.
    pub name: String,
}

/// Fields that run trueup's sample web server in a container.
pub fn sample_web() -> String {
    format!(
        "command = ['/trueup', 'sample', 'web']\nvolumes = ['{BINARY}:/trueup:ro', '/lib:/lib:ro', '/lib64:/lib64:ro']\nenv = {{ HOST = '0.0.0.0' }}\nport = 'auto'\ncontainer_port = 8000\nhealth = {{ http = '/health' }}\n"
    )
}

/// Writes an image's files, with `version` as the page that `httpd -h /www` serves, and returns
/// their archive.
pub fn archive(folder: &Path, version: &str) -> Vec<u8> {
    let script = r#"mkdir -p bin www tmp && cp /bin/busybox bin && printf %s "$0" >www/index.html &&
        for name in $(bin/busybox --list); do [ -e "bin/$name" ] || ln -s busybox "bin/$name"; done && tar -c ."#;
    let folder = tempfile::tempdir_in(folder).unwrap();
    let made =
        Command::new("sh").args(["-c", script, version]).current_dir(&folder).output().unwrap();
    assert!(
        made.status.success(),
        "{}; .ci/servers installs BusyBox",
        String::from_utf8_lossy(&made.stderr)
    );
    made.stdout
}

impl Docker {
    /// `IMAGE` in the manifest stands for a repository of the project's own, which has the tag `1`.
    pub fn new(manifest: &str) -> Self {
        Self::around(Project::empty(), manifest)
    }

    pub fn around(project: Project, manifest: &str) -> Self {
        let docker = Self { project, name: format!("test{:08x}", fastrand::u32(..)) };
        docker.set_manifest(manifest);
        docker.image("1", "one", &[]);
        docker
    }

    #[track_caller]
    pub fn applied(manifest: &str) -> Self {
        let docker = Self::new(manifest);
        docker.run("apply --yes").exits(0);
        docker
    }

    pub fn set_manifest(&self, manifest: &str) {
        self.write(
            "trueup.toml",
            &format!("name = 'IMAGE'\n{manifest}").replace("IMAGE", &self.name),
        );
    }

    pub fn try_docker(&self, arguments: &[&str]) -> Result<String, String> {
        let mut command = Command::new("docker");
        let ran = command
            .args(arguments)
            .envs(self.env.get_key_value("DOCKER_HOST"))
            .current_dir(self.outer())
            .output();
        let ran = ran.unwrap_or_else(|error| panic!("cannot run docker: {error}"));
        let [out, err] =
            [ran.stdout, ran.stderr].map(|it| String::from_utf8_lossy(&it).trim().to_owned());
        if ran.status.success() { Ok(out) } else { Err(err) }
    }

    /// Runs `docker` with `line` split at spaces.
    #[track_caller]
    pub fn docker(&self, line: &str) -> String {
        self.try_docker(&line.replace("IMAGE", &self.name).split(' ').collect::<Vec<_>>()).unwrap()
    }

    /// Makes an image with further Dockerfile `instructions`, gives it the tag, and returns its id.
    pub fn image(&self, tag: &str, version: &str, instructions: &[&str]) -> String {
        fs::write(self.outer().join("image.tar"), archive(self.outer(), version)).unwrap();
        let (label, name) = (format!("LABEL test={}", self.name), format!("{}:{tag}", self.name));
        let all = [&label, r#"CMD ["httpd","-f","-v","-p","8000","-h","/www"]"#]
            .into_iter()
            .chain(instructions.iter().copied());
        let changes = all.flat_map(|it| ["--change", it]);
        self.try_docker(
            &["import"].into_iter().chain(changes).chain(["image.tar", &name]).collect::<Vec<_>>(),
        )
        .unwrap()
    }

    fn listed(&self, command: &str) -> Vec<String> {
        let listed = self.docker(&format!("{command} --filter label=trueup.stack=IMAGE"));
        let mut names: Vec<_> = listed.lines().map(str::to_owned).collect();
        names.sort();
        names
    }

    /// Returns the names of the stack's containers, whether or not they run.
    pub fn containers(&self) -> Vec<String> {
        self.listed("ps -a --format {{.Names}}")
    }

    pub fn volumes(&self) -> Vec<String> {
        self.listed("volume ls -q")
    }

    pub fn inspect(&self, name: &str) -> Value {
        serde_json::from_str::<Value>(&self.docker(&format!("inspect {name}"))).unwrap()[0].take()
    }

    /// Returns the instances of a service, as `status` has them.
    pub fn service(&self, name: &str) -> Vec<Value> {
        let status = self.status();
        let mut services = status["services"].as_array().unwrap().iter();
        let address = format!("service.{name}");
        services.find(|it| it["address"] == *address).unwrap()["instances"]
            .as_array()
            .unwrap()
            .clone()
    }

    pub fn container(&self, service: &str) -> String {
        self.service(service)[0]["container"].as_str().unwrap().to_owned()
    }

    pub fn port(&self, service: &str) -> u16 {
        self.service(service)[0]["port"].as_u64().unwrap().try_into().unwrap()
    }

    #[track_caller]
    pub fn wait_until_healthy(&self, service: &str, count: usize) {
        wait_until(&format!("{service} has {count} healthy instances"), || {
            let all = self.service(service);
            all.len() == count && all.iter().all(|it| it["state"] == "healthy")
        });
    }

    #[track_caller]
    pub fn destroy(&self) {
        self.run("destroy --yes").exits(0);
        assert_eq!((self.containers(), self.listed("network ls -q")), (vec![], vec![]));
    }
}

impl Deref for Docker {
    type Target = Project;

    fn deref(&self) -> &Project {
        &self.project
    }
}

impl DerefMut for Docker {
    fn deref_mut(&mut self) -> &mut Project {
        &mut self.project
    }
}

impl Drop for Docker {
    fn drop(&mut self) {
        self.kill_everything();
        let (own, compose, name) = ("trueup.stack", "com.docker.compose.project", &self.name);
        for (list, label, remove) in [
            ("ps -aq", "test", "rm -fv"),
            ("network ls -q", own, "network rm"),
            ("volume ls -q", own, "volume rm"),
            ("network ls -q", compose, "network rm"),
            ("volume ls -q", compose, "volume rm"),
            ("images -aq", "test", "rmi -f"),
        ] {
            let line = format!("{list} --filter label={label}={name}");
            let found = self.try_docker(&line.split(' ').collect::<Vec<_>>()).unwrap_or_default();
            let _ = self.try_docker(&remove.split(' ').chain(found.lines()).collect::<Vec<_>>());
        }
    }
}
