//! Renaming and changing routes, services and balancers under traffic.

use crate::{
    balancer::{SHOP, SlowRequest, ports},
    harness::{Project, http, load::Load, wait_until},
};

fn rename_service(project: &Project) {
    project.edit_manifest("service.web", "service.next");
    project.edit_manifest("service = \"web\"", "service = \"next\"");
}

#[test]
fn no_request_fails_while_a_route_or_its_service_is_renamed() {
    let project = Project::applied(SHOP);
    let (load, before) = (Load::on(ports(&project)), project.pids());
    for (from, to) in
        [("[route.shop]", "[route.store]"), ("[route.store]", "[route.till]\npool = \"store\"")]
    {
        project.edit_manifest(from, to);
        project.run("apply --yes --prune").exits(0);
    }
    rename_service(&project);
    project.run("apply --yes --prune").exits(0);
    load.assert_none_failed();
    assert_ne!(project.pids(), before);
    assert_eq!(project.running("./trueup sample").len(), 1);
}

#[test]
fn a_route_stays_on_its_old_service_while_the_new_one_fails() {
    let project = Project::applied(SHOP);
    let load = Load::on(ports(&project));
    rename_service(&project);
    project.edit_manifest("./trueup", "./missing");
    project.run("apply --yes --prune").exits(1);
    load.assert_none_failed();
    project.run("destroy --yes").exits(0);
    project.wait_until_nothing_runs();
}

#[test]
fn a_renamed_balancer_or_service_hands_over_its_port() {
    let (first, _reserved) = http::fixed_ports();
    let fixed = SHOP
        .replacen("127.0.0.1:0", &format!("127.0.0.1:{first}"), 1)
        .replace("\"auto\"", &(first + 1).to_string());
    let project = Project::applied(&fixed);
    project.edit_manifest("edge-a", "edge-c");
    project.run("apply --yes --prune").exits(0);
    assert_eq!(http::get(first, "/").unwrap().status(), 200);
    rename_service(&project);
    project.run("apply --yes --prune").exits(0);
    assert_eq!(http::get(first, "/").unwrap().status(), 200);
    project.run("status --check").exits(0);
}

#[test]
fn a_request_through_a_former_pool_is_drained_too() {
    let (project, request) = SlowRequest::start();
    project.run("set shop pool=other").exits(0);
    let stop = project.start("stop web");
    wait_until("it is out of the pool", || {
        project.status()["routes"][0]["serving"] == serde_json::json!({})
    });
    project.run("reconcile shop").exits(0);
    request.finish();
    stop.finish().exits(0);
}

#[test]
fn a_balancer_may_depend_on_the_service_that_it_serves() {
    let project =
        Project::applied(&SHOP.replacen("kind", "depends_on = [\"service.web\"]\nkind", 1));
    let load = Load::on(ports(&project));
    project.run("set web env.RELEASE=2").exits(0);
    load.assert_none_failed();
}
