//! Three agents in three folders, controlled from a fourth folder that runs nothing itself.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::harness::{
    Project, Terminal,
    etcd::Etcd,
    http,
    load::{Connections, Load},
    processes,
    site::{Site, WEB},
    wait_until,
};

const SHOP: &str = r#"
[vars]
release = "1"
[file.greeting]
on = ["host.a", "host.b", "host.c"]
path = "greeting"
content = "hello"
[task.migrate]
on = "host.c"
command = "echo ${{ var.release }} >> migrated; echo at ${{ var.release }}; test ${{ var.release }} != bad"
[service.web]
on = ["host.a", "host.b", "host.c"]
command = ["./trueup", "sample", "web", "--greeting", "${{ file.greeting.path }}"]
env = { RELEASE = "${{ var.release }}" }
instances = 6
port = "auto"
health = { http = "/health" }
depends_on = ["task.migrate"]
[balancer.edge]
on = "host.a"
kind = "builtin"
listen = "127.0.0.1:0"
[route.web]
service = "web"
balancers = ["edge"]
"#;

const SLOW_TASK: &str = "[task.slow]\non = 'host.a'\ncommand = 'echo ran >> runs; until [ -e go ]; do sleep 0.05; done'\n";

#[test]
#[ignore = "needs etcd"]
fn a_deploy_with_a_migration_reaches_three_hosts_from_a_fourth_folder() {
    let site = Site::applied(SHOP);
    let Site { operator, hosts, .. } = &site;
    assert_eq!(operator.instances("host"), ["a", "b", "c", "a", "b", "c"]);
    assert_eq!(site.served(), ["127.0.0.2", "127.0.0.3", "127.0.0.4"]);
    let port = operator.balancers()[0].1;
    assert_eq!(
        (0..24).map(|_| http::get(port, "/").unwrap().body).collect::<BTreeSet<_>>().len(),
        6
    );

    let load = Load::mixed(port, Connections::StayOpen);
    let deployed = operator.run("apply --yes --json --var release=2").exits(0).json();
    let rows: Vec<_> = deployed["targets"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| json!([it["name"], it["ready"]]))
        .collect();
    assert_eq!(rows, [json!(["host.a", 2]), json!(["host.b", 2]), json!(["host.c", 2])]);
    assert_eq!(site.releases(), ["22"; 3]);
    operator.run("plan --check").exits(0);
    operator.run("apply --yes --var release=bad").exits(1).says("at bad");
    assert_eq!(site.releases(), ["22"; 3]);
    operator.run("rollback --operation last --yes").exits(0);
    operator.run("scale web 4").exits(0);
    assert_eq!(site.releases(), ["22", "2", "2"]);
    load.assert_none_failed();

    assert_eq!(
        hosts.each_ref().map(|host| host.read("migrated")),
        [None, None, Some("1\n2\nbad\n".into())]
    );
    operator.run("logs migrate").exits(0).says("at 2");
    operator.run("logs web[1] -n 1000").exits(0).says("web[1] | 200 POST /");
    assert_eq!(operator.run("logs web -n 5").exits(0).out.lines().count(), 5);
    operator.run("status --check").exits(0);
    operator.run("state verify").exits(0);
    operator.wait_until_nothing_runs();
    assert_eq!(operator.read("greeting"), None);

    operator.run("destroy --yes").exits(0);
    assert_eq!((site.releases(), site.etcd.keys("entry/")), (Default::default(), Vec::new()));
    assert_eq!(hosts.each_ref().map(|host| host.read("greeting")), [None, None, None]);
    operator.wait_until_nothing_runs();
}

#[test]
#[ignore = "needs etcd"]
fn an_unreachable_host_is_reported_as_unknown_and_keeps_its_instances() {
    let mut site = Site::applied(SHOP);
    site.kill_agent(1);
    let operator = &site.operator;
    let status = operator.run("status --check --json").exits(4).json();
    assert_eq!(status["hosts"][1]["state"], "unknown");
    assert_eq!(operator.instances("state")[..3], ["healthy", "unknown", "healthy"]);
    operator.run("refresh").exits(1).says("host.b is unreachable");
    operator.run("plan --check").exits(0);
    operator.run("logs web").exits(1).says("web[0] | listening");

    operator.run("apply --yes --var release=2").exits(1).says("host.b is unreachable");
    assert_eq!(site.releases(), ["22", "11", "22"]);
    assert_eq!(site.rows("state"), json!(["ok", "unknown", "ok"]));
    assert_eq!(site.served().len(), 3);
    site.hosts[1].running(WEB).into_iter().for_each(processes::kill);
    wait_until("the route drops them", || site.served() == ["127.0.0.2", "127.0.0.4"]);
    assert_eq!(site.releases(), ["22", "", "22"]);

    // A file that one host lacks blocks only that host.
    operator.edit_manifest("hello", "welcome");
    operator.run("apply --yes --var release=3").exits(1).says("host.b is unreachable");
    wait_until("the others have rolled", || site.releases() == ["33", "", "33"]);
    site.agents[1] = site.agent(1);
    wait_until("its instances are back", || site.releases()[1] == "11");
    site.operator.run("apply --yes").exits(0);
    assert_eq!(
        (site.releases(), site.hosts[1].read("greeting")),
        (["33"; 3].map(String::from), Some("welcome".into()))
    );
    site.operator.run("status --check").exits(0);
}

