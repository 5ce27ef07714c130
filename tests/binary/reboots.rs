//! After a crash or a reboot, the applied state is restored in dependency order.

use crate::harness::{Project, etcd::Etcd, http, processes, wait_for, wait_until};

fn ready(project: &Project) -> bool {
    project.run("status --check").code == Some(0)
}

#[test]
fn after_a_reboot_a_service_starts_once_its_dependency_is_healthy() {
    let project = Project::new(
        "[service.db]\ncommand = 'exec sleep 3600'\nhealth = { command = 'echo >> checks; test -e up', interval = '50ms' }\n\
         [file.between]\npath = 'between'\ncontent = ''\ndepends_on = ['service.db']\n\
         [service.web]\ncommand = 'test -e up; echo $? >> starts; exec sleep 3600'\ndepends_on = ['file.between']",
    );
    project.write("up", "");
    project.run("apply --yes").exits(0);
    project.kill_everything();
    for name in ["up", "starts", "checks"] {
        project.remove(name);
    }
    let _agent = project.start("agent");
    wait_until("db has failed some checks", || {
        project.read("checks").is_some_and(|it| it.len() > 5)
    });
    assert_eq!(project.read("starts"), None);
    project.write("up", "");
    wait_until("all is back", || ready(&project));
    assert_eq!(project.read("starts").unwrap(), "0\n");
}

#[test]
fn an_edit_that_is_not_applied_does_not_go_live_with_a_reboot() {
    let project = Project::new(
        "[service.web]\ncommand = 'exec sleep 3600'\nenv_file = 'web.env'\nenv = { TOKEN = '${{ secret.TOKEN }}' }",
    );
    let edit = |value| {
        project.write(".env", &format!("TOKEN=token-{value}"));
        project.write("web.env", &format!("MODE={value}"));
    };
    let running_with = |value: &str| {
        for pid in project.running("sleep") {
            let values = ["TOKEN", "MODE"].map(|name| processes::variable(pid, name).unwrap());
            assert_eq!(values, [format!("token-{value}"), value.to_owned()]);
        }
    };
    edit("applied");
    project.run("apply --yes").exits(0);
    edit("edited");
    project.kill_everything();
    let mut agent = project.start("agent");
    wait_until("it is back", || project.running("sleep").len() == 1 || !agent.is_running());
    assert!(agent.is_running(), "{}", agent.finish().err);
    project.run("set web annotation=note").exits(0);
    project.run("scale web 2").exits(0);
    running_with("applied");
    project.run("apply --yes").exits(0);
    running_with("edited");
}

#[test]
#[ignore = "needs etcd"]
fn after_a_reboot_with_etcd_unreachable_the_balancer_serves() {
    let etcd = Etcd::of(1);
    let project =
        Project::applied(&format!("{}{}instances = 2", etcd.head(""), crate::balancer::SHOP));
    let port = project.balancers()[0].1;
    etcd.kill();
    project.kill_everything();
    let _agent = project.start("agent");
    let mut answers = std::collections::BTreeSet::new();
    while answers.len() < 2 {
        answers.insert(wait_for("another instance answers", || {
            let reply = http::get(port, "/").ok().filter(|reply| reply.status() == 200)?;
            Some(reply.body).filter(|body| !answers.contains(body))
        }));
    }
}
