//! Certificates by ACME, from Pebble.

use std::os::unix::net::UnixDatagram;

use crate::{
    alerts::webhook,
    harness::{
        Project, WAIT_TIMEOUT, http,
        load::Load,
        pebble::Pebble,
        site::{self, Site},
        tls::{Client, certificate_of},
        wait_until,
    },
    https::WEB,
};

const MONTH: u32 = 30 * 86_400;

struct Shop {
    project: Project,
    pebble: Pebble,
    client: Client,
    port: u16,
    _reserved: UnixDatagram,
}

impl Shop {
    /// `more` goes on in the route's table. Each certificate lasts for `seconds`.
    fn new(more: &str, seconds: u32) -> Self {
        let (port, reserved) = http::fixed_ports();
        let pebble = Pebble::start(port, seconds);
        let (tls, acme) = (port + 1, pebble.field());
        let edge = format!(
            "[balancer.edge]\nkind = 'builtin'\nlisten = '127.0.0.1:{port}'\ntls_listen = '127.0.0.1:{tls}'\n{acme}"
        );
        let project = Project::new(&format!("{edge}{WEB}tls = 'auto'\n{more}"));
        Self { project, client: pebble.client(tls), pebble, port, _reserved: reserved }
    }
}

#[test]
#[ignore = "needs Pebble"]
fn naming_a_host_is_enough_and_its_certificate_outlives_a_reboot() {
    let Shop { project, pebble, client, port, .. } =
        &Shop::new("host = ['shop.example', 'www.shop.example']", MONTH);
    project.run("apply --yes").exits(0);
    let served = ["shop.example", "www.shop.example"].map(|name| client.certificate(name).unwrap());
    assert!(client.get("shop.example", "/").body.starts_with("Hello"));
    let challenge = |token: &str, host| {
        http::request(*port, &format!("GET /.well-known/acme-challenge/{token}"), host, "").status()
    };
    assert_eq!(
        [
            challenge("a-1", "shop.example"),
            challenge("%3Cb", "shop.example"),
            challenge("a", "other")
        ],
        [200, 301, 404]
    );
    project.wait_for_event("certificate", "route.shop");

    project.kill_everything();
    project.run("reconcile").exits(0);
    project.run("delete shop --yes").exits(0);
    project.run("apply --yes").exits(0);
    assert_eq!(
        (client.certificate("shop.example").as_ref(), pebble.issued()),
        (Some(&served[0]), 2)
    );
}

#[test]
#[ignore = "needs Pebble"]
fn a_host_that_fails_its_challenge_fails_the_apply_and_holds_up_no_other() {
    let Shop { project, pebble, client, .. } =
        &Shop::new("host = ['shop.example', 'typo.example']", MONTH);
    pebble.point("typo.example", "127.0.0.9");
    let ran = project.run("apply --yes").exits(1);
    ran.says("cannot get a certificate for typo.example: the authority says:");
    ran.says("connection refused");
    assert_eq!(client.get("shop.example", "/").status(), 200);
    project.wait_for_verdict("degraded", "there is no certificate for typo.example");
    project.run("set shop host=typo.example tls=local").exits(0);
    project.run("set shop tls=auto").exits(1);
    project.run("restart edge");
    assert_eq!(Client::of(project).get("typo.example", "/").status(), 200);
    pebble.point("typo.example", "127.0.0.1");
    project.run("reconcile shop").exits(0);
    assert_eq!(client.get("typo.example", "/").status(), 200);
}

#[test]
#[ignore = "needs Pebble"]
fn renewal_drops_no_connection_and_a_failing_authority_is_an_alert_while_the_old_certificate_serves()
 {
    let (hook, received) = webhook(0);
    let more = format!(
        "host = ['test', 'shop.example']\n[alert.ops]\nurl = 'http://127.0.0.1:{hook}/'\nafter = '1s'"
    );
    let Shop { project, pebble, client, .. } = &Shop::new(&more, 60);
    project.run("apply --yes").exits(0);
    let (mut open, load) = (client.connect("test").unwrap(), Load::secure(client));
    wait_until("it is renewed", || client.certificate("test").unwrap() != certificate_of(&open));
    assert_eq!(open.request("GET /", "test", "").unwrap().status(), 200);
    load.assert_none_failed();

    pebble.stop();
    let verdict = project.wait_for_verdict("degraded", "cannot be renewed, and expires in");
    assert_eq!(verdict["affects_users"], false);
    assert_eq!(client.get("test", "/").status(), 200);
    let is_about_it =
        |text: &str| text.contains("certificate for") && text.contains("Connection refused");
    while !is_about_it(received.recv_timeout(WAIT_TIMEOUT).unwrap().1["text"].as_str().unwrap()) {}
}

