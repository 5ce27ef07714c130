//! The operator's editor, on a record or on the manifest. A record's draft is a file in the state
//! folder, so what was typed outlives even the console.

use std::{
    env,
    fmt::Write,
    fs, io,
    path::{Path, PathBuf},
    process::Command,
    sync::Arc,
    time::{Duration, SystemTime},
};

use super::Context;
use crate::{
    console::{state::Editing, update::Message},
    manifest::{self, Manifest, Mistake},
    model::{Address, Fields, text},
    ops::{Error, Result, Tone},
    os::{self, Folder, files},
    providers::Kinds,
};

/// Begins each line that trueup puts above the record, and takes off again.
const ASIDE: &str = "#> ";

pub enum Edited {
    Saved {
        text: String,
        parsed: Result<Fields, Vec<(Option<usize>, String)>>,
    },
    Emptied,
    /// Nothing was saved, or the editor failed, after which the file had this in it.
    Left {
        text: Option<String>,
        why: Option<String>,
    },
}

fn draft(folder: &Folder, address: &Address) -> PathBuf {
    folder.drafts().join(format!("{address}.{}.toml", std::process::id()))
}

fn heading(editing: &Editing) -> String {
    let mut heading = format!(
        "{ASIDE}Saving changes the record, not the manifest. An empty file drops the edit.\n"
    );
    for (line, why) in &editing.complaints {
        let place = line.map(|line| format!("line {}: ", line + 1 + editing.complaints.len()));
        let _ =
            writeln!(heading, "{ASIDE}ERROR {}{}", place.unwrap_or_default(), text::printable(why));
    }
    heading
}

/// An error says why the editor did not succeed.
fn run_editor(context: &Context, file: &Path) -> Result<(), String> {
    let named = ["EDITOR", "VISUAL"]
        .iter()
        .find_map(|name| env::var(name).ok().filter(|it| !it.trim().is_empty()));
    let editor = named.unwrap_or_else(|| "vi".to_owned());
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{editor} \"$1\""), "sh"]).arg(file);
    match context.screen.lend(&mut command, "") {
        Ok(status) if status.success() => Ok(()),
        Ok(status) if status.code() == Some(127) => {
            Err(format!("there is no `{editor}`; set EDITOR"))
        }
        Ok(status) => Err(format!("`{editor}` ended with {status}")),
        Err(error) => Err(format!("cannot run `{editor}`: {}", text::root_cause(&error))),
    }
}

fn edit_file(context: &Context, address: &Address, editing: &Editing) -> io::Result<Edited> {
    let folder = &context.connection.folder;
    let file = draft(folder, address);
    fs::create_dir_all(folder.drafts())?;
    fs::write(&file, heading(editing) + &editing.text)?;
    // A save is told by the file's time, however soon it comes.
    let unsaved = SystemTime::now() - Duration::from_secs(2);
    fs::File::options().write(true).open(&file)?.set_modified(unsaved)?;
    let unsaved = fs::metadata(&file)?.modified()?;

    let why = run_editor(context, &file).err();
    let is_saved = fs::metadata(&file)?.modified()? != unsaved;
    let (whole, garbled) = match String::from_utf8(fs::read(&file)?) {
        Ok(whole) => (whole, None),
        Err(error) => {
            let complaint = (None, "it is not UTF-8; look for \u{fffd}".to_owned());
            (String::from_utf8_lossy(error.as_bytes()).into_owned(), Some(Err(vec![complaint])))
        }
    };
    let lines = whole.trim_start_matches('\u{feff}').split_inclusive('\n');
    let text: String = lines.skip_while(|line| line.starts_with(ASIDE)).collect();
    if why.is_some() || !is_saved {
        return Ok(Edited::Left { text: Some(text), why });
    }
    if text.trim().is_empty() {
        return Ok(Edited::Emptied);
    }
    let kinds = Kinds::new(folder);
    let kind = kinds.get(address.kind()).ok_or_else(|| io::Error::other("its kind is unknown"))?;
    let complaint = |Mistake { line, subject, message }| {
        (line, subject.map(|subject| subject + ": ").unwrap_or_default() + &message)
    };
    let parsed = garbled.unwrap_or_else(|| {
        let parsed = manifest::parse_record(&text, folder, kind, address);
        parsed.map_err(|mistakes| mistakes.0.into_iter().map(complaint).collect())
    });
    Ok(Edited::Saved { text, parsed })
}

pub async fn edit(
    context: Arc<Context>,
    address: Address,
    editing: Editing,
) -> Result<Option<Message>> {
    os::blocking(move || {
        let edited = edit_file(&context, &address, &editing).unwrap_or_else(|error| Edited::Left {
            text: None,
            why: Some(format!("the draft's file: {}", text::root_cause(&error))),
        });
        Ok(Some(Message::Edited(address, edited)))
    })
    .await
}

pub async fn drop_draft(context: Arc<Context>, address: Address) -> Result<Option<Message>> {
    let _ =
        os::blocking(move || files::remove_if_there(&draft(&context.connection.folder, &address)))
            .await;
    Ok(None)
}

pub async fn edit_manifest(context: Arc<Context>) -> Result<Option<Message>> {
    os::blocking(move || {
        let folder = &context.connection.folder;
        run_editor(&context, &folder.manifest()).map_err(Error::Failed)?;
        let records = Manifest::load(folder, &Kinds::new(folder))
            .map_err(|mistakes| Error::Invalid(text::listed(mistakes.0)))?;
        let records = text::counted(records.specs.len(), "record");
        Ok(Some(Message::Notice(
            Tone::Good,
            format!("the manifest has {records} and no mistake; it takes effect on apply"),
        )))
    })
    .await
}
