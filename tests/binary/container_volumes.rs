//! Volumes keep their data, and have one writer.

use std::process::Command;

use crate::harness::{Project, Terminal, docker::Docker, etcd::Etcd, wait_until};

/// Like a database, it holds a lock in its folder, and takes a moment to shut down.
const DB: &str = r#"
[service.db]
image = "IMAGE:1"
volumes = ["data:/data"]
command = "mkdir /data/lock || echo twice >>/data/log; echo start >>/data/log; trap 'sleep 1; rmdir /data/lock; exit' TERM; touch /tmp/up; while :; do usleep 50000; done"
health = { command = ["test", "-e", "/tmp/up"] }
rollout = { min_healthy = "0s" }
"#;

fn starts(project: &Docker, service: &str) -> String {
    project.docker(&format!("exec {} cat /data/log", project.container(service))).replace('\n', " ")
}

#[test]
#[ignore = "needs a container engine"]
fn a_volume_has_one_writer_and_outlives_everything_but_destroy_with_volumes() {
    let project = Docker::applied(&format!(
        "{DB}[service.app]\ncommand = 'sleep 1000'\ndepends_on = ['service.db']"
    ));
    project.run("restart db").exits(0);
    project.edit_manifest("service.db", "service.postgres");
    project.edit_manifest(&format!("name = '{}'", project.name), "name = 'renamed'");
    project.run("apply --yes --prune").exits(0);
    project.destroy();
    project.run("apply --yes").exits(0);
    assert_eq!(starts(&project, "postgres"), "start start start start");
    project.destroy();

    let volume = format!("{}_data", project.name);
    project
        .run("destroy --volumes")
        .exits(2)
        .says(&format!("Delete all data in the volumes {volume}?"));
    assert_eq!(project.volumes(), [volume]);
    project.run("destroy --volumes --yes").exits(0);
    assert_eq!(project.volumes(), [""; 0]);
}

#[test]
#[ignore = "needs a container engine"]
fn data_in_a_folder_of_the_machine_or_in_the_images_own_volume_is_as_safe() {
    let project = Docker::applied(&DB.replace("data:/data", "./data:/data"));
    project.run("restart db").exits(0);
    assert_eq!(starts(&project, "db"), "start start");

    project.image("1", "one", &["VOLUME /data"]);
    project.set_manifest(&DB.replace("volumes = [\"data:/data\"]", ""));
    project.run("apply --yes").exits(0);
    project.image("1", "two", &["VOLUME /data"]);
    project.run("apply --yes").exits(0);
    assert_eq!(starts(&project, "db"), "start start");
    project.edit_manifest("service.db", "service.renamed");
    project.run("plan").exits(0).says("nothing will mount the data that service.db has in /data");
    project.run("set db port=auto rollout.canary=1").exits(2).says("would write to /data together");
}

#[test]
#[ignore = "needs a container engine"]
fn a_volume_from_compose_is_used_once_compose_lets_go_and_is_never_removed() {
    let project = Docker::new(DB);
    project.docker("volume create --label com.docker.compose.project=IMAGE IMAGE_data");
    project.docker("run -d --name IMAGE-old -v IMAGE_data:/data IMAGE:1");
    project
        .try_docker(&[
            "exec",
            &format!("{}-old", project.name),
            "sh",
            "-c",
            "echo compose >/data/log",
        ])
        .unwrap();
    project
        .run("apply --yes")
        .exits(1)
        .says(&format!("in use by the container {}-old", project.name));
    assert_eq!(project.containers(), [""; 0]);
    project.docker("rm -f IMAGE-old");
    project.run("apply --yes").exits(0);
    assert_eq!(starts(&project, "db"), "compose start");
    project.run("destroy --volumes --yes").exits(0).says("came from Compose");
    project.docker("volume inspect IMAGE_data");
}