#[test]
#[ignore = "needs Pebble"]
fn a_name_under_a_wildcard_gets_its_certificate_when_it_is_first_asked_for() {
    let Shop { project, pebble, client, .. } =
        &Shop::new("host = ['shop.example', '*.shop.example']", MONTH);
    project.run("apply --yes").exits(0);
    assert_eq!(pebble.issued(), 1);
    assert_eq!(client.get("a.shop.example", "/").status(), 200);
    assert!(
        client.connect("a.b.shop.example").is_err() && client.connect("other.example").is_err()
    );
    project.run("restart edge").exits(0);
    assert_eq!((client.get("a.shop.example", "/").status(), pebble.issued()), (200, 2));

    // Strangers cannot use up the authority's limits.
    for batch in [0..10, 10..19] {
        std::thread::scope(|scope| {
            for number in batch {
                scope.spawn(move || client.connect(&format!("n{number}.shop.example")).unwrap());
            }
        });
    }
    let one_more = client.clone();
    std::thread::spawn(move || one_more.connect("late.shop.example").is_ok());
    assert!(
        project.wait_for_event("failed", "route.shop")["message"]
            .as_str()
            .unwrap()
            .contains("20 new names a week")
    );
    assert_eq!(pebble.issued(), 21);
    project.run("status --check").exits(0);
}

#[test]
#[ignore = "needs Pebble and etcd"]
fn with_balancers_on_several_hosts_each_answers_a_challenge_and_all_serve_one_certificate() {
    let (port, _reserved) = http::fixed_ports();
    let (pebble, hosts) =
        (Pebble::start(port, MONTH), [("a", "127.0.0.2"), ("b", "127.0.0.3"), ("c", "127.0.0.4")]);
    let edges = hosts.map(|(name, ip)| {
        pebble.point(&format!("{name}.example"), ip);
        let (tls, acme) = (port + 1, pebble.field());
        format!("[balancer.{name}]\non = 'host.{name}'\nkind = 'builtin'\nlisten = '{ip}:{port}'\ntls_listen = '{ip}:{tls}'\n{acme}\n")
    });
    let web = format!(
        "[service.web]\non = 'host.a'\ncommand = 'exec {} web'\nport = 'auto'\n",
        site::WEB
    );
    let route = "[route.shop]\nservice = 'web'\nbalancers = ['a', 'b', 'c']\ntls = 'auto'\nhost = ['a.example', 'b.example', 'c.example']";
    let site = Site::applied(&format!("{}{web}{route}", edges.concat()));
    let client = pebble.client(port + 1);
    for name in ["a.example", "b.example", "c.example"] {
        let [one, two, three] =
            hosts.map(|(_, ip)| certificate_of(&client.connect_at(ip, name).unwrap()));
        assert!(one == two && two == three);
    }
    assert_eq!(pebble.issued(), 3);
    let key = site.hosts[2].read(".trueup/tls/certificates/a.example.pem").unwrap();
    let stored = site.etcd.ctl("get --prefix /").unwrap();
    assert!(
        stored.contains("certificate/a.example") && !stored.contains(key.lines().nth(2).unwrap())
    );

    // A balancer needs no agent to answer.
    site.kill_agent(2);
    let mut alone =
        http::Connection::over(std::net::TcpStream::connect(("127.0.0.4", port)).unwrap()).unwrap();
    assert!(
        alone
            .request("GET /.well-known/acme-challenge/t", "c.example", "")
            .unwrap()
            .body
            .starts_with("t.")
    );
}
