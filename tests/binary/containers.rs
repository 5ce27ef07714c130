//! Containers as instances and tasks: what a process can do, and how the two reach each other.

use std::{collections::BTreeSet, net::TcpStream};

use serde_json::json;

use crate::harness::{
    Project, Terminal,
    docker::{Docker, sample_web},
    http,
    load::{Connections, Load},
    processes, wait_for, wait_until,
};

pub const WEB: &str = "[service.web]\nimage = 'IMAGE:1'\nport = 'auto'\ncontainer_port = 8000\nrollout = { min_healthy = '0s' }\n";
pub const ROUTE: &str = "[balancer.edge]\nkind = 'builtin'\nlisten = '127.0.0.1:0'\n[route.web]\nservice = 'web'\nbalancers = ['edge']\n";

#[test]
fn with_no_engine_a_plan_says_so_in_one_line_and_processes_never_look_for_one() {
    let mut project = Project::new(WEB.replace("IMAGE", "web").as_str());
    project.env.insert("DOCKER_HOST", format!("unix://{}/none.sock", project.outer().display()));
    project.run("validate").exits(0);
    for command in ["plan", "apply --yes"] {
        let ran = project.run(command).exits(1);
        assert_eq!((ran.out.lines().count(), ran.err.lines().count()), (0, 1), "{ran:?}");
        ran.says("service.web: the container engine at unix://");
    }

    let (listener, port) = http::listen();
    listener.set_nonblocking(true).unwrap();
    project.env.insert("DOCKER_HOST", format!("tcp://127.0.0.1:{port}"));
    project.write(
        "trueup.toml",
        "[service.web]\ncommand = 'sleep 1000'\nrollout = { min_healthy = '0s' }",
    );
    for command in ["plan", "apply --yes", "refresh", "status", "destroy --volumes --yes"] {
        project.run(command).exits(0);
    }
    project.wait_until_nothing_runs();
    assert!(listener.accept().is_err());
}

#[test]
fn mistakes_in_container_fields_are_named() {
    for (fields, says) in [
        ("command = 'x'\nvolumes = ['a:/a']", "volumes: is for containers"),
        ("image = 'a'\nbuild = '.'", "cannot be used with `image`"),
        ("image = 'a b'", "must be a name like"),
        ("image = 'a:${{ secret.TAG }}'", "can use variables, but no outputs or secrets"),
        ("image = 'a'\nvolumes = ['data']", "absolute path in the container"),
        ("image = 'a'\nvolumes = ['a:/a', 'b:/a/']", "mounts /a twice"),
        ("image = 'a'\ndir = 'app'", "must start with /"),
        ("image = 'a'\npublish = ['80']", "must be like"),
        ("image = 'a'\npublish = ['80:80']\ninstances = 2", "allows only one instance"),
        (
            "image = 'a'\nport = 'auto'\nvolumes = ['a:/a']\nrollout = { canary = 1 }",
            "option `concurrent`",
        ),
        (
            "image = 'a'\nvolumes = ['a:/a']\nautoscale = { cpu = 70 }\nmax_instances = 2",
            "that write to volume a",
        ),
        ("image = 'a'\ncontainer = { labels = { 'trueup.owner' = 'me' } }", "set by trueup"),
        (
            "image = 'a'\ncontainer_port = 80\ncontainer = { network = 'host' }",
            "cannot be used with network",
        ),
    ] {
        Project::new(&format!("[service.web]\n{fields}")).run("validate").exits(2).says(says);
    }
}

