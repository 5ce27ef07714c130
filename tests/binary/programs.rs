//! Real-world programs: parents with workers, watchers, and releases behind a symlink.

use std::{fs, os::unix::fs::symlink};

use crate::harness::{
    Project, http, processes,
    servers::{program, tool},
    wait_until,
};

/// Settings under which no stop times out, unless a test overrides them.
const LONG_STOP_TIMEOUT: &str = "stop_timeout = '1h'\nrollout = { min_healthy = '0s' }\n";

fn service(command: &str) -> String {
    format!("[service.app]\ncommand = '''{command}'''\n{LONG_STOP_TIMEOUT}")
}

fn wait_for_file(project: &Project, name: &str) {
    wait_until(&format!("{name} is there"), || project.read(name).is_some());
}

const PARENT: &str = "trap 'touch asked' TERM; \
    (touch begun; until test -e go; do sleep 0.02; done; touch finished) & wait; wait";

#[test]
fn a_parent_that_handles_the_signal_can_let_its_worker_finish() {
    let project = Project::applied(&service(PARENT));
    wait_for_file(&project, "begun");
    let stop = project.start("stop app");
    wait_for_file(&project, "asked");
    project.write("go", "");
    stop.finish().exits(0);
    assert!(project.read("finished").is_some());
}

/// A worker that finishes its job after one signal, and abandons it on a second.
const WORKER: &str = "trap 'trap \"exit 1\" TERM; touch asked' TERM; touch begun; \
    until test -e go; do sleep 0.02; done; echo done && touch finished";

#[test]
fn a_worker_finishes_its_job_in_a_pipeline_and_behind_a_wrapper() {
    for command in [
        "sh worker | tee copy",
        "sh worker & trap 'kill $!' TERM; wait",
        "trap 'touch stop' TERM; until test -e stop; do sh worker; done",
    ] {
        let project = Project::new(&service(command));
        project.write("worker", WORKER);
        project.run("apply --yes").exits(0);
        wait_for_file(&project, "begun");
        let stop = project.start("stop app");
        wait_until("it is stopping", || project.instances("state") == ["stopping"]);
        if !command.contains("stop") {
            wait_for_file(&project, "asked");
        }
        // Leave time for an unwanted signal to arrive.
        std::thread::sleep(std::time::Duration::from_millis(500));
        project.write("go", "");
        stop.finish().exits(0);
        assert!(project.read("finished").is_some(), "{command}");
        assert_eq!(project.read("asked").is_some(), !command.contains("stop"), "{command}");
    }
}

#[test]
fn processes_left_at_the_stop_timeout_are_killed() {
    let project = Project::applied(&service(PARENT).replace("'1h'", "'200ms'"));
    wait_for_file(&project, "begun");
    project.run("stop app").exits(0).says("killed after stop_timeout");
    assert_eq!((project.running("/bin/sh").len(), project.read("finished")), (0, None));
}

#[test]
fn a_shell_line_or_a_pipeline_stops_before_its_timeout() {
    for command in [
        "sleep 3600; echo never",
        "sleep 3600 | cat | cat",
        "sleep 3600 & sleep 3600 & wait",
        "sh -c 'sh -c \"sleep 3600; true\"; true'; true",
        "trap 'exit 0' TERM; while :; do sleep 3600; done",
    ] {
        let project = Project::applied(&service(command));
        wait_until("it sleeps", || !project.running("sleep 3600").is_empty());
        project.run("stop app").exits(0);
        assert!(project.running("sleep 3600").is_empty(), "{command}");
    }
}

#[test]
fn a_program_that_exits_on_stdin_eof_keeps_running_even_without_an_agent() {
    let project = Project::applied("[service.app]\ncommand = 'cat > /dev/null'");
    let pids = project.pids();
    processes::kill(project.agent().unwrap());
    project.run("reconcile").exits(0);
    assert_eq!((project.pids(), project.instances("restarts")), (pids, vec![0.into()]));
}

#[test]
fn a_release_symlink_is_resolved_again_at_each_rollout() {
    let project = Project::empty();
    let release = |number: u32| {
        let folder = project.root.join(format!("releases/{number}"));
        fs::create_dir_all(&folder).unwrap();
        fs::write(
            folder.join("trueup.toml"),
            format!("name = 'shop'\n{}", service("cat name; exec sleep 3600")),
        )
        .unwrap();
        fs::write(folder.join("name"), format!("release {number}\n")).unwrap();
        symlink(format!("releases/{number}"), project.root.join("next")).unwrap();
        fs::rename(project.root.join("next"), project.root.join("current")).unwrap();
    };
    let runs = |number: u32| {
        let line = format!("app[0] | release {number}\n");
        wait_until("it has begun", || project.run("-C current logs app").out.ends_with(&line));
        assert_eq!(project.running("sleep").len(), 1);
    };
    release(1);
    project.run("-C current apply --yes").exits(0);
    release(2);
    project.run("-C current apply --yes").exits(0).says("`trueup restart app`");
    project.run("-C current restart app").exits(0);
    runs(2);
    let plan = project.run("-C current plan").exits(0);
    assert!(!(plan.out + &plan.err).contains("restart"));
    fs::remove_dir_all(project.root.join("releases/1")).unwrap();
    release(3);
    project.run("-C current restart app").exits(0);
    runs(3);
    project.run("-C current destroy --yes").exits(0);
    project.wait_until_nothing_runs();
}

