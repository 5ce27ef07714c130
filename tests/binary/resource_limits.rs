//! `memory`, `cpu` and `open_files`, with and without cgroups.

use std::{fs, process::Command};

use crate::harness::{BINARY, Project, processes, servers::program, wait_until};

/// Fills memory once it finds the file `grow`. `tail` keeps a line that never ends.
const HOG: &str = "until rm grow 2>&-; do sleep 0.02; done; head -c 300000000 /dev/zero | \
    { cat; sleep 3600; } | tail -n 1";

#[test]
fn an_instance_that_passes_its_memory_is_killed_whole_and_says_so() {
    let project = Project::applied(&format!("[service.hog]\ncommand = '{HOG}'\nmemory = '32MiB'"));
    let first = project.pids()[0];
    // The next agent has to enforce the limit on an instance that it did not start.
    processes::kill(project.agent().unwrap());
    project.run("reconcile").exits(0);
    assert_eq!(project.pids(), [first]);
    project.write("grow", "");
    let crash = project.wait_for_event("crash", "service.hog[0]");
    assert!(crash["message"].as_str().unwrap().contains("out of memory (32 MiB)"), "{crash}");
    wait_until("it says why", || project.run("status").out.contains("out of memory (32 MiB)"));
    project.run("stop hog").exits(0);
    project.wait_until_nothing_runs();
}

#[test]
fn a_task_that_passes_its_memory_fails_and_says_so() {
    for (schedule, line) in [("", "apply --yes"), ("schedule = 'manual'", "run hog")] {
        let project =
            Project::new(&format!("[task.hog]\ncommand = '{HOG}'\nmemory = '32MiB'\n{schedule}"));
        project.write("grow", "");
        if !schedule.is_empty() {
            project.run("apply --yes").exits(0);
        }
        let ran = project.run(line);
        assert_ne!(ran.code, Some(0));
        ran.says("out of memory (32 MiB)");
        project.wait_until_nothing_runs();
    }
}

#[test]
fn a_task_with_a_limit_leaves_nothing_running_without_it() {
    let project = Project::applied("[task.a]\ncommand = 'setsid sleep 3600 &'\nmemory = '32MiB'");
    assert!(project.running("sleep").is_empty());
}

#[test]
fn open_files_that_cannot_be_had_stops_nothing() {
    let project = Project::applied(
        "[service.a]\ncommand = 'exec sleep 3600'\nrollout = { stop_first = true, min_healthy = '0s' }",
    );
    let pids = project.pids();
    let most: u64 = fs::read_to_string("/proc/sys/fs/nr_open").unwrap().trim().parse().unwrap();
    let ran = project.run(&format!("set a open_files={}", most + 1));
    assert_ne!(ran.code, Some(0));
    ran.says("open_files");
    assert_eq!(project.pids(), pids);
}

#[test]
fn open_files_applies_to_services_and_tasks() {
    let project = Project::applied(
        "[defaults.task]\nopen_files = 77\n[task.a]\ncommand = 'ulimit -n > a'\n\
         [task.b]\ncommand = 'ulimit -n > b'\nschedule = 'manual'\n\
         [service.c]\ncommand = 'ulimit -n > c; exec sleep 3600'\nopen_files = 99",
    );
    project.run("run b").exits(0);
    assert_eq!(["a", "b", "c"].map(|it| project.read(it).unwrap()), ["77\n", "77\n", "99\n"]);
    project.run("set c open_files=100").exits(0);
    wait_until("it has the new limit", || project.read("c").unwrap() == "100\n");
}

#[test]
fn a_limit_that_is_no_size_is_refused() {
    for (field, error) in [
        ("memory = 512", "must be a size like \"512MiB\""),
        ("cpu = '50%'", "must be a number of cores"),
        ("open_files = 0", "open_files"),
    ] {
        let project = Project::new(&format!("[service.a]\ncommand = 'true'\n{field}"));
        project.run("validate").exits(2).says(error);
    }
}

/// Boots Linux in QEMU with only busybox and trueup, runs `script` there, and returns the output.
fn in_virtual_machine(script: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("init"), script).unwrap();
    let run = r#"set -e
        mkdir -p root/bin && cp init root && chmod +x root/init
        strip -o root/bin/trueup "$0" && cp /bin/busybox root/bin && ln -s busybox root/bin/sh
        ldd "$0" | grep -o '/[^ ]*' | xargs cp -L --parents -t root
        (cd root && find . | /bin/busybox cpio -o -H newc) > initrd
        timeout 600 qemu-system-x86_64 -m 1024 -smp 2 -nographic -nic none -no-reboot \
            -kernel "$1" -initrd initrd -append 'console=ttyS0 quiet loglevel=1 panic=-1'"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", run, BINARY]).arg(program("vmlinuz")).current_dir(folder.path());
    let ran = shell.stdin(std::process::Stdio::null()).output().unwrap();
    String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned()
}

/// The tests' own machine may have no cgroup v2, or none that a test may take over.
#[test]
#[ignore = "needs QEMU, busybox and a Linux kernel"]
fn alone_a_cgroup_limits_an_instance_and_finds_all_its_processes() {
    let output = in_virtual_machine(include_str!("../fixtures/cgroups.sh"));
    assert!(output.contains("all checks passed"), "{output}");
}
