//! What the agent records, and `events`.

use std::fs;

use crate::{
    harness::{Project, processes, wait_for, wait_until},
    secrets::set_token,
    traffic::{EDGE, shop},
};

/// A service that keeps crashing while the file `broken` exists.
pub const WORKER: &str = r#"
[service.worker]
command = 'until test -e broken; do sleep 0.02; done; echo "cannot reach $TOKEN"; exit 3'
rollout = { min_healthy = "0s" }
"#;

#[test]
fn crashes_fold_into_one_event_with_their_last_lines_and_outlive_the_agent() {
    let project =
        Project::new(&format!("{WORKER}env = {{ TOKEN = 'db://${{{{ secret.TOKEN }}}}' }}"));
    set_token(&project, "m4rk3r-value");
    project.run("apply --yes").exits(0);
    let history = project.run("history --json").exits(0).out;
    let following = project.start("events worker -f");
    project.write("broken", "");
    let crashes = || project.events("worker[0]").into_iter().filter(|it| it["kind"] == "crash");
    let crash =
        wait_for("it has crashed thrice", || crashes().find(|it| it["count"].as_u64() >= Some(3)));
    let message = crash["message"].as_str().unwrap();
    assert!(message.starts_with("exited with status 3\ncannot reach db://"), "{message}");
    assert_eq!(crashes().count(), 1);
    wait_until("the follower prints it", || following.printed().contains("exited with status 3"));
    let verdict =
        project.wait_for_verdict("down", "worker[0] keeps crashing: exited with status 3");
    assert_eq!(verdict["remedy"], "logs service.worker[0]");

    processes::kill(project.agent().unwrap());
    assert_eq!(crashes().count(), 1);
    assert_eq!(project.run("history --json").exits(0).out, history);
    for (path, content) in project.files_under(".trueup") {
        let is_archive = path.to_string_lossy().contains("monitor.db");
        assert!(!is_archive || !String::from_utf8_lossy(&content).contains("m4rk3r"));
    }
}

#[test]
fn members_drift_and_changes_are_listed_oldest_first() {
    let project = Project::applied(&(shop(EDGE) + "[file.a]\npath = 'a'\ncontent = 'a'"));
    project.run("scale web 1").exits(0);
    project.write("a", "by hand");
    project.run("refresh");
    assert_eq!(project.wait_for_event("left", "route.shop")["message"], "web[1] left edge");
    project.wait_for_event("joined", "route.shop");
    project.wait_for_event("drift", "file.a");
    let change = project.wait_for_event("change", "service.web");
    assert!(change["message"].as_str().unwrap().starts_with("scale by "));
    assert!(project.events("").iter().map(|it| it["at"].as_u64().unwrap()).is_sorted());
    assert!(project.events("file.a").iter().all(|it| it["address"] == "file.a"));
    project.run("events nothing").exits(2).says("nothing");
    project.run("events --since soon").exits(2);
}

#[test]
fn a_damaged_archive_costs_the_past_and_nothing_else() {
    let project = Project::applied(&shop(EDGE));
    project.wait_for_event("joined", "route.shop");
    let pids = project.pids();
    processes::kill(project.agent().unwrap());
    for suffix in ["-wal", "-shm"] {
        let _ = fs::remove_file(project.root.join(format!(".trueup/monitor.db{suffix}")));
    }
    project.write(".trueup/monitor.db", &"not a database".repeat(1000));
    project.run("scale web 3").exits(0);
    project.wait_for_verdict("serving", "3 of 3");
    assert_eq!(project.pids()[..2], pids);
    wait_until("the agent records again", || {
        project.run("restart web[2] --yes").exits(0);
        project.run("events").out.contains("web[2] joined")
    });
}
