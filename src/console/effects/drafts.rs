//! Keeps an edit as a draft file in the state folder, so that the text survives the console
//! exiting. A JSON file next to it records the draft's owner and the spec that it started from.

use std::{
    fmt::Write,
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use crate::{
    console::state::Editing,
    manifest::MAX_FILE_BYTES,
    model::{Address, Fields, ProcessId, text},
    os::{self, Folder, clock, files, process, text_file},
};

/// The prefix of the header lines that trueup adds above the record and strips when reading it
/// back.
const HEADER_PREFIX: &str = "#> ";

#[derive(Serialize, Deserialize)]
struct Note {
    address: Address,
    actor: String,
    console: ProcessId,
    base: Fields,
}

fn note_of(file: &Path) -> PathBuf {
    file.with_extension("json")
}

/// Returns the draft without its header.
pub fn read(file: &Path) -> io::Result<String> {
    let whole = text_file::read(file, MAX_FILE_BYTES)?;
    Ok(whole.split_inclusive('\n').skip_while(|line| line.starts_with(HEADER_PREFIX)).collect())
}

/// Returns this operator's draft of the record, if a console that has exited left one behind.
pub fn left_behind(folder: &Folder, fresh: &Editing) -> Option<Editing> {
    let files = fs::read_dir(folder.drafts()).ok()?.flatten().map(|file| file.path());
    files.filter(|file| file.extension().is_some_and(|it| it == "toml")).find_map(|file| {
        let note: Note = serde_json::from_slice(&fs::read(note_of(&file)).ok()?).ok()?;
        if note.address != fresh.address
            || note.actor != os::user::actor()
            || process::is_alive(&note.console)
        {
            return None;
        }
        let found = Editing { base: note.base, text: read(&file).ok()?, ..fresh.clone() };
        if found.is_untouched() {
            remove(&file);
            return None;
        }
        Some(Editing { file: Some(file), ..found })
    })
}

pub fn write(folder: &Folder, editing: &mut Editing) -> io::Result<PathBuf> {
    let mut heading =
        vec!["Saving changes the record, not the manifest. Save an empty file to cancel."];
    heading.extend(
        (!editing.is_untouched())
            .then_some("This is your earlier edit, which has not been stored yet."),
    );
    let above = heading.len() + editing.errors.len();
    let mut whole: String =
        heading.into_iter().flat_map(|line| [HEADER_PREFIX, line, "\n"]).collect();
    for (line, why) in &editing.errors {
        let place = line.map(|line| format!("line {}: ", line + above)).unwrap_or_default();
        let _ = writeln!(whole, "{HEADER_PREFIX}ERROR {place}{}", text::printable(why));
    }
    let named = || {
        folder.drafts().join(format!(
            "{}.{:.8}.toml",
            editing.address,
            clock::fresh_id().to_string()
        ))
    };
    let file = editing.file.clone().unwrap_or_else(named);
    let note = Note {
        address: editing.address.clone(),
        actor: os::user::actor(),
        console: process::identify(std::process::id())?,
        base: editing.base.clone(),
    };
    fs::create_dir_all(folder.drafts())?;
    editing.file = Some(file.clone());
    fs::write(note_of(&file), serde_json::to_vec(&note)?)?;
    fs::write(&file, whole + &editing.text).map(|()| file)
}

pub fn remove(file: &Path) {
    let _ = files::remove_if_there(file).and_then(|_| files::remove_if_there(&note_of(file)));
}
