//! `examples/compose`, first under Compose and then under trueup, with the commands of its README.

use std::process::Command;

use crate::harness::{docker::Docker, http, servers};

#[test]
#[ignore = "needs a container engine and docker-compose"]
fn the_example_moves_from_compose_with_its_data_and_then_scales_and_rolls() {
    let (project, (port, _reserved)) = (Docker::new(""), http::fixed_ports());
    let example = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/compose/.");
    assert!(
        Command::new("cp").arg("-r").arg(example).arg(&project.root).status().unwrap().success()
    );
    project.remove("trueup.toml");
    let name = &project.name;
    project.write(
        ".env",
        &format!("COMPOSE_PROJECT_NAME={name}\nBUSYBOX={name}:1\nWEB_PORT={port}\n"),
    );
    let compose = |line: &str| {
        servers::tool(&project, "docker-compose", &line.split(' ').collect::<Vec<_>>()).unwrap()
    };
    compose("up -d store");
    let note = compose("exec -T store cat /data/note");
    compose("down");

    project.run("init --from compose.yaml").exits(0);
    assert!(!project.read("trueup.toml").unwrap().contains("change-me"));
    project.run("apply --yes").exits(0);
    project.run("plan --check").exits(0);
    let serves = |version: &str| {
        let page =
            servers::tool(&project, "curl", &["-s", &format!("http://127.0.0.1:{port}/")]).unwrap();
        assert!(page.starts_with(version) && page.ends_with(&note), "{page}");
    };
    serves("version 1");
    project.run("scale web 3").exits(0);
    project.write(
        "web/index.cgi",
        &project.read("web/index.cgi").unwrap().replace("version 1", "version 2"),
    );
    project.run("apply --yes").exits(0);
    serves("version 2");
    project.run("rollback web").exits(0);
    serves("version 1");
    project.destroy();
}
