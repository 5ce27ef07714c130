//! Canaries: their share of the traffic, their promotion, and what they survive.

use serde_json::Value;

use crate::{
    guarded_rollouts::{behind_haproxy, rollout, shop, shop_on_hosts},
    harness::{Project, Running, Terminal, http, load::Load, processes, wait_until},
    traffic::EDGE,
};

const MANUAL: &str = "rollout = { canary = 1, share = 10, watch = '1s', promote = 'manual' }";

/// Deploys a release, and waits until its canary can be promoted.
fn deploy_canary(project: &Project, release: u32) -> Running {
    let apply = project.start(&format!("apply --yes --var release={release}"));
    wait_until("the canary waits", || {
        let found = rollout(project);
        found["needs_promotion"] == true && found["new"]["version"] == format!("release {release}")
    });
    apply
}

/// Returns the pids of the instances that run this release.
fn pids_of(project: &Project, release: u32) -> Vec<i64> {
    let status = project.status();
    let all = status["services"][0]["instances"].as_array().unwrap().iter();
    all.filter(|it| it["version"] == format!("release {release}"))
        .filter_map(|it| it["pid"].as_i64())
        .collect()
}

/// Waits until the process gets about this many of 100 requests.
fn wait_for_share(port: u16, pid: i64, share: usize) {
    let mark = format!("pid {pid})");
    wait_until(&format!("it gets {share}% of the requests"), || {
        let own = (0..100).filter(|_| http::get(port, "/").unwrap().body.contains(&mark)).count();
        own.abs_diff(share) <= 2
    });
}

fn a_canary_gets_its_share_until_it_is_promoted(
    project: &Project,
    port: u16,
    kill_agents: impl FnOnce(),
) {
    let old = pids_of(project, 2);
    let mut apply = deploy_canary(project, 4);
    let canary = pids_of(project, 4);
    assert_eq!((canary.len(), pids_of(project, 2)), (1, old.clone()));
    wait_for_share(port, canary[0], 10);

    project.run("scale web 6").exits(0).says("waiting for `trueup promote web`");
    assert_eq!((pids_of(project, 4), pids_of(project, 2).len()), (canary.clone(), 6));
    wait_for_share(port, canary[0], 10);
    wait_until("it says why it waits", || apply.printed().contains("then `trueup promote web`"));
    assert!(apply.is_running());

    kill_agents();
    project.run("scale web 4").exits(0);
    assert_eq!((pids_of(project, 4), pids_of(project, 2)), (canary.clone(), old));
    wait_for_share(port, canary[0], 10);

    let load = Load::on([port]);
    project.run("promote web").exits(0).says("service.web to release 4");
    load.assert_none_failed();
    assert_eq!(project.instances("version"), ["release 4"; 4]);
    assert!(pids_of(project, 4).contains(&canary[0]));
    wait_for_share(port, canary[0], 25);
    project.run("promote web").exits(2).says("has no canary to promote");
}

#[test]
fn a_canary_on_the_built_in_balancer_survives_a_scale_and_its_agent() {
    let project = Project::applied(&shop(EDGE, MANUAL));
    let kill = || processes::kill(project.agent().unwrap());
    a_canary_gets_its_share_until_it_is_promoted(&project, project.balancers()[0].1, kill);
}

#[test]
#[ignore = "needs haproxy"]
fn a_canary_on_haproxy_survives_a_scale_and_its_agent() {
    let (project, server) = behind_haproxy(MANUAL);
    let kill = || processes::kill(project.agent().unwrap());
    a_canary_gets_its_share_until_it_is_promoted(&project, server.port, kill);
}

#[test]
#[ignore = "needs etcd"]
fn a_canary_on_hosts_survives_a_scale_and_its_agent() {
    let (site, port) = shop_on_hosts(MANUAL);
    let mut agent = None;
    let restart = || {
        processes::kill(site.agents[0].pid());
        agent = Some(site.agent(0));
        wait_until("the new agent is up", || {
            site.operator.status()["hosts"][0]["pid"] == agent.as_ref().unwrap().pid()
        });
    };
    a_canary_gets_its_share_until_it_is_promoted(&site.operator, port, restart);
}

#[test]
fn a_second_deploy_replaces_the_canary_and_a_rollback_ends_it() {
    let project = Project::applied(&shop(EDGE, MANUAL));
    let (old, load) = (project.pids(), Load::on([project.balancers()[0].1]));
    let first = deploy_canary(&project, 4);
    let second = deploy_canary(&project, 5);
    assert_eq!((pids_of(&project, 4).len(), pids_of(&project, 5).len()), (0, 1));
    project.run("rollback --operation last --yes").exits(0);
    assert_eq!((project.pids(), rollout(&project)), (old, Value::Null));
    load.assert_none_failed();
    for overtaken in [first, second] {
        overtaken.finish().exits(1).says("during this operation");
    }
}

