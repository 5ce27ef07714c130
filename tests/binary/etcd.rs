//! A stack whose state is in etcd.

use std::fmt::Write;

use serde_json::json;

use crate::harness::{
    Project, Terminal,
    etcd::Etcd,
    http,
    load::Load,
    processes::{self, Signal},
    servers, wait_for, wait_until,
};

const WEB: &str = r#"
[service.web]
command = ["./trueup", "sample", "web"]
instances = 2
port = "auto"
restart_on = ["file.config"]
[file.config]
path = "app.conf"
content = "one"
[task.seed]
command = "echo ran >> seeded"
[balancer.edge]
kind = "builtin"
listen = "127.0.0.1:0"
[route.web]
service = "web"
balancers = ["edge"]
"#;

fn count(project: &Project) -> u64 {
    project.record("web")["spec"]["instances"].as_u64().unwrap()
}

#[test]
#[ignore = "needs etcd"]
fn alone_two_hundred_increments_are_each_counted_once_while_the_leader_is_killed() {
    let etcd = Etcd::of(3);
    let service = "[service.web]\ncommand = ['sleep', '1000']\ninstances = 0\n";
    let project = Project::applied(&(etcd.head("?lease=60s") + service));
    let leader = etcd.leader().pid;
    let scales: Vec<_> = (0..200).map(|_| project.start("scale web +1")).collect();
    let reached = wait_for("some have landed", || Some(count(&project)).filter(|&count| count > 0));
    processes::kill(leader);
    assert!(reached < 200, "the leader was killed too late to matter");

    let ended: Vec<_> = scales.into_iter().map(crate::harness::Running::finish).collect();
    let exited = |code| ended.iter().filter(|ran| ran.code == Some(code)).count() as u64;
    let failures: Vec<_> =
        ended.iter().filter(|ran| ran.code != Some(0)).map(|ran| &ran.err).collect();
    println!(
        "{} exited 0, {} exited 6, {} exited 3; the leader died at {reached}",
        exited(0),
        exited(6),
        exited(3)
    );
    let risen = count(&project);
    assert!((exited(0)..=exited(0) + exited(6)).contains(&risen), "{risen}: {failures:#?}");
    assert!(exited(0) > reached, "{failures:#?}");
    project.run("reconcile").exits(0);
    assert_eq!(project.running("sleep").len() as u64, risen);
    project.run("state verify").exits(0);
}

#[test]
#[ignore = "needs etcd"]
fn a_command_paused_past_its_lease_has_its_commits_rejected() {
    let etcd = Etcd::of(1);
    let script = r#"
[script.bucket]
create = """
if mkdir first; then until [ -e go ]; do sleep 0.05; done; echo '{"by": "first"}'
else touch made; echo '{"by": "second"}'; fi"""
read = "test -e made || exit 3"
delete = "rm made"
"#;
    let project = Project::new(&(etcd.head("?lease=4s") + script));
    let first = project.start("apply --yes");
    wait_until("its step has begun", || project.root.join("first").exists());
    processes::signal(first.pid(), Signal::STOP);
    wait_until("its lease has ended", || etcd.keys("claim/").is_empty());

    project.run("apply --yes").exits(1).says("its command is still running");
    project.write("go", "");
    wait_until("its command has ended", || project.running("/bin/sh").is_empty());
    project.run("apply --yes").exits(0);
    let taken_over = project.export();
    assert_eq!(taken_over["resources"][0]["outputs"], json!({ "by": "second" }));
    processes::signal(first.pid(), Signal::CONT);
    first.finish().exits(1).says("lease on the store has ended");
    assert_eq!(project.export(), taken_over);
}

