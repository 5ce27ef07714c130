//! Runs the commands that produce a single result and have no steps.

use std::{
    env,
    path::{self, Path, PathBuf},
    sync::Arc,
};

use super::Context;
use crate::{
    console::{
        message::Message,
        state::{Line, Report},
    },
    engine::Limits,
    kinds::Kinds,
    model::text::{counted, root_cause},
    ops::{
        self, Error, Intent, Result, Stack, Status, secret,
        state::{self, LARGEST_EXPORT},
    },
    os::{self, files, text_file},
    render::{Severity, plan},
};

const EXPLANATION_WIDTH: usize = 72;

pub async fn make(context: Arc<Context>, report: Report) -> Result<Option<Message>> {
    let stack = || context.connection.stack();
    let plain = |line: &str| (Severity::Plain, line.to_owned());
    Ok(Some(match report {
        Report::Plan(intent) => plan(&stack().await?, &intent, context.limits).await?,
        Report::Explain(name) => {
            let all = ops::explain(context.folder(), &name).await?;
            let each: Vec<_> = all.iter().map(|it| it.lines(EXPLANATION_WIDTH)).collect();
            Message::Show(name, each.join(&plain("")))
        }
        Report::Status(at) => {
            let status = match at {
                Some(at) => ops::status_at(&stack().await?, at).await?,
                None => ops::status(&stack().await?, context.limits).await?,
            };
            Message::Show("Status".to_owned(), status_lines(&status))
        }
        Report::Verify(file) => {
            let report = match file {
                Some(file) => {
                    state::verify_text(&Kinds::new(context.folder()), &read(&file).await?)?
                }
                None => state::verify(&stack().await?).await?,
            };
            let faults = report.faults.iter().map(|fault| (Severity::Bad, format!("✗ {fault}")));
            Message::Show("Verify".to_owned(), faults.chain([plain(&report.tally())]).collect())
        }
        Report::Export(file) => export(&stack().await?, located(&file)).await?,
        Report::Import(file) => Message::Checked(Arc::new(state::checked(
            &Kinds::new(context.folder()),
            &read(&file).await?,
        )?)),
        Report::Validate => match ops::validate(context.folder()).await {
            Err(Error::Manifest(mistakes)) => Message::ManifestErrors(mistakes),
            validated => {
                let ops::Validated { records, warnings } = validated?;
                let severity = if warnings.is_empty() { Severity::Good } else { Severity::Warning };
                let valid =
                    format!("the manifest is valid, with {}", counted(records.len(), "record"));
                Message::Notice(severity, [vec![valid], warnings].concat().join("; "))
            }
        },
        Report::Secrets => {
            let all = secret::list(context.folder()).await?;
            let width = all.iter().map(|it| it.name.len()).max().unwrap_or(0);
            let lines =
                all.iter().map(|it| plain(&format!("{:width$}  from {}", it.name, it.source)));
            Message::Show(
                "Secrets".to_owned(),
                lines.chain(all.is_empty().then(|| plain("There are no secrets."))).collect(),
            )
        }
        Report::Key => {
            Message::Show("Stack key".to_owned(), vec![plain(&state::key(&stack().await?).await?)])
        }
        Report::Unit => Message::Show(
            "systemd unit".to_owned(),
            ops::unit(context.folder())?.lines().map(plain).collect(),
        ),
    }))
}

async fn plan(stack: &Stack, intent: &Intent, limits: Limits) -> Result<Message> {
    let preview = match ops::plan(stack, intent, limits).await {
        Err(Error::Manifest(mistakes)) => return Ok(Message::ManifestErrors(mistakes)),
        other => other?,
    };
    let idle = preview
        .steps
        .is_empty()
        .then(|| (Severity::Plain, "No changes. The manifest is already applied.".to_owned()));
    Ok(Message::Show(
        format!("Plan: {}", preview.tally()),
        idle.into_iter().chain(preview.lines()).collect(),
    ))
}

fn status_lines(status: &Status) -> Vec<Line> {
    let mut lines = vec![status.verdict_line(), (Severity::Plain, status.headline())];
    lines.extend(status.problems.is_empty().then(|| (Severity::Good, "✓ No problems.".to_owned())));
    for problem in &status.problems {
        let subject = problem.address.as_ref().map_or("agent", |address| address.as_str());
        lines.push((Severity::Warning, format!("! {subject}: {}", problem.message)));
    }
    let past = plan::last_deploys(status.last_apply.as_ref(), status.last_rollback.as_ref());
    lines.extend(past.into_iter().map(|line| (Severity::Plain, line)));
    lines.extend(
        status.vars.iter().map(|var| (Severity::Plain, format!("variable: {}", var.describe()))),
    );
    lines.extend(
        status
            .overrides
            .iter()
            .map(|live| (Severity::Faint, format!("set live: {}", live.describe()))),
    );
    lines
}

/// Resolves a path as a shell would: expands `~` and makes it absolute.
fn located(file: &Path) -> PathBuf {
    let at_home =
        file.strip_prefix("~").ok().zip(env::home_dir()).map(|(rest, home)| home.join(rest));
    at_home.or(path::absolute(file).ok()).unwrap_or_else(|| file.to_owned())
}

async fn read(file: &Path) -> Result<String> {
    let file = located(file);
    os::blocking(move || {
        let text = text_file::read(&file, LARGEST_EXPORT);
        text.map_err(|error| {
            Error::Invalid(format!("cannot read {}: {}", file.display(), root_cause(&error)))
        })
    })
    .await
}

async fn export(stack: &Stack, file: PathBuf) -> Result<Message> {
    let text = state::export(stack).await?.text();
    os::blocking(move || {
        let failed = |why: String| Error::Failed(format!("cannot write {}: {why}", file.display()));
        if file.symlink_metadata().is_ok() {
            return Err(failed("the file already exists; choose another name".to_owned()));
        }
        files::write_durably(&file, text.as_bytes(), Some(0o600))
            .map_err(|error| failed(root_cause(&error)))?;
        Ok(Message::Notice(Severity::Good, format!("exported the state to {}", file.display())))
    })
    .await
}
