//! Alerts, sent to a webhook on loopback and to a command.

use std::sync::mpsc::{self, Receiver};

use serde_json::{Value, json};

use crate::{
    events::WORKER,
    harness::{
        Project, WAIT_TIMEOUT,
        http::{self, Connection},
        processes::{self, Signal},
        wait_for, wait_until,
    },
    secrets::set_token,
};

/// Starts a webhook that refuses its first requests, and passes on the path and body of the rest.
pub fn webhook(refusals: usize) -> (u16, Receiver<(String, Value)>) {
    let ((listener, port), (sender, received)) = (http::listen(), mpsc::channel());
    std::thread::spawn(move || {
        for (number, stream) in listener.incoming().enumerate() {
            let mut connection = Connection::over(stream.unwrap()).unwrap();
            let request = connection.receive().unwrap();
            assert_eq!(request.header("content-type"), Some("application/json"));
            let status = if number < refusals { 503 } else { 200 };
            connection.answer_with(status, "Connection: close\r\n", "").unwrap();
            let message =
                (request.word(1).to_owned(), serde_json::from_str(&request.body).unwrap());
            if status == 200 && sender.send(message).is_err() {
                return;
            }
        }
    });
    (port, received)
}

#[test]
fn a_webhook_is_retried_told_once_across_a_restart_and_told_again_when_it_is_over() {
    let (port, received) = webhook(2);
    let alert = format!(
        "[alert.ops]\nurl = 'http://127.0.0.1:{port}/${{{{ secret.TOKEN }}}}'\nafter = '1s'"
    );
    let project = Project::new(&format!("name = 'shop'\n{WORKER}{alert}"));
    set_token(&project, "m4rk3r-hook");
    project.run("apply --yes").exits(0);
    project.write("broken", "");

    let (path, firing) = received.recv_timeout(WAIT_TIMEOUT).unwrap();
    assert_eq!(path, "/m4rk3r-hook");
    assert_eq!(
        (&firing["state"], &firing["address"]),
        (&json!("firing"), &json!("service.worker"))
    );
    let text = firing["text"].as_str().unwrap();
    assert!(text.starts_with("[shop] DOWN · worker[0] ") && text.contains("status 3"), "{text}");
    let failure = project.wait_for_event("failed", "alert.ops");
    assert!(failure["message"].as_str().unwrap().contains("503"));
    project.wait_for_event("alert", "alert.ops");

    processes::kill(project.agent().unwrap());
    project.run("reconcile");
    project.wait_for_verdict("down", "worker[0]");
    project.remove("broken");
    project.run("restart worker --yes").exits(0);
    let (_, next) = received.recv_timeout(WAIT_TIMEOUT).unwrap();
    assert_eq!((&next["state"], &next["since"]), (&json!("resolved"), &firing["since"]));
    for command in ["events", "status --json", "state export", "logs agent"] {
        assert!(!project.run(command).exits(0).out.contains("m4rk3r"), "{command}");
    }
}

#[test]
fn a_command_gets_a_storm_as_one_message() {
    let workers: String = (0..5).map(|at| WORKER.replace("worker", &format!("w{at}"))).collect();
    let project =
        Project::applied(&(workers + "[alert.ops]\ncommand = 'cat >> sent'\nafter = '3s'"));
    project.write("broken", "");
    let sent = wait_for("it is sent", || project.read("sent").filter(|it| it.ends_with('\n')));
    let message: Value = serde_json::from_str(sent.lines().next().unwrap()).unwrap();
    assert_eq!(message["addresses"].as_array().unwrap().len(), 5, "{message}");
    assert!(message["text"].as_str().unwrap().contains("5 problems"));
}

#[test]
fn an_agent_that_is_stopped_finishes_its_delivery_first() {
    let command = "touch begun; until test -e go; do sleep 0.02; done; cat >> sent";
    let project =
        Project::applied(&format!("{WORKER}[alert.ops]\ncommand = '{command}'\nafter = '0s'"));
    project.write("broken", "");
    wait_until("it is being sent", || project.read("begun").is_some());
    let agent = project.agent().unwrap();
    processes::signal(agent, Signal::TERM);
    wait_until("it is stopping", || project.agent().is_none() || !processes::is_alive(agent));
    project.write("go", "");
    project.wait_for_event("alert", "alert.ops");
}

#[test]
fn a_failed_task_is_reported_and_an_alert_that_cannot_be_sent_is_a_problem() {
    let project = Project::new(
        "[alert.ops]\ncommand = 'cat >> tried; echo no route to the pager >&2; exit 1'\nafter = '0s'\n\
         [task.backup]\ncommand = 'exit 7'\ndepends_on = ['alert.ops']",
    );
    project.run("apply --yes").exits(1);
    wait_until("it is tried", || {
        project.read("tried").is_some_and(|it| it.contains("backup failed"))
    });
    wait_until("it is a problem", || project.run("status").out.contains("no route to the pager"));
}

#[test]
fn an_alert_needs_one_receiver_and_a_url_that_can_be_called() {
    for (fields, error) in [
        ("", "is required, unless there is a `command`"),
        ("url = 'http://127.0.0.1/'\ncommand = 'true'", "cannot be given together"),
        ("url = 'hooks.example/a'", "http://"),
    ] {
        Project::new(&format!("[alert.ops]\n{fields}")).run("plan").exits(2).says(error);
    }
}
