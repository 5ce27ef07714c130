//! Runs the operator's editor on a record or on the manifest.

use std::{
    env, fs, io,
    path::Path,
    process::Command,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::{Context, drafts};
use crate::{
    console::{
        message::Message,
        state::{Edited, Editing},
    },
    kinds::Kinds,
    manifest::{self, Manifest, ManifestError},
    model::text,
    ops::{Error, Result},
    os::{self, MANIFEST},
    render::Severity,
};

fn run_editor(context: &Context, file: &Path) -> Result<()> {
    let named = ["EDITOR", "VISUAL"]
        .iter()
        .find_map(|name| env::var(name).ok().filter(|it| !it.trim().is_empty()));
    let editor = named.unwrap_or_else(|| "vi".to_owned());
    let mut command = Command::new("sh");
    // The wrapping shell survives Ctrl-C, so the editor decides what it does.
    command.args(["-c", &format!("trap : INT QUIT; {editor} \"$1\""), "sh"]).arg(file);
    match context.run_on_terminal(&format!("`{editor}`"), &mut command, "")? {
        status if status.success() => Ok(()),
        status if status.code() == Some(127) => {
            Err(Error::Failed(format!("editor `{editor}` not found; set EDITOR")))
        }
        status => Err(Error::Failed(format!("`{editor}` failed ({status})"))),
    }
}

fn edit_file(context: &Context, editing: &mut Editing) -> io::Result<Edited> {
    let folder = context.folder();
    if editing.file.is_none()
        && let Some(earlier) = drafts::left_behind(folder, editing)
    {
        *editing = earlier;
    }
    let file = drafts::write(folder, editing)?;
    // A save is detected by modification time. Backdate the file so that even an immediate save
    // shows.
    let unsaved = SystemTime::now() - Duration::from_secs(2);
    fs::File::options().write(true).open(&file)?.set_modified(unsaved)?;
    let unsaved = fs::metadata(&file)?.modified()?;

    let why = run_editor(context, &file).err().map(|error| error.to_string());
    let text = drafts::read(&file).map_err(|error| {
        // Forget the file, so that the next edit neither overwrites nor removes it.
        editing.file = None;
        io::Error::other(format!(
            "{}; your text is in {}",
            text::root_cause(&error),
            file.display()
        ))
    })?;
    editing.repeated = editing.text == text && !editing.errors.is_empty();
    editing.text = text;
    let kinds = Kinds::new(folder);
    let kind = kinds
        .get(editing.address.kind())
        .ok_or_else(|| io::Error::other("the record's kind is unknown"))?;
    let error = |ManifestError { line, subject, message, .. }| {
        (line, subject.map(|subject| subject + ": ").unwrap_or_default() + &message)
    };
    Ok(if why.is_some() || fs::metadata(&file)?.modified()? == unsaved {
        Edited::Left(why)
    } else if editing.text.trim().is_empty() {
        Edited::Emptied
    } else {
        let parsed = manifest::parse_record(&editing.text, folder, kind, &editing.address);
        Edited::Saved(parsed.map_err(|mistakes| mistakes.0.into_iter().map(error).collect()))
    })
}

pub async fn edit(context: Arc<Context>, mut editing: Editing) -> Result<Option<Message>> {
    os::blocking(move || {
        let failed = |error| {
            Edited::Left(Some(format!("cannot use the draft file: {}", text::root_cause(&error))))
        };
        let edited = edit_file(&context, &mut editing).unwrap_or_else(failed);
        Ok(Some(Message::Edited(Box::new(editing), edited)))
    })
    .await
}

pub async fn edit_manifest(context: Arc<Context>) -> Result<Option<Message>> {
    os::blocking(move || {
        let folder = context.folder();
        run_editor(
            &context,
            &folder.root().join(folder.overlay_name().unwrap_or(MANIFEST.into())),
        )?;
        let records = match Manifest::load(folder, &Kinds::new(folder)) {
            Ok(manifest) => text::counted(manifest.specs.len(), "record"),
            Err(mistakes) => return Ok(Some(Message::ManifestErrors(mistakes))),
        };
        Ok(Some(Message::Notice(
            Severity::Good,
            format!("the manifest has {records} and no errors; run apply to deploy it"),
        )))
    })
    .await
}