#[test]
#[ignore = "needs etcd"]
fn a_host_is_drained_and_brought_back_with_no_failed_request() {
    let spare = "[balancer.spare]\non = 'host.b'\nkind = 'builtin'\nlisten = '127.0.0.1:0'\n";
    let site = Site::applied(&(SHOP.replace("[\"edge\"]", "[\"edge\", \"spare\"]") + spare));
    let operator = &site.operator;
    let load = Load::mixed(operator.balancers()[0].1, Connections::StayOpen);
    operator.run("stop host.b").exits(0).says("balancer.spare is still serving");
    assert_eq!(
        (site.releases(), site.rows("state")),
        (["11", "", "11"].map(String::from), json!(["ok", "drained", "ok"]))
    );
    processes::signal(site.agents[1].pid(), processes::Signal::TERM);
    wait_until("its agent has left", || site.etcd.keys("presence/host.b").is_empty());
    operator.run("apply --yes --var release=2").exits(0);
    operator.edit_manifest("hello", "welcome");
    operator.run("apply --yes").exits(1).says("host.b is unreachable");

    let _agent = site.agent(1);
    wait_until("its agent is back", || site.etcd.keys("presence/host.b").len() == 1);
    let mut console = Terminal::open(operator, &[], &[]);
    console.shows(&["host.b", "0/0", "drained"]);
    console.press(":start host.b\r");
    console.shows(&["Start host.b?"]);
    console.press("y");
    console.shows(&["host.b", "2/2", "ok"]);
    assert_eq!(
        (site.releases(), site.hosts[1].read("greeting").unwrap()),
        (["22"; 3].map(String::from), "welcome".into())
    );
    load.assert_none_failed();
}

#[test]
#[ignore = "needs etcd"]
fn with_fixed_ports_hosts_roll_out_one_at_a_time() {
    let (port, _held) = http::fixed_ports();
    let manifest = SHOP.replace(
        "port = \"auto\"",
        &format!("port = {port}\nrollout = {{ min_healthy = '300ms' }}"),
    );
    let site = Site::applied(&manifest.replace("instances = 6", "instances = 3"));
    let deployed = site.operator.run("apply --yes --json --var release=2").exits(0);
    let events = deployed.out.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let addresses = events.filter_map(|event| event["address"].as_str().map(str::to_owned));
    let steps: Vec<_> = addresses.filter(|address| address.starts_with("service.web[")).collect();
    let mut turns = steps.clone();
    turns.dedup();
    assert_eq!((turns.len(), site.releases()), (3, ["2"; 3].map(String::from)), "{steps:?}");
}

#[test]
#[ignore = "needs etcd"]
fn instances_and_a_balancer_follow_a_change_of_on_and_a_lost_host_can_be_forgotten() {
    let site = Site::applied(SHOP);
    let operator = &site.operator;
    let load = Load::mixed(operator.balancers()[0].1, Connections::StayOpen);
    operator.run("set service.web on=host.c,host.b").exits(0);
    assert_eq!(site.releases(), ["", "111", "111"]);
    load.assert_none_failed();
    operator.run("set balancer.edge on=host.c").exits(0);
    assert_eq!(site.hosts.each_ref().map(|host| host.running("trueup proxy").len()), [0, 0, 1]);
    operator.run("status --check").exits(0);
    operator.run("state verify").exits(0);

    operator.run("state forget host.b").exits(2).says("move or delete that first");
    site.kill_agent(1);
    operator.edit_manifest("\"host.b\", ", "");
    operator.edit_manifest("[host.b]\naddress = \"127.0.0.3\"\n", "");
    operator.run("apply --yes --prune").exits(1).says("host.b is unreachable");
    operator.run("state forget host.b").exits(0);
    operator.run("apply --yes --prune").exits(0);
    assert_eq!(operator.instances("host"), ["a", "c", "a", "c", "a", "c"]);
    operator.run("status --check").exits(0);
    operator.run("state verify").exits(0);
}

