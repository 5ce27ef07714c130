//! Input that exceeds a limit, and running out of file descriptors.

use std::fmt::Write;

use crate::harness::{
    Project, Terminal,
    http::{self, Connection},
    load::{Connections, Load},
    wait_until,
};

/// A memory limit in KiB. Each of these inputs would need several times as much if it were rejected
/// late.
const MEMORY_LIMIT: &str = "ulimit -d 700000";

fn repeated(count: usize, each: impl Fn(usize) -> String) -> String {
    (0..count).map(each).collect()
}

#[test]
fn oversized_reference_expansion_is_rejected_before_allocating() {
    let mut doubling = "[file.f0]\npath = 'abcdefgh'\ncontent = ''\n".to_owned();
    for at in 1..32 {
        let twice = format!("${{{{ file.f{}.path }}}}", at - 1).repeat(2);
        let _ = writeln!(doubling, "[file.f{at}]\npath = '{twice}'\ncontent = ''");
    }
    let used = |times| {
        let content = "${{ var.big }}".repeat(times);
        format!(
            "[vars]\nbig = '{}'\n[file.a]\npath = 'a'\ncontent = '{content}'",
            "x".repeat(1 << 20)
        )
    };
    for manifest in [doubling, used(20), used(1000)] {
        Project::new(&manifest).run_after(MEMORY_LIMIT, "plan").exits(2).says("limit of 8 MiB");
    }
}

#[test]
fn a_list_with_millions_of_items_is_refused_before_it_is_parsed() {
    let manifest =
        format!("[http.a]\nurl = 'http://127.0.0.1:1'\nbody = [{}]", "1,".repeat(30 << 20));
    Project::new(&manifest).run_after(MEMORY_LIMIT, "plan").exits(2).says("1 million items");
}

#[test]
fn an_oversized_compose_file_is_rejected_with_a_clear_message() {
    let variables = repeated(2000, |at| format!("- V{at}=1\n"));
    let processes = repeated(2000, |at| format!("  p{at}: {{command: x}}\n"));
    let nodes = "1,".repeat(300_000);
    for (text, limit) in [
        (format!("environment:\n{variables}processes:\n{processes}"), "100,000"),
        (format!("x: [{nodes}]\nprocesses: {{a: {{command: x}}}}"), "250,000 keys and values"),
    ] {
        let project = Project::empty();
        project.write("process-compose.yaml", &text);
        project.run_after(MEMORY_LIMIT, "init --from process-compose.yaml").exits(2).says(limit);
    }
}

#[test]
fn an_environment_too_large_for_exec_fails_the_plan() {
    let many = repeated(37, |at| format!("V{at}={}\n", "x".repeat(100_000)));
    let one = format!("V={}\n", "x".repeat(200_000));
    for (kind, variables) in [("service", &many), ("task", &many), ("service", &one)] {
        let project = Project::new(&format!("[{kind}.a]\ncommand = 'true'\nenv_file = 'big.env'"));
        project.write("big.env", variables);
        project.run_after("ulimit -s 8192", "plan").exits(2).says("too large");
    }
}

#[test]
fn needing_more_automatic_ports_than_exist_fails_the_plan() {
    let service =
        |at| format!("[service.s{at}]\ncommand = 'true'\nport = 'auto'\ninstances = 10000\n");
    Project::new(&repeated(2, service)).run("plan").exits(2).says("only 12768 are available");
}

#[test]
fn an_agent_that_runs_out_of_files_names_its_limit() {
    let project =
        Project::new("[service.a]\ncommand = ['sleep', '3600']\nrollout = { min_healthy = '0s' }");
    project.run_after("ulimit -n 100", "apply --yes").exits(0);
    let ran = project.run("scale a 130").exits(1);
    ran.says("limit of 100 open files");
    ran.says("ulimit -n");
    project.run("scale a 1").exits(0);
}

const SITE: &str = "[service.web]\ncommand = './trueup sample web'\nport = 'auto'\n\
    [balancer.edge]\nkind = 'builtin'\nlisten = '127.0.0.1:0'\n";

#[test]
fn a_balancer_at_its_file_limit_keeps_serving_and_reports_the_limit() {
    let project =
        Project::new(&format!("{SITE}[route.web]\nservice = 'web'\nbalancers = ['edge']"));
    project.run_after("ulimit -n 128", "apply --yes").exits(0);
    let port = project.balancers()[0].1;
    let idle: Vec<_> = (0..400).map(|_| Connection::to(port).unwrap()).collect();
    assert_eq!(http::get(port, "/").unwrap().status(), 200);
    project.run("scale web 2").exits(0);
    wait_until("the status tells", || {
        project.run("status").out.contains("limit of 128 open files")
    });
    assert!(project.run("status").out.contains("builtin  degraded"));
    let mut console = Terminal::open(&project, &[], &[]);
    console.shows(&["balancer.edge", "degraded"]);
    console.press("/balancer\r");
    console.shows(&["limit of 128 open files"]);
    drop(idle);
    // Clients beyond the balancer's file limit are queued.
    let loads: Vec<_> = (0..5).map(|_| Load::mixed(port, Connections::MayClose)).collect();
    loads.into_iter().for_each(Load::assert_none_failed);
}

#[test]
fn an_agent_manages_more_routes_than_its_open_file_limit() {
    let route =
        |at| format!("[route.r{at}]\nservice = 'web'\nbalancers = ['edge']\nhost = 'h{at}.test'\n");
    let project = Project::new(&(SITE.to_owned() + &repeated(300, route)));
    project.run_after("ulimit -n 128", "apply --yes").exits(0);
    project.run("scale web 2").exits(0);
    let mut client = Connection::to(project.balancers()[0].1).unwrap();
    client.send("GET / HTTP/1.1\r\nHost: h299.test\r\n\r\n").unwrap();
    assert_eq!(client.receive().unwrap().status(), 200);
}
