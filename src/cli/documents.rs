//! The `validate`, `explain`, `plan` and `get` commands.

use super::{
    exit::Exit,
    options::Options,
    output::{self, NO_RECORDS, gap},
};
use crate::{
    manifest,
    model::text,
    ops::{self, Intent, RecordView, Result},
    os::clock,
    render::Severity,
};

pub async fn validate(options: &Options) -> Result<Exit> {
    let folder = options.source()?.folder;
    let ops::Validated { records, warnings } = ops::validate(&folder).await?;
    if options.json {
        output::json(
            &serde_json::json!({ "environment": folder.environment(), "records": records, "warnings": warnings }),
        );
    } else {
        let (prefix, count) =
            (output::environment_prefix(), text::counted(records.len(), "record"));
        output::line(Severity::Good, &format!("{prefix}the manifest is valid, with {count}"));
        for warning in &warnings {
            output::line(Severity::Warning, &output::advice(warning));
        }
    }
    Ok(Exit::Done)
}

pub async fn explain(options: &Options, name: &str) -> Result<Exit> {
    const WIDTH: usize = 100;
    let all = ops::explain(&options.source()?.folder, name).await?;
    if options.json {
        output::json(&all);
        return Ok(Exit::Done);
    }
    for (at, explanation) in all.iter().enumerate() {
        gap(at > 0);
        explanation.lines(WIDTH).iter().for_each(|(severity, line)| output::line(*severity, line));
    }
    Ok(Exit::Done)
}

pub async fn plan(options: &Options, intent: &Intent, check: bool) -> Result<Exit> {
    let stack = options.stack().await?;
    let mut preview = ops::plan(&stack, intent, options.limits()).await?;
    preview.warnings = preview.warnings.iter().map(|it| output::advice(it)).collect();
    if options.json {
        output::json(&preview);
    } else {
        let lines = preview.lines();
        for (severity, line) in &lines {
            output::line(*severity, line);
        }
        gap(!lines.is_empty());
        let hash = (!preview.steps.is_empty()).then(|| format!(" (hash {:.12})", preview.hash));
        output::line(
            Severity::Plain,
            &format!(
                "{}plan: {}{}",
                output::environment_prefix(),
                preview.tally(),
                hash.unwrap_or_default()
            ),
        );
    }
    Ok(if check && !preview.steps.is_empty() { Exit::Differs } else { Exit::Done })
}

pub async fn get(options: &Options, name: Option<&str>) -> Result<Exit> {
    let records = ops::get(&options.stack().await?, name).await?;
    let changed = |record: &RecordView| {
        format!("{} ago by {}", text::age(clock::now().since(record.changed_at)), record.changed_by)
    };
    match (name.and(records.first()), options.json) {
        (Some(record), true) => output::json(record),
        (None, true) => output::json(&records),
        (Some(record), false) => {
            output::line(
                Severity::Faint,
                &format!("# revision {}, changed {}", record.revision, changed(record)),
            );
            output::line(Severity::Faint, &format!("# hash {}", record.hash));
            let table = manifest::table::write(&record.address, &record.spec);
            table.lines().for_each(|line| output::line(Severity::Plain, line));
        }
        (None, false) if records.is_empty() => output::message(Severity::Plain, NO_RECORDS),
        (None, false) => {
            let row = |r: &RecordView| {
                (
                    Severity::Plain,
                    vec![
                        r.address.to_string(),
                        r.revision.to_string(),
                        format!("{:.12}", r.hash),
                        changed(r),
                    ],
                )
            };
            output::table(
                &["ADDRESS", "REVISION", "HASH", "CHANGED"],
                records.iter().map(row).collect(),
            );
        }
    }
    Ok(Exit::Done)
}