#[test]
#[ignore = "needs etcd"]
fn files_and_scripts_are_read_and_changed_on_their_hosts() {
    let site = Site::new(
        r#"
[file.config]
on = ["host.a", "host.b"]
path = "app.conf"
content = "token = ${{ secret.TOKEN }}"
[script.bucket]
on = "host.c"
create = "touch bucket; echo '{\"made\": \"there\"}'"
read = "test -e bucket || exit 3"
delete = "rm bucket"
"#,
    );
    let Site { operator, hosts: [a, b, c], .. } = &site;
    for folder in [operator, a, b, c] {
        folder.write(".env", "TOKEN=hunter2-hunter2\n");
    }
    b.write("app.conf", "by hand");
    operator
        .run("apply --yes")
        .exits(1)
        .says("host.b: app.conf already exists with different content");
    operator
        .run("apply --yes")
        .exits(1)
        .says("host.b: app.conf already exists with different content");
    assert_eq!(
        [a, b].map(|host| host.read("app.conf").unwrap()),
        ["token = hunter2-hunter2", "by hand"]
    );
    b.remove("app.conf");
    operator.run("apply --yes").exits(0);
    operator.run("refresh --check").exits(0);

    a.remove("app.conf");
    c.remove("bucket");
    let found = operator.run("refresh --check --json").exits(4).json();
    assert_eq!(found["drifted"], json!(["file.config", "script.bucket"]));
    operator.run("reconcile --yes").exits(0);
    assert!(a.read("app.conf").is_some() && c.read("bucket").is_some());

    operator.edit_manifest("[\"host.a\", \"host.b\"]", "[\"host.b\", \"host.c\"]");
    operator.run("apply --yes").exits(0);
    operator.run("plan --check").exits(0);
    operator.run("state verify").exits(0);
    assert_eq!(
        [operator, a, b, c].map(|it| it.read("app.conf").is_some()),
        [false, false, true, true]
    );
    for folder in [operator, b] {
        folder.write(".env", "TOKEN=hunter2-rotated\n");
    }
    operator
        .run("apply --yes")
        .exits(1)
        .says("host.c: the secret TOKEN in this host's .env differs");
    assert!(!site.etcd.ctl("get --prefix /").unwrap().contains("hunter2"));

    // A second agent for a host would run each of its instances twice.
    let twin = format!("agent --host a --store {}/trueup/shop", site.etcd.url());
    Project::empty().run(&twin).exits(1).says("host.a already has an agent");
}

#[test]
#[ignore = "needs etcd"]
fn a_task_whose_agent_dies_is_undecided_and_never_run_twice() {
    let site = Site::new(SLOW_TASK);
    let Site { operator, hosts: [a, ..], .. } = &site;
    let apply = operator.start("apply --yes");
    wait_until("it runs", || a.read("runs").is_some());
    processes::kill(site.agents[0].pid());
    let _agent = site.agent(0);
    apply.finish().exits(5).says("host.a stopped responding");
    wait_until("its agent is back", || site.etcd.keys("presence/host.a").len() == 1);
    operator.run("state resolve slow --exists").exits(3).says("still active");
    a.write("go", "");
    wait_until("it has ended", || a.running("/bin/sh").is_empty());
    operator.run("state resolve slow --exists").exits(0);
    operator.run("apply --yes").exits(0);
    assert_eq!(a.read("runs").unwrap(), "ran\n");
}

#[test]
#[ignore = "needs etcd"]
fn a_task_whose_command_dies_counts_as_done_if_its_agent_reports_success() {
    let site = Site::new(SLOW_TASK);
    let Site { operator, hosts: [a, ..], .. } = &site;
    let apply = operator.start("apply --yes");
    wait_until("it runs", || a.read("runs").is_some());
    processes::kill(apply.pid());
    a.write("go", "");
    wait_until("its claim has lapsed", || {
        site.etcd.keys("claim/").is_empty() && a.running("/bin/sh").is_empty()
    });
    operator.run("apply --yes").exits(0);
    assert_eq!(a.read("runs").unwrap(), "ran\n");
}

#[test]
#[ignore = "needs etcd"]
fn hosts_switch_to_another_etcd_once_the_state_is_imported() {
    let (site, other) = (Site::applied(SHOP), Etcd::of(1));
    let (operator, store) = (&site.operator, format!("--store {}/trueup/shop", other.url()));
    let pids = operator.pids();
    site.hosts[0].run(&format!("agent --take-over {store}")).exits(2).says("state import");
    operator.write("state.json", &operator.export().to_string());
    operator.edit_manifest(&site.etcd.url(), &other.url());
    operator.run("state import state.json").exits(0);
    let _agents =
        site.hosts.each_ref().map(|host| host.start(&format!("agent --take-over {store}")));
    wait_until("all agents are there", || other.keys("presence/host.").len() == 3);
    operator.run("reconcile").exits(0);
    operator.run("plan --check").exits(0);
    assert_eq!(operator.pids(), pids);
}

#[test]
#[ignore = "needs etcd"]
fn logs_are_followed_across_hosts() {
    let site = Site::applied(
        "[service.talk]\non = ['host.a', 'host.b']\ninstances = 2\ncommand = 'echo early; touch said; exec tail -f said'\n",
    );
    let logs = site.operator.start("logs talk -f");
    wait_until("the earlier lines are there", || logs.printed().matches("early").count() == 2);
    site.hosts[1].write("said", "late\n");
    wait_until("a new line is there", || logs.printed().contains("talk[1] | late"));
    site.kill_agent(1);
    wait_until("it says who is missing", || logs.printed().contains("host.b"));
}
