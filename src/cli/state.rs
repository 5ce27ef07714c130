//! The `state` commands.

use std::{fs::File, io, path::Path, sync::Arc};

use super::{args::StateCommand, exit::Exit, operation, options::Options, output};
use crate::{
    kinds::Kinds,
    model::text::root_cause,
    ops::{
        self, Error, Request, Result,
        state::{self, Finding, LARGEST_EXPORT},
    },
    os::text_file,
    render::Severity,
};

pub async fn dispatch(command: StateCommand, options: &Options) -> Result<Exit> {
    let request = match command {
        StateCommand::Export => return export(options).await,
        StateCommand::Key => return key(options).await,
        StateCommand::Verify { file } => return verify(options, file.as_deref()).await,
        StateCommand::Import { file } => return import(options, &file).await,
        StateCommand::Resolve { address, exists, outputs, .. } => {
            let finding = if exists {
                Finding::Exists(outputs.into_iter().collect())
            } else {
                Finding::Absent
            };
            Request::Resolve { name: address, finding }
        }
        StateCommand::Forget { address, old } => Request::Forget { name: address, only_old: old },
    };
    operation::perform(&options.stack().await?, &request, options).await
}

fn read(file: &Path) -> Result<String> {
    let text = if file == Path::new("-") {
        text_file::read_stream(io::stdin(), LARGEST_EXPORT)
    } else if file.is_file() {
        text_file::read(file, LARGEST_EXPORT)
    } else {
        File::open(file).and_then(|file| text_file::read_stream(file, LARGEST_EXPORT))
    };
    text.map_err(|error| {
        Error::Invalid(format!("cannot read {}: {}", file.display(), root_cause(&error)))
    })
}

async fn export(options: &Options) -> Result<Exit> {
    let export = state::export(&options.stack().await?).await?;
    let text = if options.json {
        serde_json::to_string(&export).unwrap_or_default() + "\n"
    } else {
        export.text()
    };
    output::page(&output::safe_json(&text));
    if export.needs_key() {
        output::message(
            Severity::Faint,
            "This export does not include the stack's key. Print it with `trueup state key` and keep it with .env.",
        );
    }
    Ok(Exit::Done)
}

async fn key(options: &Options) -> Result<Exit> {
    let key = state::key(&options.stack().await?).await?;
    if options.json {
        output::json(&serde_json::json!({ "key": key }));
    } else {
        output::page(&format!("{key}\n"));
    }
    Ok(Exit::Done)
}

async fn verify(options: &Options, file: Option<&Path>) -> Result<Exit> {
    let report: state::Report = match file {
        Some(file) => state::verify_text(&Kinds::new(&options.folder()?), &read(file)?)?,
        None => state::verify(&options.stack().await?).await?,
    };
    if options.json {
        output::json(&report);
    } else {
        report.faults.iter().for_each(|fault| output::line(Severity::Bad, &format!("✗ {fault}")));
        output::line(Severity::Plain, &format!("verify: {}", report.tally()));
    }
    Ok(if report.ok { Exit::Done } else { Exit::Failed })
}

async fn import(options: &Options, file: &Path) -> Result<Exit> {
    let source = options.source()?;
    let export = state::checked(&Kinds::new(&source.folder), &read(file)?)?;
    let (stack, set_aside) = ops::state::open_for_import(&source, &export).await?;
    if let Some(path) = set_aside {
        let warning =
            format!("warning: the store was damaged and has been moved to {}", path.display());
        output::message(Severity::Warning, &warning);
    }
    operation::perform(&stack, &Request::Import(Arc::new(export)), options).await
}