#[test]
fn a_symlink_in_dir_is_resolved_again_at_each_rollout() {
    let project = Project::new(&(service("touch ran; exec sleep 3600") + "dir = 'current'"));
    for (release, line) in [("one", "apply --yes"), ("two", "restart app")] {
        fs::create_dir(project.root.join(release)).unwrap();
        symlink(release, project.root.join("next")).unwrap();
        fs::rename(project.root.join("next"), project.root.join("current")).unwrap();
        project.run(line).exits(0);
        wait_for_file(&project, &format!("{release}/ran"));
    }
}

#[test]
fn a_crash_on_a_full_disk_reports_the_cause() {
    let project = Project::applied(&service(
        "until test -e go; do sleep 0.02; done; exec /bin/echo x > /dev/full",
    ));
    project.write("go", "");
    wait_until("the status tells", || project.run("status").out.contains("disk is full"));
}

#[test]
#[ignore = "needs Python"]
fn pythons_output_shows_as_it_is_printed() {
    let project = Project::applied(&service(
        "/usr/bin/python3 -c 'import time; print(\"hello\"); time.sleep(3600)'",
    ));
    wait_until("it shows", || project.run("logs app").out == "app[0] | hello\n");
}

/// A Python job that creates `begun` and then runs until `go` exists.
const JOB: &str = "
import os, time
def job():
    open('begun', 'w').close()
    while not os.path.exists('go'):
        time.sleep(0.02)
    open('finished', 'w').close()
";

/// Stops `app` in the middle of its job, and then lets the job finish.
fn stop_in_mid_job(project: &Project, shutdown_message: &str) {
    wait_for_file(project, "begun");
    let stop = project.start("stop app");
    wait_until("it is stopping", || project.run("logs app").out.contains(shutdown_message));
    project.write("go", "");
    stop.finish().exits(0);
    assert!(project.read("finished").is_some());
}

#[test]
#[ignore = "needs gunicorn"]
fn gunicorn_finishes_its_current_request_when_stopped() {
    let command =
        "cd . && /usr/bin/gunicorn -w 2 -t 0 --graceful-timeout 3600 -b 127.0.0.1:$PORT site_:app";
    let project = Project::new(&(service(command) + "port = 'auto'"));
    let app = "def app(environ, start):\n    job()\n    start('200 OK', [('Content-Length', '4')])\n    return [b'done']\n";
    project.write("site_.py", &[JOB, app].concat());
    project.run("apply --yes").exits(0);
    let mut client =
        http::Connection::to(project.instances("port")[0].as_u64().unwrap().try_into().unwrap())
            .unwrap();
    client.ask("/").unwrap();
    stop_in_mid_job(&project, "Handling signal: term");
    assert_eq!(client.receive().unwrap().body, "done");
    project.wait_until_nothing_runs();
}

#[test]
#[ignore = "needs Celery and Redis"]
fn celery_finishes_its_current_job_when_stopped() {
    let (port, _held) = http::fixed_ports();
    let redis = format!(
        "[service.redis]\ncommand = 'redis-server --bind 127.0.0.1 --port $PORT --save \"\"'\nport = {port}\n"
    );
    let worker = service("/usr/bin/python3 -m celery -A jobs worker -c 2 --without-mingle")
        + "depends_on = ['service.redis']\n";
    let project = Project::new(&(worker + &redis));
    let app = format!(
        "import celery\napp = celery.Celery('jobs', broker='redis://127.0.0.1:{port}')\napp.task(name='job')(job)\n"
    );
    project.write("jobs.py", &[JOB, &app].concat());
    project.run("apply --yes").exits(0);
    tool(&project, "/usr/bin/python3", &["-m", "celery", "-A", "jobs", "call", "job"]).unwrap();
    stop_in_mid_job(&project, "Warm shutdown");
    assert!(!project.run("logs app").out.contains("WorkerLostError"));
}

#[test]
#[ignore = "needs PostgreSQL, and root to run it as its own user"]
fn as_root_postgresql_commits_its_open_transaction_and_shuts_down_cleanly() {
    let (data, (port, _held)) = (tempfile::tempdir().unwrap(), http::fixed_ports());
    let (bin, folder) = (program("postgres").canonicalize().unwrap(), data.path().display());
    let bin = bin.parent().unwrap().display();
    let project = Project::empty();
    tool(&project, "chown", &["postgres", &folder.to_string()]).unwrap();
    let command = format!(
        "test -e PG_VERSION || {bin}/initdb -N -A trust -D .; {bin}/postgres -D . -k '' -h 127.0.0.1 -p $PORT"
    );
    let check = format!("health = {{ command = '{bin}/pg_isready -h 127.0.0.1 -p {port}' }}");
    project.write(
        "trueup.toml",
        &format!(
            "{}user = 'postgres'\ndir = '{folder}'\nport = {port}\n{check}",
            service(&command)
        ),
    );
    project.run("apply --yes").exits(0);
    let url = format!("postgres://postgres@127.0.0.1:{port}");
    let sql = |lines: &[&str]| {
        let words = lines.iter().flat_map(|line| ["-c", line]);
        tool(&project, "psql", &["-qtAX", &url].into_iter().chain(words).collect::<Vec<_>>())
    };
    let job = "\\! touch begun; until test -e go; do sleep 0.02; done; touch finished";
    std::thread::scope(|scope| {
        let client = scope.spawn(|| sql(&["begin; create table kept as select 7", job, "commit"]));
        stop_in_mid_job(&project, "received smart shutdown request");
        client.join().unwrap().unwrap();
    });
    project.run("start app").exits(0);
    assert_eq!(sql(&["table kept"]).unwrap(), "7\n");
    assert!(!project.run("logs app").out.contains("not properly shut down"));
    project.run("destroy --yes").exits(0);
}
