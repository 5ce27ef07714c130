//! The agent: starts when needed, exits when idle, and can be killed safely.

use std::collections::BTreeSet;

use crate::{
    harness::{
        Project,
        processes::{self, Signal},
        wait_for, wait_until,
    },
    scaling::SLEEPERS,
};

#[test]
fn a_crashed_instance_is_restarted_without_changing_its_record() {
    let project = Project::applied(&format!("{SLEEPERS}instances = 2"));
    let (record, before) = (project.record("web"), project.pids());
    processes::kill(before[1]);
    let after = wait_for("it is back", || {
        Some(project.pids()).filter(|pids| pids.len() == 2 && *pids != before)
    });
    assert_eq!((after[0], project.running("sleep")), (before[0], after.into_iter().collect()));
    assert_eq!(project.instances("restarts"), [0, 1]);
    assert_eq!(project.record("web"), record);
}

#[test]
fn a_crashed_instance_is_restarted_while_the_store_is_locked() {
    let project = Project::applied(SLEEPERS);
    let store = rusqlite::Connection::open(project.root.join(".trueup/state.db")).unwrap();
    store.execute_batch("PRAGMA busy_timeout = 60000; BEGIN IMMEDIATE").unwrap();
    for _ in 0..2 {
        let old = project.running("sleep").pop_first().unwrap();
        processes::kill(old);
        wait_until("it is back", || project.running("sleep").len() == 1);
    }
}

#[test]
fn the_agent_exits_when_nothing_is_left_and_returns_when_needed() {
    let project = Project::applied(SLEEPERS);
    assert_eq!(project.running("trueup agent"), project.agent().into_iter().collect());
    project.run("stop web").exits(0);
    project.wait_until_nothing_runs();
    assert_eq!(project.agent(), None);
    project.run("status --check").exits(0);
    project.run("start web").exits(0);
    assert_eq!(project.running("sleep").len(), 1);
    project.run("destroy --yes").exits(0);
    project.wait_until_nothing_runs();
}

#[test]
fn a_new_agent_adopts_the_instances_of_a_killed_one() {
    let project = Project::applied(&format!("{SLEEPERS}instances = 2"));
    let mut pids = project.pids();
    for signal in [Signal::KILL, Signal::TERM] {
        let agent = project.agent().unwrap();
        processes::signal(agent, signal);
        wait_until("the agent is gone", || {
            project.agent().is_none() && !processes::is_alive(agent)
        });
        project.run("status --check").exits(4).says("no agent");
        project.run("scale web +1").exits(0);
        assert_eq!(project.pids()[..pids.len()], pids);
        pids = project.pids();
        assert_eq!(project.running("sleep"), pids.iter().copied().collect());
    }
    project.run("scale web 0").exits(0);
    assert!(project.running("sleep").is_empty());
}

#[test]
fn killing_the_agent_during_a_scale_duplicates_no_instance() {
    let project = Project::applied(SLEEPERS);
    let scale = project.start("scale web 60");
    let mut seen = BTreeSet::new();
    for _ in 0..3 {
        wait_until("more have started", || {
            seen.len() == 60 || project.running("sleep").len() > seen.len().max(1)
        });
        for agent in project.running("trueup agent") {
            processes::kill(agent);
        }
        seen.extend(project.running("sleep"));
    }
    scale.finish().exits(0);
    project.run("reconcile").exits(0);
    let running = project.running("sleep");
    assert!(running.is_superset(&seen), "an instance was restarted");
    assert_eq!((running.len(), running), (60, project.pids().into_iter().collect()));
}

#[test]
fn a_no_op_command_restarts_the_stack_after_all_processes_died() {
    let project = Project::applied(&format!("{SLEEPERS}instances = 2"));
    for command in ["apply", "start web", "scale web 2", "reconcile"] {
        for pid in project.agent().into_iter().chain(project.pids()).collect::<Vec<_>>() {
            processes::kill(pid);
        }
        assert_eq!(project.status()["services"][0]["ready"], 0);
        project.run(command).exits(0);
        assert_eq!(project.running("sleep").len(), 2, "{command}");
    }
}

#[test]
fn a_foreground_agent_is_exclusive_and_keeps_running_when_idle() {
    let project = Project::new(SLEEPERS);
    let mut agent = project.start("agent");
    wait_until("it is up", || project.agent() == Some(agent.pid()));
    project.run("agent").exits(1).says("already running");
    project.run("apply --yes").exits(0);
    project.run("destroy --yes").exits(0);
    project.run("apply --yes").exits(0);
    assert!(agent.is_running() && project.agent() == Some(agent.pid()));
    processes::signal(agent.pid(), Signal::TERM);
    agent.finish().exits(0);
    assert_eq!(project.running("sleep").len(), 1);
}

#[test]
fn a_copy_of_the_folder_never_touches_the_originals_processes() {
    let original = Project::applied(SLEEPERS);
    let pids = original.running("sleep");
    processes::kill(original.agent().unwrap());
    let copy = Project::new(SLEEPERS);
    let copied = std::process::Command::new("cp")
        .arg("-a")
        .arg(original.root.join(".trueup"))
        .arg(&copy.root)
        .status();
    assert!(copied.unwrap().success());
    for line in ["status", "restart web", "scale web 0", "apply --yes --reset", "destroy --yes"] {
        let line = line.replace("web", copy.status()["services"][0]["address"].as_str().unwrap());
        copy.run(&line).exits(0).says("the state here is a copy of the state in");
        assert_eq!(original.running("sleep"), pids, "{line}");
    }
    assert_eq!(original.run("status").exits(0).err, "");
}

#[test]
fn any_write_starts_a_missing_agent_and_a_read_does_not() {
    let project = Project::applied(&format!("{SLEEPERS}[file.c]\npath = \"c\"\ncontent = \"1\""));
    let pids = project.pids();
    for change in ["set file.c content=2", "rollback file.c", "delete file.c --yes"] {
        processes::kill(project.agent().unwrap());
        for look in ["refresh", "plan", "logs web", "reconcile --check"] {
            project.run(look);
        }
        assert_eq!(project.agent(), None);
        project.run(change).exits(0);
        assert!(project.agent().is_some() && project.pids() == pids, "{change}");
    }
}

#[test]
fn the_systemd_unit_takes_over_and_restores_the_stack_after_a_reboot() {
    let project = Project::applied(&format!("{SLEEPERS}instances = 2"));
    let unit = project.run("unit").exits(0).out;
    let start = format!("agent --take-over -C \"{}\"\n", project.root.display());
    assert!(unit.contains(&start) && unit.contains("\nKillMode=process\n"), "{unit}");
    let pids = project.pids();
    let agent = project.start("agent --take-over");
    wait_until("it has taken over", || project.agent() == Some(agent.pid()));
    assert_eq!(project.pids(), pids);

    // After a reboot, a saved pid and start time may belong to another process.
    processes::kill(agent.pid());
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    for (path, launch) in project.files_under(".trueup/run") {
        let launch = String::from_utf8(launch).unwrap().replace(boot.trim(), "an earlier boot");
        std::fs::write(path, launch).unwrap();
    }
    let _agent = project.start("agent --take-over");
    wait_until("it is back", || {
        project.status()["services"][0]["ready"] == 2
            && project.pids().iter().all(|pid| !pids.contains(pid))
    });
    project.run("destroy --yes").exits(0);
    assert_eq!(project.running("sleep"), pids.into_iter().collect());
}