#[test]
#[ignore = "needs a container engine"]
fn two_folders_with_one_stack_name_share_no_volume() {
    let project = Docker::applied(DB);
    let twin = Project::applied(&project.read("trueup.toml").unwrap());
    assert_eq!((project.volumes().len(), &*starts(&project, "db")), (2, "start"));
    twin.run("destroy --volumes --yes").exits(0);
    assert_eq!((project.volumes().len(), &*starts(&project, "db")), (1, "start"));
}

#[test]
#[ignore = "needs a container engine"]
fn a_mount_that_cannot_work_fails_before_the_old_container_stops() {
    let project = Docker::applied(DB);
    let pids = project.pids();
    project
        .run("set db volumes=[\"data:/data\",\"./conf:/conf:ro\"]")
        .exits(1)
        .says("conf to mount");
    project
        .run("set db volumes=[\"data:/data\",\"nonesuch:/x:external\"]")
        .exits(1)
        .says("no volume nonesuch");
    assert_eq!(project.pids(), pids);

    project.set_manifest(&format!(
        "{}reload_on = ['file.conf']\n[file.conf]\npath = 'app.conf'\ncontent = '1'",
        DB.replace("\"data:/data\"", "\"./app.conf:/app.conf:ro\"")
    ));
    project.run("plan").exits(2).says("mount its folder instead");
}

#[test]
#[ignore = "needs a container engine"]
fn a_second_writer_is_asked_about() {
    let project = Docker::applied(DB);
    let mut console = Terminal::open(&project, &[], &[]);
    console.shows(&["▸ service.db"]);
    console.press("+\r");
    console.shows(&["write to volume data"]);
    console.press("n");
    console.no_longer_shows("write to volume data");
    project.run("scale db 2").exits(2).says("write to volume data");
    assert_eq!(starts(&project, "db"), "start");
    project.run("scale db 2 --yes").exits(0);
    wait_until("both have started", || starts(&project, "db") == "start twice start");
}

#[test]
#[ignore = "needs a container engine"]
fn a_copy_of_the_folder_leaves_the_originals_containers_and_volumes_alone() {
    let project = Docker::applied(DB);
    let (pids, copy) = (project.pids(), Project::empty());
    assert!(
        Command::new("cp")
            .arg("-a")
            .arg(project.root.join("."))
            .arg(&copy.root)
            .status()
            .unwrap()
            .success()
    );
    copy.run("run db -- true").exits(125);
    copy.run("apply --yes").exits(0);
    assert_eq!((project.containers().len(), project.volumes().len()), (2, 2));
    copy.run("destroy --volumes --yes").exits(0);
    assert_eq!((project.pids(), &*starts(&project, "db")), (pids, "start"));
}

#[test]
#[ignore = "needs a container engine"]
fn a_volume_that_passes_to_another_service_has_one_writer() {
    let db = DB.replace("\"data:", "\"${{ var.volume }}:");
    let project = Docker::applied(&format!("[vars]\nvolume = 'data'\n{db}"));
    project.run("scale db 2").exits(2).says("write to volume data");
    let without = db.replace("${{ var.volume }}:/data", "other:/data:concurrent");
    project.set_manifest(&format!(
        "[vars]\nvolume = 'data'\n{without}{}",
        db.replace("service.db", "service.next")
    ));
    project.run("apply --yes").exits(0);
    assert_eq!(starts(&project, "next"), "start start");
}

#[test]
#[ignore = "needs etcd and a container engine"]
fn a_service_that_gets_a_host_in_its_own_folder_has_one_writer() {
    let (etcd, project) = (Etcd::of(1), Docker::new(""));
    let head = format!("store = '{}'\n", etcd.url());
    project.set_manifest(&format!("{head}{DB}"));
    project.run("apply --yes").exits(0);
    let _agent = project.start("agent --host a --take-over");
    wait_until("the host's agent is up", || project.read(".trueup/host").is_some());
    project.set_manifest(&format!("{head}{DB}on = ['host.a']\n[host.a]\naddress = '127.0.0.2'"));
    project.run("apply --yes").exits(0).says("volumes do not move with service.db");
    project.wait_until_healthy("db", 1);
    assert_eq!(starts(&project, "db"), "start start");
}
