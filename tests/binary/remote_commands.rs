//! `trueup run` for a service on another machine.

use crate::harness::{Terminal, processes, site::Site, wait_until};

const APP: &str = "[service.app]\non = ['host.a', 'host.b']\ninstances = 2\ncommand = 'exec sleep 3600'\n\
    env = { WORD = 'm4rk3r' }\nrollout = { min_healthy = '0s' }\n";

#[test]
#[ignore = "needs etcd"]
fn a_command_runs_on_the_host_with_its_input_output_and_exit_code() {
    let site = Site::applied(APP);
    let Site { operator, hosts: [a, b, _], .. } = &site;
    let ran =
        operator.run("run app -- sh -c echo~$WORD;echo~oops~>&2;touch~here;exit~42").exits(42);
    assert_eq!((&*ran.out, &*ran.err), ("m4rk3r\n", "oops\n"));
    assert_eq!([a, operator].map(|it| it.read("here").is_some()), [true, false]);
    operator.run("run app -- no-such-program").exits(127);

    let text: String = (0..200_000).map(|line| line.to_string() + "\n").collect();
    operator.write("input", &text);
    let copied = operator.run_after("exec < input", "run app[1] -- tee copy").exits(0);
    assert!(copied.out == text && b.read("copy").unwrap() == text);
    operator.wait_until_nothing_runs();
}

#[test]
#[ignore = "needs etcd"]
fn a_command_ends_with_its_operator_and_fails_with_its_host() {
    let site = Site::applied(APP);
    let Site { operator, hosts: [a, b, _], .. } = &site;
    for signal in [processes::Signal::INT, processes::Signal::KILL] {
        let run = operator.start("run app -- sleep 3601");
        wait_until("it runs", || !a.running("sleep 3601").is_empty());
        assert!(!site.etcd.ctl("get --prefix /").unwrap().contains("3601"));
        processes::signal(run.pid(), signal);
        run.finish();
        wait_until("it has ended", || a.running("sleep 3601").is_empty());
    }
    let run = operator.start("run app -- sleep 3601");
    wait_until("it runs", || !a.running("sleep 3601").is_empty());
    site.kill_agent(0);
    run.finish().exits(1).says("host.a");
    operator.run("run app -- touch there").exits(0);
    assert!(b.read("there").is_some());
}

#[test]
#[ignore = "needs etcd"]
fn a_shell_on_a_host_has_a_terminal() {
    let site = Site::applied(APP);
    let mut terminal = Terminal::open(&site.operator, &["run", "app", "--", "sh"], &[]);
    terminal.press("test -t 0 && echo a terminal for $WORD\r");
    terminal.shows(&["a terminal for m4rk3r"]);
    terminal.resize(31, 97);
    terminal.press("until stty size | grep '^31'; do sleep 0.1; done\r");
    terminal.shows(&["31 97"]);
    terminal.press("exit 3\r");
    assert_eq!(terminal.exit_code(), 3);
}