#[test]
#[ignore = "needs etcd"]
fn without_etcd_services_are_still_supervised_and_writes_fail_clearly() {
    let mut etcd = Etcd::of(1);
    let project = Project::applied(&(etcd.head("") + WEB));
    let (pids, (balancer, port), agent) =
        (project.pids(), project.balancers()[0], project.agent().unwrap());
    let console = Terminal::open(&project, &[], &[]);
    console.shows(&["service.web", "2/2"]);
    etcd.kill();

    console.shows(&["stale", "cannot be reached"]);
    console.shows(&["service.web", "2/2"]);
    project.run("scale web 3").exits(1).says("cannot be reached");
    let revives = |pid| {
        processes::kill(pid);
        wait_until("both instances run", || project.running("./trueup sample").len() == 2);
    };
    revives(pids[0]);
    processes::kill(balancer);
    wait_until("the balancer serves again", || {
        http::get(port, "/").is_ok_and(|it| it.status() == 200)
    });
    // An agent that starts during the outage uses its local files.
    processes::kill(agent);
    let _agent = project.start("agent");
    revives(pids[1]);

    let before = project.running("./trueup sample");
    etcd.resume();
    project.run("scale web 3").exits(0);
    assert!(before.is_subset(&project.running("./trueup sample")));
    console.shows(&["service.web", "3/3"]);
    console.no_longer_shows("stale");
}

#[test]
#[ignore = "needs etcd"]
fn a_running_stack_moves_to_etcd_and_back_and_nothing_restarts() {
    let etcd = Etcd::of(1);
    let project = Project::applied(&format!("name = 'shop'\n{WEB}"));
    let load = Load::of_gets(project.balancers()[0].1);
    let moves = |from: &str, to: &str| {
        let before = (project.pids(), project.balancers());
        project.write("state.json", &project.export().to_string());
        project.edit_manifest(from, to);
        project.run("apply --yes").exits(2).says("state import");
        project.run("state import state.json").exits(0);
        project.run("reconcile").exits(0);
        project.run("plan --check").exits(0);
        project.run("state verify").exits(0);
        assert_eq!((project.pids(), project.balancers()), before);
        assert_eq!(project.running("trueup agent").len(), 1);
    };
    moves("name = 'shop'\n", &etcd.head(""));
    assert_eq!(project.status()["store"], format!("{}/trueup/shop", etcd.url()));
    // The embedded store, which the stack moves back to, then knows none of these instances.
    project.run("restart web").exits(0);
    project.run("scale web 3").exits(0);
    moves(&etcd.head(""), "name = 'shop'\n");
    load.assert_none_failed();
    assert_eq!(project.read("seeded").unwrap(), "ran\n");
    project.run("destroy --yes").exits(0);
    project.wait_until_nothing_runs();
}

#[test]
#[ignore = "needs etcd"]
fn a_record_without_on_stays_on_the_machine_that_first_applied_it() {
    let etcd = Etcd::of(1);
    let manifest = etcd.head("?lease=4s") + WEB;
    let (first, second) = (Project::applied(&manifest), Project::new(&manifest));
    second.run("plan --check").exits(0);
    second.run("refresh --check").exits(0);
    second.run("scale web 3").exits(0);
    second.edit_manifest("\"one\"", "\"two\"");
    second.run("apply --yes").exits(0);
    second.run("plan --check").exits(0);
    second.run("status --check").exits(0);
    second.run("logs web").exits(0).says("web[2] | listening");
    assert_eq!((first.read("app.conf").unwrap(), second.read("app.conf")), ("two".into(), None));
    assert_eq!(first.running("./trueup sample").len(), 3);
    second.wait_until_nothing_runs();

    let stranger = Project::new("name = 'other'\n[file.x]\npath = 'x'\ncontent = ''\n");
    stranger
        .run(&format!("apply --yes --prune --store {}/trueup/shop", etcd.url()))
        .exits(2)
        .says("holds the stack `shop`");

    second.run("delete route.web --yes").exits(0);
    second.run("delete service.web --yes").exits(0);
    second.run("rollback service.web --yes").exits(0);
    assert_eq!(first.running("./trueup sample").len(), 3);

    processes::kill(first.agent().unwrap());
    wait_until("it is silent", || etcd.keys("presence/").is_empty());
    second.run("reconcile --yes").exits(1).says("is unreachable");
    assert_eq!((second.read("app.conf"), etcd.keys("entry/file.").len()), (None, 1));
    second.wait_until_nothing_runs();
}