#[test]
fn a_canary_is_promoted_by_itself_and_a_rollback_or_restart_needs_none() {
    let project = Project::applied(&shop(
        EDGE,
        "rollout = { canary = 2, watch = '1s', batch = 4, min_healthy = '0s' }",
    ));
    project.run("apply --yes --var release=4").exits(0);
    assert_eq!(project.instances("version"), ["release 4"; 4]);
    project.run("set web rollout.promote=manual").exits(0);
    project.run("rollback --operation last --yes").exits(0);
    assert_eq!(project.instances("version"), ["release 2"; 4]);
    project.run("restart web").exits(0);
}

#[test]
fn a_canary_that_crashes_or_fails_requests_ends_its_rollout() {
    let project = Project::applied(&shop(EDGE, &MANUAL.replace("10", "30")));
    let (old, _users) = (project.pids(), Load::of_users(project.balancers()[0].1));
    project.run("apply --yes --var release=3").exits(1).says("requests failed");
    project.run("promote web").exits(2).says("its rollout has failed: release 3");
    project.run("apply --yes --var release=nonsense").exits(1).says("service.web[0]");
    assert_eq!(project.pids(), old);
}

fn a_slow_canary_is_stopped(project: &Project, port: u16, figure: &str) {
    project.edit_manifest("'web', '--release'", "'api', '--data', 'data', '--delay'");
    project.run("apply --yes --var release=0s").exits(0);
    project.run("set web rollout.canary=1 rollout.share=50 rollout.watch=16s").exits(0);
    let (old, _users) = (project.pids(), [Load::of_users(port), Load::of_users(port)]);
    project.run("apply --yes --var release=500ms").exits(1).says(&format!("{figure} latency"));
    assert_eq!(project.pids(), old);
}

#[test]
fn latency_counts_on_the_built_in_balancer() {
    let project = Project::applied(&shop(EDGE, "rollout = { batch = 4, min_healthy = '0s' }"));
    a_slow_canary_is_stopped(&project, project.balancers()[0].1, "p50");
}

#[test]
#[ignore = "needs haproxy"]
fn latency_counts_on_haproxy() {
    let (project, server) = behind_haproxy("rollout = { batch = 4, min_healthy = '0s' }");
    a_slow_canary_is_stopped(&project, server.port, "mean");
}

#[test]
fn a_change_whose_canary_is_rolled_back_fails() {
    let project = Project::applied(&shop(EDGE, MANUAL));
    let (old, set) = (project.pids(), project.start("set web env.MODE=new"));
    wait_until("the canary waits", || rollout(&project)["needs_promotion"] == true);
    project.run("rollback web --yes").exits(0);
    set.finish().exits(1).says("during this operation");
    assert_eq!(project.pids(), old);
}

#[test]
fn other_commands_do_not_hang_on_a_canary_and_its_deletion_fails_the_deploy() {
    let project = Project::applied(&shop(EDGE, MANUAL));
    let apply = deploy_canary(&project, 4);
    project.run("restart web[1]").exits(2).says("has a canary");
    project.run("set web rollout.share=50").exits(0).says("trueup promote web");
    wait_for_share(project.balancers()[0].1, pids_of(&project, 4)[0], 50);
    wait_until("it says why it waits", || apply.printed().contains("for the canary"));
    project.run("delete route.shop --yes").exits(0);
    project.run("delete web --yes").exits(0);
    apply.finish().exits(1).says("deleted before its canary was promoted");

    project.run("apply --yes").exits(0);
    project.run("stop web").exits(0);
    project.run("plan --var release=5").exits(0).says("its new version gets no canary");
}

#[test]
fn the_plan_says_where_only_health_is_judged_and_refuses_what_cannot_work() {
    let file = "[balancer.edge]\nkind = 'file'\npath = 'members'\nline = '{address}:{port}'";
    let project = Project::new(&shop(file, MANUAL));
    project.run("plan").exits(0).says("only health is judged for its canary on balancer.edge");
    for (from, to, error) in [
        ("port = 'auto'", "port = 9000", "cannot have its fixed port"),
        ("canary = 1,", "canary = 1, stop_first = true,", "remove `stop_first`"),
        ("canary = 1,", "", "which require `canary`"),
        ("share = 10", "share = 100", "share"),
    ] {
        project.write("trueup.toml", &shop(EDGE, MANUAL).replace(from, to));
        project.run("plan").exits(2).says(error);
    }
}

#[test]
fn the_console_shows_both_versions_and_promotes_with_a_key() {
    let project = Project::applied(&shop(EDGE, MANUAL));
    let _load = Load::on([project.balancers()[0].1]);
    let apply = deploy_canary(&project, 4);
    let mut console = Terminal::open(&project, &[], &[]);
    console.shows(&["web: canary of release 4, waiting for `trueup promote web`"]);
    console.shows(&["service.web", "canary"]);
    console.shows(&["VERSION", "REQUESTS", "FAILED"]);
    console.press("P");
    console.shows(&["release 4: 0 of", "requests failed"]);
    console.press("y");
    console.shows(&["✓ promote service.web to release 4"]);
    apply.finish().exits(0);
    assert_eq!(project.instances("version"), ["release 4"; 4]);
}