#[test]
#[ignore = "needs a container engine"]
fn scaling_a_rollout_and_a_rollback_lose_no_request() {
    let project = Docker::applied(&format!(
        "[service.web]\nimage = 'IMAGE:1'\ninstances = 2\n{}{ROUTE}",
        sample_web()
    ));
    let port = project.balancers()[0].1;
    let bindings = &project.inspect(&project.container("web"))["NetworkSettings"]["Ports"];
    assert_eq!(
        *bindings,
        json!({ "8000/tcp": [{ "HostIp": "127.0.0.1", "HostPort": project.port("web").to_string() }] })
    );

    let (load, first) = (Load::mixed(port, Connections::StayOpen), project.containers());
    project.run("scale web 4").exits(0);
    assert_eq!(project.containers()[..2], first);
    let second = project.image("2", "two", &[]);
    project.edit_manifest(":1'\ninstances", ":2'\ninstances");
    project.run("apply --yes").exits(0);
    assert_eq!(project.instances("image_id"), vec![json!(second); 4]);
    assert_eq!(project.instances("version"), vec![json!(format!("{}:2", project.name)); 4]);
    project.run("rollback service.web").exits(0);
    project.run("scale web 1").exits(0);
    load.assert_none_failed();
    assert_eq!(project.containers().len(), 1);
    project.destroy();
    project.wait_until_nothing_runs();
}

#[test]
#[ignore = "needs a container engine"]
fn a_canary_runs_beside_the_old_containers_until_it_is_promoted() {
    let rollout = "rollout = { canary = 1, watch = '1s', promote = 'manual', min_healthy = '0s' }";
    let project = Docker::applied(
        &(WEB.replace("rollout = { min_healthy = '0s' }", rollout) + "instances = 2\n" + ROUTE),
    );
    let (port, new) = (project.balancers()[0].1, project.image("1", "two", &[]));
    let apply = project.start("apply --yes");
    wait_until("the canary serves", || http::get(port, "/").unwrap().body == "two");
    assert_eq!(project.containers().len(), 3);
    project.run("promote web").exits(0);
    apply.finish().exits(0);
    assert_eq!(project.instances("image_id"), vec![json!(new); 2]);
}

#[test]
#[ignore = "needs a container engine"]
fn a_published_port_with_nothing_behind_it_is_not_healthy() {
    let project = Docker::applied(WEB);
    project.run("set web rollout.timeout=2s").exits(0);
    project
        .run("set web container_port=81 health.command=true")
        .exits(1)
        .says("nothing listens on port 81");
    project.run("rollback web").exits(0);
    project.run("set web command=sleep~1000").exits(1).says("nothing listens on port 8000");
    project
        .run("set web command=httpd~-f~-p~127.0.0.1:8000")
        .exits(1)
        .says("has to listen on 0.0.0.0");
    project.run("set web command=[\"nonesuch\"]").exits(1).says("status 127");
    project.run("logs web").says("nonesuch");
    project.run("set web command=echo~out~of~cheese;exit~3").exits(1).says("exited with status 3");
    assert!(
        project
            .events("")
            .iter()
            .any(|it| it["message"].as_str().unwrap().contains("\nout of cheese"))
    );
    assert_eq!(http::get(project.port("web"), "/").unwrap().body, "one");
}

#[test]
#[ignore = "needs a container engine"]
fn health_commands_run_in_the_container_and_the_images_own_is_the_default() {
    let project = Docker::new(
        "[service.db]\nimage = 'IMAGE:1'\ncontainer_port = 8000\nhealth = { interval = '100ms', restart = false }",
    );
    std::fs::write(
        project.outer().join("Dockerfile"),
        format!("FROM {}:1\nHEALTHCHECK CMD cat /tmp/sick && exit 1 || true", project.name),
    )
    .unwrap();
    project.docker("build -q -t IMAGE:1 .");
    project.run("apply --yes").exits(0);
    let name = project.container("db");
    assert_eq!(project.inspect(&name)["HostConfig"]["PortBindings"], json!({}));
    project.try_docker(&["exec", &name, "sh", "-c", "echo disk gone >/tmp/sick"]).unwrap();
    wait_until("it is unhealthy", || {
        project.service("db")[0]["reason"] == "health command exited with status 1: disk gone"
    });
    project.run("set db health.http=/").exits(0);
    project
        .run("set db --unset health.http health.command=sleep~100 health.timeout=200ms")
        .exits(1)
        .says("timed out");
    assert_eq!(project.container("db"), name);
}