/// Returns a manifest several times larger than the transaction size limit.
fn many_files(etcd: &Etcd) -> String {
    let mut manifest = etcd.head("") + "[vars]\nrelease = 'v1'\n";
    for n in 0..150 {
        let needs = if n < 149 { "depends_on = ['file.f149']" } else { "" };
        let content = format!("${{{{ var.release }}}}{}", "x".repeat(9000));
        writeln!(manifest, "[file.f{n}]\npath = 'out/{n}'\ncontent = '{content}'\n{needs}")
            .unwrap();
    }
    manifest
}

#[test]
#[ignore = "needs etcd"]
fn a_large_change_commits_in_batches_that_each_leave_a_valid_state() {
    let etcd = Etcd::of(1);
    let project = Project::applied(&many_files(&etcd));
    let revision = |name: &str| project.record(name)["revision"].as_u64().unwrap();
    let all: Vec<_> = project.export()["records"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["revision"].as_u64().unwrap())
        .collect();
    assert!(all.iter().any(|&it| it > revision("var.release")), "it took one commit");

    // Copy the store as it was after a new release's first commit to another prefix.
    project.run("apply --yes --var release=v2").exits(0);
    let past =
        etcd.ctl(&format!("get --prefix /trueup/shop/ --rev {}", revision("var.release"))).unwrap();
    let past: Vec<_> = past.lines().collect();
    let is_lasting = |key: &str| {
        !["receipt/", "presence/", "operation/", "~", "change/", "verdict/"]
            .iter()
            .any(|it| key.contains(it))
    };
    let pairs = past.chunks(2).filter(|pair| is_lasting(pair[0]));
    etcd.copy(pairs.map(|pair| (pair[0].replace("/trueup/shop/", "/cut/"), pair[1])));
    let cut = format!("--store {}/cut", etcd.url());
    let project_at_cut = |line: &str| project.run(&format!("{cut} {line}"));
    project_at_cut("state verify").exits(0);
    let pinned = project_at_cut("state export --json").json()["records"].to_string();
    assert!(pinned.contains(r#""release":"v1"}"#) && pinned.contains(r#"{"release":"v2"}"#));
    project_at_cut("apply --yes").exits(0);
    assert!(
        !project_at_cut("state export --json").json()["records"]
            .to_string()
            .contains(r#"{"release":"v1"}"#)
    );

    project.write("state.json", &project.export().to_string());
    let copy = format!("--store {}/copy", etcd.url());
    project.run(&format!("{copy} state import state.json")).exits(0);
    project.run(&format!("{copy} state verify")).exits(0);
    project.run(&format!("{copy} plan --check")).exits(0);
    project.run("destroy --yes").exits(0);
    assert_eq!((project.files_under("out").len(), etcd.keys("record/").len()), (0, 0));
}

#[test]
#[ignore = "needs etcd"]
fn an_oversized_record_is_refused_before_anything_is_done() {
    let etcd = Etcd::of(1);
    let files =
        "[file.a]\npath = 'a'\ncontent = 'a'\n[file.big]\npath = 'big'\nsource = 'big.in'\n";
    let project = Project::new(&(etcd.head("") + files));
    project.write("big.in", &"x".repeat(300 << 10));
    project.run("apply --yes").exits(2).says("file.big is too large");
    assert_eq!((project.read("a"), etcd.keys("")), (None, Vec::new()));
    project.write("big.in", &"x".repeat(250 << 10));
    project.run("apply --yes").exits(0);
}

#[test]
#[ignore = "needs etcd"]
fn certificates_and_passwords_give_access_to_one_prefix() {
    let etcd = Etcd::secure();
    for line in [
        "user add root:secret",
        "user grant-role root root",
        "role add shop",
        "role grant-permission shop --prefix=true readwrite /trueup/shop/",
        "user add ana:unused",
        "user grant-role ana shop",
        "user add bob:s3cret",
        "user grant-role bob shop",
        "auth enable",
    ] {
        etcd.ctl(line).unwrap();
    }
    let project = Project::new(&(etcd.head("?cacert=ca.pem") + WEB));
    for name in ["ca.pem", "ana.pem", "ana.key"] {
        project.write(name, &etcd.home.read(name).unwrap());
    }
    project.run("get").exits(1).says("`cert`");
    let certificate = "TRUEUP_ETCD_CERT=ana.pem\nTRUEUP_ETCD_KEY=ana.key\n";
    project.write(".env", certificate);
    project.run("get").exits(0);
    project
        .run(&format!("get --store {}/trueup/other?cacert=ca.pem", etcd.url()))
        .exits(1)
        .says("permission denied");
    project.run(&format!("get --store {}", etcd.url())).exits(1).says("`cacert`");

    let login = |password| format!("export TRUEUP_ETCD_USER=bob TRUEUP_ETCD_PASSWORD={password}");
    project.run_after(&login("wrong"), "get").exits(1).says("authentication failed");
    etcd.ctl("user revoke-role ana shop").unwrap();
    // The agent that this starts has to authenticate too.
    project.run_after(&login("s3cret"), "apply --yes").exits(0);
    // A change of roles may invalidate every login, including the agent's.
    etcd.ctl("role add another").unwrap();
    project.run_after(&login("s3cret"), "scale web 3").exits(0);
    let kept = project.files_under(".trueup").into_values();
    assert!(
        kept.map(|it| String::from_utf8_lossy(&it).into_owned()).all(|it| !it.contains("s3cret"))
    );
}

#[test]
#[ignore = "needs etcd"]
fn a_stack_works_without_permission_to_compact() {
    let etcd = Etcd::secure();
    for line in [
        "user add root:secret",
        "user grant-role root root",
        "role add shop",
        "role grant-permission shop --prefix=true readwrite /trueup/shop/",
        "user add ana:unused",
        "user grant-role ana shop",
        "auth enable",
    ] {
        etcd.ctl(line).unwrap();
    }
    let project =
        Project::new(&(etcd.head("?cacert=ca.pem&cert=ana.pem&key=ana.key&compact=true") + WEB));
    for name in ["ca.pem", "ana.pem", "ana.key"] {
        project.write(name, &etcd.home.read(name).unwrap());
    }
    for line in
        ["apply --yes", "scale web 3", "reconcile", "history", "state verify", "destroy --yes"]
    {
        assert!(!project.run(line).exits(0).err.contains("denied"));
    }
}

#[test]
#[ignore = "needs etcd"]
fn an_error_says_what_is_wrong_with_a_certificate() {
    let mut etcd = Etcd::secure();
    let expire = |etcd: &Etcd, name: &str| {
        for line in [
            format!(
                "x509 -x509toreq -in {name}.pem -key {name}.key -copy_extensions copy -out {name}.csr"
            ),
            format!(
                "x509 -req -in {name}.csr -CA ca.pem -CAkey ca.key -copy_extensions copy -days -1 -out old-{name}.pem"
            ),
        ] {
            servers::tool(&etcd.home, "openssl", &line.split(' ').collect::<Vec<_>>()).unwrap();
        }
    };
    let stranger = Project::empty();
    servers::certificates(&stranger, &["ana"]);
    for name in ["ca.pem", "ana.pem", "ana.key"] {
        etcd.home.write(&format!("other-{name}"), &stranger.read(name).unwrap());
    }
    expire(&etcd, "ana");
    let get = |etcd: &Etcd, host, [ca, cert, key]: [&str; 3]| {
        let url = etcd.url().replace("127.0.0.1", host);
        etcd.home
            .run(&format!(
                "get --store {url}/trueup/shop?cacert={ca}.pem&cert={cert}.pem&key={key}.key"
            ))
            .exits(1)
    };
    let (own, right) = ("127.0.0.1", ["ca", "ana", "ana"]);
    get(&etcd, own, ["other-ca", "ana", "ana"]).says("not signed by an authority that is trusted");
    get(&etcd, "localhost", right).says("is not for localhost");
    get(&etcd, own, ["ca", "old-ana", "ana"]).says("old-ana.pem");
    get(&etcd, own, ["ca", "other-ana", "other-ana"]).says("the client certificate");
    expire(&etcd, "server");
    etcd.kill();
    etcd.home.write("server.pem", &etcd.home.read("old-server.pem").unwrap());
    etcd.launch();
    get(&etcd, own, right).says("the server's certificate");
}
