//! Tags, pulls and builds: which image runs, and when it is fetched.

use std::fs;

use serde_json::json;

use crate::{
    containers::WEB,
    harness::{
        docker::Docker,
        http,
        registry::{LOGIN, Registry},
        site::{HOSTS, Site},
        wait_until,
    },
};

fn page(project: &Docker) -> String {
    http::get(project.port("web"), "/").unwrap().body
}

fn log_in(project: &mut Docker, registry: &Registry) {
    let config = json!({ "auths": { &registry.host: { "auth": LOGIN } } });
    fs::write(project.outer().join("config.json"), config.to_string()).unwrap();
    let folder = project.outer().display().to_string();
    project.env.insert("DOCKER_CONFIG", folder);
}

#[test]
#[ignore = "needs a container engine"]
fn a_moved_tag_changes_nothing_until_an_apply_and_a_rollback_returns_to_the_same_image() {
    let project = Docker::applied(WEB);
    project.run("plan --check").exits(0);
    let (old, new) = (project.instances("image_id"), project.image("1", "two", &[]));
    let removed = project.service("web")[0]["pid"].clone();
    project.docker(&format!("rm -f {}", project.container("web")));
    wait_until("it is replaced", || {
        project.service("web")[0]["pid"].is_number() && project.service("web")[0]["pid"] != removed
    });
    for command in ["scale web 2", "restart web", "set web env.A=1"] {
        project.run(command).exits(0);
    }
    assert_eq!(page(&project), "one");

    let plan = project.run("plan --check").exits(4);
    plan.says(&new[7..19]);
    plan.says("service.web, since its image changes");
    project.run("apply --yes").exits(0);
    assert_eq!(page(&project), "two");
    project.run("history web").exits(0).says("image_id");

    project.run("rollback web").exits(0);
    assert_eq!((page(&project), &project.instances("image_id")[0]), ("one".into(), &old[0]));
    project.run("plan --check").exits(0).says("Set live, and kept");
    project.image("1", "three", &[]);
    project.run("apply --yes").exits(0);
    assert_eq!(page(&project), "three");
    project.run("rollback --operation last --yes").exits(0);
    assert_eq!(page(&project), "one");
}

#[test]
#[ignore = "needs a container engine"]
fn a_variable_chooses_the_tag_and_its_rollback_takes_the_image_that_ran() {
    let project = Docker::applied(&format!(
        "[vars]\nrelease = '1'\n{}",
        WEB.replace(":1", ":${{ var.release }}")
    ));
    project.image("2", "two", &[]);
    project.run("set var.release value=2 --yes").exits(0);
    assert_eq!(page(&project), "two");
    project.run("plan --check").exits(0);
    project.image("1", "moved", &[]);
    project.run("rollback var.release --yes").exits(0);
    assert_eq!(page(&project), "one");
    project.run("apply --yes --var release=2").exits(0);
    project.run("rollback --operation last --yes").exits(0);
    assert_eq!(page(&project), "one");
}

#[test]
#[ignore = "needs a container engine"]
fn a_pull_uses_stored_credentials_shows_progress_and_comes_before_any_stop() {
    let (registry, mut project) =
        (Registry::start(), Docker::new(&format!("{WEB}volumes = ['data:/data']")));
    project.run("apply --yes").exits(0);
    let (pids, name) = (project.pids(), format!("{}/shop/web", registry.host));
    let id = registry.push(&project, "2", "pulled");
    project.edit_manifest(&format!("{}:1", project.name), &format!("{name}:2"));
    let plan = project.run("plan --json").exits(0).json();
    project.run("plan").says("(known after the pull)");
    project.run("apply --yes").exits(1).says(&format!("cannot pull {name}:2"));
    log_in(&mut project, &registry);
    project.run(&format!("set web image={name}:9")).exits(1).says("manifest unknown");
    assert_eq!(project.pids(), pids);

    let applied =
        project.run(&format!("apply --if-plan {}", plan["hash"].as_str().unwrap())).exits(0);
    applied.says(&format!("pulling {name}:2"));
    applied.says(&id[7..19]);
    assert_eq!(page(&project), "pulled");

    // The registry is asked again only with `pull = "always"`.
    registry.push(&project, "2", "moved");
    project.run("plan --check").exits(0);
    project.edit_manifest("port = 'auto'", "port = 'auto'\npull = 'always'");
    project.run("apply --yes").exits(0);
    project.run("plan --check").exits(0);
    assert_eq!(page(&project), "moved");

    // An agent with the credentials gets a pruned image back by its digest.
    project.docker(&format!("rmi -f {id}"));
    crate::harness::processes::kill(project.agent().unwrap());
    project.run("rollback web").exits(0);
    assert_eq!(page(&project), "pulled");
}

#[test]
#[ignore = "needs a container engine"]
fn a_build_runs_when_its_files_change_and_a_failed_one_stops_nothing() {
    let project = Docker::new(
        &WEB.replace("image = 'IMAGE:1'", "build = { context = '.', args = { END = '!' } }"),
    );
    let dockerfile = format!(
        "FROM {}:1\nARG END\nCOPY . /www\nRUN echo -n $END >>/www/index.html\n",
        project.name
    );
    project.write("Dockerfile", &dockerfile);
    project.write(".dockerignore", "*.log");
    project.write("index.html", "built");
    project.run("plan").exits(0).says("(known after the build)");
    project.run("apply --yes").exits(0).says("built");
    assert_eq!(page(&project), "built!");
    assert_eq!(
        project.run("run web -- ls -A /www").exits(0).out,
        "Dockerfile\nindex.html\ntrueup\n"
    );
    project.write("debug.log", "ignored");
    project.run("plan --check").exits(0);

    let pids = project.pids();
    project.write("Dockerfile", &format!("{dockerfile}RUN echo no compiler; false"));
    project.run("apply --yes").exits(1).says("no compiler");
    assert_eq!(project.pids(), pids);
    project.write("Dockerfile", &dockerfile);
    project.write("index.html", "again");
    project.run("apply --yes").exits(0);
    assert_eq!(page(&project), "again!");
    project.run("rollback web").exits(0);
    assert_eq!(page(&project), "built!");
}

#[test]
#[ignore = "needs etcd and a container engine"]
fn hosts_run_one_image_on_their_own_addresses_for_an_operator_with_no_engine() {
    let mut site = Site::new("");
    let images = Docker::new("");
    let service = WEB.replace("IMAGE", &images.name)
        + "on = ['host.a', 'host.b']\ninstances = 2\nvolumes = ['data:/data']\n";
    let head = format!("store = '{}/trueup/shop'\n", site.etcd.url());
    site.operator
        .write("trueup.toml", &format!("name = '{}'\n{head}{HOSTS}{service}", images.name));
    site.operator.env.insert("DOCKER_HOST", "unix:///none.sock".to_owned());
    site.operator.run("apply --yes").exits(0);
    site.operator.run("plan --check").exits(0);
    let endpoints = site.operator.instances("endpoint");
    for (endpoint, ip) in endpoints.iter().zip(["127.0.0.2:", "127.0.0.3:"]) {
        let endpoint = endpoint.as_str().unwrap();
        assert!(
            endpoint.starts_with(ip) && std::net::TcpStream::connect(endpoint).is_ok(),
            "{endpoint}"
        );
    }
    site.operator.run("run web[1] -- cat /www/index.html").exits(0).says("one");
    assert_eq!(images.volumes().len(), 2);
    site.operator.run("destroy --volumes --yes").exits(0);
    assert_eq!((images.containers(), images.volumes()), (vec![], vec![]));
}
