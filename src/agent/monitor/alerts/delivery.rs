//! Delivers one message to an alert's webhook or command.

use reqwest::header::CONTENT_TYPE;
use tokio::time::Instant;

use super::rules::Message;
use crate::{
    agent::monitor::Monitor,
    engine::{revealed_inputs, within},
    kinds::alert::{self, Alert, Spec},
    model::{Entry, fields, secret_ref, text},
    os::{
        http_client,
        launch::Program,
        run_command::{self, run_command},
    },
};

/// The error has the secrets masked.
pub async fn deliver(monitor: &Monitor, entry: &Entry, message: &Message) -> Result<(), String> {
    let vault = monitor.vault_for(&entry.inputs).await;
    let limit = entry.timeout.map_or(alert::TIMEOUT, |span| span.0);
    let mut body = serde_json::to_value(message).map_err(|error| error.to_string())?;
    let send = async {
        let spec: Spec = fields::parse(&revealed_inputs(&Alert, &vault, &entry.inputs, false)?)?;
        if let Some(command) = spec.command {
            let (folder, program) = (&monitor.stack.folder, Program::new(command.argv()));
            run_command::kill_orphans(folder, &entry.address).await;
            let deadline = Some((Instant::now() + limit, limit));
            let ran =
                run_command(folder, &entry.address, program, format!("{body}\n"), deadline).await;
            let ran = ran
                .map_err(|error| format!("cannot run the command: {}", text::root_cause(&error)))?;
            let said =
                ran.errors.lines().last().map(|line| format!(": {line}")).unwrap_or_default();
            let failure = || format!("the command {}{said}", ran.exit);
            return (ran.exit.code() == Some(0)).then_some(()).ok_or_else(failure);
        }
        // Slack reads these three as markup, with which a program's words could call everyone.
        body["text"] =
            message.text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").into();
        let url =
            alert::webhook(&spec.url.unwrap_or_default()).map_err(|why| format!("url {why}"))?;
        let request =
            http_client::for_url(&url, false)?.post(url).header(CONTENT_TYPE, "application/json");
        let reply = within(limit, request.body(body.to_string()).send()).await?;
        let status = reply.map_err(|error| text::root_cause(&error.without_url()))?.status();
        status.is_success().then_some(()).ok_or_else(|| format!("the webhook returned {status}"))
    };
    let masked =
        |why: String| text::shorten(&vault.mask(secret_ref::all_in(&entry.inputs)).text(&why), 300);
    send.await.map_err(masked)
}
