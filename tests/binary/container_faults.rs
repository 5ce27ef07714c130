//! Killed agents, an engine that goes away, and changes by hand.

use std::process::{Command, Stdio};

use crate::{
    containers::{ROUTE, WEB},
    harness::{Project, docker::Docker, engine_relay::EngineRelay, http, processes, wait_until},
};

fn behind_relay(manifest: &str) -> (Docker, EngineRelay) {
    let (mut project, relay) = (Docker::new(manifest), EngineRelay::start());
    project.env.insert("DOCKER_HOST", relay.address.clone());
    project.run("apply --yes").exits(0);
    // The test's own `docker` goes straight to the engine, and trueup remembers the relay.
    project.env.clear();
    (project, relay)
}

#[test]
#[ignore = "needs a container engine"]
fn an_agent_killed_at_any_request_duplicates_and_leaks_nothing() {
    let (project, relay) = behind_relay(WEB);
    let first = project.pids()[0];
    let moments = [("/create", 2), ("/kill", 1), ("/start", 2), ("DELETE /containers", 1)];
    for lands_late in [false, true] {
        for (request, count) in moments {
            let (agent, scale) = (project.agent().unwrap(), format!("scale web {count}"));
            let waiting = relay.hold(request, || project.start(&scale));
            processes::kill(waiting.pid());
            processes::kill(agent);
            waiting.finish();
            if !lands_late {
                relay.release();
            }
            project.run(&scale).exits(0);
            if lands_late {
                relay.release();
            }
            project.wait_until_healthy("web", count);
            assert_eq!(
                (project.containers().len(), project.pids()[0]),
                (count, first),
                "{request}"
            );
        }
    }

    // This create lands after its instance has been scaled away.
    let agent = project.agent().unwrap();
    let waiting = relay.hold("/create", || project.start("scale web 2"));
    processes::kill(waiting.pid());
    processes::kill(agent);
    waiting.finish();
    project.run("scale web 1").exits(0);
    relay.release();
    wait_until("the late container is removed", || project.containers().len() == 1);
    project.destroy();
}

#[test]
#[ignore = "needs a container engine"]
fn a_new_agent_keeps_containers_in_the_balancer_while_the_engines_socket_is_missing() {
    let (project, relay) = behind_relay(&format!("{WEB}{ROUTE}"));
    let (pids, port) = (project.pids(), project.balancers()[0].1);
    let socket = std::path::Path::new(relay.address.trim_start_matches("unix://"));
    std::fs::rename(socket, socket.with_extension("away")).unwrap();
    processes::kill(project.agent().unwrap());
    project.run("scale web 1").exits(0);
    wait_until("it is reported", || project.run("status --check").out.contains("no such socket"));
    project.wait_until_healthy("web", 1);
    assert_eq!((http::get(port, "/").unwrap().body, project.pids()), ("one".into(), pids));

    std::fs::rename(socket.with_extension("away"), socket).unwrap();
    project.run("restart web").exits(0);
    project.destroy();
}

#[test]
#[ignore = "needs a container engine"]
fn an_engine_that_does_not_answer_is_unknown_and_nothing_is_replaced_or_forgotten() {
    let health = "instances = 2\nhealth = { command = ['true'], interval = '100ms', failures = 1, restart = '0s' }\n";
    let (project, relay) = behind_relay(&format!("{WEB}{health}{ROUTE}"));
    let (pids, port) = (project.pids(), project.balancers()[0].1);
    relay.set_down(true);
    wait_until("it is reported", || project.run("status --check").out.contains("does not answer"));
    project.run("refresh").exits(1).says("does not answer");
    processes::kill(project.agent().unwrap());
    let mut scale = project.start("scale web 1");
    wait_until("the stop waits", || project.run("status").out.contains("cannot be stopped"));
    assert_eq!(http::get(port, "/").unwrap().body, "one");
    assert!(scale.is_running() && pids.iter().all(|&it| processes::is_alive(it)));

    relay.set_down(false);
    scale.finish().exits(0);
    assert_eq!((project.pids(), project.containers().len()), (pids[..1].to_vec(), 1));

    relay.set_down(true);
    project.docker(&format!("kill {}", project.container("web")));
    wait_until("its state is unknown", || project.instances("state") == ["unknown"]);
    relay.set_down(false);
    project.wait_until_healthy("web", 1);
    assert_eq!((project.instances("restarts"), project.containers().len()), (vec![1.into()], 1));
}

