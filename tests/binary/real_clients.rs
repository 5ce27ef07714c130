//! curl, OpenSSL, h2load, grpcurl and psql, through the built-in balancer.

use std::{
    io::{BufRead, BufReader, Write},
    process::{Command, Stdio},
};

use crate::{
    harness::{
        Project, http,
        servers::{program, tool},
        tls::{self, LOCAL_AUTHORITY},
        wait_until,
    },
    https::{EDGE, WEB},
};

fn run(project: &Project, line: &str) -> Result<String, String> {
    let words: Vec<_> = line.split(' ').collect();
    tool(project, words[0], &words[1..])
}

#[test]
#[ignore = "needs curl, openssl and h2load"]
fn curl_openssl_and_h2load_are_served_while_the_service_rolls() {
    let project = Project::applied(&format!("{EDGE}{WEB}tls = 'local'"));
    let (plain, port) = (project.balancers()[0].1, tls::port(&project));
    let curl = |more: &str| {
        run(
            &project,
            &format!("curl -sS --noproxy * --cacert {LOCAL_AUTHORITY} -w %{{http_version}} {more}"),
        )
    };
    assert!(curl(&format!("-L http://127.0.0.1:{plain}/")).unwrap().ends_with(")\n2"));
    assert!(
        curl(&format!("--http1.1 --tls-max 1.2 https://localhost:{port}/"))
            .unwrap()
            .ends_with(")\n1.1")
    );

    project.write("large", &"x".repeat(2 << 20));
    project.run("set shop max_body=1MiB").exits(0);
    let refused = curl(&format!("--data-binary @large https://localhost:{port}/"));
    assert_eq!(refused.unwrap(), "the request's body is too large\n2");

    let handshake = |version: &str| {
        let trust = format!(
            "-CAfile {LOCAL_AUTHORITY} -verify_return_error -x509_strict -verify_hostname localhost"
        );
        run(
            &project,
            &format!(
                "openssl s_client -connect 127.0.0.1:{port} -servername localhost {trust} -cipher DEFAULT@SECLEVEL=0 -{version}"
            ),
        )
    };
    assert!(handshake("tls1_2").is_ok() && handshake("tls1_3").is_ok());
    for old in ["tls1", "tls1_1"] {
        assert!(handshake(old).unwrap_err().contains("alert"));
    }

    project.write("body", "a POST is never sent twice");
    std::thread::scope(|scope| {
        let changes = scope.spawn(|| {
            ["scale web 4", "restart web", "scale web 1"].map(|it| project.run(it).exits(0))
        });
        while !changes.is_finished() {
            let said = run(
                &project,
                &format!("h2load -n 400 -c 4 -m 16 -d body https://127.0.0.1:{port}/slow/20ms"),
            )
            .unwrap();
            assert!(
                said.contains("protocol: h2") && said.contains("status codes: 400 2xx"),
                "{said}"
            );
        }
    });
}

/// The parts of etcd's API that the test calls.
const PROTO: &str = r#"syntax = "proto3";
package etcdserverpb;
service KV { rpc Put(Pair) returns (Nothing); }
service Watch { rpc Watch(stream WatchRequest) returns (stream WatchResponse); }
message Nothing {}
message Pair { string key = 1; string value = 2; }
message WatchRequest { Pair create_request = 1; }
message WatchResponse { bool created = 3; repeated Event events = 11; }
message Event { Stored kv = 2; }
message Stored { string value = 5; }
"#;

#[test]
#[ignore = "needs grpcurl and etcd"]
fn grpcurl_calls_and_streams_over_tls() {
    let (peer, _reserved) = http::fixed_ports();
    let etcd = format!(
        "exec {} --listen-client-urls http://127.0.0.1:$PORT --advertise-client-urls http://127.0.0.1:$PORT --listen-peer-urls http://127.0.0.1:{peer}",
        program("etcd").display()
    );
    let project = Project::applied(&format!(
        "{EDGE}[service.kv]\ncommand = '{etcd}'\nport = 'auto'\nhealth = {{ http = '/health' }}\n\
         [route.grpc]\nservice = 'kv'\nbalancers = ['edge']\nprotocol = 'h2c'\ntls = 'local'"
    ));
    project.write("etcd.proto", PROTO);
    let (flags, at) = (
        format!("-proto etcd.proto -cacert {LOCAL_AUTHORITY}"),
        format!("localhost:{}", tls::port(&project)),
    );
    let put =
        |json: &str| run(&project, &format!("grpcurl {flags} -d {json} {at} etcdserverpb.KV/Put"));
    let mut watch = Command::new(program("grpcurl"));
    watch
        .args(flags.split(' '))
        .args(["-max-time", "80", "-d", "@", &at, "etcdserverpb.Watch/Watch"])
        .current_dir(&project.root);
    let mut watch = watch.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines().map_while(Result::ok);
    for key in ["first", "second"] {
        writeln!(watch.stdin.as_ref().unwrap(), r#"{{"create_request":{{"key":"{key}"}}}}"#)
            .unwrap();
        assert!(lines.any(|line| line.contains("created")));
        put(&format!(r#"{{"key":"{key}","value":"{key}-value"}}"#)).unwrap();
        assert!(lines.any(|line| line.contains(&format!("{key}-value"))));
    }
    let error = put("{}").unwrap_err();
    assert!(error.contains("InvalidArgument") && error.contains("key is not provided"), "{error}");
    watch.kill().and_then(|()| watch.wait()).unwrap();
}

#[test]
#[ignore = "needs PostgreSQL and root"]
fn as_root_psql_waits_through_a_restart_of_its_database() {
    let (port, _reserved) = http::fixed_ports();
    let [initdb, postgres] = ["initdb", "postgres"]
        .map(|name| program(name).canonicalize().unwrap().display().to_string());
    let project = Project::new(&format!(
        "{EDGE}[service.db]\nuser = 'nobody'\npre_start = 'test -d data/base || {initdb} -A trust -U shop -N data'\n\
         command = 'exec {postgres} -D data -p $PORT -h 127.0.0.1 -k \"\"'\nport = 'auto'\nstop_signal = 'INT'\nrollout = {{ stop_first = true }}\n\
         health = {{ command = 'pg_isready -h 127.0.0.1 -p $PORT' }}\n\
         [route.sql]\nservice = 'db'\nbalancers = ['edge']\nprotocol = 'tcp'\nlisten = '127.0.0.1:{port}'\npause_timeout = '1h'"
    ));
    tool(&project, "sh", &["-c", "chmod a+rx . .. ../.. && mkdir data && chown nobody data"])
        .unwrap();
    project.run("apply --yes").exits(0);
    let psql = |query: &str| {
        tool(
            &project,
            "psql",
            &["-h", "127.0.0.1", "-p", &port.to_string(), "-U", "shop", "-Atc", query, "postgres"],
        )
    };
    psql("create table visits (n int)").unwrap();
    let (old, mut restart, mut count) = (project.pids(), project.start("restart db"), 0);
    wait_until("it has restarted", || {
        psql("insert into visits select 1 from pg_sleep(0.1)").unwrap();
        count += 1;
        !restart.is_running()
    });
    restart.finish().exits(0);
    assert_ne!(project.pids(), old);
    assert_eq!(psql("select count(*) from visits").unwrap().trim(), count.to_string());
}