#[test]
#[ignore = "needs a container engine"]
fn processes_and_containers_reach_each_other_with_or_without_an_agent() {
    let project = Docker::applied(&format!(
        r#"{WEB}aliases = ["site"]
{ROUTE}
[service.api]
command = "exec busybox httpd -f -p 127.0.0.1:$PORT -h ."
port = "auto"
[service.client]
image = "IMAGE:1"
env = {{ URLS = "http://web:8000 http://site:8000 ${{{{ service.web.url }}}} ${{{{ balancer.edge.url }}}} ${{{{ service.api.url }}}}/page http://api:${{{{ service.api.port }}}}/page" }}
rollout = {{ min_healthy = "0s" }}
[file.page]
path = "page"
content = "process"
[task.from-container]
image = "IMAGE:1"
command = "wget -qO- ${{{{ service.api.url }}}}/page http://web:8000"
depends_on = ["file.page", "service.web"]
[task.from-process]
command = "busybox wget -qO- ${{{{ service.web.url }}}}"
"#
    ));
    project.run("logs from-container").exits(0).says("processone");
    project.run("logs from-process").exits(0).says("one");
    let client = project.container("client");
    let fetch = || project.try_docker(&["exec", &client, "sh", "-c", "wget -qO- $URLS"]);
    assert_eq!(fetch().unwrap(), "oneoneoneoneprocessprocess");
    processes::kill(project.agent().unwrap());
    assert_eq!(fetch().unwrap(), "oneoneoneoneprocessprocess");

    // A container on another network gets nothing from the stack's gateway.
    let networks = project.inspect(&client)["NetworkSettings"]["Networks"].take();
    let gateway =
        networks.as_object().unwrap().values().next().unwrap()["Gateway"].as_str().unwrap();
    let url = format!("http://{gateway}:{}/page", project.port("api"));
    assert!(
        project
            .try_docker(&[
                "run",
                "--rm",
                &format!("{}:1", project.name),
                "wget",
                "-T2",
                "-qO-",
                &url
            ])
            .is_err()
    );
    project.destroy();
    project.wait_until_nothing_runs();
}

#[test]
#[ignore = "needs a container engine"]
fn every_line_is_logged_once_across_agents_and_restarts() {
    let project = Docker::applied(
        "[service.count]\nimage = 'IMAGE:1'\nrollout = { min_healthy = '0s' }\ncommand = 'trap \"echo last words; exit\" TERM; i=0; while :; do i=$((i+1)); echo line $i; usleep 20000; done'",
    );
    let lines = || project.read(".trueup/logs/service.count.0.log").unwrap_or_default();
    wait_until("it has written", || lines().contains("line 10\n"));
    let (agent, name) = (project.agent().unwrap(), project.container("count"));
    processes::signal(agent, processes::Signal::TERM);
    wait_until("the agent has exited", || !processes::is_alive(agent));
    let copied = lines().lines().count();
    wait_until("it has written more", || {
        project.docker(&format!("logs {name}")).lines().count() > copied + 20
    });
    project.run("stop count").exits(0);
    let expected = (1..lines().lines().count()).map(|it| format!("line {it}"));
    assert_eq!(
        lines().lines().collect::<Vec<_>>(),
        expected.chain(["last words".into()]).collect::<Vec<_>>()
    );
    project.run("logs count -n 1").exits(0).says("last words");
}