#[test]
#[ignore = "needs a container engine"]
fn an_engine_that_does_not_answer_is_a_problem_even_while_users_are_served() {
    let (project, relay) = behind_relay(&format!("{WEB}{ROUTE}"));
    relay.set_down(true);
    wait_until("it is reported", || project.run("status").out.contains("does not answer"));
    project.run("status --check").exits(4);
    assert_eq!(project.instances("state"), ["healthy"]);
    relay.set_down(false);
    wait_until("all is well", || project.run("status --check").code == Some(0));
}

#[test]
#[ignore = "needs a container engine"]
fn a_crashed_container_keeps_its_files_a_removed_one_is_replaced_and_others_are_left_alone() {
    let project = Docker::applied(WEB);
    let name = project.container("web");
    project.docker(&format!("exec {name} touch /www/upload"));
    // Its image has all of the stack's labels.
    project.docker(&format!("commit {name} IMAGE:copy"));
    let copy = project.docker("run -d IMAGE:copy");
    let restarts = |count: u32| {
        wait_until("it is restarted", || project.instances("restarts") == [count]);
        project.wait_until_healthy("web", 1);
        http::get(project.port("web"), "/upload").unwrap().status()
    };
    project.docker(&format!("kill {name}"));
    assert_eq!(restarts(1), 200);
    project.docker(&format!("rm -f {name}"));
    assert_eq!(restarts(2), 404);

    // As after a reboot.
    project.kill_everything();
    project.docker(&format!("kill {name}"));
    project.run("start web").exits(0);
    assert_eq!(restarts(3), 404);
    project.docker(&format!("rename {name} IMAGE-renamed"));
    project.run("destroy --yes").exits(0);
    assert_eq!(project.containers().len(), 1);
    assert_eq!(project.inspect(&copy)["State"]["Running"], true);
}

/// An engine of the test's own, in a network namespace, so that it cannot disturb the machine's.
struct PrivateEngine {
    folder: tempfile::TempDir,
    running: Option<std::process::Child>,
}

impl PrivateEngine {
    fn address(&self) -> String {
        format!("unix://{}/docker.sock", self.folder.path().display())
    }

    fn start(&mut self, options: &str) {
        let script = format!(
            "echo {{}} >daemon.json; ip link set lo up; PATH=$PATH:/usr/sbin exec dockerd -H {} --config-file daemon.json \
             --data-root $PWD/data --exec-root $PWD/exec --pidfile $PWD/pid --storage-driver vfs --iptables=false \
             --containerd-namespace test$PPID --cgroup-parent /docker {options} >>log 2>&1",
            self.address()
        );
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", &script]).current_dir(&self.folder).stdin(Stdio::null());
        let address = self.address();
        let child = self.running.insert(command.spawn().unwrap());
        wait_until("the engine answers", || {
            assert!(
                child.try_wait().unwrap().is_none(),
                "{:?}",
                std::fs::read_to_string(self.folder.path().join("log"))
            );
            Command::new("docker").args(["-H", &address, "info"]).output().unwrap().status.success()
        });
    }

    fn stop(&mut self) {
        if let Some(mut child) = self.running.take() {
            processes::signal(child.id().cast_signed(), processes::Signal::TERM);
            child.wait().unwrap();
        }
    }
}

impl Drop for PrivateEngine {
    fn drop(&mut self) {
        self.stop();
        let _ = Command::new("umount").arg(self.folder.path().join("exec/netns/default")).output();
    }
}

#[test]
#[ignore = "needs root, to run dockerd"]
fn as_root_a_restart_of_the_engine_brings_back_the_same_containers() {
    let mut engine = PrivateEngine { folder: tempfile::tempdir().unwrap(), running: None };
    engine.start("");
    let mut project = Project::empty();
    project.env.insert("DOCKER_HOST", engine.address());
    let project = Docker::around(
        project,
        "[service.web]\nimage = 'IMAGE:1'\ncontainer_port = 8000\ninstances = 2",
    );
    project.run("apply --yes").exits(0);
    let ids = || project.docker("ps -aq");
    let (before, pids) = (ids(), project.pids());
    engine.stop();
    wait_until("their state is unknown", || project.instances("state") == ["unknown"; 2]);
    project.run("status --check").exits(4).says("does not answer");
    engine.start("");
    project.wait_until_healthy("web", 2);
    assert!(ids() == before && project.pids() != pids);
    project.destroy();
}