#[test]
#[ignore = "needs a container engine"]
fn limits_are_enforced_and_usage_is_measured() {
    let project = Docker::applied(
        "[service.web]\nimage = 'IMAGE:1'\nmemory = '32MiB'\ncpu = 0.2\nopen_files = 99\nrollout = { min_healthy = '0s' }\ncommand = 'ulimit -n; until [ -e /tmp/eat ]; do :; done; rm /tmp/eat; exec tail /dev/zero'",
    );
    let name = project.container("web");
    assert_eq!(project.inspect(&name)["HostConfig"]["NanoCpus"], 200_000_000);
    wait_until("it is seen to be busy", || {
        let instance = &project.service("web")[0];
        instance["cpu_percent"].as_f64() > Some(1.0) && instance["memory_bytes"].as_u64() > Some(0)
    });
    project.run("logs web").exits(0).says("99");
    project.docker(&format!("exec {name} touch /tmp/eat"));
    let crash = project.wait_for_event("crash", "service.web[0]");
    assert!(crash["message"].as_str().unwrap().starts_with("out of memory (32 MiB)"), "{crash}");
}

#[test]
#[ignore = "needs a container engine"]
fn pre_start_reload_and_secrets_work_as_for_a_process() {
    let project = Docker::new(
        r#"[service.web]
image = "IMAGE:1"
pre_start = "echo before $INSTANCE >/data/note"
command = "trap 'echo reloaded' HUP; cat /data/note; echo ${{ secret.TOKEN }} $FROM_FILE; while :; do usleep 50000; done"
volumes = ["/data"]
env_file = "web.env"
rollout = { min_healthy = "0s" }"#,
    );
    project.write(".env", "TOKEN=hunter2hunter2");
    project.write("web.env", "FROM_FILE=filed");
    project.run("apply --yes").exits(0);
    project.run("reload web").exits(0);
    let logs = wait_for("it has reloaded", || {
        Some(project.run("logs web")).filter(|it| it.out.contains("reloaded"))
    });
    logs.says("before 0");
    logs.says("(secret TOKEN) filed");
    assert!(!processes::command_line(project.pids()[0]).contains("hunter2"));
    let stored = project.files_under(".trueup/run");
    assert!(stored.values().all(|it| !String::from_utf8_lossy(it).contains("hunter2")));
    assert_eq!(project.containers().len(), 1);
    project
        .run("set web pre_start=echo~no~lock;false")
        .exits(1)
        .says("pre_start exited with status 1: no lock");
}

#[test]
#[ignore = "needs a container engine"]
fn tasks_run_in_containers_once_or_on_a_schedule_and_leave_none() {
    let project = Docker::applied(
        "[task.migrate]\nimage = 'IMAGE:1'\ncommand = 'cat /www/index.html >>/out/runs'\nvolumes = ['./out:/out']\n\
         [task.tick]\nimage = 'IMAGE:1'\nevery = '1s'\ncommand = ['touch', '/out/tick']\nvolumes = ['./out:/out']",
    );
    wait_until("the schedule has run", || project.read("out/tick").is_some());
    project.run("apply --yes").exits(0);
    project.image("1", "two", &[]);
    project.run("apply --yes").exits(0);
    assert_eq!(project.read("out/runs").unwrap(), "onetwo");
    project.run("set migrate command=echo~no~table;exit~4").exits(1).says("exited with status 4");
    project.run("logs migrate").exits(0).says("no table");
    project.run("set migrate command=sleep~1000 timeout=3s").says("timed out");
    project.run("delete tick --yes").exits(0);
    wait_until("no container is left", || project.containers().is_empty());
}

#[test]
#[ignore = "needs a container engine"]
fn run_has_the_image_environment_and_input_and_passes_the_exit_code_on() {
    let project = Docker::new(&format!(
        "{WEB}env = {{ MODE = 'prod' }}\ndir = '/www'\nentrypoint = ['httpd', '-f']\ncommand = ['-p', '8000']"
    ));
    project.run("apply --yes").exits(0);
    project.write("input", "typed");
    let ran = project
        .run_after("exec <input", "run web -- sh -c cat~-~index.html;echo~$MODE~>&2;exit~7")
        .exits(7);
    assert_eq!((&*ran.out, &*ran.err), ("typedone", "prod\n"));
    assert_eq!(project.containers().len(), 1);

    // The agent removes the container of a `run` that was killed.
    let running = project.start("run web -- sh -c echo~up;sleep~1000");
    wait_until("it runs", || running.printed() == "up\n");
    processes::kill(running.pid());
    wait_until("only the instance is left", || project.containers().len() == 1);
    running.finish();
}

#[test]
#[ignore = "needs a container engine"]
fn the_console_scales_containers_and_opens_a_shell_in_one() {
    let project = Docker::applied(WEB);
    let mut console = Terminal::open(&project, &[], &[]);
    console.shows(&["▸ service.web"]);
    console.shows(&["container", &project.container("web")]);
    project.write(
        "trueup.toml",
        &(project.read("trueup.toml").unwrap() + "[task.new]\ncommand = 'true'"),
    );
    console.shows(&["1 edit not applied"]);
    console.press("+\r");
    project.wait_until_healthy("web", 2);
    console.press("ijj$");
    console.shows(&["/ #"]);
    console.press("echo $INSTANCE$PORT >/tmp/seen; stty size; exit\r");
    console.shows(&["▸", "web[1]"]);
    assert_eq!(project.docker(&format!("exec {} cat /tmp/seen", project.containers()[1])), "18000");
    console.press("q");
    assert_eq!(console.exit_code(), 0);
}

#[test]
#[ignore = "needs a container engine"]
fn further_ports_are_published_on_loopback_unless_an_address_is_given() {
    let (port, _reserved) = http::fixed_ports();
    let publish = format!("publish = ['{port}:8000', '127.0.0.9:{}:8000']", port + 1);
    let project = Docker::applied(&format!(
        "[service.web]\nimage = 'IMAGE:1'\ncontainer_port = 8000\n{publish}"
    ));
    project.run("restart web").exits(0);
    let addresses = [
        ("127.0.0.1", port),
        ("127.0.0.9", port),
        ("127.0.0.1", port + 1),
        ("127.0.0.9", port + 1),
    ];
    let open: BTreeSet<_> =
        addresses.into_iter().filter(|it| TcpStream::connect(it).is_ok()).collect();
    assert_eq!(open, [addresses[0], addresses[3]].into());
}

#[test]
#[ignore = "needs a container engine"]
fn the_stop_signal_reaches_the_program_behind_a_shell_command() {
    let service = |name: &str, command: &str| {
        format!(
            "[service.{name}]\nimage = 'IMAGE:1'\ncommand = '{command}'\nvolumes = ['./server:/server:ro']\nrollout = {{ min_healthy = '0s' }}\n"
        )
    };
    let project = Docker::new(
        &(service("secret", "sh /server ${{ secret.TOKEN }}")
            + &service("chain", "cd / && sh /server; echo next")),
    );
    project.write(".env", "TOKEN=hunter2hunter2");
    project.write("server", "trap 'echo reloaded' HUP; trap 'usleep 300000; echo saved; exit' TERM; echo up; while :; do usleep 50000; done");
    project.run("apply --yes").exits(0);
    for name in ["secret", "chain"] {
        let log = || project.run(&format!("logs {name}")).out;
        wait_until("it is up", || log().contains("up"));
        project.run(&format!("reload {name}")).exits(0);
        project.run(&format!("stop {name}")).exits(0);
        assert!(log().contains("reloaded") && log().trim_end().ends_with("saved"), "{}", log());
    }
}

#[test]
#[ignore = "needs a container engine"]
fn the_autoscalers_command_runs_on_the_machine() {
    let fields = "dir = '/www'\nuser = '1234'\nenv = { PATH = '/bin', QUEUE = 'queue' }\nmax_instances = 3\nautoscale = { command = 'cat $QUEUE', target = 10 }";
    let project = Docker::new(&format!("{WEB}{fields}"));
    project.write("queue", "20");
    project.run("apply --yes").exits(0);
    project.wait_until_healthy("web", 2);
}
